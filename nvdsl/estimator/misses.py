"""From what the caches saw of the traces, how far each instruction's requests go."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from nvdsl.estimator.caches import SECTOR_BYTES, Traffic
from nvdsl.estimator.replay.hierarchy import Misses
from nvdsl.estimator.sass.effects import is_atomic
from nvdsl.estimator.sass.flow import BasicBlock
from nvdsl.estimator.trace.paths import Paths

#: An array of up to this share of L2 stays there, whatever streams past it.
_RESIDENT_SHARE = 0.25


def bound_by_arrays(
    traffic: Mapping[int, Traffic],
    arrays: Mapping[int, range],
    stores: Collection[int],
    cached: Collection[range],
    capacity: int,
) -> None:
    """An array that stays in L2 crosses to or from DRAM once, whatever a sample suggests."""
    all_fit = sum(map(len, set(arrays.values()))) <= capacity
    by_array: dict[tuple[range, bool], list[Traffic]] = defaultdict(list)
    for site in arrays.keys() & traffic.keys():
        by_array[arrays[site], site in stores].append(traffic[site])
    for (extent, is_store), sites in by_array.items():
        most = 0 if all_fit and extent in cached and not is_store else len(extent)
        total = sum(each.missed_bytes for each in sites)
        if total > most and (all_fit or len(extent) <= capacity * _RESIDENT_SHARE):
            for each in sites:
                each.missed_bytes *= most / total


def local_misses(nbytes: float, l1_bytes: int, l2_bytes: float) -> Misses:
    """For an SM's `nbytes` of local memory, all of which are taken to be used alike."""
    past_l1, past_l2 = (max(1 - size / max(nbytes, 1), 0) for size in (l1_bytes, l2_bytes))
    return Misses(past_l1, past_l1, None if past_l2 > past_l1 / 2 else 0, past_l2)


def unknown_misses(arrays: Collection[range], capacity: int) -> Misses:
    """For addresses that are not known, and lie in one of `arrays` or else in a small table."""
    if sum(map(len, arrays)) > capacity * _RESIDENT_SHARE:
        return Misses()
    return Misses(dram_bytes=0, dram_waits=0) if arrays else Misses(0, 0, 0, 0)


def misses_of(
    paths: Paths, l1_bytes: int, l2: Mapping[int, Traffic], local: Misses, unknown: Misses
) -> dict[int, Misses]:
    """By site."""
    details = defaultdict(list)
    for visit in paths.visits:
        for step, detail in visit.details:
            if step.effect and step.effect.kind in ("global", "tma", "local"):
                details[step].append(detail)
    l1, found = paths.l1.traffic(l1_bytes, ()), {}
    for step, seen in details.items():
        assert step.effect
        misses, site = Misses(), step.site
        if step.effect.kind == "local":
            misses = local
        elif step in paths.scattered:
            misses = Misses(dram_bytes=0, dram_waits=0) if step.effect.kind == "tma" else unknown
        elif site in l2:
            missed = l2[site].missed_bytes
            misses = Misses(dram_bytes=missed / l2[site].executions, dram_waits=l2[site].miss_ratio)
            if is_atomic(step.instruction):
                misses = misses._replace(spread=max(l2[site].widest / SECTOR_BYTES, 1))
        if site in l1:
            asked = l1[site].executions * fmean(detail[1] for detail in seen) * SECTOR_BYTES
            share = min(l1[site].missed_bytes / asked, 1)
            misses = misses._replace(l2_share=share, l2_waits=l1[site].miss_ratio)
        found[site] = misses
    return found


class Requests(NamedTuple):
    """One instruction's, in the whole grid."""

    executions: float
    nbytes: float


def grid_requests(paths: Paths, visits: Mapping[BasicBlock, int]) -> dict[int, Requests]:
    """By site, if each of the grid's visits to a basic block asks what the paths' do on average."""
    counts = np.bincount(np.concatenate(paths.paths), minlength=len(paths.visits)).tolist()
    traced = Counter[BasicBlock]()
    for visit, count in zip(paths.visits, counts, strict=True):
        traced[visit.block] += count
    found: dict[int, Requests] = {}
    for visit, count in zip(paths.visits, counts, strict=True):
        for step, detail in visit.details if count else ():
            if step.effect and step.effect.kind in ("global", "tma"):
                times = count * visits[visit.block] / traced[visit.block]
                each = detail[1] * (SECTOR_BYTES if step.effect.kind == "global" else 1)
                executions, nbytes = found.get(step.site, (0, 0))
                found[step.site] = Requests(executions + times, nbytes + times * each)
    return found


def grid_bytes(requests: Mapping[int, Requests], misses: Mapping[int, Misses]) -> dict[str, float]:
    l2 = dram = 0.0
    for site, (executions, nbytes) in requests.items():
        l2_share, _, each, *_ = misses[site]
        l2 += nbytes * l2_share
        dram += nbytes * l2_share if each is None else executions * each
    return {"l2 bytes": l2, "dram bytes": dram}
