"""Blackwell's forms of `cvt`: fp6, fp4, scales and s2f6, and stochastic rounding."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from nvdsl.sim.checks import propagation
from nvdsl.sim.checks.non_finite import check_elements, defined_lanes
from nvdsl.sim.engine.decoder import Instruction, Unsupported
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import minifloats, rounding
from nvdsl.sim.isa.floating import canonical_nan
from nvdsl.sim.ptx.scalars import B16, B32, F32, SCALARS, Array, Scalar, columns, split

_PACKED = re.compile(r"(b?f16|e4m3|e5m2|e2m1|e2m3|e3m2|ue8m0|s2f6)x([24])")
_NEW = re.compile(r"(e2m1|e2m3|e3m2|ue8m0|s2f6)x2|rs")
#: s2f6 is a signed byte that counts these.
_S2F6_UNIT = 2.0**-6


class _Packed(NamedTuple):
    """Two or four elements in one register."""

    element: str
    length: int

    @property
    def bits(self) -> int:
        return 4 if self.element == "e2m1" else 16 if self.element.endswith("f16") else 8

    @property
    def register(self) -> Scalar:
        return SCALARS[f"b{self.bits * self.length}"]

    def fields(self, registers: Array) -> Array:
        """A row for each lane, lowest first."""
        shifts = np.arange(self.length, dtype=np.uint32) * self.bits
        return np.asarray(registers[:, None] >> shifts & 2**self.bits - 1)

    def joined(self, fields: Array) -> Array:
        shifted = fields.astype(np.uint32) << np.arange(self.length, dtype=np.uint32) * self.bits
        return np.asarray(np.bitwise_or.reduce(shifted, axis=1), self.register.dtype)

    def values(self, registers: Array) -> Array:
        codes = self.fields(registers)
        if self.element == "s2f6":
            return np.asarray(codes.astype(np.int8) * _S2F6_UNIT)
        if self.bits == 16:
            return codes.astype(np.uint16).view(SCALARS[self.element].dtype).astype(np.float64)
        return minifloats.VALUES[self.element][codes].astype(np.float64)


def takes(ins: Instruction) -> bool:
    return any(map(_NEW.fullmatch, ins.modifiers))


def _packed(ins: Instruction) -> _Packed:
    for modifier in ins.modifiers:
        if found := _PACKED.fullmatch(modifier):
            ins.option(modifier)
            return _Packed(found[1], int(found[2]))
    raise Unsupported("it lacks a packed type")


def _scale_codes(values: Array, mode: str, saturates: bool) -> Array:
    """ue8m0 has no sign and no zero."""
    fractions, exponents = np.frexp(np.maximum(np.abs(values), 2.0**-127))
    codes = exponents + 126 + ((mode == "rp") & (fractions != 0.5))
    codes = np.minimum(np.where(np.isinf(values), 255, codes), 255 - saturates)
    return np.where(np.isnan(values), 255, codes)


def _float_codes(values: Array, name: str, saturates: bool, offsets: Array | None) -> Array:
    """To nearest; or toward zero, after adding `offsets`, which are in units of the last place."""
    dtype = minifloats.DTYPES.get(name) or SCALARS[name].dtype
    info, sizes = rounding.limits(dtype), np.abs(values)
    places = np.maximum(np.frexp(sizes)[1] - 1, info.minexp) - info.nmant
    units = np.ldexp(sizes, -places)
    sizes = np.ldexp(np.rint(units) if offsets is None else np.floor(units + offsets), places)
    sizes = np.minimum(sizes, float(info.max)) if saturates else sizes
    rounded = np.copysign(sizes, values).astype(np.float32)
    if info.bits < 8:
        # These have no NaN.
        return np.where(np.isnan(values), float(info.max), rounded).astype(dtype).view(np.uint8)
    return canonical_nan(rounded.astype(dtype)).view(f"u{dtype.itemsize}")


def _random_offsets(random: Array, target: _Packed) -> Array:
    """Each element's share of the random bits, as a fraction.

    For four elements the manual names only the bits of each pair, so a GPU may round other ones up.
    """
    if target.length == 2:
        bits = 13 if target.element == "f16" else 16
        return np.asarray(target.fields(random) % 2**bits / 2**bits)
    order = [0, 2, 1, 3] if target.bits == 4 else [0, 1, 2, 3]
    return np.asarray(_Packed("e4m3", 4).fields(random)[:, order] / 2**8)


def convert(ins: Instruction) -> None:
    target = _packed(ins)
    source = None if ins.flag("f32") else _packed(ins)
    mode = ins.choice("rz", "rp") if target.element == "ue8m0" else ins.choice("rn", "rs")
    saturates, rectifies = ins.flag("satfinite"), ins.flag("relu")
    is_scaled = ins.flag("scaled::n2::ue8m0")
    if (source and source.length != target.length) or (target.length == 4 and mode != "rs"):
        raise Unsupported("no GPU has this form")
    sources = [source.register] if source else [F32] * (2 if target.length == 2 else 1)
    ins.expect(1 + len(sources) + (mode == "rs") + is_scaled)
    items = ins.items(1, 4) if target.length == 4 else range(1, 1 + len(sources))
    readers = [ins.read(each, sources[0]) for each in items]
    last = (
        ins.read(len(sources) + 1, B16 if is_scaled else B32) if mode == "rs" or is_scaled else None
    )
    write, written = ins.write(0, target.register), ins.registers(0)

    def run(g: Group) -> None:
        # The first source goes in the top bits.
        given = [read(g) for read in readers]
        values = source.values(given[0]) if source else columns(given[::-1]).astype(np.float64)
        if last and is_scaled:
            scales = _Packed("ue8m0", 2).values(last(g))
            values = values / scales if target.element == "s2f6" else values * scales
        if rectifies:
            values = np.where(values <= 0, 0.0, values)
        if target.element == "ue8m0":
            codes = _scale_codes(values, mode, saturates)
        elif target.element == "s2f6":
            units = np.nan_to_num(np.rint(values / _S2F6_UNIT), nan=127).clip(-127, 127)
            codes = units.astype(np.int8).view(np.uint8)
        else:
            offsets = _random_offsets(last(g), target) if last and mode == "rs" else None
            codes = _float_codes(values, target.element, saturates, offsets)
        result = target.joined(codes)
        if g.batch.launch.traps and target.bits == 16:
            # The narrower types saturate.
            made = split(result, SCALARS[target.element].dtype)
            check_elements(
                g.batch, ins.site.opcode, g.ids, made, [values], defined_lanes(g, written)
            )
        write(g, result)

    def undefined(g: Group, *masks: Array) -> Any:
        fields = source.fields(masks[0]) if source else np.stack(masks[::-1], axis=1)
        return target.joined((fields != 0) * (2**target.bits - 1))

    ins.evaluate(run)
    if last is None:
        propagation.by_masks(ins, undefined, *sources)
