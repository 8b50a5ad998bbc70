"""`nv.benchmark`: the time that a GPU spends on some work, apart from the host's."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, DeviceError, Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.runtime import devices, frameworks
from nvdsl.runtime.arrays import allocate
from nvdsl.runtime.observers import is_intercepted
from nvdsl.runtime.signatures import StreamLike
from nvdsl.runtime.streams import Stream, release_quietly, stream_handle
from nvdsl.tuning.spin_kernel import SLEEP_NANOSECONDS, spin

K = TypeVar("K")
Work = Callable[[], object]

#: The limit on the spin kernel's time. No spin is long enough for work that synchronises.
_MAX_SPIN_SECONDS = 0.005


@dataclass(frozen=True)
class Timing:
    """What `nv.benchmark` measured for one function."""

    #: A tuple with the time of each round, in milliseconds.
    samples_ms: tuple[float, ...]

    @property
    def median_ms(self) -> float:
        """Their median."""
        return statistics.median(self.samples_ms)

    def __repr__(self) -> str:
        low, high = min(self.samples_ms), max(self.samples_ms)
        return f"<{self.median_ms:.4g} ms, from {low:.4g} to {high:.4g}>"


def can_measure(device: Device) -> bool:
    return device.info.kind == "cuda" and not is_intercepted()


def measure(
    works: Sequence[Work],
    device: Device,
    stream: int,
    rounds: int,
    flush_l2: bool,
    reset: Work = lambda: None,
) -> list[Timing]:
    """Each work must have run once. `reset` is queued before each, and is not timed."""
    flush_buffer = allocate(2 * device.info.l2_bytes if flush_l2 else 1, "u1", device, stream)
    launch_spin = spin.configure(grid=1, block=1, stream=stream)
    samples: list[list[float]] = [[] for _ in works]
    host_seconds = [0.0] * len(works)
    with contextlib.ExitStack() as cleanup:

        def new_event() -> int:
            event = device.create_event(timed=True)
            cleanup.callback(release_quietly, device.destroy_event, event)
            return event

        spans = [(new_event(), new_event()) for _ in works]
        # The first round warms up, and shows how long the host takes.
        for turn in range(1 + rounds):
            # Clocks drift as the GPU warms, so each work takes each place in the order.
            for index in ((turn + place) % len(works) for place in range(len(works))):
                reset()
                if flush_l2:
                    device.fill(flush_buffer._view.address, b"\0", flush_buffer.size, stream)
                # The host queues all of the work while the GPU spins, so that it has no gaps.
                spin_seconds = min(2 * host_seconds[index], _MAX_SPIN_SECONDS)
                launch_spin(flush_buffer, math.ceil(spin_seconds * 1e9 / SLEEP_NANOSECONDS))
                began = time.perf_counter()
                device.record_event(spans[index][0], stream)
                works[index]()
                device.record_event(spans[index][1], stream)
                host_seconds[index] = time.perf_counter() - began
            device.synchronize()
            for times, span in zip(samples, spans, strict=True):
                times.append(device.elapsed_ms(*span))
    return [Timing(tuple(times[1:])) for times in samples]


@overload
def benchmark(
    work: Work, *, rounds: int = 30, flush_l2: bool = True, stream: StreamLike = None
) -> Timing: ...
@overload
def benchmark(
    work: Mapping[K, Work], *, rounds: int = 30, flush_l2: bool = True, stream: StreamLike = None
) -> dict[K, Timing]: ...
def benchmark(
    work: Any, *, rounds: int = 30, flush_l2: bool = True, stream: StreamLike = None
) -> Any:
    """Times work on a GPU, less the cost of launching it, like Triton's `do_bench`.

    Args:
        work: A function of no arguments that queues work, or a dict of such, which take turns. Each
            first runs twice untimed.
        rounds: How many times each is timed, from 1.
        flush_l2: Whether L2 is overwritten before each run.
        stream: The `nv.StreamLike` that the work goes to. By default it is PyTorch's current one,
            or the default stream.

    Returns:
        An `nv.Timing`, or a dict of them.

    Limits:
        The simulator has no clock, and raises an `nv.DeviceError`: use `nv.estimate`. The copies of
        host arrays are timed too.
    """
    works = list(work.values()) if isinstance(work, Mapping) else [work]
    try:
        if not works or not all(map(callable, works)):
            raise ArgumentError(
                "there is no function to time",
                "Write nv.benchmark(lambda: kernel[grid, block](x)), or pass a dict of such.",
            )
        if is_intercepted():
            raise ArgumentError("nv.benchmark is called within an estimate", "Call it outside.")
        if not isinstance(rounds, int) or rounds < 1:
            raise ArgumentError(f"rounds is {rounds!r}", "Give a positive integer.")
        device, current = frameworks.torch_device_and_stream() or (devices.default_device(), 0)
        device = stream._device if isinstance(stream, Stream) else device
        if device.info.kind == "sim":
            raise DeviceError(
                "the simulator has no clock",
                "Time it on a GPU. nv.estimate gives an estimate here.",
            )
        handle = current if stream is None else stream_handle(stream, device)
    except Error as error:
        raise for_the_caller(error) from None
    for each in works:
        each()
    timings = measure(works, device, handle, rounds, flush_l2)
    return dict(zip(work, timings, strict=True)) if isinstance(work, Mapping) else timings[0]
