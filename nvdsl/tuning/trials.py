"""Finding the time of each configuration of one call, and leaving its arrays as they were.

A function may do some work only at its first call, as when it packs a weight and caches it. So
each configuration runs twice in earnest, and only the writes that the second run makes are undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, CompileError, Error
from nvdsl.runtime import printing
from nvdsl.runtime.observers import Observer, current_observer, observed_by
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.builds import Build
from nvdsl.tuning.restore import Snapshot, WriteLog, overlaps_any, snapshots
from nvdsl.tuning.timing import Work, measure

T = TypeVar("T")

_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 15
#: Only what comes so close to the best in the first rounds is timed further.
_FINALIST_RATIO = 1.2


class _DryRun(Observer):
    is_dry_run = True

    def __init__(self) -> None:
        self.builds: set[Build] = set()

    def skipped(self, build: Build) -> None:
        self.builds.add(build)


class UnrepeatedRun(NamedTuple):
    """A first run that a later one would not repeat. It counts as the user's call."""

    position: int
    result: Any
    printed: list[bytes]
    written: list[ArrayView]
    #: Its arrays, as it left them.
    left: list[Snapshot]


class Trials:
    """`outcomes` gets each configuration's milliseconds, or why it was dropped."""

    def __init__(
        self,
        name: str,
        runs: Mapping[int, Work],
        labels: Callable[[int], str],
        device: Device,
        stream: int,
    ) -> None:
        self._name, self._runs, self._labels = name, dict(runs), labels
        self._device, self._stream = device, stream
        #: What every run overwrites, by range of bytes. Of two that overlap, the earlier is true.
        self._recurring: dict[tuple[int, int], Snapshot] = {}
        self._arguments: list[Snapshot] = []
        self.outcomes: dict[int, float | str] = {}
        self.unrepeated_run: UnrepeatedRun | None = None

    def compile_in_parallel(self) -> None:
        """For a kernel alone: a function could cache the result of a launch that was left out."""
        dry_runs = {index: _DryRun() for index in self._runs}
        for index, run in self._progress("tracing", self._runs):
            with self._dropped_if_unfit(index), observed_by(dry_runs[index]):
                run()
        pool = ThreadPoolExecutor()
        try:
            builds = set().union(*(dry.builds for dry in dry_runs.values()))
            jobs = {build: pool.submit(getattr, build, "binary") for build in builds}
            for index, _ in self._progress("compiling", self._runs):
                with self._dropped_if_unfit(index):
                    for build in dry_runs[index].builds:
                        jobs[build].result()
        finally:
            pool.shutdown(cancel_futures=True)

    def fastest(self, arguments: Iterable[ArrayView]) -> int | None:
        """`exposed` are arrays that a run may write other than through nvdsl."""
        self._device.synchronize()
        self._arguments = snapshots(arguments, self._stream)
        try:
            with observed_by(None), printing.muted():
                for index, run in self._progress("trying", self._runs):
                    with self._dropped_if_unfit(index):
                        self._run_twice(index, run)
                position = self._time_all() if self._runs else None
        except BaseException:
            # After a fault the context refuses everything, and the fault is the error to raise.
            with contextlib.suppress(Error):
                self._finish()
            raise
        self._finish()
        return position

    def _run_twice(self, index: int, run: Work) -> None:
        self._synchronized(self._restore)
        first, result = WriteLog(self._device), None
        again = WriteLog(self._device, first)
        # A run that is unfit says so again, having shown which of its writes recur.
        with contextlib.suppress(CompileError, ArgumentError):
            result = first.record(run)
        seen = first.written
        unseen = [each.view for each in self._arguments if not overlaps_any(each.view, seen)]
        left, left_unseen = snapshots(seen, self._stream), snapshots(unseen, self._stream)
        self._synchronized(lambda: self._restore(skipping=seen))
        try:
            again.record(run)
        finally:
            self._find_recurring_writes(first, again)
        if self.unrepeated_run is None:
            changed = [each.view for each in left_unseen if not self._is_unchanged(each)]
            if changed or not first.is_repeated_by(again):
                left += left_unseen
                self.unrepeated_run = UnrepeatedRun(
                    index, result, first.printed, seen + changed, left
                )

    def _is_unchanged(self, snapshot: Snapshot) -> bool:
        return bytes(snapshot) == bytes(Snapshot(snapshot.view, self._stream))

    def _find_recurring_writes(self, first: WriteLog, again: WriteLog) -> None:
        """What only the second run wrote, as its temporaries, is put back just once."""
        held, temporary = first.written, []
        for snapshot in again.saved.values():
            if overlaps_any(view := snapshot.view, held):
                self._recurring.setdefault((view.low, view.high), snapshot)
            else:
                temporary.append(snapshot)
        self._synchronized(lambda: self._restore_all(temporary))
        # An argument that only the first run wrote stays so.
        once = [view for view in held if (view.low, view.high) not in self._recurring]
        self._arguments = [each for each in self._arguments if not overlaps_any(each.view, once)]

    def _restore(self, skipping: Iterable[ArrayView] = ()) -> None:
        arguments = [each for each in self._arguments if not overlaps_any(each.view, skipping)]
        self._restore_all([*arguments, *self._recurring.values()])

    def _restore_all(self, saved: list[Snapshot]) -> None:
        for snapshot in reversed(saved):
            snapshot.restore(self._stream)

    def _synchronized(self, restore: Work) -> None:
        """Restores with no work pending on any stream."""
        self._device.synchronize()
        restore()
        self._device.synchronize()

    def _finish(self) -> None:
        self._synchronized(self._restore)
        if call := self.unrepeated_run:
            # An outer function may be on trial too.
            if observer := current_observer():
                observer.will_use(self._device, call.written, call.written, self._stream)
            undone = [each.view for each in (*self._arguments, *self._recurring.values())]
            self._synchronized(
                lambda: self._restore_all([b for b in call.left if overlaps_any(b.view, undone)])
            )
            printing.write(b"".join(call.printed))

    def _time_all(self) -> int:
        candidates = list(self._runs)
        for _, rounds in self._progress("timing", dict(enumerate((_FIRST_ROUNDS, _FINAL_ROUNDS)))):
            works = [self._runs[index] for index in candidates]
            timings = measure(works, self._device, self._stream, rounds, True, self._restore)
            times = {index: each.median_ms for index, each in zip(candidates, timings, strict=True)}
            self.outcomes |= times
            slowest_kept = _FINALIST_RATIO * min(times.values())
            candidates = [index for index in candidates if times[index] <= slowest_kept]
            if len(candidates) == 1:
                break
        return min(candidates, key=times.__getitem__)

    @contextlib.contextmanager
    def _dropped_if_unfit(self, index: int) -> Iterator[None]:
        try:
            yield
        except (CompileError, ArgumentError) as error:
            self.outcomes[index] = error.cause
            del self._runs[index]
        except Exception as error:
            error.add_note(f"This happened while tuning {self._name} with {self._labels(index)}.")
            raise

    def _progress(self, step: str, items: Mapping[int, T]) -> Iterable[tuple[int, T]]:
        return tqdm(list(items.items()), f"tuning {self._name}: {step}", leave=False, disable=None)
