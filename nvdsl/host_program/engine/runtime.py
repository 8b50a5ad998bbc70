"""The runtime interface on a `Device`. `lowering/interface.py` lists its functions."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nvdsl.device import TENSOR_MAP_BYTES, Device, LaunchShape, TensorMapFields
from nvdsl.errors import ArgumentError, Error, KernelError, Place
from nvdsl.runtime import printing
from nvdsl.runtime.observers import worker_for
from nvdsl.runtime.tensor_maps import encode_fields

#: A chain is a sequence of ops linked by async tokens. More than this share a stream, which is
#: safe, as program order respects every token.
MAX_SIDE_STREAMS = 16


class Runtime:
    """The state of one run of a host program: its streams, and all that it holds."""

    def __init__(
        self, device: Device, kernels: Sequence[Any], stream: int, names: Sequence[str]
    ) -> None:
        self.site = b""
        self._device, self._worker = device, worker_for(device)
        self._kernels = kernels
        self._names = names
        self._output = printing.open_output()
        self._stream = stream
        self._side_streams: list[int] = []
        self._busy: set[int] = set()
        self._start: int | None = None
        #: By address, the stream that it was allocated on; None if it is not from the pool.
        self._allocations: dict[int, int | None] = {}
        self._registered: dict[int, int] = {}

    @property
    def place(self) -> Place | None:
        """The line of the op that is being run."""
        file, _, line = self.site.decode().rpartition(":")
        return Place(file, int(line)) if file else None

    def caller_stream(self) -> int:
        return self._stream

    def begin_chain(self) -> int:
        """A stream that no open chain is on: the caller's if it is free."""
        if self._start is None:
            # Other streams wait for the caller's earlier work, but not for the first chain.
            self._start = self._device.create_event()
            self._device.record_event(self._start, self._stream)
        idle = [s for s in (self._stream, *self._side_streams) if s not in self._busy]
        if not idle and len(self._side_streams) < MAX_SIDE_STREAMS:
            self._side_streams.append(self._device.create_stream())
            idle = self._side_streams[-1:]
            self._device.wait_event(self._start, idle[0])
        stream = idle[0] if idle else self._stream
        self._busy.add(stream)
        return stream

    def order(self, stream: int, after: int) -> None:
        self._device.order(stream, after)

    def wait(self, stream: int) -> None:
        self._device.synchronize(stream)
        self._busy.discard(stream)

    def wait_all(self) -> None:
        for stream in (self._stream, *self._side_streams):
            self.wait(stream)

    def alloc(self, nbytes: int, managed: int, buffer: int, name: bytes) -> int:
        if nbytes < 0:
            raise ArgumentError(f"cannot allocate {nbytes} bytes")
        if nbytes == 0:
            return 0
        label = self._names[buffer] if 0 <= buffer < len(self._names) else name.decode()
        label = label or f"the gpu.alloc at {self.site.decode() or '?'}"
        # Only traced programs name buffers. They use one stream, so the pool is safe for them.
        stream = self._stream if (name or buffer >= 0) and not managed else None
        if managed:
            address = self._device.alloc_managed(nbytes, label)
        else:
            address = self._worker.alloc(nbytes, label, stream)
        self._allocations[address] = stream
        return address

    def free(self, address: int) -> None:
        if address:
            self._worker.free(address, self._allocations.get(address))
            self._allocations.pop(address, None)

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        if nbytes:
            self._worker.copy(destination, source, nbytes, stream)

    def fill(self, address: int, pattern: int, width: int, count: int, stream: int) -> None:
        data = pattern.to_bytes(8, "little", signed=True)[:width]
        if count and width <= 4:
            self._worker.fill(address, data, count, stream)
        elif count:
            # A device fills with at most four bytes: write one element, then keep doubling it.
            self._worker.fill(address, data[:4], 1, stream)
            self._worker.fill(address + 4, data[4:], 1, stream)
            done, total = width, width * count
            while done < total:
                self._worker.copy(address + done, address, min(done, total - done), stream)
                done *= 2

    def register_host(self, address: int, nbytes: int) -> None:
        """Ranges that overlap become one, as the driver registers a byte only once."""
        end = address + nbytes
        if not nbytes or any(a <= address and end <= b for a, b in self._registered.items()):
            return
        for start, stop in list(self._registered.items()):
            if start < end and address < stop:
                self.unregister_host(start)
                address, end = min(address, start), max(end, stop)
        self._device.register_host(address, end - address)
        self._registered[address] = end

    def unregister_host(self, address: int) -> None:
        if address in self._registered:
            self.wait_all()
            del self._registered[address]
            self._device.unregister_host(address)

    def encode_tensor_map(
        self, out: int, data_type: int, address: int, rank: int, axes: int, *modes: int
    ) -> None:
        sizes, strides, box = map(tuple, (ctypes.c_int64 * rank * 3).from_address(axes))
        interleave, swizzle, l2_promotion, oob_fill = modes
        tensor = data_type, address, sizes, strides[1:], box, (1,) * rank
        fields = TensorMapFields(*tensor, interleave, swizzle, l2_promotion, oob_fill)
        ctypes.memmove(out, encode_fields(self._device, fields), TENSOR_MAP_BYTES)

    def launch(self, kernel: int, *arguments: int) -> None:
        gx, gy, gz, bx, by, bz, cx, cy, cz, shared_bytes, parameters, stream = arguments
        if min(gx, gy, gz) < 0:
            raise ArgumentError(f"the grid is ({gx}, {gy}, {gz}), and no size may be negative")
        if gx and gy and gz:
            shape = LaunchShape((gx, gy, gz), (bx, by, bz), (cx, cy, cz), shared_bytes)
            self._worker.launch(self._kernels[kernel], shape, parameters, stream)

    def fail(self, message: bytes) -> None:
        raise KernelError("assert", message.decode() or "assertion failed")

    def write(self, text: bytes) -> None:
        self._output.write(text.decode(errors="replace"))

    def pause(self) -> None:
        """Does nothing: calling into Python is what handles signals and lets other threads run."""

    def finish(self) -> None:
        """Makes the caller's stream wait for the chains that were left open."""
        for stream in self._busy - {self._stream}:
            self.order(self._stream, stream)
        if self._registered:
            self.wait_all()

    def release(self) -> None:
        """Gives back all that the program still holds, even if the device has failed."""
        device = self._device
        steps: list[Callable[[], None]] = [
            *(partial(self._worker.free, *allocation) for allocation in self._allocations.items()),
            *([self.wait_all] if self._registered else []),
            *(partial(device.unregister_host, address) for address in self._registered),
            *(partial(device.destroy_stream, stream) for stream in self._side_streams),
            *([] if self._start is None else [partial(device.destroy_event, self._start)]),
        ]
        for step in steps:
            # After a sticky error every call fails, and the first error is the one to report.
            with contextlib.suppress(Error):
                step()
