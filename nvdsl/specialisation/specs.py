"""What a trace knows of each argument. Calls whose arguments have equal specs share one trace."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nvdsl.errors import ArgumentError
from nvdsl.frontend.captured_state.walk import Argument
from nvdsl.ir.bindings import ir
from nvdsl.language.core import types
from nvdsl.language.core.pytrees import Node, named_children
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.printing.printf import has_run_time_part
from nvdsl.runtime import abi
from nvdsl.runtime.arrays import view_of
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import BoxLayout, MappedArray


class ArraySpec(NamedTuple):
    dtype: np.dtype[Any]
    rank: int
    unit_stride: bool
    #: Whether the first element lies on 16 bytes, and whether every outer stride keeps that.
    aligned: bool
    rows_aligned: bool
    #: Whether another argument may cover some of the same bytes.
    overlaps: bool
    #: Whether its last side is 1 and its elements lie apart. Only a reshape is traced otherwise.
    is_column: bool = False

    @property
    def element(self) -> types.DType:
        return types.as_dtype(self.dtype)

    @property
    def alignment(self) -> int:
        return VECTOR_BYTES if self.aligned else self.dtype.itemsize

    @property
    def fields(self) -> abi.Fields:
        """The kernel's parameters for it."""
        return abi.memref(self.rank)

    @property
    def host_fields(self) -> abi.Fields:
        """A traced host program's parameters for it."""
        return abi.in_span(self.rank, self.unit_stride, is_mapped=False)

    @property
    def array(self) -> ArraySpec:
        return self

    def stride_multiples(self) -> list[int | None]:
        """What each stride is a multiple of; None for the one that is known to be 1."""
        outer = VECTOR_BYTES // self.dtype.itemsize if self.rows_aligned else 1
        return [*[outer] * (self.rank - 1), None if self.unit_stride else 1][: self.rank]

    def memref_type(self) -> Any:
        dynamic = ir.ShapedType.get_dynamic_size()
        strides = [1 if multiple is None else dynamic for multiple in self.stride_multiples()]
        layout = ir.StridedLayoutAttr.get(0, strides) if dynamic in strides else None
        element = types.register_type(types.storage_dtype(self.element))
        return ir.MemRefType.get([dynamic] * self.rank, element, layout)


class MapSpec(NamedTuple):
    layout: BoxLayout
    array: ArraySpec

    @property
    def fields(self) -> abi.Fields:
        return abi.tensor_map(self.array.rank)

    @property
    def host_fields(self) -> abi.Fields:
        return abi.in_span(self.array.rank, self.array.unit_stride, is_mapped=True)


class NumberSpec(NamedTuple):
    dtype: types.DType
    #: A Python float, which takes the type of the float that it meets.
    weak: bool = False

    @property
    def fields(self) -> abi.Fields:
        return abi.number(self.dtype._numpy)


Spec = ArraySpec | MapSpec | NumberSpec


class Constant:
    """An argument that is part of the trace."""

    __slots__ = ("_key", "name", "value")

    def __init__(self, value: Any, name: str) -> None:
        # What NumPy makes of Python's integers, as in np.prod(shape), goes back to being one.
        self.value = int(value) if isinstance(value, np.int64) else value
        self._key, self.name = _key(self.value, name), name

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


class _Identity:
    """Keeps its object alive, so that no other can come to have the same id."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value


def _key(value: Any, name: str) -> Any:
    """1, 1.0 and True differ, as do 0.0 and -0.0, also inside a container."""
    kind = type(value)
    if kind in (int, bool, str, type(None)) or isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, float | complex | np.generic | slice | range):
        return kind, repr(value)
    if isinstance(value, tuple | list | frozenset | set | dict) and (
        getattr(value, "__dict__", None) or getattr(value, "default_factory", None)
    ):
        return _Identity(value)
    if isinstance(value, tuple | list | frozenset | set):
        return kind, tuple(_key(item, name) for item in value)
    if isinstance(value, dict):
        return kind, _key(list(value.items()), name)
    if has_run_time_part(value):
        raise ArgumentError(
            f"{name} must be known at compile time, and is a run-time value",
            "Mark the host program's own parameter nv.Const too.",
        )
    if isinstance(value, Tensor | MappedArray) or view_of(value, name):
        raise ArgumentError(
            f"{name} is fixed at compile time, and so cannot hold an array",
            "Pass the array as a plain argument, or its values as a tuple.",
        )
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, _key(named_children(value), name)
    return _Identity(value)


class Group(NamedTuple):
    """A tuple, dict or dataclass of arguments. A member is None where it is a run-time one."""

    node: Node
    members: tuple[Any, ...]


def rebuild(structure: Iterable[Any], run_time: Iterator[Any]) -> list[Any]:
    """The arguments as the traced function receives them."""
    return [_rebuilt(part, run_time) for part in structure]


def _rebuilt(part: Any, run_time: Iterator[Any]) -> Any:
    if part is None:
        return next(run_time)
    if isinstance(part, Constant):
        # What the trace does to a list must not change the key that it is kept under.
        return copy.copy(part.value) if type(part.value) in (list, dict, set) else part.value
    return part.node.unflatten(rebuild(part.members, run_time))


def compile_time_objects(structure: Iterable[Any], is_member: bool = False) -> Iterator[Argument]:
    """The constants and classes among the arguments, whose code and attributes a trace may use."""
    for position, part in enumerate(structure):
        if isinstance(part, Constant):
            yield Argument(part.value, None if is_member else position)
        elif part is not None:
            yield Argument(part.node.kind, is_class=True)
            yield from compile_time_objects(part.members, is_member=True)
