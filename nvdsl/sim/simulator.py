"""The simulator as a `Device`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nvdsl import config
from nvdsl.device import DebugBuild, Device, Image, LaunchShape, TensorMapFields
from nvdsl.errors import DeviceError, KernelError, Place
from nvdsl.sim.checks.stream_order import Task
from nvdsl.sim.engine.launch import Launch, resident_blocks
from nvdsl.sim.engine.program import Kernel, Program
from nvdsl.sim.engine.streams import Streams
from nvdsl.sim.engine.trial import take_results_from, try_checked_build
from nvdsl.sim.hardware import DEVICE_START, GPUS, Gpu
from nvdsl.sim.memory import tensor_map
from nvdsl.sim.memory.heap import Allocation, Heap, host_bytes
from nvdsl.sim.profile import Counter, LaunchProfile
from nvdsl.sim.ptx.scalars import Array

#: What the host gets for device memory that nothing wrote: NaN in every float type.
_POISON = 0xFF
#: As cooperative groups lay it out: a size, and the barrier's counter.
_GRID_WORKSPACE_BYTES = 8

#: Takes a kernel's handle, its launch's shape and its parameters.
Watcher = Callable[[Kernel, LaunchShape, tuple[bytes, ...]], None]


class Output(Protocol):
    """Takes what one launch prints, in place of `sys.stdout`."""

    def write(self, text: str, /) -> object: ...
    def close(self) -> None: ...


def _kernel_to_run(program: Program, name: str) -> Kernel:
    return (program.marked if config.sim_traps() else program).kernel(name)


class Simulator(Device):
    """A GPU that runs PTX on the CPU, and checks it. By default it is that of NVDSL_SIM_GPU.

    A fault is raised as a `KernelError` from the call that ran the kernel. With `on_fault`, faults
    that hardware would most likely survive are passed to it instead, once for each line and kind,
    and the run carries on.
    """

    def __init__(
        self,
        gpu: Gpu | None = None,
        *,
        on_fault: Callable[[KernelError], None] | None = None,
        open_output: Callable[[], Output] | None = None,
        step_limit: int | None = None,
    ) -> None:
        self.gpu = gpu or GPUS[config.sim_gpu()]
        self.info = self.gpu.info
        self._on_fault, self._open_output, self._step_limit = on_fault, open_output, step_limit
        self._reported: set[tuple[str, Place | None]] = set()
        self._lock = threading.RLock()
        self._heap = Heap(self.info.memory_bytes)
        self._streams = Streams()
        self._programs: weakref.WeakKeyDictionary[Image, Program] = weakref.WeakKeyDictionary()
        self._launch_numbers = count(1)
        self._profiles: list[LaunchProfile] | None = None
        self._watchers: list[Watcher] = []

    def alloc(self, nbytes: int, name: str = "", stream: int | None = None) -> int:
        with self._lock:
            allocation = self._heap.allocate(nbytes, name)
            if stream is not None:
                # No address is reused here, but a GPU's pool may give out whatever was freed.
                allocation.last_users = self._streams.order.users_of_freed
            return allocation.start

    def alloc_managed(self, nbytes: int, name: str = "") -> int:
        with self._lock:
            return self._heap.allocate(nbytes, name, managed=True).start

    def free(self, address: int, stream: int | None = None) -> None:
        with self._lock:
            allocation = self._heap.starting_at(address)
            self._streams.order.note_free(allocation)
            self._streams.when_idle(lambda: self._heap.release(allocation))

    def register_host(self, address: int, nbytes: int) -> None:
        with self._lock:
            self._heap.adopt(address, nbytes)

    def unregister_host(self, address: int) -> None:
        with self._lock:
            self.synchronize()
            self._heap.release(self._heap.starting_at(address))

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        if not nbytes:
            return
        with self._lock:
            target, to = self._heap.locate(destination, nbytes)
            origin, at = self._heap.locate(source, nbytes)
            data = origin.data[at : at + nbytes] if origin else host_bytes(source, nbytes)
            if origin is None and not self._streams.is_idle(stream):
                data = data.copy()
            space = target.data[to : to + nbytes] if target else host_bytes(destination, nbytes)

            task = self._streams.task(stream, "a copy")

            def move() -> None:
                self._check_move(task, nbytes, (origin, at, False), (target, to, True))
                space[:] = data
                written = None if origin is None else origin.written
                if written is None or written[at : at + nbytes].all():
                    if target:
                        target.mark_written(to, to + nbytes)
                elif target and target.start > DEVICE_START:
                    target.flags()[to : to + nbytes] = written[at : at + nbytes]
                elif self._on_fault is None:
                    space[written[at : at + nbytes] == 0] = _POISON

            self._streams.submit(stream, move)
            if target is None and self._streams.is_idle(stream):
                # A copy to pageable memory returns only once it is done.
                self._streams.synchronize(stream)

    def _check_move(
        self, task: Task | None, nbytes: int, *sides: tuple[Allocation | None, int, bool]
    ) -> None:
        if task is None:
            return
        errors = [task.move(each, at, nbytes, writes) for each, at, writes in sides if each]
        task.finish()
        for error in filter(None, errors):
            if not self._on_fault:
                raise error
            self._report_once(error)

    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        nbytes = len(pattern) * count
        if not nbytes:
            return
        with self._lock:
            target, to = self._heap.locate(address, nbytes)
            if target is None or len(pattern) not in (1, 2, 4) or address % len(pattern):
                raise DeviceError(f"cannot fill {address:#x} with a {len(pattern)}-byte pattern")

            task = self._streams.task(stream, "a fill")

            def write(target: Allocation = target) -> None:
                self._check_move(task, nbytes, (target, to, True))
                unit = f"u{len(pattern)}"
                target.data[to : to + nbytes].view(unit)[:] = np.frombuffer(pattern, unit)
                target.mark_written(to, to + nbytes)

            self._streams.submit(stream, write)

    def extent(self, address: int) -> range | None:
        """The addresses of the allocation that holds `address`."""
        with self._lock:
            found = self._heap.at_or_below(address)
        return range(found.start, found.end) if found and address < found.end else None

    def peek(self, addresses: Array, nbytes: int) -> Array | None:
        with self._lock:
            allocation, _ = self._heap.locate(int(addresses[0]), nbytes)
            assert allocation is not None
            offsets, written = addresses - allocation.origin, allocation.written
            if written is not None and not sliding_window_view(written, nbytes)[offsets].all():
                return None
            rows: Array = sliding_window_view(allocation.data, nbytes)[offsets]
            return rows

    def load(self, image: Image, name: str) -> Any:
        with self._lock:
            if image not in self._programs:
                self._programs[image] = Program(image, self._heap, self.gpu)
            return self._programs[image].kernel(name)

    def encode_tensor_map(self, fields: TensorMapFields) -> bytes:
        encoded = tensor_map.encode(fields)
        if tensor_map.needs_blackwell(fields) and self.info.compute_capability < (10, 0):
            raise DeviceError(
                f"the {self.info.name} lacks sub-byte types, wide swizzle atoms and wide im2col",
                "Such a tensor map needs a Blackwell GPU.",
            )
        return encoded

    def replace_map_address(self, encoded: bytes, address: int) -> bytes:
        return tensor_map.encode(tensor_map.decode(encoded)._replace(address=address))

    def launch(self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0) -> None:
        if not isinstance(function, Kernel) or function.program.heap is not self._heap:
            raise DeviceError("this kernel was not loaded by this simulator")
        with self._lock:
            program, debug = function.program, self._debug_build(function)
            shipped = _kernel_to_run(program, function.name)
            function = _kernel_to_run(program.stopping, function.name) if debug else shipped
            report = self._report_once if self._on_fault else None
            launch = Launch(function, shape, parameters, next(self._launch_numbers), report)
            if function.attributes.cooperative:
                self.require_resident(function, shape)
            if self._open_output:
                output = self._open_output()
                launch.print, launch.on_end = output.write, output.close
            launch.step_limit = self._step_limit or launch.step_limit
            launch.before_start = partial(self._before_start, shipped)
            launch.on_stop = self._streams.stopped()(debug.stop) if debug else None
            if self._profiles is not None:
                self._profiles.append(
                    LaunchProfile(function.name, launch.shape, function.program.image)
                )
                launch.profile = Counter(self._profiles[-1])
            launch.task = self._streams.task(stream, f"`{function.name}`", function)
            with self._grid_workspace(launch):
                self._streams.submit(stream, launch)

    def _debug_build(self, kernel: Kernel) -> DebugBuild | None:
        """None unless the launch is to stop at breakpoints. A profile is of the code that ships."""
        debug, is_profiled = kernel.image.debug, self._profiles is not None or self._watchers
        return debug if debug and not is_profiled and debug.is_wanted() else None

    def _before_start(self, shipped: Kernel, launch: Launch) -> None:
        for watcher in self._watchers:
            data, places = launch.parameters.data, launch.kernel.parameters.items()
            parameters = tuple(bytes(data[at : at + each.nbytes]) for each, at in places)
            watcher(launch.kernel, launch.shape, parameters)
        try_checked_build(launch)
        if launch.on_stop:
            take_results_from(launch, shipped)

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        """Calls `watcher` just before each launch starts, when memory is as the launch finds it."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    @contextmanager
    def _grid_workspace(self, launch: Launch) -> Iterator[None]:
        """Each cooperative launch has its own, so that two on different streams never meet."""
        if launch.kernel.attributes.cooperative:
            words = self._heap.allocate(_GRID_WORKSPACE_BYTES, "the grid barrier", written=True)
            launch.grid_workspace = words.start
        try:
            yield
        finally:
            if launch.grid_workspace:
                self.free(launch.grid_workspace)

    def max_resident_blocks(self, function: Any, shape: LaunchShape) -> int:
        return resident_blocks(function, shape)

    def _report_once(self, error: KernelError) -> None:
        if self._on_fault and (error.kind, error.place) not in self._reported:
            self._reported.add((error.kind, error.place))
            self._on_fault(error)

    @contextmanager
    def profile(self) -> Iterator[list[LaunchProfile]]:
        """Counts what each launch in the `with` block does, line by line."""
        outer, self._profiles = self._profiles, (profiles := list[LaunchProfile]())
        try:
            yield profiles
        finally:
            self._profiles = outer
            if outer is not None:
                outer += profiles

    def synchronize(self, stream: int | None = None) -> None:
        with self._lock:
            self._streams.synchronize(stream)

    def create_stream(self) -> int:
        with self._lock:
            return self._streams.create()

    def destroy_stream(self, stream: int) -> None:
        with self._lock:
            self._streams.destroy(stream)

    def create_event(self, timed: bool = False) -> int:
        with self._lock:
            return self._streams.create_event()

    def destroy_event(self, event: int) -> None:
        with self._lock:
            self._streams.marker(event)
            del self._streams.events[event]

    def record_event(self, event: int, stream: int = 0) -> None:
        with self._lock:
            self._streams.record(event, stream)

    def wait_event(self, event: int, stream: int = 0) -> None:
        with self._lock:
            self._streams.wait(event, stream)

    def synchronize_event(self, event: int) -> None:
        with self._lock:
            self._streams.synchronize_event(event)

    def elapsed_ms(self, start: int, end: int) -> float:
        raise DeviceError("the simulator has no clock", "Measure times on a GPU.")
