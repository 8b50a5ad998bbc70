"""How Python objects that hold run-time values cross the edge of a branch or loop.

A treedef flattens an object to MLIR values, and unflattens it from them. Where two paths meet,
`join` gives a treedef that fits both, as type inference would.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, emit
from nvdsl.ir.trace import current
from nvdsl.language.core import affine, kinds, types, values
from nvdsl.language.core.arithmetic import for_variable
from nvdsl.language.core.conversion import joined_dtype
from nvdsl.language.core.pytrees import Node, PytreeNode, flatten_node, is_node, same
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value

_MAX_DEPTH = 32


class Mismatch(Exception):
    """Two paths hold things that no one run-time value can stand for."""


class TreeDef:
    def mlir_types(self) -> list[Any]:
        return []

    def flatten(self, source: Any) -> list[Any]:
        """The MLIR values for an object, given as the treedef that `treedef_of` made of it."""
        return []

    def unflatten(self, mlir: Iterator[Any]) -> Any:
        raise NotImplementedError

    def storages(self) -> list[Any]:
        """The storage of each buffer among the leaves."""
        return []

    def loop_carried(self, in_node: bool = False) -> TreeDef:
        """The first guess for a variable that a loop assigns: its numbers become dynamic."""
        return self

    def live_out(self, older: Container[int]) -> TreeDef:
        """The treedef for an object that only one path defines. `older` has the ids from before."""
        return self

    def join(self, other: Any) -> TreeDef:
        """The treedef that fits both this and another of the same class."""
        raise Mismatch


@dataclass(frozen=True, eq=False)
class Static(TreeDef):
    """A leaf that is the same object on every path, so it needs no MLIR value."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and same(self.value, other.value)

    def unflatten(self, mlir: Iterator[Any]) -> Any:
        return self.value

    def dynamic(self) -> TreeDef:
        """The treedef that holds this leaf in MLIR values."""
        value = self.value
        if hasattr(value, "_treedef"):
            return value._treedef()
        if values.is_literal(value):
            dtype = types.literal_dtype(value)
            if dtype.is_integer and not types.fits(value, dtype):
                raise Mismatch
            multiple = values.multiple_of(value) if dtype.is_integer else 1
            return NumberDef(dtype, None, dtype.is_float, multiple)
        if not values.is_number(value):
            raise Mismatch
        dtype = types.as_dtype(value.dtype)
        layout, weak = (value._layout, value._weak) if isinstance(value, Value) else (None, False)
        multiple = values.multiple_of(value) if dtype.is_integer and not layout else 1
        return NumberDef(dtype, layout, weak, multiple)

    def live_out(self, older: Container[int]) -> TreeDef:
        scope = getattr(self.value, "_scope", None)
        can_cross = isinstance(self.value, Value) or hasattr(self.value, "_treedef")
        return self.dynamic() if can_cross and scope and scope.trace is None else self

    def loop_carried(self, in_node: bool = False) -> TreeDef:
        # A view's offset rarely changes in a loop, and what is known of it allows wide accesses.
        if in_node and isinstance(self.value, int):
            return self
        try:
            treedef = self.dynamic()
        except Mismatch:
            return self
        if isinstance(treedef, NumberDef) and not in_node:
            return dataclasses.replace(treedef, multiple=1)
        return treedef


@dataclass(frozen=True)
class NumberDef(TreeDef):
    """A scalar, a vector or a fragment."""

    dtype: DType
    layout: Any
    weak: bool
    multiple: int

    @property
    def _pairs(self) -> int:
        """LLVM splits a vector of halves into single ones unless its length is a power of two."""
        length = self.layout.length if self.layout and current().target else 1
        is_split = self.dtype.bits == 16 and length % 2 == 0 and length & length - 1
        return length // 2 if is_split else 0

    def mlir_types(self) -> list[Any]:
        if self._pairs:
            return [values.mlir_type(types.u32, values.VectorLayout(self._pairs))]
        return [values.mlir_type(self.dtype, self.layout)]

    def flatten(self, source: Static) -> list[Any]:
        if not isinstance(source.value, Value):
            return self._flatten(source.value)
        with source.value._entering_merge():
            return self._flatten(source.value)

    def _flatten(self, number: Any) -> list[Any]:
        value = values.broadcast(for_variable(number, self.dtype, self.weak), self.layout)
        if not self._pairs:
            return [values.raw(value)]
        words = emit("llvm.bitcast", [values.raw(value)], *self.mlir_types())
        # Empty inline PTX makes the words opaque, or LLVM would split them into halves again.
        return assembly("", "=r,0", [words], [words.type], pure=True)

    def unflatten(self, mlir: Iterator[Any]) -> Any:
        carried, expr = next(mlir), affine.opaque(self.multiple)
        if self._pairs:
            carried = emit("llvm.bitcast", [carried], values.mlir_type(self.dtype, self.layout))
        value = values.wrap(carried, self.dtype, self.layout, weak=self.weak, expr=expr)
        value._note_merged()
        return value

    def join(self, other: NumberDef) -> TreeDef:
        layout = self.layout or other.layout
        try:
            if self.layout and other.layout and self.layout != other.layout:
                layout = self.layout.broadcast_with(other.layout)
            dtype, weak = joined_dtype((self.dtype, self.weak), (other.dtype, other.weak))
        except CompileError:
            raise Mismatch from None
        multiple = math.gcd(self.multiple, other.multiple) if dtype.is_integer else 1
        return NumberDef(dtype, layout, weak, 1 if layout else multiple)


