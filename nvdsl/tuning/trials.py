"""Finding the time of each configuration of one call, and leaving its arrays as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from nvdsl.errors import ArgumentError, CompileError, Error
from nvdsl.frontend.builds import Build
from nvdsl.runtime import printing
from nvdsl.runtime.device import Device
from nvdsl.runtime.observers import DryRunEnds, observed_by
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

    def __init__(self, device: Device, stream: int) -> None:
        super().__init__(stream)
        self._device = device
        self.builds: set[Build] = set()

    def skipped(self, device: Device, builds: Sequence[Build]) -> None:
        if device is not self._device:
            raise CompileError(f"the {self._device.info.name} cannot run it")
        self.builds.update(builds)


@contextlib.contextmanager
def _undone(device: Device, *backups: Backup) -> Iterator[None]:
    def undo() -> None:
        device.synchronize()
        for backup in backups:
            backup.restore()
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


def _written_by(run: Work, device: Device, journal: Backup, lasting: Backup) -> list[ArrayView]:
    """Runs it, and puts back all that it wrote."""
    with _undone(device, journal, lasting), observed_by(journal), contextlib.suppress(DryRunEnds):
        run()
    return journal.views


class Trials:
    """`outcomes` gets each configuration's milliseconds, or why it was dropped."""

    def __init__(self, name: str, runs: Mapping[int, Work], labels: Callable[[int], str]) -> None:
        self._name, self._runs, self._labels = name, dict(runs), labels
        self.outcomes: dict[int, float | str] = {}

    def fastest(self, device: Device, stream: int, exposed: Iterable[ArrayView]) -> int | None:
        """`exposed` are arrays that a run may write other than through nvdsl."""
        device.synchronize()
        lasting = Backup(stream)
        lasting.add(exposed, stream)
        with observed_by(None), printing.muted(), _undone(device, lasting):
            self._compile(self._trace(device, stream, lasting))
            for index, run in self._progress("trying", self._runs):
                with self._dropped_if_unfit(index):
                    first = _written_by(run, device, Backup(stream), lasting)
                    # While the first's arrays are held, only one that outlives a call can recur.
                    again = Backup(stream, only={view.low for view in first})
                    lasting.add(_written_by(run, device, again, lasting), stream)
            return self._race(device, stream, lasting) if self._runs else None

    def _trace(self, device: Device, stream: int, lasting: Backup) -> dict[int, set[Build]]:
        builds = {}
        for index, run in self._progress("tracing", self._runs):
            with self._dropped_if_unfit(index):
                _written_by(run, device, dry_run := _DryRun(device, stream), lasting)
                builds[index] = dry_run.builds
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
