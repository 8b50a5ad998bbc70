"""Captured PyTorch tensors and device arrays: a trace may read their layout, but not their data.

No walk of the code can tell `len(a)` from `float(a)` once `a` has been passed on, so the arrays
themselves report what is done to them while the trace runs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.runtime.arrays import DeviceArray, on_access

#: What a launch rechecks of a PyTorch tensor. A device array's layout never changes.
LAYOUT = ("shape", "dtype", "device", "requires_grad", "stride()")
#: Attributes and methods that depend only on those.
_HARMLESS = {
    *("shape", "dtype", "device", "requires_grad", "stride", "size", "ndim", "dim", "numel"),
    *("__len__", "is_cuda", "is_cpu", "is_contiguous", "is_floating_point", "is_complex"),
    *("element_size", "itemsize", "nbytes", "nelement", "ndimension", "get_device"),
}


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _memory_of(value: Any) -> Any:
    """A key that is equal for an array and its views."""
    if not is_tensor(value):
        return id(value._view.owner if isinstance(value, DeviceArray) else value)
    with (
        sys.modules["torch"]._C.DisableTorchFunction(),
        contextlib.suppress(RuntimeError, ValueError),
    ):
        if address := value.untyped_storage().data_ptr():
            return value.device, address
    return id(value)  # It is empty, sparse or lazy.


class CapturedArrays:
    def __init__(self, read: Iterable[Any] = ()) -> None:
        self._labels: dict[Any, str] = {}
        self._tensor: str | None = None
        #: The arrays that the trace has read. One may later be found in captured state, as a cache.
        self.read = list(read)

    def add(self, value: Any, label: str) -> bool:
        """Watches an array. Returns False for any other object."""
        if is_tensor(value):
            self._tensor = label
        elif not isinstance(value, DeviceArray) or value._view.owner is None:
            return False
        self._labels.setdefault(memory := _memory_of(value), label)
        if memory in map(_memory_of, self.read):
            raise from_outside(label)
        return True

    def refuse(self, read: Any, written: Any = None) -> None:
        if isinstance(read, tuple | list):
            for part in read:
                self.refuse(part)
            return
        self.read.append(read)
        for value in (read, written) if self._labels else ():
            if label := self._labels.get(_memory_of(value)):
                raise from_outside(label)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(on_access.reset, on_access.set(self.refuse))
            if overrides := sys.modules.get("torch.overrides"):
                stack.enter_context(_mode(overrides.TorchFunctionMode)(self))
            # The trace may be the first to import PyTorch, or run where its modes are turned off.
            sees_tensors = overrides and overrides.has_torch_function((None,))
            yield
        if self._tensor and not sees_tensors:
            raise from_outside(self._tensor)


@functools.cache
def _mode(base: Any) -> Any:
    class Watch(base):  # type: ignore[misc]
        def __init__(self, arrays: CapturedArrays) -> None:
            self._arrays = arrays

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name == "__get__":
                name = getattr(function.__self__, "__name__", "")
            self._arrays.refuse([args[1:] if name in _HARMLESS else args, *kwargs.values()])
            return function(*args, **kwargs)

    return Watch


def from_outside(label: str, place: Place | None = None) -> CompileError:
    return CompileError(
        f"`{label}` is an array from outside the kernel",
        "Pass it as an argument; a few fixed values can be a tuple.",
        place,
    )
