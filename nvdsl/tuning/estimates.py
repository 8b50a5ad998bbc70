"""`nv.estimate`: how long a function's launches would take on a GPU, with none of them run."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

from nvdsl.errors import ArgumentError, Error, Place
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.ir.trace import is_own_file, tracing
from nvdsl.runtime import devices

if TYPE_CHECKING:
    from nvdsl.device import Device
    from nvdsl.estimator.gpus.parameters import Evidence, Gpu
    from nvdsl.estimator.launches import KernelLaunch
    from nvdsl.estimator.results import LaunchEstimate, Stall

K = TypeVar("K")
Work = Callable[[], object]

_KERNELS_SHOWN = 8
_collectors: list[list[Estimate]] = []
_is_estimating = ContextVar("nvdsl_is_estimating", default=False)


@dataclass(frozen=True, eq=False)
class Estimate:
    """An estimate, and no measurement, of the time that `nv.benchmark` would give.

    Printing it gives the whole report.
    """

    #: A tuple of the launches, in order. Each has its own `.ms`, `.limit` and `.stalls`, and
    #: `.kernel`, `.clock_mhz`, `.blocks_per_sm`, `.waves`, `.flops`, `.l2_bytes`, `.dram_bytes` and
    #: `.timeline`.
    launches: tuple[LaunchEstimate, ...]
    #: Those that concern the function as a whole.
    _assumptions: tuple[str, ...] = ()
    _streams: int = 1

    @property
    def gpu(self) -> Gpu:
        """The model of the GPU, with its `.name`."""
        return self.launches[0].gpu

    @property
    def evidence(self) -> Evidence | None:
        """The model's `.mean_error` and `.worst_error` on this GPU's published times, or None."""
        return self.gpu.evidence

    @property
    def _longest(self) -> LaunchEstimate:
        return max(self.launches, key=lambda launch: launch.ms)

    @property
    def ms(self) -> float:
        """The milliseconds of all the launches, and what a pair of events adds to them."""
        return sum(launch.ms for launch in self.launches) + self.gpu.timer_us / 1e3

    @property
    def cycles(self) -> float:
        """The same in cycles of the SM's clock."""
        timer = self.gpu.timer_us * self._longest.clock_mhz
        return sum(launch.cycles for launch in self.launches) + timer

    @property
    def limit(self) -> str:
        """What limits the longest launch.

        It is a unit such as "tensor cores", or else "latency", "idle SMs" or "launch".
        """
        return self._longest.limit

    @property
    def utilisation(self) -> Mapping[str, float]:
        """For the longest launch, the share of its time for which each unit is busy."""
        return self._longest.utilisation

    @property
    def stalls(self) -> tuple[Stall, ...]:
        """Where the warps of the longest launch wait, the largest share first.

        Each has a `.role`, the `.share` of that role's time, a `.place`, and what is `.awaited`.
        """
        return self._longest.stalls

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the estimate had to guess or leave out."""
        guesses = (each for launch in self.launches for each in launch.assumptions)
        return tuple(dict.fromkeys([*guesses, *self._assumptions]))

    @property
    def _may_be_far_off(self) -> bool:
        """Whether it guesses a kernel's path, or adds up launches that may overlap."""
        return self._streams > 1 or any(launch.assumptions for launch in self.launches)

    def __repr__(self) -> str:
        time = f"{self.ms:.4g} ms on the {self.gpu.name}{'' if self.evidence else ' (unchecked)'}"
        return f"<an estimated {time}, limited by {self.limit}>"

    def __str__(self) -> str:
        longest = self._longest
        lines = [self._title, *self._shares(), *str(longest).splitlines()]
        rest = (f"assumed: {each}" for each in self.assumptions if each not in longest.assumptions)
        return "\n  ".join([*lines, *rest])

    @property
    def _title(self) -> str:
        count = len(self.launches)
        launches = "one launch and its timer" if count == 1 else f"{count:,} launches"
        return f"An estimated {self.ms:.4g} ms on the {self.gpu.name}, for {launches}"

    def _shares(self) -> list[str]:
        """Each kernel's part of the time."""
        if len(self.launches) == 1:
            return []
        times: dict[str, list[float]] = {}
        for launch in self.launches:
            times.setdefault(launch.kernel, []).append(launch.ms)
        ranked = sorted(times.items(), key=lambda each: -sum(each[1]))
        lines = [f"{sum(ms):.4g} ms in {len(ms):,} of {name}" for name, ms in ranked]
        if len(lines) > _KERNELS_SHOWN:
            lines[_KERNELS_SHOWN - 1 :] = [f"and {len(lines) - _KERNELS_SHOWN + 1} more kernels"]
        return [*lines, "The longest launch:"]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the timelines to a file.

        Args:
            path: `x.html` for a page, or `x.json` for a trace that Perfetto opens.
        """
        from nvdsl.reports.page import save
        from nvdsl.reports.sections import sections_of

        try:
            save(path, self._title, sections_of(self))
        except Error as error:
            raise for_the_caller(error) from None

    def _repr_html_(self) -> str:
        from nvdsl.reports.page import framed
        from nvdsl.reports.sections import sections_of

        return framed(self._title, sections_of(self))


def estimate_call(
    function: Work, clock_mhz: float | None = None, model: Gpu | None = None
) -> Estimate:
    """For the GPU that the launches are compiled for. `model` replaces its parameters."""
    from nvdsl.estimator.gpus import GPUS, model_of
    from nvdsl.estimator.model import Estimator
    from nvdsl.tuning.interception import Interception

    estimators: dict[str, Estimator] = {}
    launches: list[LaunchEstimate] = []

    def on_launch(launch: KernelLaunch) -> None:
        remedy = f"Name the GPU to estimate for, with gpu=: {', '.join(GPUS)}."
        for device, _ in interception.streams:
            info = devices.compiled_for(device).info
            if not (name := model_of(info)):
                raise ArgumentError(f"there is no model of the {info.name}", remedy)
            if name not in estimators:
                estimators[name] = Estimator(model or GPUS[name], clock_mhz)
        if len(estimators) > 1:
            raise ArgumentError("the function launches on GPUs of different kinds", remedy)
        (estimator,) = estimators.values()
        launches.append(estimator.launch(launch))

    interception, token = Interception(on_launch), _is_estimating.set(True)
    try:
        interception.run(function)
    finally:
        _is_estimating.reset(token)
        interception.release()
    if not launches:
        raise ArgumentError(
            "the function launched no kernel, so there is nothing to estimate",
            "Write nv.estimate(lambda: kernel[grid, block](x)). Only launches that nvdsl makes on "
            "the calling thread count.",
        )
    streams = len(interception.streams)
    assumptions = {
        f"the launches on {streams} streams run one after another": streams > 1,
        "copies and fills take no time": interception.moves,
        "no Python depends on what the launches write to NumPy's or another library's arrays": (
            interception.unguarded_writes
        ),
        "a tuned call takes a configuration that no measurement chose": interception.is_untuned,
    }
    made = tuple(filter(assumptions.get, assumptions))
    return Estimate(tuple(launches), made, streams)


@overload
def estimate(
    function: Work, gpu: str | None = None, clock_mhz: float | None = None
) -> Estimate: ...
@overload
def estimate(
    function: Mapping[K, Work], gpu: str | None = None, clock_mhz: float | None = None
) -> dict[K, Estimate]: ...
def estimate(function: Any, gpu: str | None = None, clock_mhz: float | None = None) -> Any:
    """Estimates how long a function's launches would take on a GPU, and why. It needs no GPU.

    Args:
        function: A function of no arguments, or a dict of such. It is called once. No kernel runs,
            and no launch, copy or fill changes an array that existed before.
        gpu: "a100", "rtx4090", "h100", "b200" or "rtx5090". By default it is the device that the
            launches would go to.
        clock_mhz: The SM's clock, from 100 to 10,000. By default it is one that the GPU sustains
            under each launch's kind of load.

    Returns:
        An `nv.Estimate`, or a dict of them.

    Limits:
        Launches are added up, also across streams, and copies are not counted. The function may not
        read a device array that a launch was to write. It cannot be called in a kernel, a host
        program or another estimate.

    GPUs:
        It models sm_80, sm_89, sm_90, sm_100 and sm_120, as those five. On any other, give `gpu`.
    """
    from nvdsl.estimator.gpus import name_of
    from nvdsl.estimator.model import checked_clock

    works = list(function.values()) if isinstance(function, Mapping) else [function]
    try:
        if not works or not all(map(callable, works)):
            raise ArgumentError(
                "there is no function to estimate",
                "Write nv.estimate(lambda: kernel[grid, block](x)), or pass a dict of such.",
            )
        if tracing() or _is_estimating.get():
            outer = "a kernel or a host program" if tracing() else "another estimate"
            raise ArgumentError(f"nv.estimate is called within {outer}", "Call it outside.")
        clock_mhz = checked_clock(clock_mhz)
        stand_in = None if gpu is None else devices.simulator(name_of(gpu))
        with devices.compiling_for(lambda device: stand_in or _as_modelled(device)):
            estimates = [estimate_call(work, clock_mhz) for work in works]
    except Error as error:
        error.place = error.place or _raised_at(error)
        raise for_the_caller(error) from error.__cause__
    for collector in _collectors:
        collector += estimates
    if isinstance(function, Mapping):
        return dict(zip(function, estimates, strict=True))
    return estimates[0]


def _as_modelled(device: Device) -> Device:
    """An op sizes its grid by the SMs, so a relative of the modelled GPU must count as many."""
    from nvdsl.estimator.gpus import GPUS, model_of

    name = model_of(device.info)
    return devices.simulator(name) if name and GPUS[name].sms != device.info.sm_count else device


def _raised_at(error: Error) -> Place | None:
    """The line of the estimated function, if it was running."""
    lines = [Place(f.f_code.co_filename, at) for f, at in traceback.walk_tb(error.__traceback__)]
    return next((place for place in reversed(lines) if not is_own_file(place.file)), None)


@contextlib.contextmanager
def collected_estimates() -> Iterator[list[Estimate]]:
    """Gets the result of each `nv.estimate` that any thread makes."""
    _collectors.append(estimates := list[Estimate]())
    try:
        yield estimates
    finally:
        _collectors.pop()
