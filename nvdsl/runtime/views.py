"""Where an array's elements lie, whoever owns them."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nvdsl.device import Device, DeviceInfo
from nvdsl.errors import ArgumentError
from nvdsl.runtime.devices import compiled_for, default_device
from nvdsl.runtime.element_types import element_type


def default_stream() -> int:
    return 0


class ArrayView:
    """The address and layout of any library's array, from `nv.view`. It passes for the array.

    Limits:
        It cannot be pickled or deep-copied.
    """

    __slots__ = (
        "address",
        "byte_bounds",
        "current_stream",
        "device",
        "dtype",
        "owner",
        "shape",
        "strides",
        "writable",
    )

    #: The size of each axis.
    shape: tuple[int, ...]
    #: The step along each axis, in elements.
    strides: tuple[int, ...]
    #: The offsets of `low` and `high` from the first element, in bytes.
    byte_bounds: tuple[int, int]

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: np.dtype[Any],
        device: Device | None,
        writable: bool,
        owner: Any,
    ) -> None:
        #: :meta private:
        self.owner = owner
        #: The address of its first element, as an int.
        self.address = address
        #: The NumPy type of its elements.
        self.dtype = dtype
        #: None for the host's memory.
        self.device = device
        #: Whether a kernel may write it.
        self.writable = writable
        #: Asks the array's own library which stream it is working on at this moment.
        #: :meta private:
        self.current_stream: Callable[[], int | None] | None = None
        self._lay_out(shape, strides)

    def _lay_out(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.shape = shape
        self.strides = strides
        low, high = 0, 1
        for size, stride in zip(shape, strides, strict=True):
            if size == 0:
                low = high = 0
                break
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        self.byte_bounds = low * self.dtype.itemsize, high * self.dtype.itemsize

    def _copy(self) -> ArrayView:
        view = object.__new__(ArrayView)
        view.owner, view.address, view.current_stream = (
            self.owner,
            self.address,
            self.current_stream,
        )
        view.dtype, view.device, view.writable = self.dtype, self.device, self.writable
        view.shape, view.strides, view.byte_bounds = self.shape, self.strides, self.byte_bounds
        return view

    def __copy__(self) -> ArrayView:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a view or a tensor map holds an address, and cannot be pickled or deep-copied",
            "Copy its array, and make a new one of that.",
        )

    @property
    def low(self) -> int:
        """The address of the first byte that it covers."""
        return self.address + self.byte_bounds[0]

    @property
    def high(self) -> int:
        """The address after the last byte that it covers."""
        return self.address + self.byte_bounds[1]

    @property
    def is_differentiated(self) -> bool:
        """Whether the array's own library may now want a gradient of what is made from it.

        :meta private:
        """
        return False

    def note_write(self) -> None:
        """Tells the array's own library that the elements have changed.

        :meta private:
        """

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the bytes from `low` to `high`, each exactly once."""
        expected = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    @property
    def device_info(self) -> DeviceInfo:
        """The `nv.DeviceInfo` of the device that holds it, or that a call would take it to."""
        return compiled_for(self.device or default_device()).info

    def overlaps(self, other: ArrayView) -> bool:
        """Whether two views' ranges of bytes, each from `low` to `high`, meet.

        Args:
            other: An `nv.ArrayView`.
        """
        return self.device is other.device and max(self.low, other.low) < min(self.high, other.high)

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> ArrayView:
        """A view of the same memory from the same first element, with another layout.

        Args:
            shape: A tuple of sizes.
            strides: A tuple with each axis's step, in elements.

        Limits:
            It may not reach outside the bytes from `low` to `high`.
        """
        if shape == self.shape and strides == self.strides:
            return self
        if len(shape) != len(strides) or min(shape, default=0) < 0:
            raise ArgumentError(
                f"shape {shape} and strides {strides} describe no array",
                "Give each axis a size of 0 or more, and a stride.",
            )
        view = self._copy()
        view._lay_out(shape, strides)
        if view.byte_bounds[0] < self.byte_bounds[0] or view.byte_bounds[1] > self.byte_bounds[1]:
            raise ArgumentError(
                f"shape {shape} and strides {strides} reach outside the array, "
                f"which has shape {self.shape} and strides {self.strides}",
                "Count strides in elements, not bytes.",
            )
        return view

    def as_numpy(self, address: int | None = None) -> NDArray[Any]:
        """A NumPy array of this layout over memory that the caller keeps alive.

        :meta private:
        """
        interface = {
            "version": 3,
            "data": (self.address if address is None else address, False),
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.itemsize for stride in self.strides),
            # The interface has no code for bf16 or fp8, so the type is put back afterwards.
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def require_aligned(aligned: bool, dtype: np.dtype[Any], name: str) -> None:
    if not aligned:
        raise ArgumentError(
            f"{name} has elements that do not lie on multiples of their {dtype.itemsize} bytes",
            "Pass a copy.",
        )


def numpy_view(array: NDArray[Any], name: str) -> ArrayView:
    dtype = element_type(array.dtype, name)
    # numpy.ma is slow to import.
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is a masked array", "Pass .filled(value), or .data and .mask.")
    require_aligned(array.flags.aligned, dtype, name)
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    address, read_only = array.__array_interface__["data"]
    return ArrayView(address, array.shape, strides, dtype, None, not read_only, array)
