"""Triton's kernels for Ampere, Ada and both Blackwells. Each takes its sizes from its build."""

import re

import numpy as np

from tests.conformance.arrays import blank, block_scaled, normal, product, scale_tiles, summable
from tests.conformance.case import Output, built_as, launch_note
from tests.conformance.cases.triton import Described, launch, row_softmax

_KINDS = {"fp8e4nv": "e4m3", "fp8e5": "e5m2"}


def build_of(program):
    """The type of each parameter, and the constants, in order."""
    note = launch_note(program)
    names = (re.search(r"\w+(?=\[|$)", each)[0] for each in note["signature"])
    kinds = [_KINDS.get(name, name.replace("fp", "f").replace("i", "s")) for name in names]
    return kinds, note["constants"].values()


def boxes_of(program):
    found = (re.search(r"\[(.*)\]", each) for each in launch_note(program)["signature"])
    return [tuple(map(int, each[1].split(","))) for each in found if each]


def stored(matrix, order):
    return matrix.T.copy() if order in ("KM", "NK") else matrix


def scaled_operands(rng, m, n, k, a_kind, b_kind, block):
    """The operands' bytes and then their scales, and the product."""
    scale_kind = "e8m0" if block == 32 else "e4m3"
    a, a_scales, left = block_scaled(rng, (m, k), a_kind, scale_kind)
    b, b_scales, right = block_scaled(rng, (n, k), b_kind, scale_kind)
    return [a, b, a_scales, b_scales], product(left, right.T)


@built_as("triton/dot_sm*")
def dot(rng, program):
    (a_kind, b_kind, c_kind, _), (m, n, step, a_order, b_order) = build_of(program)
    a, b = summable(rng, (2 * m, 4 * step), a_kind), summable(rng, (4 * step, n), b_kind)
    c = blank((2 * m, n), c_kind)
    args = [stored(a, a_order), stored(b, b_order), c, 4 * step]
    return launch(program, args, [Output(c, product(a, b))], (2,))


@built_as("triton/dot_scaled_*")
def dot_scaled(rng, program):
    _, (m, n, step, *formats) = build_of(program)
    operands, want = scaled_operands(rng, 2 * m, n, 3 * step, *formats)
    c = blank(want.shape, "f32")
    return launch(program, [*operands, c, 3 * step], [Output(c, want)], (2,))


@built_as("triton/tma_dot_scaled_*")
def tma_dot_scaled(rng, program):
    _, (m, n, step, *formats, _) = build_of(program)
    (a, b, *scales), want = scaled_operands(rng, m + 8, n, 3 * step, *formats)
    scales = (
        np.pad(each, [(0, -len(each) % size), (0, 0)])
        for each, size in zip(scales, (m, n), strict=True)
    )
    tiles = [each.reshape(1, len(each), -1, 2, 256) for each in map(scale_tiles, scales)]
    c = blank(want.shape, "f16")
    args = [*map(Described, (a, b, *tiles, c)), 3 * step]
    return launch(program, args, [Output(c, want)], (2,))


@built_as("triton/persistent_*")
def persistent(rng, program):
    """Ragged on all three axes, with three tiles for one program and two for the other."""
    kind, ((m, step), (n, _), _) = build_of(program)[0][0], boxes_of(program)
    m, n, k = 5 * m - 8, n - 8, 3 * step - 16
    a, b, c = summable(rng, (m, k), kind), summable(rng, (n, k), kind), blank((m, n), "f16")
    return launch(program, [*map(Described, (a, b, c)), 5, k], [Output(c, product(a, b.T))], (2,))


@built_as("triton/flash_*")
def flash(rng, program):
    (kind, *_), (m, n, width, _) = build_of(program)
    length = 2 * max(m, n)
    (q, k, v), out = normal(rng, (3, length, width), kind), blank((length, width), "f16")
    want = product(row_softmax(product(q, k.T) * 0.25 * np.log(2)), v)
    error = {"f16": 2e-3, "bf16": 1e-2}.get(kind, 0.2)
    outputs = [Output(out, want, error, error)]
    return launch(program, [q, k, v, out, 0.25, length], outputs, (length // m,))


@built_as("triton/gathered_*")
def gathered(rng, program):
    (m,), (_, (n, step), _) = build_of(program)[1], boxes_of(program)
    a, b = summable(rng, (50, 3 * step), "f16"), summable(rng, (n, 3 * step), "f16")
    sources, targets = rng.integers(0, 50, 2 * m, np.int32), rng.permutation(2 * m).astype(np.int32)
    c, want = blank((2 * m, n), "f16"), product(a[sources], b.T)[targets.argsort()]
    args = [*map(Described, (a, b, c)), sources, targets, 3 * step]
    return launch(program, args, [Output(c, want)], (2,))
