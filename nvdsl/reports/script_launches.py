"""Estimates a few of each specialisation's launches, as a script makes them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from nvdsl.errors import Error
from nvdsl.estimator.gpus import GPUS
from nvdsl.estimator.launches import KernelLaunch
from nvdsl.estimator.model import Estimator, checked_clock
from nvdsl.estimator.results import LaunchEstimate
from nvdsl.reports.counts import KernelReport, Specialisation
from nvdsl.reports.sections import Section
from nvdsl.sim import LaunchProfile

#: After so many sizes, only a grid of twice the blocks is estimated.
_MOST_SIZES = 4
_TOO_SMALL = "too small to fill the GPU: for full size, use nv.estimate or --estimate-only"


@dataclass
class _Launches:
    traits: list[str]
    count: int = 0
    sizes: set[Hashable] = field(default_factory=set)
    most_blocks: int = 0
    #: By the launch's number.
    estimates: dict[int, LaunchEstimate | Error] = field(default_factory=dict)


class ScriptLaunches:
    def __init__(self, gpu: str, clock_mhz: float | None) -> None:
        self._gpu, self._clock_mhz = GPUS[gpu], checked_clock(clock_mhz)
        self._groups: dict[Specialisation, _Launches] = {}

    def add(self, launch: KernelLaunch) -> None:
        if (key := Specialisation.of(launch.name, launch.image, launch.shape)) not in self._groups:
            self._groups[key] = _Launches(list(launch.image.traits()))
        group = self._groups[key]
        group.count += 1
        blocks = math.prod(launch.shape.grid)
        if len(group.sizes) >= _MOST_SIZES and blocks < 2 * group.most_blocks:
            return
        if (size := _size(launch)) not in group.sizes:
            group.sizes.add(size)
            group.most_blocks = max(group.most_blocks, blocks)
            group.estimates[group.count] = self._estimate(launch)

    def _estimate(self, launch: KernelLaunch) -> LaunchEstimate | Error:
        """Alone, since the launches between are left out. No failure may stop the script."""
        try:
            return Estimator(self._gpu, self._clock_mhz).launch(launch)
        except Error as error:
            return error
        except Exception as error:
            return Error(f"the estimator failed with {error!r}", "This is a fault of nvdsl's.")

    def sections(self, profiles: Iterable[LaunchProfile]) -> list[Section]:
        """In the order of their first launches. Each has its longest estimate."""
        counted = defaultdict(list)
        for profile in profiles:
            counted[Specialisation.of(profile.kernel, profile.image, profile.shape)].append(profile)
        sections = []
        for key, group in self._groups.items():
            title = key.kernel
            if len(alike := [other for other in self._groups if other.kernel == title]) > 1:
                title += f", specialisation {alike.index(key) + 1} of {len(alike)}"
                common = set(group.traits).intersection(*(self._groups[k].traits for k in alike))
                if own := [trait for trait in group.traits if trait not in common]:
                    title += f": {', '.join(own)}"
            number, longest = max(group.estimates.items(), key=lambda e: getattr(e[1], "cycles", 0))
            which = f"launch {number:,} of {group.count:,}" if group.count > 1 else ""
            counts = KernelReport(counted[key], self._gpu.target) if key in counted else None
            is_small = isinstance(longest, LaunchEstimate) and longest.limit in (
                "launch",
                "idle SMs",
            )
            notes = [_TOO_SMALL] if is_small and counts else []
            sections.append(Section.of(title, longest, counts=counts, notes=notes, which=which))
        return sections


def _size(launch: KernelLaunch) -> Hashable:
    """Its grid and its parameters, with each array's size in place of its address."""

    def placeless(parameter: bytes) -> Hashable:
        if fields := launch.memory.tensor_map(parameter):
            return fields._replace(address=0)
        array = launch.memory.extent(int.from_bytes(parameter, "little"))
        return parameter if array is None else len(array)

    return launch.shape.grid, *map(placeless, launch.parameters)
