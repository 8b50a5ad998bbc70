"""What a profile says of one kernel: any of its counts, its estimate and its timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nvdsl.errors import Error, Place
from nvdsl.estimator.results import LaunchEstimate, Stall
from nvdsl.reports.counts import KernelReport
from nvdsl.reports.timeline import Timeline

if TYPE_CHECKING:
    from nvdsl.tuning.estimates import Estimate


@dataclass
class Section:
    title: str
    counts: KernelReport | None = None
    #: Or why there is none.
    estimate: LaunchEstimate | Error | None = None
    timeline: Timeline | None = None
    notes: Sequence[str] = ()
    #: Which launch was estimated, if there were several.
    which: str = ""

    @classmethod
    def of(cls, title: str, estimate: LaunchEstimate | Error, **rest: Any) -> Section:
        timeline = None if isinstance(estimate, Error) else Timeline.of(estimate, title)
        return cls(title, estimate=estimate, timeline=timeline, **rest)

    def estimate_facts(self) -> list[tuple[str, str]]:
        if not isinstance(estimate := self.estimate, LaunchEstimate):
            return []
        grid, block = estimate.shape[:2]
        which = f" ({self.which})" if self.which else ""
        cycles = f"{estimate.cycles:,.0f} cycles at {estimate.clock_mhz:.0f} MHz"
        room = _counted([estimate.blocks_per_sm], "block")
        rates = {
            "TFLOP/s": estimate.flops / 1e9,
            "GB/s of L2": estimate.l2_bytes / 1e6,
            "GB/s of DRAM": estimate.dram_bytes / 1e6,
        }
        shown = [f"{_rounded(rate / estimate.ms)} {unit}" for unit, rate in rates.items() if rate]
        return [
            (
                "Estimated launch",
                f"{_counted(grid, 'block')} of {_counted(block, 'thread')}{which}",
            ),
            ("Estimated time", f"{duration(estimate.ms)}, or {cycles}"),
            ("Estimated for", f"the {estimate.gpu.name}"),
            ("Limited by", estimate.limit),
            ("Waves", f"{_rounded(estimate.waves)}, with room for {room} on each SM"),
            ("Estimated rates", ", ".join(shown) or "no float operations and no traffic"),
        ]

    @property
    def notable_stalls(self) -> list[Stall]:
        return self.estimate.notable_stalls if isinstance(self.estimate, LaunchEstimate) else []

    def findings(self) -> Iterator[tuple[Place | None, str]]:
        """Why there is no estimate, and what stands out in the counts."""
        if isinstance(error := self.estimate, Error):
            yield error.place, f"no estimate: {error.cause}. {error.remedy}".rstrip()
        if self.counts:
            yield from self.counts.findings()

    def remarks(self) -> list[str]:
        if not isinstance(estimate := self.estimate, LaunchEstimate):
            return [*self.notes]
        assumed = (f"assumed: {each}" for each in estimate.assumptions)
        return [*assumed, *self.notes, f"the model is {estimate.gpu.trust}"]

    def summary(self) -> str:
        facts = self.estimate_facts()
        if isinstance(estimate := self.estimate, LaunchEstimate):
            units = [f"{unit} {share:.0%}" for unit, share in busy_units(estimate)]
            rows = (", ".join(units[i : i + 3]) for i in range(0, len(units), 3))
            facts += (("" if i else "Estimated busy", row) for i, row in enumerate(rows))
        facts += self.counts.facts() if self.counts else []
        lines = [self.title, *(f"{name:<19}{value}" for name, value in facts)]
        lines += [f"{s}{s.place.excerpt() if s.place else ''}" for s in self.notable_stalls]
        lines += [
            f"{p}: {text}{p.excerpt()}" if p and p.file else text for p, text in self.findings()
        ]
        return "\n  ".join([*lines, *self.remarks()])


def busy_units(estimate: LaunchEstimate) -> list[tuple[str, float]]:
    """The busiest first."""
    units = sorted(estimate.utilisation.items(), key=lambda each: -each[1])
    return [(unit, share) for unit, share in units if share >= 0.005]


def _counted(extents: Sequence[int], noun: str) -> str:
    size = " x ".join(map(str, extents)).removesuffix(" x 1").removesuffix(" x 1")
    return f"{size} {noun}{'s' * (size != '1')}"


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(ms: float) -> str:
    return f"{_rounded(ms)} ms" if ms >= 1 else f"{_rounded(ms * 1e3)} us"


def sections_of(estimate: Estimate, suffix: str = "") -> list[Section]:
    """Equal launches share a section."""
    groups = defaultdict(list)
    for launch in estimate.launches:
        groups[launch.kernel, launch.shape, launch.cycles].append(launch)
    own = {each for launch in estimate.launches for each in launch.assumptions}
    notes = [f"assumed: {each}" for each in estimate.assumptions if each not in own]
    sections = []
    for first, *rest in groups.values():
        which = f"one of {len(rest) + 1:,} alike" if rest else ""
        title = first.kernel + suffix
        sections.append(Section.of(title, first, notes=notes, which=which))
    return sections
