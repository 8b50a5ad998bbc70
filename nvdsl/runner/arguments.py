"""Turns Python's numbers and arrays into the values that a lowered host function takes."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.errors import ArgumentError
from nvdsl.runner.signature import Parameter, Signature
from nvdsl.runtime import abi
from nvdsl.runtime.staging import copy_in_layout


def describe(parameter: Parameter) -> str:
    sides = ", ".join("?" if side is None else str(side) for side in parameter.shape)
    return f"{parameter.dtype}[{sides}]" if parameter.is_array else str(parameter.dtype)


def check(signature: Signature, arguments: Sequence[Any]) -> None:
    parameters = signature.parameters
    if len(arguments) != len(parameters):
        listed = ", ".join(f"{each.name}: {describe(each)}" for each in parameters)
        raise ArgumentError(
            f"{signature.name}({listed}) takes {len(parameters)} arguments, "
            f"and got {len(arguments)}"
        )
    for parameter, value in zip(parameters, arguments, strict=True):
        if not (_is_array_for if parameter.is_array else _is_number_for)(parameter, value):
            is_array = isinstance(value, np.ndarray)
            given = f"{value.dtype}{list(value.shape)}" if is_array else repr(value)
            raise ArgumentError(f"{parameter.name} must be {describe(parameter)}, and is {given}")


def overlaps(arguments: Sequence[Any]) -> list[tuple[int, int]]:
    """The positions of arrays that share memory, which their copies in a child would not."""
    arrays = [(i, value) for i, value in enumerate(arguments) if isinstance(value, np.ndarray)]
    return [
        (i, j)
        for (i, first), (j, second) in itertools.combinations(arrays, 2)
        if first is not second and np.shares_memory(first, second)
    ]


def refuse_overlaps(signature: Signature, pairs: Sequence[tuple[int, int]]) -> None:
    only_read = {at for at, each in enumerate(signature.parameters) if not each.is_written}
    for i, j in pairs:
        if not only_read.issuperset((i, j)):
            raise ArgumentError(
                f"arguments {i} and {j} overlap, and the program would get a copy of each",
                "Pass arrays that are apart, or the very same array.",
            )


def _is_array_for(parameter: Parameter, value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim != len(parameter.shape):
        return False
    # MLIR's integers have no sign.
    same_type = parameter.dtype.str.replace("u", "i") == value.dtype.str.replace("u", "i")
    return (same_type if value.dtype.kind in "iu" else value.dtype == parameter.dtype) and all(
        side in (None, size) for side, size in zip(parameter.shape, value.shape, strict=True)
    )


def _is_number_for(parameter: Parameter, value: Any) -> bool:
    if parameter.dtype.kind not in "biu":
        return isinstance(value, numbers.Real)
    if not isinstance(value, int | np.integer | np.bool_):
        return False
    if parameter.dtype.kind == "b":
        return value in (0, 1)
    limits = np.iinfo(parameter.dtype)
    return limits.min <= int(value) <= limits.max


class Binding:
    """One call's values, with a copy of each array in memory from `allocate(nbytes, name)`."""

    def __init__(
        self, signature: Signature, arguments: Sequence[Any], allocate: Callable[[int, str], int]
    ) -> None:
        self.values: list[Any] = []
        self._allocate, self._arguments = allocate, arguments
        self._copies: dict[int, tuple[Parameter, NDArray[Any], list[int]]] = {}
        for position, (parameter, value) in enumerate(
            zip(signature.parameters, arguments, strict=True)
        ):
            if not parameter.is_array:
                self.values.append(_lowered_number(parameter, value))
                continue
            first = next(at for at, other in enumerate(arguments) if other is value)
            if first == position:
                self._copies[first] = parameter, *_place(parameter, value, allocate)
            else:
                _require_may_share(self._copies[first][0], parameter)
            self.values += self._copies[first][2]

    def changed(self) -> dict[int, tuple[str, NDArray[Any]]]:
        return {
            position: (parameter.name, array.copy())
            for position, (parameter, array, _) in self._copies.items()
            if array.tobytes() != self._arguments[position].tobytes()
        }


def _require_may_share(first: Parameter, second: Parameter) -> None:
    assumed_apart = first.span != second.span and (first.is_written or second.is_written)
    if assumed_apart or (first.strides, first.offset) != (second.strides, second.offset):
        raise ArgumentError(
            f"{first.name} and {second.name} are one array, and the program assumes two",
            "Pass a copy as one of them.",
        )


def _lowered_number(parameter: Parameter, value: Any) -> Any:
    if parameter.dtype.kind in "biu":
        return int(value)
    # fp8 travels as its byte.
    return int(parameter.dtype.type(value).view("u1")) if parameter.dtype.itemsize == 1 else value


def returned_number(dtype: np.dtype[Any], value: Any) -> Any:
    if not isinstance(value, int):
        return value
    return np.array(value).astype(f"i{dtype.itemsize}").view(dtype).item()


def _place(
    parameter: Parameter, array: NDArray[Any], allocate: Callable[[int, str], int]
) -> tuple[NDArray[Any], list[int]]:
    """A copy of `array` in the layout of the parameter, and the fields of its memref."""
    width = array.dtype.itemsize
    row = max(parameter.row_alignment // width, 1)
    strides: list[int] = []
    extent = 1
    for size, stride in zip(array.shape[::-1], parameter.strides[::-1], strict=True):
        free = math.ceil(extent / row) * row if strides else extent
        strides.insert(0, free if stride is None else stride)
        extent = max(extent, abs(strides[0]) * size)
    offset = parameter.offset or 0
    copy = copy_in_layout(array, strides, offset, lambda nbytes: allocate(nbytes, parameter.name))
    base = copy.address - offset * width
    return copy.as_numpy(), abi.memref_values(base, offset, array.shape, strides)
