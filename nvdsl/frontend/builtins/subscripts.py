"""`maps[i]`: a run-time index into a tuple or a list of tensor maps, tensors or barriers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import arith
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.core.treedefs import Mismatch, join, treedef_of
from nvdsl.language.core.values import Scalar, raw
from nvdsl.language.memory.indexing import Axis, select


def indexable(value: Any) -> Any:
    """What stands before the brackets of a subscript that is read."""
    return _Items(value) if type(value) in (tuple, list) else value


class _Items:
    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        items = self._items
        if isinstance(index, Scalar) and items and all(map(_is_handle, items)):
            return _chosen(items, select(index, Axis(len(items), len(items), 0, "")).start)
        return items[index]


def _is_handle(item: Any) -> bool:
    """Whether a copy of it means the same as the object itself."""
    if isinstance(item, tuple):
        return all(map(_is_handle, item))
    return isinstance(item, PytreeNode) and not item._is_mutable


def _chosen(items: Sequence[Any], index: Scalar) -> Any:
    treedefs = list(map(treedef_of, items))
    joined = treedefs[0]
    for item, treedef in zip(items, treedefs, strict=True):
        try:
            joined = join(joined, treedef)
        except Mismatch:
            raise CompileError(
                f"this chooses at run time between {sketch(items[0])} and {sketch(item)}",
                "Make the items alike, or loop over them with nv.unroll.",
            ) from None
    leaves = joined.flatten(treedefs[0])
    for position, treedef in enumerate(treedefs[1:], 1):
        is_chosen = raw(index == position)
        pairs = zip(joined.flatten(treedef), leaves, strict=True)
        leaves = [arith.select(is_chosen, new, old) for new, old in pairs]
    return joined.unflatten(iter(leaves))
