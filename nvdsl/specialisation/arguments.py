"""Sorting a call's arguments into what is compiled in and what is passed at run time."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nvdsl.arch import Architecture
from nvdsl.errors import ArgumentError
from nvdsl.frontend.signatures import signature_of
from nvdsl.ir.trace import tracing
from nvdsl.language.copy.tma import TensorMap
from nvdsl.language.core import types
from nvdsl.language.core.pytrees import flatten_node, named_children
from nvdsl.language.core.values import Scalar, describe, is_literal, is_number, multiple_of
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.allocation import Tile
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.memory.views import COLUMN
from nvdsl.runtime.arrays import view_of
from nvdsl.runtime.spans import VECTOR_BYTES, Span, overlap_groups
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.annotations import COMPILE_TIME, parse_annotation, parse_field_annotations
from nvdsl.specialisation.specs import ArraySpec, Constant, Group, MapSpec, NumberSpec

_PYTHON_NUMBERS = {
    bool: NumberSpec(types.bool_),
    int: NumberSpec(types.i64),
    float: NumberSpec(types.f64, weak=True),
}
_ALWAYS_CONSTANT = (type(None), str, np.dtype, enum.Enum, Tile, Architecture)
field_annotations: Callable[[Any], dict[str, Any]] = functools.lru_cache(maxsize=256)(
    parse_field_annotations
)


class Parameters:
    """A function's parameters, with their parsed annotations."""

    def __init__(self, function: Callable[..., Any], is_bound: bool = False) -> None:
        self._name = function.__name__
        self.signature = signature_of(function)
        listed = list(self.signature.parameters.values())
        self.names = [parameter.name for parameter in listed]
        namespace = inspect.unwrap(function).__globals__
        self.annotations = [
            parse_annotation(parameter.annotation, namespace) for parameter in listed
        ]
        if is_bound and listed:
            self.annotations[0] = COMPILE_TIME
        for position, parameter in enumerate(listed):
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic and self.annotations[position] is not COMPILE_TIME:
                self.annotations[position] = None
        is_plain = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in listed)
        self._plain_count = len(listed) if is_plain else None

    @functools.cached_property
    def _binder(self) -> Any:
        """A function of the same parameters that returns them: far quicker than Signature.bind."""
        listed = self.signature.parameters.values()
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in listed]
        returned = "".join(f"{name}," for name in self.names)
        binder = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({returned})", {})
        optional = [p for p in listed if p.default is not p.empty]
        binder.__defaults__ = tuple(p.default for p in optional if p.kind != p.KEYWORD_ONLY)
        binder.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == p.KEYWORD_ONLY}
        return binder

    def in_order(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """One argument for each parameter."""
        if not kwargs and len(args) == self._plain_count:
            return args
        try:
            given: Sequence[Any] = self._binder(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{self._name}: {str(error).removeprefix('<lambda>() ')}",
                f"Its parameters are ({', '.join(self.names)}).",
            ) from None
        return given

    def call(self, function: Callable[..., Any], in_order: Sequence[Any]) -> Any:
        given: Any = dict(zip(self.names, in_order, strict=True))
        bound = inspect.BoundArguments(self.signature, given)
        return function(*bound.args, **bound.kwargs)


class Arguments:
    """One call's arguments. `names`, `specs` and `values` have an entry for each run-time one."""

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.names: list[str] = []
        self.specs: list[Any] = []
        self.values: list[Any] = []
        #: The array in each array or tensor map, by its position in those lists.
        self.arrays: dict[int, Any] = {}
        self.spans: list[Span] = []
        given = parameters.in_order(args, kwargs)
        self.structure = tuple(map(self._add, given, parameters.names, parameters.annotations))
        for position, spec in self._traced_specs() if tracing() else self._specs():
            layout = self.specs[position]
            self.specs[position] = MapSpec(layout, spec) if layout else spec
        self.key = self.structure, tuple(self.specs)

    def _add(self, value: Any, name: str, annotation: Any) -> Any:
        if annotation is COMPILE_TIME or value is None:
            return Constant(value, name)
        wants_number = annotation not in (None, Tensor, TensorMap)
        if wants_number and isinstance(value, np.ndarray) and not value.ndim:
            # torch.compile passes a NumPy scalar on as an array of no axes.
            value = value[()]
        if is_number(value):
            _require_kind(name, annotation, "a number", annotation not in (Tensor, TensorMap))
            self._pass(name, *_number(value, name, annotation))
        elif isinstance(value, MappedArray):
            _require_kind(name, annotation, "a tensor map", annotation in (None, TensorMap))
            self.arrays[len(self.values)] = value._source
            self._pass(name, value._layout, value)
        elif (array := value if isinstance(value, Tensor) else view_of(value, name)) is not None:
            _require_kind(name, annotation, "an array", annotation in (None, Tensor))
            self.arrays[len(self.values)] = array
            self._pass(name, None, array)
        else:
            _require_kind(name, annotation, describe(value), annotation is None)
            return self._add_other(value, name)
        return None

    def _pass(self, name: str, spec: Any, value: Any) -> None:
        self.names.append(name)
        self.specs.append(spec)
        self.values.append(value)

    def _add_other(self, value: Any, name: str) -> Any:
        kind = type(value)
        if isinstance(value, _ALWAYS_CONSTANT) or callable(value):
            return Constant(value, name)
        if (members := group_members(value)) is None:
            raise ArgumentError(
                f"{name} is {describe(value)}, which a kernel cannot take",
                "Pass an array (np.asarray makes one), a number, a tuple or a dataclass, or mark "
                "the parameter nv.Const.",
            )
        annotations = field_annotations(kind)
        parts = (
            self._add(
                member, f"{name}.{key}" if annotations else f"{name}[{key}]", annotations.get(key)
            )
            for key, member in members.items()
        )
        return Group(flatten_node(value)[0], tuple(parts))

    def _specs(self) -> Iterable[tuple[int, ArraySpec]]:
        positions, views = list(self.arrays), list(self.arrays.values())
        for group in overlap_groups(views):
            span = Span({positions[index]: views[index] for index in group})
            self.spans.append(span)
            for position, view in span.members.items():
                yield position, view_spec(view, span.offset_of(position), len(group) > 1)

    def _traced_specs(self) -> Iterable[tuple[int, ArraySpec]]:
        for position, tensor in self.arrays.items():
            if not isinstance(tensor, Tensor):
                raise ArgumentError(
                    f"{self.names[position]} is an array that the host program did not receive",
                    "Pass it as an argument, or make it with nv.empty or nv.zeros.",
                )
        for position, tensor in self.arrays.items():
            others = (other for at, other in self.arrays.items() if at != position)
            overlaps = any(tensor._memory.may_overlap(other._memory) for other in others)
            yield position, _tensor_spec(tensor, overlaps)

    def views(self, written: Iterable[int]) -> tuple[list[ArrayView], list[ArrayView]]:
        """All the arrays, and those at the positions `written`."""
        return list(self.arrays.values()), [self.arrays[position] for position in written]

    def require_writable(self, written: Iterable[int]) -> None:
        for position in written:
            if not self.arrays[position].writable:
                raise ArgumentError(
                    f"{self.names[position]} is read-only, and the kernel writes it",
                    "Pass a writable array, such as a copy.",
                )


def group_members(value: Any) -> dict[Any, Any] | None:
    """The children of a pytree that a kernel takes as a group of arguments."""
    is_group = isinstance(value, tuple) or type(value) is dict or dataclasses.is_dataclass(value)
    return named_children(value) if is_group else None


def view_spec(view: ArrayView, offset: int, overlaps: bool) -> ArraySpec:
    shape, strides, size = view.shape, view.strides, view.dtype.itemsize
    unit_stride = not shape or strides[-1] == 1 or shape[-1] == 1 or 0 in shape
    rows_aligned = not any(stride * size % VECTOR_BYTES for stride in strides[:-1])
    aligned = offset % VECTOR_BYTES == 0
    steps = [stride for side, stride in zip(shape, strides, strict=True) if side != 1]
    is_column = shape[-1:] == (1,) and steps[-1:] not in ([], [1])
    return ArraySpec(
        view.dtype, len(shape), unit_stride, aligned, rows_aligned, overlaps, is_column
    )


def _tensor_spec(tensor: Tensor, overlaps: bool) -> ArraySpec:
    size = tensor.dtype.itemsize
    unit_stride = not tensor.ndim or is_same(tensor.strides[-1], 1)
    rows_aligned = not any(multiple_of(s) * size % VECTOR_BYTES for s in tensor.strides[:-1])
    aligned = tensor._alignment() == VECTOR_BYTES
    is_column = tensor.ndim > 1 and (
        tensor._extents[-1] == 1 or tensor._memory.storage.is_marked(COLUMN)
    )
    dtype = tensor.dtype._numpy
    return ArraySpec(dtype, tensor.ndim, unit_stride, aligned, rows_aligned, overlaps, is_column)


def _require_kind(name: str, annotation: Any, given: str, is_right: bool) -> None:
    if not is_right:
        raise ArgumentError(
            f"{name} is annotated {annotation.__name__}, and got {given}",
            "Make one with nv.TensorMap(array, box=...)."
            if annotation is TensorMap
            else "Check the order of the arguments.",
        )


def _number(value: Any, name: str, annotation: Any) -> tuple[NumberSpec, Any]:
    if is_literal(value):
        own = next(spec for kind, spec in _PYTHON_NUMBERS.items() if isinstance(value, kind))
    else:
        own = NumberSpec(types.as_dtype(value.dtype), getattr(value, "_weak", False))
    spec = own if annotation is None else _PYTHON_NUMBERS.get(annotation) or NumberSpec(annotation)
    if own.dtype.is_float and not spec.dtype.is_float:
        raise ArgumentError(
            f"{name} is annotated {spec.dtype}, and got a float", "Convert it with int(...)."
        )
    return spec, value if isinstance(value, Scalar) else types.host_scalar(value, spec.dtype, name)
