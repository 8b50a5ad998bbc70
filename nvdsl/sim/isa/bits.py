"""Logic, shifts and bit fields. NumPy, like PTX, shifts everything out at the full width."""

from __future__ import annotations

from typing import Any

import numpy as np

from nvdsl.sim.checks.propagation import bitwise
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import LANE_BITS, Group
from nvdsl.sim.isa.integer import TYPES
from nvdsl.sim.ptx.scalars import B32, PRED, S32, U32, Array, integer, join, split

BITS = ("b16", "b32", "b64")
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
#: For each value of the selector's low two bits, the bytes that it picks.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _ones(count: Array, dtype: np.dtype[Any]) -> Array:
    return np.asarray(~(~np.zeros(1, dtype) << count.astype(dtype)))


def bit_length(values: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        values = values | values >> shift
    return np.bitwise_count(values).astype(np.int64)


@instruction(*LOGIC)
def _logic(ins: Instruction) -> None:
    type_ = ins.type("pred", *BITS)
    ins.compute(LOGIC[ins.opcode], type_, type_, type_)
    bitwise(ins, 1, 2, mixes=ins.opcode == "xor")


@instruction("not", "cnot")
def _not(ins: Instruction) -> None:
    type_ = ins.type("pred", *BITS)
    ins.compute(np.invert if ins.opcode == "not" else np.logical_not, type_, type_)
    if ins.opcode == "not":
        bitwise(ins, 1)


@instruction("lop3")
def _lookup_logic(ins: Instruction) -> None:
    ins.type("b32")
    combine = LOGIC.get(ins.option("and", "or"))
    ins.expect(6 if combine else 5)
    table, (value, flag) = ins.immediate(4), ins.pair(0)
    sources = [ins.read(index, B32) for index in (1, 2, 3)]
    write, write_flag = ins.write(value, B32), ins.write(flag, PRED)
    other = ins.read(5, PRED) if combine else None

    def run(g: Group) -> None:
        a, b, c = ((~each, each) for each in (read(g) for read in sources))
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if table >> row & 1:
                result = result | a[row >> 2] & b[row >> 1 & 1] & c[row & 1]
        if combine and other:
            write_flag(g, combine(result != 0, other(g)))
        write(g, result)

    ins.evaluate(run)
    if not combine:
        bitwise(ins, 1, 2, 3, mixes=True)


@instruction("shl", "shr")
def _shift(ins: Instruction) -> None:
    type_ = ins.type(*BITS, *TYPES)
    shift = np.left_shift if ins.opcode == "shl" else np.right_shift
    ins.compute(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), type_, type_, U32)
    bitwise(ins, 1)


@instruction("shf")
def _funnel_shift(ins: Instruction) -> None:
    ins.type("b32")
    left, clamps = ins.choice("l", "r") == "l", ins.choice("clamp", "wrap") == "clamp"

    def shift(low: Array, high: Array, amount: Array) -> Any:
        both = high.astype(np.uint64) << 32 | low
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return both << amount >> 32 if left else both >> amount

    ins.compute(shift, B32, B32, B32, U32)
    bitwise(ins, 1, 2)


@instruction("popc")
def _population_count(ins: Instruction) -> None:
    ins.compute(np.bitwise_count, U32, ins.type("b32", "b64"))


@instruction("clz")
def _leading_zeros(ins: Instruction) -> None:
    type_ = ins.type("b32", "b64")
    ins.compute(lambda a: type_.bits - bit_length(a), U32, type_)


@instruction("bfind")
def _find_top_bit(ins: Instruction) -> None:
    as_shift, type_ = ins.flag("shiftamt"), ins.type("u32", "s32", "u64", "s64")

    def find(a: Array) -> Any:
        length = bit_length(np.where(a < 0, ~a, a).view(type_.storage))
        return np.where(length > 0, type_.bits - length, -1) if as_shift else length - 1

    ins.compute(find, U32, type_)


@instruction("fns")
def _find_nth_bit(ins: Instruction) -> None:
    ins.type("b32")

    def find(mask: Array, base: Array, offset: Array) -> Any:
        mask, base, offset = (each[:, None] for each in np.broadcast_arrays(mask, base, offset))
        distance = np.arange(32) - base.astype(np.int64)
        counted = (mask & LANE_BITS != 0) & ((distance == 0) | (distance * np.sign(offset) > 0))
        upward = counted.cumsum(axis=1)
        rank = np.where(offset < 0, upward[:, -1:] - upward + 1, upward)
        found = counted & (rank == np.maximum(np.abs(offset), 1))
        return np.where(found.any(axis=1), found.argmax(axis=1), -1)

    ins.compute(find, B32, B32, U32, S32)


@instruction("brev")
def _reverse(ins: Instruction) -> None:
    type_ = ins.type("b32", "b64")
    ins.compute(lambda a: join(_REVERSED_BYTES[split(a, np.uint8)[:, ::-1]]), type_, type_)
    bitwise(ins, 1)


@instruction("bfe")
def _extract_field(ins: Instruction) -> None:
    type_ = ins.type("u32", "s32", "u64", "s64")

    def extract(a: Array, position: Array, length: Array) -> Any:
        shifted = a >> (position & 255).astype(a.dtype)
        if type_.kind == "unsigned":
            return shifted & _ones(length & 255, a.dtype)
        spare = (type_.bits - np.minimum(length & 255, type_.bits)).astype(a.dtype)
        return shifted << spare >> spare

    ins.compute(extract, type_, type_, U32, U32)
    bitwise(ins, 1)


@instruction("bfi")
def _insert_field(ins: Instruction) -> None:
    type_ = ins.type("b32", "b64")

    def insert(a: Array, b: Array, position: Array, length: Array) -> Any:
        mask = _ones(length & 255, a.dtype) << (position & 255)
        return b & ~mask | a << (position & 255) & mask

    ins.compute(insert, type_, type_, type_, U32, U32)
    bitwise(ins, 1, 2)


@instruction("bmsk")
def _bit_mask(ins: Instruction) -> None:
    ins.type("b32")
    keep = np.uint32(31 if ins.choice("clamp", "wrap") == "wrap" else 2**32 - 1)
    ins.compute(lambda start, width: _ones(width & keep, B32.dtype) << (start & keep), *[B32] * 3)


@instruction("szext")
def _extend(ins: Instruction) -> None:
    clamps, type_ = ins.choice("clamp", "wrap") == "clamp", ins.type("u32", "s32")

    def extend(a: Array, width: Array) -> Any:
        spare = (32 - (np.minimum(width, 32) if clamps else width & 31)).astype(a.dtype)
        return a << spare >> spare

    ins.compute(extend, type_, type_, U32)
    bitwise(ins, 1)


@instruction("prmt")
def _permute_bytes(ins: Instruction) -> None:
    ins.type("b32")
    presets = np.array(_PERMUTATIONS.get(ins.option(*_PERMUTATIONS), ()), np.uint32)
    signed_byte = integer(8, signed=True).dtype

    def permute(a: Array, b: Array, selector: Array) -> Any:
        selector = presets[selector & 3] if len(presets) else selector
        both, result = b.astype(np.uint64) << 32 | a, np.zeros(1, np.uint32)
        for index in range(4):
            choice = selector >> 4 * index
            byte = (both >> (choice & 7) * 8).astype(signed_byte)
            if (choice & 8).any():
                byte = np.where(choice & 8, byte >> 7, byte)
            result = result | byte.view(np.uint8).astype(np.uint32) << 8 * index
        return result

    ins.compute(permute, B32, B32, B32, B32)
    bitwise(ins, 1, 2)
