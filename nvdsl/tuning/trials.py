"""Finding the time of each configuration of one call, and leaving its arrays as they were.

A function may do some work only at its first call, as when it packs a weight and caches it. So
each configuration really runs twice, and only the writes that the second run makes are undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, CompileError, Error
from nvdsl.runtime import printing
from nvdsl.runtime.devices import compiled_for
from nvdsl.runtime.observers import current_observer, observed_by
from nvdsl.runtime.views import ArrayView
from nvdsl.tuning import ranking
from nvdsl.tuning.restore import Snapshot, WriteLog, overlaps_any, snapshots
from nvdsl.tuning.timing import Work, can_measure, measure

#: The first rounds, and the final ones.
_ROUNDS = 3, 15
#: Only configurations within this factor of the best get the final rounds.
_FINALIST_RATIO = 1.2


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
        self.outcomes: ranking.Outcomes = {}
        self.unrepeated_run: UnrepeatedRun | None = None

    def choose(self, arguments: Iterable[ArrayView], keeps_state: bool) -> int | None:
        """The fastest on a GPU, and elsewhere the one that is estimated best.

        `arguments` are arrays that a run may also write through another library.
        """
        self._device.synchronize()
        self._arguments = snapshots(arguments, self._stream)
        try:
            position = self._choose(keeps_state)
        except BaseException:
            # After a sticky error every call fails, and that error is the one to report.
            with contextlib.suppress(Error):
                self._finish()
            raise
        self._finish()
        return position

    def _choose(self, keeps_state: bool) -> int | None:
        if keeps_state:
            # An estimate runs no kernel, so the work of first use must really be done before.
            self._try_all()
        estimates: ranking.Outcomes = {}
        measures = can_measure(self._device)
        if ranking.can_rank(compiled_for(self._device).info, to_prune=measures):
            estimates = ranking.estimate_each(self._name, self._runs, self._reset, not measures)
        elif not keeps_state:
            ranking.compile_in_parallel(self._name, self._runs, self._reset)
        if not measures:
            self.outcomes |= estimates
            return ranking.best(estimates)
        for index, reason in ranking.pruned(estimates).items():
            self._drop(index, reason)
        if not keeps_state:
            self._try_all()
        with observed_by(None), printing.muted():
            return self._time_all() if self._runs else None

    def _try_all(self) -> None:
        with observed_by(None), printing.muted():
            for index, run in ranking.progress(self._name, "trying", self._runs):
                with self._dropped_on_error(index):
                    self._run_twice(index, run)
        self._reset()

    def _reset(self) -> None:
        self._synchronized(self._restore)

    def _run_twice(self, index: int, run: Work) -> None:
        self._reset()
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
        self._reset()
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
        for _, rounds in ranking.progress(self._name, "timing", dict(enumerate(_ROUNDS))):
            works = [self._runs[index] for index in candidates]
            timings = measure(works, self._device, self._stream, rounds, True, self._restore)
            times = {index: each.median_ms for index, each in zip(candidates, timings, strict=True)}
            self.outcomes |= times
            slowest_kept = _FINALIST_RATIO * min(times.values())
            candidates = [index for index in candidates if times[index] <= slowest_kept]
            if len(candidates) == 1:
                break
        return min(candidates, key=times.__getitem__)

    def _drop(self, index: int, reason: str) -> None:
        self.outcomes[index] = reason
        del self._runs[index]

    @contextlib.contextmanager
    def _dropped_on_error(self, index: int) -> Iterator[None]:
        try:
            yield
        except (CompileError, ArgumentError) as error:
            self._drop(index, error.cause)
        except Exception as error:
            note = f"This happened while tuning {self._name} with {self._labels(index)}."
            vars(error).setdefault("__notes__", []).append(note)  # Python 3.10 has no add_note.
            raise
