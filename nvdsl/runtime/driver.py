"""Calling the CUDA driver, and turning its failures into nvdsl's errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from nvdsl.device import TENSOR_MAP_BYTES, TensorMapFields
from nvdsl.errors import CompileError, DeviceError, Error, FaultKind, KernelError

# The tables below are keyed by a CUresult's name, less its prefix.
_FAULTS: dict[str, FaultKind] = {
    "ILLEGAL_ADDRESS": "out-of-bounds",
    "HARDWARE_STACK_ERROR": "out-of-bounds",
    "MISALIGNED_ADDRESS": "misaligned",
    "ASSERT": "assert",
    "LAUNCH_TIMEOUT": "deadlock",
    "ILLEGAL_INSTRUCTION": "illegal",
    "INVALID_ADDRESS_SPACE": "illegal",
    "INVALID_PC": "illegal",
    "LAUNCH_FAILED": "illegal",
}
_UPDATE_DRIVER = "Update the NVIDIA driver."
_REMEDIES = {
    "OUT_OF_MEMORY": "Free some device arrays, or work on a part at a time.",
    "NO_BINARY_FOR_GPU": "Compile for this GPU, or set NVDSL_DEVICE=sim.",
    "INVALID_PTX": "Correct the PTX, or compile it for this GPU.",
    "INVALID_IMAGE": _UPDATE_DRIVER,
    "UNSUPPORTED_PTX_VERSION": _UPDATE_DRIVER,
    "SYSTEM_DRIVER_MISMATCH": "Restart the machine, so that both parts of the driver match.",
    "INVALID_HANDLE": "Use streams and events of this GPU that still exist.",
    "INVALID_CLUSTER_SIZE": "Use the cluster that the kernel declares, or a smaller one.",
    "STREAM_CAPTURE_UNSUPPORTED": "While a graph is captured, pass only device arrays.",
    "STREAM_CAPTURE_IMPLICIT": "While a graph is captured, launch on the stream that captures it.",
}


_ASSERT_MESSAGE = re.compile(r"\bassert_message_\d+\[\d+\] = \{([\d, ]*)\}")
_MESSAGES_SHOWN = 8
#: Those of the kernels that were loaded, the latest last. The driver's error does not carry one.
_assert_messages: dict[str, None] = {}


def note_assert_messages(ptx: str) -> None:
    for codes in _ASSERT_MESSAGE.findall(ptx):
        _assert_messages[bytes(map(int, codes.split(","))).decode(errors="replace")] = None


def _which_assert() -> str:
    latest = list(_assert_messages)[-_MESSAGES_SHOWN:]
    lines = ["The driver has printed its message to stderr. The kernels loaded last can say:"]
    return ". " + "\n    ".join(lines + latest) if latest else ""


def code_of(status: Any) -> str:
    return str(status.name).removeprefix("CUDA_ERROR_")


def error_of(status: Any, failure: str) -> Error:
    """`failure` says what went wrong in the user's terms, and the driver says why."""
    unknown, text = cu.cuGetErrorString(status)
    reason = status.name if unknown else f"{text.decode()} ({status.name})"
    if kind := _FAULTS.get(code_of(status)):
        return KernelError(
            kind,
            f"a kernel launched earlier faulted on the GPU: {reason}"
            + _which_assert() * (kind == "assert"),
            "The error is sticky: all further work on this GPU fails until the process "
            "restarts. Run with NVDSL_DEVICE=sim to find the line.",
        )
    error = CompileError if code_of(status) == "INVALID_PTX" else DeviceError
    return error(f"{failure}: {reason}", _REMEDIES.get(code_of(status), ""))


def check(function: Callable[..., Any], *args: Any, failure: str = "") -> Any:
    """Calls the driver, and returns the call's result if it has one."""
    status, *results = function(*args)
    if status:
        raise error_of(status, failure or f"the CUDA driver's {function.__name__} failed")
    return results[0] if results else None


@functools.cache
def library(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """A `PyDLL` keeps the GIL, which is quicker for calls that never wait."""
    return kind("libcuda.so.1")


@contextlib.contextmanager
def outside_any_capture() -> Iterator[None]:
    """Allocating, freeing or waiting would otherwise invalidate a graph capture on any stream."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        check(cu.cuThreadExchangeStreamCaptureMode, previous)


# Like the bindings' functions, these return a status and then a result.


def ask_is_capturing(stream: int) -> tuple[Any, bool]:
    status, state = cu.cuStreamIsCapturing(stream)
    # The legacy default stream cannot be used while a blocking stream is capturing.
    if code_of(status) == "STREAM_CAPTURE_IMPLICIT":
        return 0, True
    return status, state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def ask_capture_info(stream: int) -> tuple[Any, tuple[Any, Any]]:
    status, state, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if not status and state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        status = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    return status, (number, graph)


def ask_has_happened(event: int) -> tuple[Any, bool]:
    (status,) = cu.cuEventQuery(event)
    return (0, False) if code_of(status) == "NOT_READY" else (status, True)


class MapSlot:
    """Room for a tensor map. cuda.h wants it on 64 bytes, and the bindings put theirs on 16."""

    def __init__(self) -> None:
        space = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        padding = -ctypes.addressof(space) % TENSOR_MAP_BYTES
        self.bytes = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(space, padding)
        self.address = ctypes.c_void_p()
        replace = library(ctypes.PyDLL).cuTensorMapReplaceAddress
        self.replace = functools.partial(replace, ctypes.byref(self.bytes), self.address)


def encode_map(fields: TensorMapFields) -> tuple[Any, bytes]:
    result, rank = MapSlot().bytes, len(fields.sizes)
    longs, words, ints = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank, ctypes.c_int * rank
    tensor = fields.data_type, rank, ctypes.c_void_p(fields.address)
    head = result, *tensor, longs(*fields.sizes), longs(*fields.strides)
    steps = words(*fields.element_strides), fields.interleave
    tail = fields.swizzle, fields.l2_promotion, fields.oob_fill
    if not fields.im2col:
        status = library().cuTensorMapEncodeTiled(*head, words(*fields.box), *steps, *tail)
    elif (mode := fields.im2col.wide_mode) is None:
        box = ints(*fields.im2col.lower), ints(*fields.im2col.upper), *fields.box
        status = library().cuTensorMapEncodeIm2col(*head, *box, *steps, *tail)
    else:
        wide = *fields.im2col.lower, *fields.im2col.upper, *fields.box
        status = library().cuTensorMapEncodeIm2colWide(*head, *wide, *steps, mode, *tail)
    return cu.CUresult(status), result.raw


#: Drivers up to this one may set bit 85 in the map of a tensor under 128 KiB, and a Blackwell GPU
#: can then fault. CUTLASS and Triton clear it too.
LAST_DRIVER_WITH_BIT_85 = 13010
SMALL_TENSOR_BYTES = 128 << 10
_BYTE_85, _BIT_85 = 85 // 8, 1 << 85 % 8


def has_bit_85(encoded: bytes) -> bool:
    return bool(encoded[_BYTE_85] & _BIT_85)


def without_bit_85(encoded: bytes) -> bytes:
    cleared = bytearray(encoded)
    cleared[_BYTE_85] &= ~_BIT_85
    return bytes(cleared)
