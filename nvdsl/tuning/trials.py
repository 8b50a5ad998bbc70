"""Finding the time of each configuration of one call, and leaving its arrays as they were."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from nvdsl.errors import ArgumentError, CompileError, Error
from nvdsl.frontend.builds import Build
from nvdsl.runtime import printing
from nvdsl.runtime.device import Device
from nvdsl.runtime.observers import DryRunEnds, Skipped, observed_by
from nvdsl.runtime.views import ArrayView
from nvdsl.tuning.backups import Backup
from nvdsl.tuning.timing import Work, measure

T = TypeVar("T")

_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 15
#: Only what comes so close to the best in the first rounds is timed further.
_WITHIN_REACH = 1.2


class _DryRun(Backup):
    """Finds a run's kernels, so that all can be compiled at once. Its copies still happen."""

    is_dry_run = True

    def __init__(self, device: Device, runs: list[list[Skipped]], *backup: Any) -> None:
        super().__init__(*backup)
        self._device = device
        self._skipped: list[Skipped] = []
        runs.append(self._skipped)

    def skipped(self, device: Device, work: Skipped) -> None:
        if device is not self._device:
            raise CompileError(f"the {self._device.info.name} cannot run it")
        self._skipped.append(work)


def _made_once(first: list[Skipped], again: list[Skipped]) -> list[Skipped]:
    """What only a first call launches, as to fill a table. Work on temporaries may be among it."""
    if len(first) <= len(again):
        return []
    surplus = Counter(work.builds for work in first) - Counter(work.builds for work in again)
    recurring = {(work.builds, view.low) for work in again for view in work.written}
    return [
        work
        for work in first
        if work.builds in surplus
        and recurring.isdisjoint((work.builds, view.low) for view in work.written)
    ]


@contextlib.contextmanager
def _undone(device: Device, *restores: Work) -> Iterator[None]:
    def undo() -> None:
        device.synchronize()
        for restore in restores:
            restore()
        device.synchronize()

    device.synchronize()
    try:
        yield
    except BaseException:
        # After a fault the context refuses everything, and the fault is the error to raise.
        with contextlib.suppress(Error):
            undo()
        raise
    undo()


def _run_twice(
    run: Work, device: Device, stream: int, lasting: Backup, journal: Callable[..., Backup]
) -> list[ArrayView]:
    """Undoes what each run writes, and gives the arrays that both do: those outlive a call."""

    def once(observer: Backup, restore: Work) -> None:
        with (
            _undone(device, restore, lasting.restore),
            observed_by(observer),
            contextlib.suppress(DryRunEnds),
        ):
            run()

    first, again = journal(stream), Backup(stream)
    with _undone(device, lambda: first.forget_copies_not_in(again), first.restore, lasting.restore):
        # A run that is unfit says so again, having shown which of its copies recur.
        with contextlib.suppress(CompileError, ArgumentError):
            once(first, lambda: first.restore(copies=False))
        # While the first's arrays are held, no temporary can have one of their addresses.
        again = journal(stream, {view.low for view in first.views})
        once(again, again.restore)
    return again.views


class Trials:
    """`outcomes` gets each configuration's milliseconds, or why it was dropped."""

    def __init__(self, name: str, runs: Mapping[int, Work], labels: Callable[[int], str]) -> None:
        self._name, self._runs, self._labels = name, dict(runs), labels
        self.outcomes: dict[int, float | str] = {}

    def fastest(self, device: Device, stream: int, exposed: Iterable[ArrayView]) -> int | None:
        """`exposed` are arrays that a run may write other than through nvdsl."""
        device.synchronize()
        lasting = Backup(stream)
        lasting.add(exposed)
        with observed_by(None), printing.muted(), _undone(device, lasting.restore):
            self._compile(self._trace(device, stream, lasting))
            for index, run in self._progress("trying", self._runs):
                with self._dropped_if_unfit(index):
                    lasting.add(_run_twice(run, device, stream, lasting, Backup))
            return self._race(device, stream, lasting) if self._runs else None

    def _trace(self, device: Device, stream: int, lasting: Backup) -> dict[int, set[Build]]:
        builds = {}
        for index, run in self._progress("tracing", self._runs):
            dry: list[list[Skipped]] = []
            with self._dropped_if_unfit(index):
                _run_twice(run, device, stream, lasting, functools.partial(_DryRun, device, dry))
                builds[index] = {build for work in dry[-1] for build in work.builds}
            # The function believes that these were made, and will not ask for them again.
            if owed := _made_once(*dry):
                for work in owed:
                    work.run()
                device.synchronize()
                lasting.save_anew()
        return builds

    def _compile(self, builds: dict[int, set[Build]]) -> None:
        pool = ThreadPoolExecutor()
        try:
            jobs = {b: pool.submit(getattr, b, "binary") for b in set().union(*builds.values())}
            for index, own in self._progress("compiling", builds):
                with self._dropped_if_unfit(index):
                    for build in own:
                        jobs[build].result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _race(self, device: Device, stream: int, backup: Backup) -> int:
        field = list(self._runs)
        for _, rounds in self._progress("timing", dict(enumerate((_FIRST_ROUNDS, _FINAL_ROUNDS)))):
            works = [self._runs[index] for index in field]
            timings = measure(works, device, stream, rounds, True, backup.restore)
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
