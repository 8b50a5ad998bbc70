"""`cp.async` (sm_80 and later): a thread copies from global to shared memory in the background."""

from __future__ import annotations

from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvgpu, nvvm
from nvdsl.language.core.arithmetic import maximum, minimum, where
from nvdsl.language.core.conversion import integer, raw_index, static_integer
from nvdsl.language.core.values import Scalar
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.memory.vector_access import chunks
from nvdsl.language.target import device_target
from nvdsl.runtime.spans import VECTOR_BYTES


def copy_async(destination: Tensor, source: Tensor, *, count: int | Scalar | None = None) -> None:
    """Starts this thread's copy of a short row from global to shared memory: PTX's `cp.async`.

    Finish it with `nv.commit_copies` and `nv.wait_copies`, or with `MBarrier.arrive_after_copies`.
    `nv.copy` moves a whole tile.

    Args:
        destination: A row or an element of shared memory, whose length is known at compile time.
        source: One of global memory, with the same type and length.
        count: How many elements to read, which may be a run-time value. The rest are zeros, and may
            be out of range.

    Limits:
        Both are contiguous, and are known to start on and to be a multiple of 4 bytes; 16 is
        fastest. The simulator reports an access before the wait as a `race`.

    GPUs:
        sm_80 and later.
    """
    device_target("nv.copy_async", "cp.async")
    destination, source = (
        require_tensor(destination, "the destination"),
        require_tensor(source, "the source"),
    )
    if count is not None:
        count = integer(count, "count")
        source = _counted(source, count)
    destination, source = (t if t.ndim else t.at(None) for t in (destination, source))
    destination, source = destination._tile(), source._tile(checked=count is None)
    # A slice that counts from the end may lose its alignment, which is then a fault on a GPU too.
    destination, exact = destination._as_usually_aligned(), source
    source = source._as_usually_aligned()
    if count is not None and source is not exact:
        source = source._with(start=where(count > 0, source._start, 0))
    alike = (
        destination.dtype is source.dtype
        and source.ndim == 1
        and is_same(source.shape[0], destination.shape[-1])
    )
    if not alike or (destination._memory.space, source._memory.space) != ("shared", "global"):
        raise CompileError(
            f"this copies {source!r} to {destination!r}",
            "Copy a row of global memory to a row of shared memory of the same type and length.",
        )
    size, length = source.dtype.itemsize, destination.shape[0]
    width = min(chunks(destination)[0][1], chunks(source)[0][1])
    while length % width:
        width //= 2
    if width * size < 4:
        raise CompileError(
            f"cp.async moves 4, 8 or 16 aligned bytes, and these rows allow only {width * size}",
            "Pad the array's rows to 16 bytes and start on a multiple of them; nv.assume_multiple "
            "states what the compiler cannot see.",
        )
    for first in range(0, length, width):
        read = None if count is None else maximum(minimum(count - first, width), 0)
        to, origin = (tensor._memref_at([first], width) for tensor in (destination, source))
        start_copy(to, origin, width, size, read)


def start_copy(destination: Any, source: Any, width: int, itemsize: int, read: Any) -> None:
    """One instruction, between two memrefs with their indices. Past `read` elements come zeros."""
    nvgpu.device_async_copy(
        *destination,
        *source,
        width,
        src_elements=None if read is None else raw_index(read),
        # Only whole 16-byte copies may pass by L1.
        bypass_l1=width * itemsize == VECTOR_BYTES or None,
    )


def _counted(source: Tensor, count: int | Scalar) -> Tensor:
    """Only the elements that are read need be in range, so a copy of none may start anywhere."""
    source = source._excused(count <= 0)
    if source.ndim == 1 and (extent := source._extents[0]) is not None:
        source._require_length(0, minimum(count, extent), exactly=False)
    return source


def commit_copies() -> None:
    """Closes a group of this thread's `nv.copy_async` calls: `cp.async.commit_group`.

    GPUs:
        sm_80 and later.
    """
    device_target("nv.commit_copies", "cp.async")
    nvgpu.device_async_create_group([])


def wait_copies(pending: int = 0) -> None:
    """Waits for this thread's committed groups of copies: `cp.async.wait_group`.

    Other threads need a barrier after it, before they read what was copied.

    Args:
        pending: How many of the newest groups may stay in flight: 0 to 63, known at compile time.

    GPUs:
        sm_80 and later.
    """
    device_target("nv.wait_copies", "cp.async")
    # nvgpu's wait takes a group's token, which a loop would have to carry.
    nvvm.cp_async_wait_group(static_integer(pending, "pending", 0, 63))
