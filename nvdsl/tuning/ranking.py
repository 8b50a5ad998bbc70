"""The estimated time of each configuration of one call, and which are not worth timing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from nvdsl.device import DeviceInfo
from nvdsl.errors import Error
from nvdsl.estimator.gpus import GPUS, model_of
from nvdsl.specialisation.builds import Build
from nvdsl.tuning.estimates import Work, estimate_call
from nvdsl.tuning.interception import Interception

T = TypeVar("T")
#: By position, a configuration's milliseconds, or why it has none.
Outcomes = dict[int, float | str]

#: This keeps the fastest unless one estimate is a third too high and another a third too low.
PRUNING_RATIO = 2.0
#: A model stands for a device with at least this share of its SMs, as an H100 PCIe has.
_LEAST_SMS = 0.85


def can_rank(info: DeviceInfo, to_prune: bool) -> bool:
    """Only a model with evidence may keep a configuration from being timed."""
    if (name := model_of(info)) is None:
        return False
    gpu = GPUS[name]
    return not to_prune or (gpu.evidence is not None and info.sm_count >= _LEAST_SMS * gpu.sms)


def progress(name: str, step: str, items: Mapping[int, T]) -> Iterable[tuple[int, T]]:
    return tqdm(list(items.items()), f"tuning {name}: {step}", leave=False, disable=None)


class _DryRun(Interception):
    """Hands each kernel to a thread that compiles it, and goes on tracing."""

    is_dry_run = True

    def __init__(self, start: Callable[[Build], object]) -> None:
        super().__init__(on_launch=lambda launch: None)
        self._start = start

    def skipped(self, build: Build) -> None:
        self._start(build)
        self.count_unguarded_write()


def compile_in_parallel(name: str, runs: Mapping[int, Work], reset: Work) -> dict[int, str]:
    """Gives the reason for each run that fails with no kernel run, as an endless loop does.

    `reset` undoes what a run's own Python has written.
    """
    pool, jobs, failures = ThreadPoolExecutor(), dict[Build, Future[object]](), dict[int, str]()

    def start(build: Build) -> None:
        if build not in jobs:
            jobs[build] = pool.submit(getattr, build, "binary")

    try:
        for index, run in progress(name, "tracing", runs):
            with _noting_failure(failures, index):
                _DryRun(start).run(run)
            reset()
        for _, job in progress(name, "compiling", dict(enumerate(jobs.values()))):
            # Its error comes again at the launch.
            job.exception()
    finally:
        pool.shutdown(cancel_futures=True)
    return failures


def estimate_each(name: str, runs: Mapping[int, Work], reset: Work, may_guess: bool) -> Outcomes:
    outcomes: Outcomes = {**compile_in_parallel(name, runs, reset)}
    for index, run in progress(name, "estimating", runs):
        if index not in outcomes:
            with _noting_failure(outcomes, index):
                estimate = estimate_call(run)
                is_usable = may_guess or not estimate._may_be_far_off
                outcomes[index] = estimate.ms if is_usable else "its estimate may be far off"
            reset()
    return outcomes


@contextlib.contextmanager
def _noting_failure(outcomes: dict[int, Any], index: int) -> Iterator[None]:
    """With no kernel run, the function's own checks may fail too. Only a real call can tell."""
    try:
        yield
    except Exception as error:
        outcomes[index] = error.cause if isinstance(error, Error) else repr(error)


def _times(outcomes: Outcomes) -> dict[int, float]:
    return {index: each for index, each in outcomes.items() if not isinstance(each, str)}


def best(outcomes: Outcomes) -> int | None:
    times = _times(outcomes)
    return min(times, key=times.__getitem__, default=None)


def pruned(estimates: Outcomes) -> dict[int, str]:
    """Why each is not timed. It is text, so that no estimate is stored as a time."""
    times = _times(estimates)
    least = min(times.values(), default=0)
    return {
        index: f"not timed: its estimate is {ms / least:.1f} times the best estimate"
        for index, ms in times.items()
        if ms > PRUNING_RATIO * least
    }
