"""Arrays that stay on the device."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import NDArray

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, with_article
from nvdsl.runtime import frameworks
from nvdsl.runtime.allocations import Allocation
from nvdsl.runtime.devices import default_device, describe
from nvdsl.runtime.element_types import element_type
from nvdsl.runtime.observers import current_observer, worker_for
from nvdsl.runtime.ordering import in_order, stream_for
from nvdsl.runtime.signatures import ArrayLike, Dims, DTypeLike, StreamLike
from nvdsl.runtime.streams import LEGACY_STREAM, release_with
from nvdsl.runtime.views import ArrayView, numpy_view, row_major_strides

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice

T = TypeVar("T")
TorchTensor = TypeVar("TorchTensor", bound="_SupportsNewEmpty")
_Index: TypeAlias = int | np.integer[Any] | slice | EllipsisType | None

#: During a trace, called with the owners of the memory about to be read, and written.
on_access: ContextVar[Callable[..., None]] = ContextVar("on_access", default=lambda *owners: None)


def _on_host(operation: Callable[..., T]) -> Callable[..., T]:
    return lambda array, *others: operation(array.numpy(), *others)


def _comparison(
    operation: Callable[..., Any],
) -> Callable[[DeviceArray, object], NDArray[np.bool_]]:
    return _on_host(operation)


class DeviceArray:
    """An array in device memory, from `nv.to_device`, `nv.empty` or `nv.zeros`.

    Truth, comparisons and `in` are NumPy's, of a copy on the host. It is freed with its last view.

    Limits:
        It has no arithmetic and no assignment: launch a kernel, or copy into it.
    """

    def __init__(self, view: ArrayView) -> None:
        assert view.device is not None
        self._view = view
        self._device = view.device

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of its elements."""
        return self._view.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """The step along each axis, in elements and not in bytes."""
        return self._view.strides

    @property
    def T(self) -> DeviceArray:
        """A view with the axes reversed."""
        return self.transpose()

    def __len__(self) -> int:
        return len(self._view.as_numpy())

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} of {self.dtype} on {describe(self._device)}>"

    __bool__, __int__, __float__ = _on_host(bool), _on_host(int), _on_host(float)
    __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.lt, operator.le, operator.gt, operator.ge)
    )
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __contains__ = _on_host(operator.contains)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.shape else format(self.numpy(), spec)

    def __hash__(self) -> int:
        """By identity, as PyTorch's tensors do, so that a cache can be keyed on an array."""
        if not self.shape:
            raise ArgumentError(
                "an element of a device array cannot be a key of a dict or a member of a set",
                "Copy its value to the host first, with float(x) or int(x).",
            )
        return object.__hash__(self)

    def __iter__(self) -> Iterator[DeviceArray]:
        return map(self.__getitem__, range(len(self)))

    def copy(self) -> DeviceArray:
        """A new row-major array with the same elements, on the same device."""
        result = empty_like(self)
        result.copy_from(self if self._view.as_numpy().flags.c_contiguous else self.numpy())
        return result

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> DeviceArray:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.numpy(),)

    def _refuse_change(self, *operands: Any) -> NoReturn:
        """Otherwise `array += host_array` would silently rebind the name to a NumPy array."""
        raise ArgumentError(
            "Python cannot change a device array in place",
            "Launch a kernel, or use array[...].copy_from(values).",
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse_change
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = __ipow__ = _refuse_change
    __imatmul__ = __setitem__ = _refuse_change

    # NumPy works out each view's layout, on an array over device addresses that is never read.

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> DeviceArray:
        """`array[index]` is a view, even of one element: `float(array[0])` reads that.

        Args:
            index: Integers, slices, None and `...`, as in NumPy. An array is no index.
        """
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is None or part is ... or _is_basic(part) for part in parts):
            raise ArgumentError(
                "a device array takes only integers and slices as indices",
                "Copy it to the host with .numpy() first.",
            )
        return self._viewed(self._view.as_numpy()[parts if ... in parts else (*parts, ...)])

    def transpose(self, *axes: Dims) -> DeviceArray:
        """A view with the axes in another order.

        Args:
            *axes: The new order, as in NumPy. By default it is the reverse.
        """
        return self._viewed(self._view.as_numpy().transpose(*cast(Any, axes)))

    def reshape(self, *shape: Dims) -> DeviceArray:
        """A view with another shape.

        Args:
            *shape: The new sizes, of which one may be -1.

        Limits:
            The array must be contiguous and row-major.
        """
        self._require_contiguous("reshaped")
        return self._viewed(self._view.as_numpy().reshape(*cast(Any, shape)))

    def _viewed(self, layout: NDArray[Any]) -> DeviceArray:
        view = numpy_view(layout, "the view")
        view.device, view.owner = self._device, self._view.owner
        return DeviceArray(view)

    def _require_contiguous(self, verb: str) -> None:
        if not self._view.as_numpy().flags.c_contiguous:
            raise ArgumentError(
                f"a view of shape {self.shape} and strides {self.strides} cannot be {verb}",
                "Use a view whose elements lie one after the other.",
            )

    def numpy(self, stream: StreamLike = None) -> NDArray[Any]:
        """Copies the elements to a new NumPy array, and waits for that. Any view will do.

        Args:
            stream: The `nv.StreamLike` whose work comes first. By default all the device's does.
        """
        view = self._view
        on_access.get()(view.owner)
        if stream is None:
            self._device.synchronize()
        span = np.empty(view.high - view.low, np.uint8)
        if span.size:
            with in_order(stream, self._device, [view]) as handle:
                worker_for(self._device).copy(span.ctypes.data, view.low, span.size, handle)
            self._device.synchronize(handle)
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        elements = np.ndarray(view.shape, view.dtype, span, view.address - view.low, strides)
        return elements if view.is_dense else elements.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a device array reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def copy_from(self, source: ArrayLike, stream: StreamLike = None) -> None:
        """Queues a copy into this array, as `cudaMemcpyAsync` does.

        Args:
            source: A host or device array of the same shape and type.
            stream: An `nv.StreamLike`.

        Limits:
            Arrays on the device must be contiguous, row-major and on one device.
        """
        view = self._copy_partner(source, "the source")
        if view.device is None and not view.as_numpy().flags.c_contiguous:
            view = numpy_view(np.ascontiguousarray(view.as_numpy()), "the source")
        self._copy(self._view, view, stream)

    def copy_to(self, destination: ArrayLike, stream: StreamLike = None) -> None:
        """Queues a copy out of this array, as `cudaMemcpyAsync` does.

        Args:
            destination: A host or device array of the same shape and type. A copy into `nv.pinned`
                memory overlaps with the host, so wait for it before reading.
            stream: An `nv.StreamLike`.

        Limits:
            Both must be contiguous and row-major, and not on two devices.
        """
        view = self._copy_partner(destination, "the destination")
        if not view.writable:
            raise ArgumentError("the destination is read-only", "Pass a writable array.")
        self._copy(view, self._view, stream)

    def _copy_partner(self, other: Any, name: str) -> ArrayView:
        view = require_view(other, name)
        if (view.shape, view.dtype) != (self.shape, self.dtype):
            raise ArgumentError(
                f"{name} is {view.shape} of {view.dtype}, "
                f"but the device array is {self.shape} of {self.dtype}",
                "A copy needs the same shape and type on both sides.",
            )
        if view.device not in (None, self._device):
            raise ArgumentError(f"{name} is on another device", "Copy by way of the host.")
        return view

    def _copy(self, destination: ArrayView, source: ArrayView, stream: Any) -> None:
        if not all(view.as_numpy().flags.c_contiguous for view in (destination, source)):
            raise ArgumentError(
                "a queued copy needs arrays whose elements lie one after the other",
                "Copy whole rows, or use .numpy(), which takes any view.",
            )
        if not (nbytes := source.high - source.low):
            return
        views = destination, source
        on_access.get()(source.owner, destination.owner)
        with in_order(stream, self._device, views, [destination], is_copy=True) as handle:
            worker_for(self._device).copy(destination.address, source.address, nbytes, handle)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._device.info.kind != "cuda":
            raise AttributeError("the simulator's memory is not CUDA memory")
        layout = self._view.as_numpy()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": layout.__array_interface__["strides"],
            "typestr": self.dtype.str,
            "data": (self._view.address if self.size else 0, False),
            "stream": self._export_stream() or LEGACY_STREAM,
        }

    def _export_stream(self) -> int:
        view = self._view
        on_access.get()(view.owner)
        if not isinstance(view.owner, Allocation):
            return 0
        view.owner.require_computed()
        if observer := current_observer():
            observer.exported()
        consumers = frameworks.current_streams(self._device.info.index)
        return view.owner.export_stream(view.low, view.high, consumers)


