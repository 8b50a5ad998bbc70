"""Other libraries' arrays, used where they lie. This module imports no framework itself."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nvdsl import config
from nvdsl.device import Device
from nvdsl.errors import ArgumentError, Error, with_article
from nvdsl.runtime import devices
from nvdsl.runtime.element_types import element_type, type_name
from nvdsl.runtime.streams import LEGACY_STREAM
from nvdsl.runtime.torch_tensors import TorchView
from nvdsl.runtime.views import (
    ArrayView,
    default_stream,
    numpy_view,
    require_aligned,
    row_major_strides,
)

# DLDeviceType: plain and pinned host memory; device and managed memory.
_DLPACK_HOST, _DLPACK_GPU = (1, 3), (2, 13)


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def foreign_view(value: Any, name: str) -> ArrayView | None:
    """None if `value` is no array."""
    read: Callable[[Any, str], ArrayView]
    if is_torch(value):
        read = _torch_view
    elif is_jax(value):
        read = _jax_view
    # Of the two protocols, only this one tells which stream the array's library is working on.
    elif hasattr(value, "__cuda_array_interface__"):
        read = _interface_view
    # From NumPy 2.6, a scalar has `__dlpack__` too.
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
        read = _dlpack_view
    else:
        return None
    try:
        view = read(value, name)
        address = view.address
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{name} is {with_article(type(value).__name__)} whose memory cannot be "
            f"reached: {error}",
            "Pass a plain, dense array that lies on the CPU or on one GPU.",
        ) from error
    if view.byte_bounds[1]:
        if not address:
            raise ArgumentError(f"{name} has no memory behind it", "Pass a plain, dense array.")
        require_aligned(address % view.dtype.itemsize == 0, view.dtype, name)
    return view


def _gpu(index: int, name: str) -> Device:
    if config.device() == "sim":
        raise ArgumentError(
            f"{name} is on GPU {index}, but NVDSL_DEVICE is sim",
            "The simulator takes arrays on the CPU: move them there, or unset NVDSL_DEVICE.",
        )
    return devices.gpu(index)


_known_type = functools.lru_cache(maxsize=1024)(element_type)


def _torch_view(tensor: Any, name: str) -> ArrayView:
    """Asks PyTorch itself, since its DLPack export refuses a tensor that requires a gradient."""
    if tensor.is_neg():
        raise ArgumentError(f"{name} is a lazily negated tensor", "Pass its .resolve_neg().")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise BufferError(f"it is on {tensor.device}")
    dtype = _known_type(tensor.dtype, name)
    device = _gpu(tensor.get_device(), name) if tensor.is_cuda else None
    shape, strides, storage = tuple(tensor.shape), tensor.stride(), tensor.untyped_storage()
    view = TorchView(tensor.data_ptr(), shape, strides, dtype, device, True, storage)
    view.tensor = tensor
    if view.byte_bounds[1] and view.offset + view.byte_bounds[1] > storage.nbytes():
        raise ArgumentError(f"{name} has no memory behind it", "Pass a plain, dense array.")
    if device:
        view.current_stream = _torch_stream(device.info.index)
    return view


@functools.cache
def _torch_stream(index: int) -> Callable[[], int]:
    # What torch.compile's own launches call. The public way builds a Stream object each time.
    return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, index)


def _torch_has_used_a_gpu() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda.is_initialized())


def torch_device_and_stream() -> tuple[Device, int] | None:
    """PyTorch's current GPU and stream, if it has used a GPU."""
    if not _torch_has_used_a_gpu() or config.device() == "sim":
        return None
    index = sys.modules["torch"].cuda.current_device()
    return devices.gpu(index), _torch_stream(index)()


def current_streams(index: int) -> dict[int, object]:
    """PyTorch's and CuPy's on a GPU, each with its owner. PyTorch never destroys its streams."""
    streams: dict[int, object] = {}
    if "torch" in sys.modules:
        streams[_torch_stream(index)() if _torch_has_used_a_gpu() else 0] = None
    if cupy := sys.modules.get("cupy"):
        # A CuPy whose runtime cannot start has no work on the GPU.
        with contextlib.suppress(RuntimeError):
            stream = cupy.cuda.get_current_stream(index)
            streams[0 if stream.ptr == LEGACY_STREAM else stream.ptr] = stream
    return streams


