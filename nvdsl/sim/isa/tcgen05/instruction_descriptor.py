"""The shapes and types that a `tcgen05.mma` gets at run time (PTX manual, 9.7.16.2.1 and 4.2)."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nvdsl.sim.ptx.scalars import Array


class Kind(NamedTuple):
    #: Types by their codes: A's and B's, D's, and the block scales'.
    inputs: dict[int, str]
    outputs: dict[int, str]
    #: The bits that an element takes up along K.
    bits: int
    reserved: int
    scales: tuple[str | None, ...] = ()


_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_PLAIN, _SCALED = 1 << 6 | 1 << 23 | 1 << 29, 0b1001011 | 7 << 24
KINDS = {
    "f16": Kind({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, 16, _PLAIN | 8),
    "tf32": Kind({2: "tf32"}, {1: "f32"}, 32, _PLAIN | 8),
    "f8f6f4": Kind(_NARROW, {0: "f16", 1: "f32"}, 8, _PLAIN | 8),
    "i8": Kind({0: "u8", 1: "s8"}, {2: "s32"}, 8, _PLAIN | 3 << 13),
    "mxf8f6f4": Kind(_NARROW, {}, 8, _SCALED | 1 << 31, (None, "ue8m0")),
    "mxf4": Kind({1: "e2m1"}, {}, 4, _SCALED | 3 << 15, (None, "ue8m0")),
    "mxf4nvf4": Kind({1: "e2m1"}, {}, 4, _SCALED | 3 << 15, ("ue4m3", "ue8m0")),
}


class Form(NamedTuple):
    """What the instruction's modifiers say."""

    kind: str
    cta_group: int
    weight_stationary: bool
    sparse: bool
    #: The number of block scales along K, as for the usual K; or 0.
    scales: int


class Mma(NamedTuple):
    m: int
    n: int
    k: int
    a_type: str
    b_type: str
    d_type: str
    transposes_a: bool
    transposes_b: bool
    negates: bool
    saturates: bool
    sparsity_selector: int
    scale_type: str
    scales: int
    #: The byte of a cell at which A's scales start, and B's.
    scale_ids: tuple[int, int]
    #: D's rows in each block. If they are few, N is cut into parts that lie in different lanes.
    rows: int
    parts: int


class BadDescriptor(Exception):
    """Its arguments are a cause and a remedy."""


def _shapes(form: Form, transposes_bytes: bool) -> tuple[tuple[int, ...], list[int]]:
    """The possible M and N."""
    if form.weight_stationary:
        return (32, 64, 128), [64, 128, 256][: 3 - form.sparse]
    size = form.cta_group
    step = size * (16 if transposes_bytes or form.kind == "i8" else 8)
    extra = [8, 24] * (form.kind == "i8" and size == 1 and not transposes_bytes)
    halves = not form.scales or (size == 2 and not form.sparse)
    return (64 * size, 128 * size)[not halves :], sorted([*range(step, 257, step), *extra])


def _typed(what: str, code: int, types: dict[int, str]) -> str:
    if code not in types:
        known = ", ".join(f"{each} for {name}" for each, name in types.items())
        raise BadDescriptor(f"the type of {what} is {code}", f"This kind has {known}.")
    return types[code]


@lru_cache(maxsize=256)
def decode(form: Form, descriptor: int) -> Mma:
    def field(start: int, size: int = 1) -> int:
        return descriptor >> start & (1 << size) - 1

    kind = KINDS[form.kind]
    if stray := descriptor & kind.reserved:
        cause = f"bit {stray.bit_length() - 1} is set"
        raise BadDescriptor(cause, f"It must be 0 for .kind::{form.kind}.")
    if field(2) != form.sparse:
        cause = f"bit 2 says that A is {'sparse' if field(2) else 'dense'}"
        raise BadDescriptor(cause, "Set it for `tcgen05.mma.sp`, and only for that.")
    a_type, b_type = _typed("A", field(7, 3), kind.inputs), _typed("B", field(10, 3), kind.inputs)
    d_type = "f32" if form.scales else _typed("D", field(4, 2), kind.outputs)
    if d_type == "f16" and "bf16" in (a_type, b_type):
        raise BadDescriptor("bf16 is summed in f16", "Make the type of D f32.")
    m, n, k = field(24, 5) * 16, field(17, 6) * 8, 256 // kind.bits << form.sparse
    ms, ns = _shapes(form, kind.bits == 8 and bool(field(16)))
    if m not in ms or n not in ns:
        listed = ", ".join(map(str, ns if len(ns) < 7 else (*ns[:5], "...", ns[-1])))
        remedy = f"Here M is {' or '.join(map(str, ms))}, and N is one of {listed}."
        raise BadDescriptor(f"M is {m} and N is {n}", remedy)
    scales, scale_type, ids = form.scales, "", (field(29, 2), field(4, 2))
    if scales:
        scale_type = _scale_type(form, field(23))
        if field(31):
            if form.sparse:
                raise BadDescriptor("bit 31 makes K 96", "That is only for a dense A.")
            k, scales = 96, scales * 3 // 2
        step = {3: 1, 6: 2}.get(scales, scales)
        if ids[0] % step or ids[1] % step:
            remedy = f"With {scales} scales along K, each is a multiple of {step}."
            raise BadDescriptor(f"the scale factor IDs are {ids[0]} and {ids[1]}", remedy)
    elif form.sparse and kind.bits == 8 and field(0, 2):
        raise BadDescriptor(f"the sparsity selector is {field(0, 2)}", "For this kind it is 0.")
    rows = m // form.cta_group
    splits = form.weight_stationary or (form.cta_group == 2 and not form.sparse)
    return Mma(
        *(m, n, k, a_type, b_type, d_type),
        transposes_a=bool(field(15)),
        transposes_b=bool(field(16)),
        negates=field(13) != field(14),
        saturates=bool(field(3)),
        sparsity_selector=field(0, 2),
        scale_type=scale_type,
        scales=scales,
        scale_ids=ids,
        rows=rows,
        parts=128 // rows if splits else 1,
    )


def _scale_type(form: Form, code: int) -> str:
    found = KINDS[form.kind].scales[code]
    if found is None or (found == "ue4m3" and form.scales != 4):
        remedy = "Set bit 23 for ue8m0. Only .kind::mxf4nvf4 with blocks of 16 has ue4m3."
        raise BadDescriptor("the scales are ue4m3", remedy)
    return found


def zero_columns(descriptor: int, n: int, parts: int) -> Array:
    """The columns of B that a zero-column mask descriptor turns to zeros (9.7.16.4.3)."""
    ones, zeros = (descriptor >> 40 & 0xFF) + 1, (descriptor >> 48 & 0xFF) + 1
    starts = [
        (descriptor >> 8 * part & 0xFF) + zeros * (descriptor >> 32 + part & 1)
        for part in range(parts)
    ]
    positions = np.add.outer(starts, np.arange(n // parts)).ravel()
    return np.asarray((positions % (zeros + ones) >= zeros) & bool(descriptor >> 39 & 1))
