"""Run-time checks that data fits a sparse encoding. The sparse compiler takes that for granted."""

from __future__ import annotations

import re
from contextlib import ExitStack
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, before, emit, for_range, only_if
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops, find_ops
from nvdsl.runner.expansions import after
from nvdsl.runner.tensors.checks import compare, require
from nvdsl.runner.tensors.types import (
    block_sides,
    converted,
    dense,
    index,
    is_sparse,
    levels,
    read_index,
    size_of,
)

#: Marks the casts that are the file's own.
_MAY_WRAP = "nvdsl.may_wrap"
_STORES_VALUES = (
    *("arith.constant", "linalg.", "sparse_tensor.assemble", "sparse_tensor.concatenate"),
    *("sparse_tensor.convert", "sparse_tensor.load"),
)


def check_encodings(module: Any) -> None:
    for op in all_ops(module):
        if op.name.startswith(_STORES_VALUES):
            for result in filter(lambda value: is_sparse(value.type), op.results):
                with after(op):
                    _check_explicit_value(result)
    for op in find_ops(module, "sparse_tensor.convert", "sparse_tensor.assemble"):
        with before(op):
            _check_blocks(op)
            if op.name == "sparse_tensor.assemble":
                _check_levels(op)
            elif group := re.search(
                r"d(\d+) mod \d+ : structured\[(\d+), (\d+)", str(op.result.type)
            ):
                source = op.operands[0]
                _check_groups(converted(source, dense(source.type)), *map(int, group.groups()))


def _check_explicit_value(tensor: Any) -> None:
    """The sparse compiler reads an encoding's `explicitVal` in the place of each stored value."""
    element = tensor.type.element_type
    if not (promise := re.search(r"explicitVal = (\S+) : ", str(tensor.type.encoding))):
        return
    expected = arith.constant(element, ir.Attribute.parse(f"{promise[1]} : {element}"))
    values = emit("sparse_tensor.values", [tensor], ir.Type.parse(f"memref<?x{element}>"))
    with for_range(index(0), size_of(values, 0), index(1)) as at:
        value = emit("memref.load", [values, at], element)
        require(
            arith.cmpf(arith.CmpFPredicate.OEQ, value, expected)
            if isinstance(element, ir.FloatType)
            else compare(value, "eq", expected),
            "a stored value is not the encoding's explicitVal",
        )


def _check_blocks(op: Any) -> None:
    """MLIR rounds the count of blocks down, and then writes past them."""
    shaped = op.operands[0] if op.name == "sparse_tensor.convert" else op.result
    for axis, side in block_sides(op.result.type).items():
        message = f"axis {axis} of a block-sparse tensor must be a multiple of {side}"
        if shaped.type.is_dynamic_dim(axis):
            require(
                compare(arith.remui(size_of(shaped, axis), index(side)), "eq", index(0)), message
            )
        elif shaped.type.shape[axis] % side:
            raise error_at(op, f"{message}, and is {shaped.type.shape[axis]}")


def _check_groups(tensor: Any, axis: int, count: int, side: int) -> None:
    """MLIR stores a structured tensor's nonzeros one after another, whatever their group."""
    element = tensor.type.element_type
    with ExitStack() as loops:
        steps = [side if each == axis else 1 for each in range(tensor.type.rank)]
        start = [
            loops.enter_context(for_range(index(0), size_of(tensor, each), index(step)))
            for each, step in enumerate(steps)
        ]
        found = index(0)
        for offset in range(side):
            at = [*start[:axis], arith.addi(start[axis], index(offset)), *start[axis + 1 :]]
            value = emit("tensor.extract", [tensor, *at], element)
            if isinstance(element, ir.FloatType):
                is_stored = arith.cmpf(arith.CmpFPredicate.UNE, value, arith.constant(element, 0.0))
            else:
                is_stored = compare(value, "ne", arith.constant(element, 0))
            found = arith.addi(found, arith.index_castui(found.type, is_stored))
        message = f"a structured tensor must have exactly {count} nonzeros in each group of {side}"
        require(compare(found, "eq", index(count)), message)


