"""Finding the time of each configuration of one call, and leaving its arrays as they were.

A function may do some work only at its first call, as when it packs a weight and caches it. So
each configuration really runs twice, and only the writes that the second run makes are undone.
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
#: Only configurations within this factor of the best get the final rounds.
_FINALIST_RATIO = 1.2


class _DryRun(Observer):
    is_dry_run = True

    def __init__(self) -> None:
        self.builds: set[Build] = set()

    def skipped(self, build: Build) -> None:
        self.builds.add(build)


class UnrepeatedRun(NamedTuple):
    """A trial with effects that a second run would not have. It stands in for the user's call."""

    position: int
    result: Any
    printed: list[bytes]
    written: list[ArrayView]
    #: Its arrays' contents after it.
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
        #: What every run overwrites, by range of bytes. Where two overlap, the earlier wins.
        self._recurring: dict[tuple[int, int], Snapshot] = {}
        self._arguments: list[Snapshot] = []
        self.outcomes: dict[int, float | str] = {}
        self.unrepeated_run: UnrepeatedRun | None = None

    def compile_in_parallel(self) -> None:
        """Only for a kernel, since a function might cache the output of a dry run."""
        dry_runs = {index: _DryRun() for index in self._runs}
        for index, run in self._progress("tracing", self._runs):
            with self._dropped_on_error(index), observed_by(dry_runs[index]):
                run()
        pool = ThreadPoolExecutor()
        try:
            builds = set().union(*(dry.builds for dry in dry_runs.values()))
            jobs = {build: pool.submit(getattr, build, "binary") for build in builds}
            for index, _ in self._progress("compiling", self._runs):
                with self._dropped_on_error(index):
                    for build in dry_runs[index].builds:
                        jobs[build].result()
        finally:
            pool.shutdown(cancel_futures=True)

    def fastest(self, arguments: Iterable[ArrayView]) -> int | None:
        """`arguments` are arrays that a run may also write through another library."""
        self._device.synchronize()
        self._arguments = snapshots(arguments, self._stream)
        try:
            with observed_by(None), printing.muted():
                for index, run in self._progress("trying", self._runs):
                    with self._dropped_on_error(index):
                        self._run_twice(index, run)
                position = self._time_all() if self._runs else None
        except BaseException:
            # After a sticky error every call fails, and that error is the one to report.
            with contextlib.suppress(Error):
                self._finish()
            raise
        self._finish()
        return position

    def _run_twice(self, index: int, run: Work) -> None:
        self._synchronized(self._restore)
        first, result = WriteLog(self._device), None
        again = WriteLog(self._device, first)
        # If it cannot compile or launch, the second run raises again, with its writes logged.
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
        """Notes what both runs wrote, and undoes now what only the second did."""
        held, temporary = first.written, []
        for snapshot in again.saved.values():
            if overlaps_any(view := snapshot.view, held):
                self._recurring.setdefault((view.low, view.high), snapshot)
            else:
                temporary.append(snapshot)
        self._synchronized(lambda: self._restore_all(temporary))
        # An argument that only the first run wrote is not restored.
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
            # The caller may itself be a trial of an outer tuned function.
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
    def _dropped_on_error(self, index: int) -> Iterator[None]:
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
