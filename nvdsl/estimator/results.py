"""What an estimate holds. Times are in SM cycles unless a name says otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal, NamedTuple

from nvdsl.device import LaunchShape
from nvdsl.errors import Place
from nvdsl.estimator.gpus import Gpu

#: Roles that a summary treats apart. The tensor cores' idle time is told as a role's stalls are.
TENSOR_CORES, PRODUCERS = "tensor cores", "producers"
#: A summary has each role's largest stalls, down to these shares.
_STALLS_SHOWN = 2
_NOTABLE_SHARE, _NOTABLE_IDLENESS = 0.05, 0.02

SpanKind = Literal["run", "wait", "mma", "copy", "region", "repeat"]


def describe_line(place: Place | None, beside: Place | None = None) -> str:
    if place is None:
        return "an unknown line"
    if beside and beside.file == place.file:
        return f"line {place.line}"
    return f"line {place.line} of {PurePath(place.file).name}"


class Stall(NamedTuple):
    """Time that the warps of one role spend waiting at one line."""

    #: A plural, such as "consumers".
    role: str
    #: Of the role's whole time, from 0 to 1.
    share: float
    place: Place | None
    #: Such as "the loads".
    awaited: str
    #: The line that started what is awaited.
    origin: Place | None

    def describe(self, where: str) -> str:
        origin = f" of {describe_line(self.origin, self.place)}" if self.origin else ""
        wait = f"the {self.role} wait {self.share:.0%} of the time"
        return f"{wait}{f' {where},' if where else ''} for {self.awaited}{origin}"

    def __str__(self) -> str:
        return self.describe(f"at {describe_line(self.place)}" if self.place else "")


class Span(NamedTuple):
    """A bar of a timeline. Those of one track may overlap, as copies in flight do."""

    track: str
    start: float
    end: float
    #: "repeat" stands for steady iterations that were extrapolated, and crosses all tracks.
    kind: SpanKind
    label: str
    place: Place | None = None


@dataclass(frozen=True)
class LaunchEstimate:
    """One launch. Stalls, the timeline and an SM's units are those of the SM that ends last."""

    kernel: str
    gpu: Gpu = field(repr=False)
    shape: LaunchShape
    #: With the launch's own cost.
    cycles: float
    clock_mhz: float
    #: The limiting resource: a key of `utilisation`, "latency", "launch" or "idle SMs".
    limit: str
    #: The share of `cycles` for which each unit is busy, from 0 to 1.
    utilisation: Mapping[str, float]
    #: The largest first.
    stalls: tuple[Stall, ...]
    blocks_per_sm: int
    waves: float
    #: For the whole grid. A multiply-add counts as two.
    flops: float
    l2_bytes: float
    dram_bytes: float
    #: Where the estimate had to guess, such as at a branch on data that it does not have.
    assumptions: tuple[str, ...] = ()
    timeline: tuple[Span, ...] = field(default=(), repr=False)

    @property
    def ms(self) -> float:
        return self.cycles / self.clock_mhz / 1e3

    @property
    def notable_stalls(self) -> list[Stall]:
        """The tensor cores' come first. A producer that waits is ahead, so it comes last."""
        roles = dict.fromkeys(each.role for each in self.stalls)
        notable: list[Stall] = []
        for role in sorted(roles, key=lambda role: (role == PRODUCERS) - (role == TENSOR_CORES)):
            least = _NOTABLE_IDLENESS if role == TENSOR_CORES else _NOTABLE_SHARE
            own = [each for each in self.stalls if each.role == role and each.share >= least]
            notable += own[: _STALLS_SHOWN + (role == TENSOR_CORES) - (role == PRODUCERS)]
        return notable

    def __str__(self) -> str:
        units = sorted(self.utilisation.items(), key=lambda each: -each[1])
        lines = [
            f"{self.kernel}: an estimated {self.ms:.4g} ms at {self.clock_mhz:.0f} MHz, "
            f"limited by {self.limit}",
            "busy: " + ", ".join(f"{unit} {share:.0%}" for unit, share in units if share >= 0.005),
            *map(str, self.notable_stalls),
            *(f"assumed: {each}" for each in self.assumptions),
            f"the model is {self.gpu.trust}",
        ]
        return "\n  ".join(lines)