def _is_basic(index: Any) -> bool:
    return isinstance(index, slice | int | np.integer) and not isinstance(index, bool)


def view_of(value: Any, name: str) -> ArrayView | None:
    """The view of an array of any kind that nvdsl reads; None for anything else."""
    if isinstance(value, ArrayView):
        return value
    if isinstance(value, DeviceArray):
        return value._view
    if isinstance(value, np.ndarray):
        return numpy_view(value, name)
    return frameworks.foreign_view(value, name)


def require_view(value: ArrayLike, name: str = "the array") -> ArrayView:
    """Gives any library's array as an `nv.ArrayView`, with no copy.

    Args:
        value: An `nv.ArrayLike`.
        name: What an error calls it.
    """
    view = view_of(value, name)
    if view is None:
        raise ArgumentError(
            f"{name} is {with_article(type(value).__name__)}, not an array",
            "Pass a device array, or one from NumPy, PyTorch, CuPy or JAX.",
        )
    return view


#: `str` of a dtype takes as long as an allocation from the pool.
_type_name = functools.cache(str)


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"{shape!r} is not a shape", "Give integers that are 0 or more.")
    return sizes


def allocate(shape: Any, dtype: Any, device: Device | None = None, stream: int = 0) -> DeviceArray:
    sizes, element = _sizes(shape), element_type(dtype, "the array")
    device = device or default_device()
    name = f"{_type_name(element)}{list(sizes)}"
    owner = Allocation(device, math.prod(sizes) * element.itemsize, name, stream)
    strides = row_major_strides(sizes)
    view = ArrayView(owner.address, sizes, strides, element, device, True, owner)
    if observer := current_observer():
        observer.allocated(view)
    return DeviceArray(view)


