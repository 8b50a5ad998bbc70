"""Lowers `nvgpu.warpgroup.mma` and its store.

The stock lowering steps through the tiles rightly only for 16-bit inputs, K = 64 and a transposed
B. Its store is right only in the first warpgroup, and reads sums that are still in flight.

A tile lies as TMA writes it with the 128-byte swizzle: in columns of swizzle atoms, each 128 bytes
wide. The stock `generate.descriptor` puts the bytes from one such column to the next in the LBO.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from nvdsl.compiler.passes.lanes import as_index, i32, thread_index
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    arith,
    assembly,
    before,
    cast,
    create,
    named_type,
    nvvm,
    pack_struct,
    struct_type,
    unpack_struct,
)
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.memrefs import SHARED, address_space
from nvdsl.ir.rewriting import attribute, defining_op, find_ops, replace
from nvdsl.ir.tensor_cores import Wgmma, elements

PREFIX = "nvgpu.warpgroup."
_DESCRIBE, _INIT = f"{PREFIX}generate.descriptor", f"{PREFIX}mma.init.accumulator"
_MMA, _STORE = f"{PREFIX}mma", f"{PREFIX}mma.store"
_SHAPED = re.compile(r"(?:memref|vector)<((?:[\d?]+x)*)(\w+)")
#: By MLIR's name, PTX's name and the size in bytes.
_INPUTS = {
    "f16": ("f16", 2),
    "bf16": ("bf16", 2),
    "tf32": ("tf32", 4),
    "f8E4M3FN": ("e4m3", 1),
    "f8E5M2": ("e5m2", 1),
}
_M, _K_BYTES, _SWIZZLE_BYTES = 64, 32, 128
# PTX manual, "Matrix Descriptor Format": addresses and offsets count in units of 16 bytes.
_UNIT, _LBO_SHIFT, _FIELD = 16, 16, 0x3FFF


class _Shaped(NamedTuple):
    """The memref or vector inside one of `nvgpu`'s types, for which the bindings have no class."""

    shape: tuple[int, ...]
    element: str

    @classmethod
    def of(cls, value: Any) -> _Shaped:
        ((sizes, element), *_) = _SHAPED.findall(str(value.type))
        return cls(tuple(int(size.replace("?", "0")) for size in sizes.split("x")[:-1]), element)


def lower_warpgroup_ops(module: Any) -> None:
    descriptions = find_ops(module, _DESCRIBE)
    for op in descriptions:
        if address_space(tile := op.operands[0].type) != SHARED:
            cause = f"'{op.name}' has {tile}, and wgmma reads only shared memory"
            raise error_at(op, cause, "Load the tile with nvgpu.tma.async.load.")
    for op in find_ops(module, _INIT, _MMA, _STORE):
        sums = _Shaped.of(op.operands[0] if op.name == _STORE else op.result)
        if sums.element != "f32" or len(sums.shape) != 2 or sums.shape[0] % _M or sums.shape[1] % 8:
            raise error_at(
                op,
                f"'{op.name}' has sums of {'x'.join(map(str, sums.shape))}x{sums.element}",
                f"Sum in f32, in a multiple of {_M} rows and of 8 columns.",
            )
        with before(op):
            if op.name == _MMA:
                replace(op, _multiply(op, descriptions))
            elif op.name == _STORE:
                _store(op)


