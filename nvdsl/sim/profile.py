"""Counts of what a launch did, for each line of PTX. They are counts, and never times."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.device import Image, LaunchShape
from nvdsl.errors import Place
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.memory.heap import Allocation
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.memory.state_spaces import Part

SECTOR_BYTES = 32
_BANKS = 32
_WAVEFRONT_BYTES = 4 * _BANKS
#: These move whole tiles by themselves, not an address for each lane.
_ENGINES = ("wgmma", "cp.async.bulk", "cp.reduce", "tcgen05")


@dataclass
class LineCounts:
    #: The line of PTX, with its text.
    ptx: Place
    #: The Python or MLIR line, then those that it was inlined into. Empty if the PTX has none.
    sources: tuple[Place, ...]
    warp_instructions: int = 0
    #: Out of 32 for each warp instruction: the lanes that reach it, and those whose guard is true.
    issued_lanes: int = 0
    active_lanes: int = 0
    #: The 32-byte sectors that each warp's access touches, and the distinct bytes that it uses.
    global_sectors: int = 0
    global_bytes: int = 0
    #: Passes through the shared memory banks, and how many there would be with no conflicts.
    shared_wavefronts: int = 0
    ideal_shared_wavefronts: int = 0
    #: A multiply-add counts as two.
    flops: int = 0
    #: Loaded, stored, copied in, or used by an MMA. An accumulator counts once for each MMA.
    tensor_memory_bytes: int = 0


@dataclass
class LaunchProfile:
    kernel: str
    shape: LaunchShape
    image: Image
    #: By the number of the PTX line. Lines that never ran are absent.
    lines: dict[int, LineCounts] = field(default_factory=dict)


class Counter:
    """Fills a profile while its launch runs."""

    def __init__(self, profile: LaunchProfile) -> None:
        self._lines = profile.lines

    def _line(self, site: Site) -> LineCounts:
        if site.statement.line not in self._lines:
            self._lines[site.statement.line] = LineCounts(site.ptx, tuple(site.sources))
        return self._lines[site.statement.line]

    def count_instruction(self, site: Site, issued: Group, active: Group | None) -> None:
        line, lanes = self._line(site), 0 if active is None else active.size
        line.warp_instructions += len(issued.lanes.starts)
        line.issued_lanes += issued.size
        line.active_lanes += lanes
        line.flops += site.flops * lanes

    def count_flops(self, site: Site, flops: int) -> None:
        """For an instruction whose shape is known only at run time."""
        self._line(site).flops += flops

    def count_tensor_memory(self, site: Site, nbytes: int) -> None:
        self._line(site).tensor_memory_bytes += nbytes

    def count_access(self, site: Site, parts: list[Part], nbytes: int, ids: Array) -> None:
        line = self._line(site)
        for part in parts:
            lanes = ids[part.which]
            offsets = np.broadcast_to(part.offsets, lanes.shape)
            if isinstance(part.segment, Allocation):
                offsets = offsets + part.segment.origin % SECTOR_BYTES
                line.global_sectors += len(_distinct(lanes >> 5, offsets // SECTOR_BYTES))
                line.global_bytes += len(_distinct(lanes >> 5, offsets)) * nbytes
            elif part.space == "shared" and not site.opcode.startswith(_ENGINES):
                self._count_wavefronts(line, lanes, offsets, nbytes)

    def _count_wavefronts(self, line: LineCounts, ids: Array, offsets: Array, nbytes: int) -> None:
        """Wide accesses are served a half or a quarter of the warp at a time."""
        width = max(nbytes, 4)
        phases, units = np.divmod(
            _distinct(ids // (_WAVEFRONT_BYTES // width), offsets // width), _KEY
        )
        banks = _WAVEFRONT_BYTES // width
        _, phase = np.unique(phases, return_inverse=True)
        load = np.bincount(phase * banks + units % banks, minlength=(phase.max() + 1) * banks)
        load = load.reshape(-1, banks)
        line.shared_wavefronts += int(load.max(axis=1).sum())
        line.ideal_shared_wavefronts += int((-(-load.sum(axis=1) // banks)).sum())


_KEY = 1 << 40


def _distinct(requests: Array, values: Array) -> Array:
    return np.unique(requests * _KEY + values)
