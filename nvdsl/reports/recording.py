"""`nv.record_regions`: the timeline of a block's `nv.region`s, from the GPU's own clock."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.device import Dim3
from nvdsl.errors import ArgumentError, DeviceError, Error
from nvdsl.estimator.results import Span
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.ir.trace import WARP
from nvdsl.runtime.observers import is_intercepted, observed_by
from nvdsl.runtime.region_records import Records, RegionObserver

if TYPE_CHECKING:
    from nvdsl.reports.sections import Section

#: A block of 1,024 threads then has a buffer of 1 GiB.
MAX_CAPACITY = 2**16


class RegionTotal(NamedTuple):
    """All that one name recorded, in all warps. The simulator gives only the number of runs."""

    #: How many times a warp passed through it.
    runs: int
    #: The SM cycles of all those runs.
    cycles: int | None = None
    #: Its part of the whole time of the warps that ran it, from 0 to 1.
    share: float | None = None

    def __str__(self) -> str:
        runs = f"{self.runs:,} run{'s' * (self.runs != 1)}"
        if self.cycles is None:
            return runs
        mean = self.cycles / self.runs
        return f"{runs} of {mean:,.0f} cycles on average, {self.share:.0%} of its warps' time"


@dataclass(frozen=True)
class LaunchRecording:
    """One block of one launch. On the simulator it has no cycles and no spans."""

    #: The kernel's name.
    kernel: str
    #: From the start of its first thread to the end of its last.
    cycles: int | None
    #: An `nv.RegionTotal` by name, in the order in which they first start.
    regions: Mapping[str, RegionTotal]
    #: How many records did not fit, in the thread that made most.
    dropped: int
    #: Each run of a region, with a `.track` for its warp, a `.label`, a `.place`, and a `.start`
    #: and an `.end` in SM cycles since the block's start.
    spans: tuple[Span, ...] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.kernel}: " + "\n  ".join(self._summary())

    def _summary(self) -> Iterator[str]:
        if self.cycles is None:
            yield "counts only, as the simulator has no clock"
        else:
            yield f"{self.cycles:,} cycles, measured"
        yield from (f"{name}: {total}" for name, total in self.regions.items())
        if self.dropped:
            yield (
                f"the buffer filled, and a warp's last {self.dropped:,} records were dropped: "
                "raise capacity= by that many"
            )

    def _section(self) -> Section:
        from nvdsl.reports.sections import Section
        from nvdsl.reports.timeline import Timeline

        title = self.kernel + ", with its later records dropped" * bool(self.dropped)
        timeline = Timeline(title, self.spans, None, "measured")
        return Section(title, timeline=timeline, notes=list(self._summary()))


@dataclass(frozen=True)
class Recording:
    """What `nv.record_regions` found. Printing it gives each region's share."""

    #: The block that recorded, as (x, y, z).
    block: Dim3
    #: A tuple with an `nv.LaunchRecording` for each launch that has regions, in order.
    launches: tuple[LaunchRecording, ...]
    #: The kernel and grid of each launch that has no such block, and so is left out.
    missed: tuple[tuple[str, Dim3], ...]

    def __str__(self) -> str:
        missed = (
            f"{kernel}: not recorded, as block {self.block} is outside its grid {grid}"
            for kernel, grid in self.missed
        )
        lines = [*map(str, self.launches), *missed]
        return "\n".join(lines) or "No kernel with an nv.region was launched."

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the timelines to a file.

        Args:
            path: `x.html` for a page, or `x.json` for a trace that Perfetto opens.

        Limits:
            A recording from the simulator has no timelines, and raises an `nv.DeviceError`.
        """
        from nvdsl.reports.page import save

        try:
            if not self.launches:
                raise ArgumentError("there is no timeline to save", str(self))
            if any(launch.cycles is None for launch in self.launches):
                raise DeviceError(
                    "the simulator has no clock, so there is no timeline to save",
                    "Record on a GPU. nv.estimate gives an estimated timeline here.",
                )
            save(
                path, f"Regions of block {self.block}", [each._section() for each in self.launches]
            )
        except Error as error:
            raise for_the_caller(error) from None


def record_regions(
    function: Callable[[], object], *, block: int | Sequence[int] = 0, capacity: int = 4096
) -> Recording:
    """Measures each `nv.region` of one block by the SM's clock, as with `clock64` by hand.

    Args:
        function: A function of no arguments that launches kernels. It is called once, with its
            kernels compiled anew to record.
        block: The `nv.block_idx` of the block that records in each launch: an int or a tuple.
        capacity: How many runs of regions each warp keeps, from 1 to 65,536. Later ones are
            dropped.

    Returns:
        An `nv.Recording`.

    Limits:
        The simulator has no clock, and only counts the runs. The host waits for each launch that
        records, so it cannot be captured in a graph, or estimated.
    """
    try:
        if not callable(function):
            raise ArgumentError(
                "there is no function to record",
                "Write nv.record_regions(lambda: kernel[grid, block](x)).",
            )
        if is_intercepted():
            raise ArgumentError(
                "an estimate runs no kernel, so it has nothing to record",
                "Call nv.record_regions outside the function that is estimated.",
            )
        index = _block_index(block)
        if not (isinstance(capacity, int | np.integer) and 1 <= capacity <= MAX_CAPACITY):
            raise ArgumentError(
                f"capacity is {capacity!r}", f"Give an integer from 1 to {MAX_CAPACITY}."
            )
    except Error as error:
        raise for_the_caller(error) from None
    launches: list[LaunchRecording] = []
    observer = RegionObserver(index, int(capacity), lambda each: launches.append(_decode(each)))
    with observed_by(observer):
        function()
    return Recording(index, tuple(launches), tuple(observer.missed))


def _block_index(block: Any) -> Dim3:
    try:
        given = [*map(operator.index, block if isinstance(block, tuple | list) else [block])]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3 or min(given) < 0:
        raise ArgumentError(
            f"block is {block!r}", "Give the nv.block_idx of the block to record, as 0 or (2, 1)."
        )
    x, y, z = (*given, 0, 0)[:3]
    return x, y, z


def _runs(records: Records) -> NDArray[np.int64]:
    """Rows of (warp, start, number, duration), in that order.

    Lanes that enter a region together make one run, which lasts until the last of them leaves.
    """
    rows, threads = records.starts.shape
    warps = np.broadcast_to(np.arange(threads) // WARP, (rows, threads))
    parts = warps, records.starts, records.numbers, records.durations
    # Nearly all are the same as their neighbour's, and need no sorting.
    is_new = records.starts != 0
    is_new[:, 1:] &= np.any([part[:, 1:] != part[:, :-1] for part in parts], axis=0)
    runs = np.unique(np.stack([part[is_new] for part in parts], axis=1), axis=0)
    is_last = np.ones(len(runs), np.bool_)
    is_last[:-1] = (runs[1:, :3] != runs[:-1, :3]).any(axis=1)
    return runs[is_last]


def _decode(records: Records) -> LaunchRecording:
    runs, born = _runs(records), records.lifetimes[0]
    ended = np.vstack([records.lifetimes, records.starts + records.durations]).max(axis=0)
    first_lanes, origin = np.arange(0, len(born), WARP), int(born.min())
    lifetimes = np.maximum.reduceat(ended, first_lanes) - np.minimum.reduceat(born, first_lanes)
    names = np.array([each.name for each in records.regions], object)[runs[:, 2]]
    totals = {}
    for name in dict.fromkeys(names[runs[:, 1].argsort(kind="stable")]):
        warps, _, _, durations = runs[[each == name for each in names]].T
        cycles = int(durations.sum())
        timed = cycles, cycles / max(int(lifetimes[np.unique(warps)].sum()), 1)
        totals[name] = (
            RegionTotal(len(warps), *timed) if records.is_timed else RegionTotal(len(warps))
        )
    if not records.is_timed:
        return LaunchRecording(records.kernel, None, totals, records.dropped, ())
    spans = tuple(
        Span(f"warp {warp}", start, start + duration, "region", *records.regions[number])
        for warp, start, number, duration in (runs - [0, origin, 0, 0]).tolist()
    )
    return LaunchRecording(
        records.kernel, int(ended.max()) - origin, totals, records.dropped, spans
    )