def _unpack(accumulator: Any) -> list[Any]:
    """A vector for each 64 rows. The stock conversion makes the type a struct of structs."""
    rows, columns = _Shaped.of(accumulator).shape
    f32 = named_type("f32")
    parts = [struct_type([f32] * (columns // 2))] * (rows // _M)
    whole = cast(accumulator, struct_type(parts))
    vector = ir.VectorType.get([columns // 2], f32)
    return [cast(part, vector) for part in unpack_struct(whole, parts)]


def _tied(sums: list[Any]) -> list[Any]:
    """Keeps LLVM from moving the sums across a fence or a wait, which name no registers."""
    return [assembly("", "=f,0", [each], [each.type])[0] for each in sums]


class _Operand:
    """A tile of (M or N) by K, and the descriptor of each instruction's part of it."""

    def __init__(self, descriptor: Any, mn: int, k: int, itemsize: int, k_major: bool) -> None:
        self._itemsize, self._k_major = itemsize, k_major
        self.rows, columns = (mn, k) if k_major else (k, mn)
        self.is_one_box_wide = columns * itemsize <= _SWIZZLE_BYTES
        self._first = cast(descriptor, named_type("i64"))

    def descriptor(self, mn: int, k: int) -> Any:
        row, column = (mn, k) if self._k_major else (k, mn)
        atoms, byte = divmod(column * self._itemsize, _SWIZZLE_BYTES)
        shift, field, count, within = (
            arith.constant(self._first.type, number)
            for number in (_LBO_SHIFT, _FIELD, atoms, (row * _SWIZZLE_BYTES + byte) // _UNIT)
        )
        lbo = arith.andi(arith.shrui(self._first, shift), field)
        return arith.addi(self._first, arith.addi(arith.muli(lbo, count), within))


def _check_boxes(op: Any, descriptor: Any, rows: int, descriptions: list[Any]) -> None:
    """Boxes that lie both beside and below each other could be in either order."""
    if (source := defining_op(descriptor)) in descriptions:
        descriptions = [source]
    for description in descriptions:
        box = _Shaped.of(description.operands[1]).shape
        if description.result.type == descriptor.type and (len(box) != 2 or box[0] < rows):
            raise error_at(
                op,
                f"'{op.name}' reads a tile of {rows} stored rows that is wider than its tensor "
                f"map's box, and the box is {'x'.join(map(str, box))}",
                f"Use a box of two axes with all {rows} rows, or multiply one box at a time.",
            )


def _multiply(op: Any, descriptions: list[Any]) -> Any:
    left, right, accumulator = op.operands
    ((m, k), input_a), ((_, n), input_b) = _Shaped.of(left), _Shaped.of(right)
    if input_a not in _INPUTS:
        raise error_at(op, f"'{op.name}' cannot multiply {input_a}", f"Use {', '.join(_INPUTS)}.")
    (type_a, itemsize), (type_b, _) = _INPUTS[input_a], _INPUTS[input_b]
    step = _K_BYTES // itemsize
    if k % step or not k:
        cause = f"'{op.name}' has a K of {k or '?'}"
        raise error_at(op, cause, f"With {input_a}, use a constant multiple of {step}.")
    k_major = "transposeA" not in op.attributes, "transposeB" not in op.attributes
    if itemsize != 2 and not all(k_major):
        cause = f"'{op.name}' cannot transpose {input_a}, since wgmma does so only with 16 bits"
        raise error_at(op, cause, "Store A as M x K and B as N x K, and remove the attribute.")
    pending = 1 if (given := attribute(op, "waitGroup")) is None else given.value
    if pending < 0:
        raise error_at(op, f"'{op.name}' has a waitGroup of {pending}", "Give 0 or more.")
    a, b = _Operand(left, m, k, itemsize, k_major[0]), _Operand(right, n, k, itemsize, k_major[1])
    for descriptor, operand in (left, a), (right, b):
        if not operand.is_one_box_wide:
            _check_boxes(op, descriptor, operand.rows, descriptions)

    wgmma = Wgmma((_M, n, step), "f32", type_a, type_b, *k_major)
    sums = _tied(_unpack(accumulator))
    nvvm.wgmma_fence_aligned()
    for part, row in enumerate(range(0, m, _M)):
        sources = [(a.descriptor(row, at), b.descriptor(0, at)) for at in range(0, k, step)]
        sums[part] = wgmma.as_inline_ptx(sums[part], sources, scale_d=True)
    nvvm.wgmma_commit_group_sync_aligned()
    nvvm.wgmma_wait_group_sync_aligned(pending)
    return cast(pack_struct([pack_struct(elements(each)) for each in sums]), op.result.type)


def _store(op: Any) -> None:
    """PTX manual, "Register Fragments" of wgmma: a quad has 8 columns of two rows, 8 apart."""
    accumulator, array = op.operands
    if array.type.rank != 2 or array.type.element_type != named_type("f32"):
        raise error_at(op, f"'{op.name}' cannot store to {array.type}", "Use a 2-D memref of f32.")
    nvvm.wgmma_wait_group_sync_aligned(0)
    thread = thread_index()

    def bits(first: int, count: int, step: int) -> Any:
        return arith.muli(arith.andi(arith.shrui(thread, i32(first)), i32(2**count - 1)), i32(step))

    row, column = as_index(arith.addi(bits(5, 2, 16), bits(2, 3, 1))), as_index(bits(0, 2, 2))
    for part, sums in enumerate(_tied(_unpack(accumulator))):
        for number, value in enumerate(elements(sums)):
            steps = part * _M + number // 2 % 2 * 8, number // 4 * 8 + number % 2
            indices = [
                arith.addi(start, arith.constant(start.type, step))
                for start, step in zip((row, column), steps, strict=True)
            ]
            create("memref.store", [value, array, *indices])
    op.erase()
