"""Carries the sums of mma.sync through loops and branches as single registers.

From sm_100 on, LLVM splits a vector of 32-bit elements into 64-bit pairs. mma.sync takes aligned
groups of four registers, and ptxas then copies every sum between the two in each iteration.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, create, unroll_annotation
from nvdsl.ir.rewriting import attribute, find_ops, replace
from nvdsl.ir.tensor_cores import elements, from_elements

OPS = ("nvgpu.mma.sync", "nvvm.mma.sync", "llvm.inline_asm")


def spread_carried_sums(module: Any) -> None:
    if not any(map(_is_mma_sync, find_ops(module, *OPS))):
        return
    for op in find_ops(module, "scf.for", "scf.while", "scf.if"):
        # A loop that is unrolled leaves nothing to carry, and indexes its vector by the counter.
        is_unrolled = str(attribute(op, "loop_annotation")) == str(unroll_annotation(None))
        if not is_unrolled and any(_is_spread(v.type) for v in (*op.operands, *op.results)):
            _spread(op)


def _is_mma_sync(op: Any) -> bool:
    return op.name != "llvm.inline_asm" or "mma.sync" in op.attributes["asm_string"].value


def _is_spread(kind: Any) -> bool:
    is_vector = isinstance(kind, ir.VectorType) and kind.rank == 1
    return is_vector and str(kind.element_type) in ("f32", "i32")


def _scalar_types(values: Iterable[Any]) -> list[Any]:
    kinds = (value.type for value in values if _is_spread(value.type))
    return [kind.element_type for kind in kinds for _ in range(kind.shape[0])]


def _spread(op: Any) -> None:
    """In every list of values, the vectors' elements go after all the others."""
    regions = [list(region.blocks) for region in op.regions]
    for block in (block for blocks in regions for block in blocks):
        old, end = list(block.arguments), block.operations[-1].operation
        scalars = [block.add_argument(kind, op.location) for kind in _scalar_types(old)]
        with at(ir.InsertionPoint.at_block_begin(block), op.location):
            kept = [each for each in old if not _is_spread(each.type)]
            gathered = _gathered(old, [*kept, *scalars])
        for position in reversed(range(len(old))):
            if _is_spread(old[position].type):
                old[position].replace_all_uses_with(gathered[position])
                block.erase_argument(position)
        _remade(end)
        end.erase()
    new = _remade(op)
    for blocks, region in zip(regions, new.regions, strict=True):
        for block in blocks:
            block.append_to(region)
    with before(op):
        replace(op, *_gathered(list(op.results), list(new.results)))


def _remade(op: Any) -> Any:
    """A copy with empty regions, and with scalars in the place of vectors."""
    with before(op):
        operands = [each for each in op.operands if not _is_spread(each.type)]
        operands += [x for each in op.operands if _is_spread(each.type) for x in elements(each)]
        results = [each.type for each in op.results if not _is_spread(each.type)]
        attributes = {name: op.attributes[name] for name in op.attributes}
        results += _scalar_types(op.results)
        return create(op.name, operands, results, len(op.regions), **attributes)


def _gathered(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """For each of the old values, the new one, or a vector of the new ones."""
    count = sum(not _is_spread(each.type) for each in old)
    kept, scalars = iter(new[:count]), iter(new[count:])
    return [
        from_elements([next(scalars) for _ in range(each.type.shape[0])])
        if _is_spread(each.type)
        else next(kept)
        for each in old
    ]
