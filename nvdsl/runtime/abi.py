"""The ABI: the parameters that an array, a tensor map or a number is passed as.

Each calling convention is a tuple of fields. Code that passes arguments fills those in, and code
that receives them declares one parameter for each, so no other module knows their order or types.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES

T = TypeVar("T")

#: Of a `CUtensorMap`, in cuda.h and as a kernel's parameter.
TENSOR_MAP_ALIGNMENT = 64

Role = Literal["address", "offset", "size", "stride", "descriptor", "map_size", "number"]

_I32, _I64 = np.dtype(np.int32), np.dtype(np.int64)


class Field(NamedTuple):
    """One parameter of a kernel or of a lowered host function."""

    role: Role
    dtype: np.dtype[Any]
    #: For the roles that have a field for each axis.
    axis: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.axis is None else f"{self.role}{self.axis}"

    @property
    def alignment(self) -> int:
        return TENSOR_MAP_ALIGNMENT if self.role == "descriptor" else self.dtype.itemsize

    def pack(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        if self.role != "number":
            return int.to_bytes(value, self.dtype.itemsize, "little", signed=True)
        # A Python float that is passed as an f32 overflows to infinity, as it would in the kernel.
        with np.errstate(over="ignore"):
            return bytes(self.dtype.type(value).tobytes())


Fields = tuple[Field, ...]

#: CUDA C++ and Triton take an array as this alone.
POINTER = Field("address", _I64)
DESCRIPTOR = Field("descriptor", np.dtype(f"V{TENSOR_MAP_BYTES}"))


def _for_axes(role: Role, axes: Iterable[int], dtype: np.dtype[Any] = _I64) -> Fields:
    return tuple(Field(role, dtype, axis) for axis in axes)


def memref_values(address: T, offset: T, sizes: Iterable[T], strides: Iterable[T]) -> list[T]:
    """MLIR's memref descriptor, unpacked. Its offset and strides count elements.

    The allocated and the aligned pointer are the same, as no callee frees an argument.
    """
    return [address, address, offset, *sizes, *strides]


@functools.cache
def memref(rank: int) -> Fields:
    sizes, strides = _for_axes("size", range(rank)), _for_axes("stride", range(rank))
    return tuple(memref_values(POINTER, Field("offset", _I64), sizes, strides))


def memref_struct(rank: int) -> tuple[str, list[tuple[int, ...]]]:
    """The same descriptor as one LLVM struct, and the position of each field in it."""
    arrays = f", array<{rank} x i64>" * 2 if rank else ""
    by_axis = [(member, axis) for member in (3, 4) for axis in range(rank)]
    return f"!llvm.struct<(ptr, ptr, i64{arrays})>", [(0,), (1,), (2,), *by_axis]


@functools.cache
def tensor_map(rank: int) -> Fields:
    """A `CUtensorMap` by value, as `__grid_constant__` passes it, and its array's sizes."""
    return DESCRIPTOR, *_for_axes("map_size", range(rank), _I32)


@functools.cache
def number(dtype: np.dtype[Any]) -> Fields:
    return (Field("number", dtype),)


@functools.cache
def in_span(rank: int, unit_stride: bool, is_mapped: bool) -> Fields:
    """How a traced host program takes an array, which lies in a `memref<?xi8>` that came earlier.

    The offset counts bytes. A tensor map's sizes differ from its array's only if it is empty.
    """
    return (
        Field("offset", _I64),
        *_for_axes("size", range(rank)),
        *_for_axes("stride", range(rank - unit_stride)),
        *_for_axes("map_size", range(rank if is_mapped else 0)),
    )


def fill(fields: Fields, **by_role: Any) -> list[Any]:
    """A value for each field, or None if its role is not given. Axes index a role's sequence."""
    return [
        value if (value := by_role.get(role)) is None or axis is None else value[axis]
        for role, _, axis in fields
    ]


def declare(fields: Fields, make: Callable[[Field], T]) -> dict[Role, list[T]]:
    """The reverse: makes each field's parameter in turn, and sorts them by role."""
    made = [(field.role, make(field)) for field in fields]
    return {role: [value for its, value in made if its == role] for role in get_args(Role)}


def pack(fields: Fields, values: Sequence[Any]) -> bytes:
    """The fields of one argument, end to end."""
    if fields[0] is POINTER:
        # All of a memref's are 64-bit integers, and this is ten times as quick.
        return array.array("q", values).tobytes()
    return b"".join(map(Field.pack, fields, values))


def parameter_bytes(fields: Iterable[Field]) -> int:
    """The parameter space that a kernel needs for them."""
    total = 0
    for field in fields:
        total += -total % field.alignment + field.dtype.itemsize
    return total


class PackedParameters:
    """Parameter values, and the table of pointers to them that a launch takes as `kernelParams`."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._table = (ctypes.c_char_p * len(values))(*values)
        self.address = ctypes.addressof(self._table)
