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
from nvdsl.tuning.restore import Backup, Journal, backups, meets
from nvdsl.tuning.timing import Work, measure

T = TypeVar("T")

_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 15
#: Only what comes so close to the best in the first rounds is timed further.
_WITHIN_REACH = 1.2


class _DryRun(Observer):
    is_dry_run = True

    def __init__(self) -> None:
        self.builds: set[Build] = set()

    def skipped(self, build: Build) -> None:
        self.builds.add(build)


class RealCall(NamedTuple):
    """A first run that a later one would not repeat. It counts as the user's call."""

    position: int
    result: Any
    printed: list[bytes]
    written: list[ArrayView]
    #: Its arrays, as it left them.
    left: list[Backup]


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
        self._recurring: dict[tuple[int, int], Backup] = {}
        self._exposed: list[Backup] = []
        self.outcomes: dict[int, float | str] = {}
        self.real_call: RealCall | None = None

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

    def fastest(self, exposed: Iterable[ArrayView]) -> int | None:
        """`exposed` are arrays that a run may write other than through nvdsl."""
        self._device.synchronize()
        self._exposed = backups(exposed, self._stream)
        try:
            with observed_by(None), printing.muted():
                for index, run in self._progress("trying", self._runs):
                    with self._dropped_if_unfit(index):
                        self._run_twice(index, run)
                position = self._race() if self._runs else None
        except BaseException:
            # After a fault the context refuses everything, and the fault is the error to raise.
            with contextlib.suppress(Error):
                self._finish()
            raise
        self._finish()
        return position

    def _run_twice(self, index: int, run: Work) -> None:
        self._settle(self._restore)
        first, result = Journal(self._device), None
        again = Journal(self._device, first)
        # A run that is unfit says so again, having shown which of its writes recur.
        with contextlib.suppress(CompileError, ArgumentError):
            result = first.record(run)
        seen = first.written
        unseen = [each.view for each in self._exposed if not meets(each.view, seen)]
        left, left_unseen = backups(seen, self._stream), backups(unseen, self._stream)
        self._settle(lambda: self._restore(sparing=seen))
        try:
            again.record(run)
        finally:
            self._learn(first, again)
        if self.real_call is None:
            changed = [each.view for each in left_unseen if not self._is_as_left(each)]
            if changed or not first.is_repeated_by(again):
                left += left_unseen
                self.real_call = RealCall(index, result, first.printed, seen + changed, left)

    def _is_as_left(self, backup: Backup) -> bool:
        return bytes(backup) == bytes(Backup(backup.view, self._stream))

    def _learn(self, first: Journal, again: Journal) -> None:
        """What only the second run wrote, as its temporaries, is put back just once."""
        held, passing = first.written, []
        for backup in again.saved.values():
            if meets(view := backup.view, held):
                self._recurring.setdefault((view.low, view.high), backup)
            else:
                passing.append(backup)
        self._settle(lambda: self._put_back(passing))
        # An argument that only the first run wrote stays so.
        once = [view for view in held if (view.low, view.high) not in self._recurring]
        self._exposed = [each for each in self._exposed if not meets(each.view, once)]

    def _restore(self, sparing: Iterable[ArrayView] = ()) -> None:
        exposed = [each for each in self._exposed if not meets(each.view, sparing)]
        self._put_back([*exposed, *self._recurring.values()])

    def _put_back(self, saved: list[Backup]) -> None:
        for backup in reversed(saved):
            backup.restore(self._stream)

    def _settle(self, restore: Work) -> None:
        """Restores with no work pending on any stream."""
        self._device.synchronize()
        restore()
        self._device.synchronize()

    def _finish(self) -> None:
        self._settle(self._restore)
        if call := self.real_call:
            # An outer function may be on trial too.
            if observer := current_observer():
                observer.will_use(self._device, call.written, call.written, self._stream)
            undone = [each.view for each in (*self._exposed, *self._recurring.values())]
            self._settle(lambda: self._put_back([b for b in call.left if meets(b.view, undone)]))
            printing.write(b"".join(call.printed))

    def _race(self) -> int:
        field = list(self._runs)
        for _, rounds in self._progress("timing", dict(enumerate((_FIRST_ROUNDS, _FINAL_ROUNDS)))):
            works = [self._runs[index] for index in field]
            timings = measure(works, self._device, self._stream, rounds, True, self._restore)
            times = {index: each.median_ms for index, each in zip(field, timings, strict=True)}
            self.outcomes |= times
            slowest_kept = _WITHIN_REACH * min(times.values())
            field = [index for index in field if times[index] <= slowest_kept]
            if len(field) == 1:
                break
        return min(field, key=times.__getitem__)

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