def _interface_view(array: Any, name: str) -> ArrayView:
    from nvdsl.runtime.cuda import device_of

    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentError(f"{name} is a masked array", "Pass its data and its mask apart.")
    # The protocol is NumPy's array interface over device addresses, so NumPy reads it.
    address, read_only = interface["data"]
    fields = {key: interface.get(key) for key in ("shape", "strides", "typestr")}
    fields.update(version=3, data=(address or 256, read_only))
    layout = np.asarray(SimpleNamespace(__array_interface__=fields))
    if layout.dtype.kind == "V":
        # It has no code for bf16 or fp8.
        layout = layout.view(element_type(array.dtype, name))
    view = numpy_view(layout, name)
    view.owner = array
    # An array of no elements has no address to ask the driver about.
    if hasattr(array, "__dlpack_device__"):
        view.device = _gpu(array.__dlpack_device__()[1], name)
    elif layout.size:
        view.device = _gpu(device_of(address), name)
    if view.device:
        view.current_stream = functools.partial(_interface_stream, array)
    return view


def _interface_stream(array: Any) -> int | None:
    stream: int | None = array.__cuda_array_interface__.get("stream")
    return 0 if stream == LEGACY_STREAM else stream


class DLPackExport(NamedTuple):
    """Holds a DLPack array's memory. Once released, its library may reuse it on any stream."""

    capsule: object


def _dlpack_view(array: Any, name: str) -> ArrayView:
    from cuda.core.utils import StridedMemoryView

    kind, index = array.__dlpack_device__()
    if kind not in _DLPACK_HOST + _DLPACK_GPU:
        raise BufferError(f"it is on a device of DLPack's type {int(kind)}")
    device = _gpu(index, name) if kind in _DLPACK_GPU else None
    # The array's library makes the default stream wait until the array is ready.
    exported = StridedMemoryView.from_dlpack(array, LEGACY_STREAM if device else -1)
    # cuda.core does not know DLPack's codes for fp8.
    declared = getattr(array, "dtype", None)
    dtype = element_type(declared if "float8" in str(declared) else exported.dtype, name)
    strides = exported.strides or row_major_strides(exported.shape)
    writable = not exported.readonly
    view = ArrayView(
        exported.ptr, exported.shape, strides, dtype, device, writable, DLPackExport(exported)
    )
    if device:
        view.current_stream = default_stream
    return view


class _JaxBuffer:
    """JAX reuses an array's memory as soon as it is dropped, knowing nothing of our streams."""

    def __init__(self, array: Any, exported: object, device: Device) -> None:
        self.array, self._exported, self._device = array, exported, device

    def __del__(self) -> None:
        # After a sticky error every call fails, and the next one will report it.
        with contextlib.suppress(Error):
            self._device.synchronize()


def _jax_view(array: Any, name: str) -> ArrayView:
    view = _dlpack_view(array, name)
    view.writable = False
    if view.device:
        view.owner = _JaxBuffer(array, view.owner, view.device)
    return view


def torch_empty(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return sys.modules["torch"].empty(shape, dtype=torch_type(dtype), device=like.device)


def torch_type(dtype: np.dtype[Any]) -> Any:
    if (found := getattr(sys.modules["torch"], type_name(dtype), None)) is None:
        raise ArgumentError(
            f"PyTorch has no type {dtype}",
            "Keep fp4 packed, as nv.f4e2m1x2. torch.float8_e4m3fn holds every value of fp6.",
        )
    return found


def cupy_empty(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    with like.device:
        return sys.modules["cupy"].empty(shape, dtype)


def jax_empty(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ArrayView:
    """A new array on a GPU. No other code refers to it yet, so it is safe to write."""
    array = sys.modules["jax"].numpy.empty(shape, dtype, device=like.device)
    view = _jax_view(array.block_until_ready(), "the result")
    view.writable = True
    return view


def jax_array(result: ArrayView, like: Any) -> Any:
    """The JAX array that holds a finished result."""
    if result.device is None:
        return sys.modules["jax"].device_put(result.as_numpy().copy(), like.device)
    owner = result.owner
    layout = result.as_numpy()
    if (
        not isinstance(owner, _JaxBuffer)
        or layout.size != owner.array.size
        or not layout.flags.carray
    ):
        raise ArgumentError(
            "the result is not a whole array from nv.empty_like",
            "Pass the whole array, and slice or transpose what comes back.",
        )
    result.device.synchronize()
    return owner.array.reshape(result.shape)
