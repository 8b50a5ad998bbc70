"""Gluon's kernels for the B200. Each takes its sizes from its build."""

import numpy as np

from tests.conformance.arrays import any_bits, blank, normal, product, summable
from tests.conformance.case import Output, built_as
from tests.conformance.cases.triton import Described, launch
from tests.conformance.cases.triton_targets import boxes_of, build_of, scaled_operands, stored


@built_as("gluon/round_trip_*", "gluon/copy_in*")
def through_tensor_memory(rng, program):
    (kind, _), (m, n, *_) = build_of(program)
    x, y = any_bits(rng, (m, n), kind), blank((m, n), kind)
    return launch(program, [x, y], [Output(y, x)])


@built_as("gluon/product_*")
def products(rng, program):
    (a_kind, b_kind, c_kind), (m, n, k, a_order, b_order, *_) = build_of(program)
    a, b = summable(rng, (m, k), a_kind), summable(rng, (k, n), b_kind)
    c = summable(rng, (m, n), c_kind)
    args = [stored(a, a_order), stored(b, b_order), c]
    return launch(program, args, [Output(c, product(a, b) + c)])


@built_as("gluon/scaled_*")
def scaled(rng, program):
    operands, want = scaled_operands(rng, *build_of(program)[1])
    c = blank(want.shape, "f32")
    return launch(program, [*operands, c], [Output(c, want)])


@built_as("gluon/stealing_*")
def stealing(rng, program):
    (m, step), (_, n) = boxes_of(program)
    a, b = summable(rng, (3 * m, 3 * step), "f16"), summable(rng, (3 * step, n), "f16")
    c = blank((3 * m, n), "f32")
    return launch(program, [Described(a), Described(b), c, 3], [Output(c, product(a, b))], (3,))


@built_as("gluon/gather_*")
def gather_scatter(rng, program):
    """Some of the rows, and the last columns, are outside."""
    width = boxes_of(program)[0][1]
    x, y = normal(rng, (20, width + 8), "f16"), normal(rng, (36, width), "f16")
    sources, targets = rng.integers(-2, 23, 32, np.int32), rng.permutation(40)[:32].astype(np.int32)
    rows, out = np.pad(x[:, 16:], [(0, 5), (0, 8)])[sources], blank((32, width), "f16")
    want = np.pad(y, [(0, 4), (0, 0)])
    want[targets] = rows
    args = [Described(x), Described(y), sources, targets, out, 16]
    return launch(program, args, [Output(out, rows), Output(y, want[:36])])


@built_as("gluon/two_pairs")
def two_pairs(rng, program):
    a, b = summable(rng, (760, 64), "f16"), summable(rng, (64, 64), "f16")
    c = blank((760, 64), "f16")
    return launch(program, [*map(Described, (a, b, c)), 3, 2], [Output(c, 2 * product(a, b))])