def _capture_for_zeros(device: Device) -> int | None:
    """In a capture the zeros must be part of the graph, or a replay would find the last one's."""
    if device.info.kind == "sim":
        return None
    for stream in frameworks.current_streams(device.info.index):
        if stream and device.is_capturing(stream):
            return stream
    cast("CudaDevice", device).refuse_during_capture(
        "nv.zeros cannot tell which stream is being captured",
        "Make the array before the capture, or in an @nv.host program.",
    )
    return None


def allocate_zeros(shape: Any, dtype: Any, device: Device | None = None) -> DeviceArray:
    array = allocate(shape, dtype, device)
    view, device = array._view, array._device
    with in_order(_capture_for_zeros(device), device, [view]) as stream:
        worker_for(device).fill(view.address, b"\0", max(view.high - view.low, 1), stream)
    return array


def to_device(array: ArrayLike, stream: StreamLike = None) -> DeviceArray:
    """Copies an array to a new `nv.DeviceArray`, as `cudaMalloc` and `cudaMemcpy` do.

    Args:
        array: An `nv.ArrayLike`. A host array may have any strides.
        stream: With an `nv.StreamLike`, the copy is only queued there. By default the call waits.

    Limits:
        An array that is already on a device must be contiguous and row-major.
    """
    view = require_view(array, "the array")
    device = view.device or default_device()
    handle = stream_for(stream, device, [view])
    result = allocate(view.shape, view.dtype, device, handle)
    result.copy_from(view, handle)
    if stream is None:
        device.synchronize(handle)
    return result


class _SupportsNewEmpty(Protocol):
    @property
    def new_empty(self) -> object: ...


@overload
def empty_like(
    like: NDArray[Any], shape: Dims | None = None, dtype: DTypeLike | None = None
) -> NDArray[Any]: ...
@overload
def empty_like(
    like: DeviceArray, shape: Dims | None = None, dtype: DTypeLike | None = None
) -> DeviceArray: ...
@overload
def empty_like(
    like: TorchTensor, shape: Dims | None = None, dtype: DTypeLike | None = None
) -> TorchTensor: ...
@overload
def empty_like(
    like: ArrayLike, shape: Dims | None = None, dtype: DTypeLike | None = None
) -> Any: ...
def empty_like(like: Any, shape: Dims | None = None, dtype: DTypeLike | None = None) -> Any:
    """Allocates a contiguous array of another's library, on its device, for a kernel to fill.

    Args:
        like: An `nv.ArrayLike`.
        shape, dtype: By default they are those of `like`.

    Returns:
        The array. JAX's cannot be written, so for them it is one that `nv.same_kind` converts.
    """
    view = require_view(like, "the array")
    sizes = view.shape if shape is None else _sizes(shape)
    element = view.dtype if dtype is None else element_type(dtype, "dtype")
    if frameworks.is_torch(like):
        return frameworks.torch_empty(like, sizes, element)
    if frameworks.is_cupy(like):
        return frameworks.cupy_empty(like, sizes, element)
    if view.device is None:
        return np.empty(sizes, element)
    if frameworks.is_jax(like):
        return DeviceArray(frameworks.jax_empty(like, sizes, element))
    return allocate(sizes, element, view.device, stream_for(None, view.device, [view]))


def same_kind(result: ArrayLike, like: T) -> T:
    """Gives a result to the caller as an array of their library. Only for JAX does it convert.

    Args:
        result: What `nv.empty_like(like)` gave, once kernels are queued to fill it.
        like: The caller's array.
    """
    if frameworks.is_jax(like):
        result = frameworks.jax_array(require_view(result, "the result"), like)
    return cast(T, result)


def pinned(shape: Dims, dtype: DTypeLike) -> NDArray[Any]:
    """A NumPy array of zeros in page-locked memory, as from `cudaMallocHost`.

    Copies to and from it overlap with kernels and with the host.

    Args:
        shape: An int, or a tuple of them.
        dtype: An `nv.DTypeLike`.
    """
    array = np.zeros(_sizes(shape), element_type(dtype, "the array"))
    if array.size:
        device = default_device()
        device.register_host(array.ctypes.data, array.nbytes)
        release_with(array, device.unregister_host, array.ctypes.data)
    return array