def _level_size(kind: Any, expression: str) -> int:
    axis, *block = expression.split()
    size: int = kind.shape[int(axis[1:])]
    if not block:
        return size
    return size // int(block[1]) if block[0] == "floordiv" else int(block[1])


def _check_levels(assemble: Any) -> None:
    """For dense and compressed levels, and COO with its coordinates in one array."""
    kind, (*arrays, values) = assemble.result.type, assemble.operands
    formats = [name for _, name in levels(kind)]
    sizes = [_level_size(kind, expression) for expression, _ in levels(kind)]
    if any("soa" in name or not name.startswith(("dense", "compr", "single")) for name in formats):
        return
    count = index(1)
    for level, name in enumerate(formats):
        if name == "dense":
            count = arith.muli(count, index(sizes[level]))
        elif name.startswith("compressed"):
            positions, coordinates, *arrays = arrays
            own = slice(
                level, level + (coordinates.type.shape[1] if coordinates.type.rank > 1 else 1)
            )
            count = _check_level(level, positions, coordinates, count, sizes[own], formats[own])
    require(compare(count, "ule", size_of(values, 0)), "there are fewer values than entries")


def _check_level(
    level: int, positions: Any, coordinates: Any, rows: Any, sizes: list[int], formats: list[str]
) -> Any:
    """Returns the count of entries."""

    def entry(at: Any) -> list[Any]:
        if coordinates.type.rank == 1:
            return [read_index(coordinates, at)]
        return [read_index(coordinates, at, index(column)) for column in range(len(sizes))]

    one = index(1)
    require(compare(rows, "ult", size_of(positions, 0)), f"level {level} has too few positions")
    with for_range(index(0), rows, one) as row:
        start, stop = read_index(positions, row), read_index(positions, arith.addi(row, one))
        require(compare(start, "ule", stop), f"the positions of level {level} decrease")
        is_inside = compare(stop, "ule", size_of(coordinates, 0))
        require(is_inside, f"a position of level {level} is past its coordinates")
        with for_range(start, stop, one) as at:
            for number, (value, size) in enumerate(
                zip(this := entry(at), sizes, strict=True), level
            ):
                message = f"a coordinate of level {number} is not below its size, {size}"
                require(compare(value, "ult", index(size)), message)
            if not any("nonordered" in name for name in formats):
                with only_if(compare(at, "ugt", start)):
                    _check_order(
                        level, entry(arith.subi(at, one)), this, "nonunique" in formats[-1]
                    )
    return read_index(positions, rows)


def _check_order(level: int, earlier: list[Any], later: list[Any], may_repeat: bool) -> None:
    *pairs, (left, right) = zip(earlier, later, strict=True)
    ascends = compare(left, "ule" if may_repeat else "ult", right)
    for left, right in reversed(pairs):
        ascends = arith.select(compare(left, "eq", right), ascends, compare(left, "ult", right))
    require(
        ascends,
        f"the coordinates of level {level} are unsorted or repeated, and its format is not "
        "nonordered or nonunique",
    )


def mark_casts(module: Any) -> None:
    for op in find_ops(module, "arith.index_cast"):
        op.attributes[_MAY_WRAP] = ir.UnitAttr.get()


def check_widths(module: Any) -> None:
    """Checks that each position and coordinate fits, where the sparse compiler narrows one."""
    for op in find_ops(module, "arith.index_cast"):
        kind = op.result.type
        if _MAY_WRAP in op.attributes:
            del op.attributes[_MAY_WRAP]
        elif isinstance(kind, ir.IntegerType) and kind.width < 64:
            with before(op):
                require(
                    compare(op.operands[0], "ult", index(1 << kind.width)),
                    f"a position or a coordinate needs more than the encoding's {kind.width} bits",
                )