@dataclass(frozen=True)
class NodeDef(TreeDef):
    """A tuple, list, dict, plain object or `PytreeNode`, and its children's treedefs."""

    node: Node
    children: tuple[TreeDef, ...]
    example: Any = dataclasses.field(compare=False)
    #: Whether every path holds `example` itself, which then keeps its identity. If it is mutable,
    #: its elements cross as slots of their own.
    keeps_identity: bool = True

    @property
    def is_mutable(self) -> bool:
        if issubclass(self.node.kind, PytreeNode):
            return self.node.kind._is_mutable
        is_frozen = getattr(getattr(self.node.kind, "__dataclass_params__", None), "frozen", False)
        return kinds.compares_by_identity(self.example) or not (
            is_frozen or issubclass(self.node.kind, tuple)
        )

    def _with(self, children: tuple[TreeDef, ...], keeps_identity: bool = True) -> NodeDef:
        kept = keeps_identity and self.keeps_identity and children == self.children
        return NodeDef(self.node, children, self.example, kept)

    def mlir_types(self) -> list[Any]:
        children = () if self.keeps_identity else self.children
        return [mlir_type for child in children for mlir_type in child.mlir_types()]

    def storages(self) -> list[Any]:
        children = () if self.keeps_identity else self.children
        return [storage for child in children for storage in child.storages()]

    def flatten(self, source: NodeDef) -> list[Any]:
        pairs = () if self.keeps_identity else zip(self.children, source.children, strict=True)
        return [mlir for child, part in pairs for mlir in child.flatten(part)]

    def unflatten(self, mlir: Iterator[Any]) -> Any:
        if self.keeps_identity:
            return self.example
        return self.node.unflatten([child.unflatten(mlir) for child in self.children])

    def loop_carried(self, in_node: bool = False) -> TreeDef:
        if self.is_mutable:
            return self
        in_node = in_node or issubclass(self.node.kind, PytreeNode)
        return self._with(tuple(child.loop_carried(in_node) for child in self.children))

    def live_out(self, older: Container[int]) -> TreeDef:
        if self.is_mutable and id(self.example) in older:
            return self
        return self._with(tuple(child.live_out(older) for child in self.children))

    def join(self, other: NodeDef) -> TreeDef:
        is_same = self.example is other.example
        if is_same and self.keeps_identity and self.is_mutable:
            return self
        if (self.node, len(self.children)) != (other.node, len(other.children)):
            raise Mismatch
        return self._with(tuple(map(join, self.children, other.children)), is_same)


def treedef_of(value: Any, depth: int = 0, seen: dict[int, TreeDef] | None = None) -> TreeDef:
    if depth >= _MAX_DEPTH or not is_node(value):
        return Static(value)
    seen = {} if seen is None else seen
    if id(value) not in seen:
        # An object that holds itself does so as it is.
        seen[id(value)] = Static(value)
        node, children = flatten_node(value)
        children = tuple(treedef_of(child, depth + 1, seen) for child in children)
        seen[id(value)] = NodeDef(node, children, value)
    return seen[id(value)]


def join(left: TreeDef, right: TreeDef) -> TreeDef:
    if isinstance(left, Static) and left == right:
        return left
    a, b = (side.dynamic() if isinstance(side, Static) else side for side in (left, right))
    if isinstance(a, NumberDef) and isinstance(b, NumberDef):
        a, b = _literal_beside(left, a, b), _literal_beside(right, b, a)
    if type(a) is not type(b):
        raise Mismatch
    return a.join(b)


def _literal_beside(original: TreeDef, own: NumberDef, other: NumberDef) -> NumberDef:
    """A non-negative literal joins with u64, although its default type, i64, does not."""
    if isinstance(original, Static) and values.is_literal(original.value):
        is_count = own.dtype is types.i64 and original.value >= 0
        if other.dtype is types.u64 and is_count:
            return NumberDef(other.dtype, None, False, own.multiple)
    return own
