"""The special registers."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from nvdsl.device import DeviceInfo
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import Array

_UNMODELLED = re.compile(r"%(pm\d|reserved_smem_offset|current_graph_exec|aggr_smem)")


def _uniform(value: Callable[[Group], int]) -> Reader:
    return lambda g: np.array([value(g)], np.uint64)


def _per_lane(g: Group, values: Array) -> Array:
    return values if len(values) in (1, g.size) else values.take(g.ids)


def _gpu(g: Group) -> DeviceInfo:
    return g.batch.launch.kernel.program.gpu.info


def _rank(g: Group) -> Array:
    return g.batch.block_of[g.ids] % g.batch.launch.cluster_size


def _axis_registers(axis: int) -> dict[str, Reader]:
    def block(g: Group) -> Array:
        return _per_lane(g, g.batch.block_index(axis))

    def cluster(g: Group) -> int:
        return g.batch.launch.shape.cluster[axis]

    return {
        "%tid": lambda g: _per_lane(g, g.batch.thread_index(axis)),
        "%ntid": _uniform(lambda g: g.batch.launch.shape.block[axis]),
        "%ctaid": block,
        "%nctaid": _uniform(lambda g: g.batch.launch.shape.grid[axis]),
        "%clusterid": lambda g: block(g) // cluster(g),
        "%nclusterid": _uniform(lambda g: g.batch.launch.shape.grid[axis] // cluster(g)),
        "%cluster_ctaid": lambda g: block(g) % cluster(g),
        "%cluster_nctaid": _uniform(cluster),
    }


#: Time is the count of steps, and fast enough that a loop that waits a second soon ends.
_CYCLES_PER_STEP = 4096
#: The counters run on from one launch to the next.
_CYCLES_PER_LAUNCH = 2**36


def _time(g: Group) -> Array:
    g.batch.changes += 1
    # Steps are counted a basic block at a time, and no two reads may give the same.
    passed = g.batch.steps * _CYCLES_PER_STEP + g.batch.changes
    return np.array([g.batch.launch.number * _CYCLES_PER_LAUNCH + passed], np.uint64)


_REGISTERS: dict[str, Reader] = {
    **{
        f"{name}.{letter}": reader
        for axis, letter in enumerate("xyz")
        for name, reader in _axis_registers(axis).items()
    },
    **{f"%envreg{number}": _uniform(lambda g: 0) for number in range(32)},
    "%envreg1": _uniform(lambda g: g.batch.launch.grid_workspace >> 32),
    "%envreg2": _uniform(lambda g: g.batch.launch.grid_workspace & 0xFFFFFFFF),
    "%laneid": lambda g: g.ids & 31,
    "%warpid": lambda g: (g.ids >> 5) % g.batch.launch.warps_per_block,
    "%nwarpid": _uniform(lambda g: _gpu(g).max_threads_per_sm // 32),
    "%smid": lambda g: (g.batch.first_block + g.batch.block_of[g.ids]) % _gpu(g).sm_count,
    "%nsmid": _uniform(lambda g: _gpu(g).sm_count),
    "%gridid": _uniform(lambda g: g.batch.launch.number),
    "%cluster_ctarank": _rank,
    "%cluster_nctarank": _uniform(lambda g: g.batch.launch.cluster_size),
    "%is_explicit_cluster": _uniform(lambda g: g.batch.launch.cluster_size > 1),
    "%lanemask_eq": lambda g: g.lanes.bits,
    "%lanemask_lt": lambda g: g.lanes.bits - 1,
    "%lanemask_le": lambda g: g.lanes.bits * 2 - 1,
    "%lanemask_gt": lambda g: ~(g.lanes.bits * 2 - 1),
    "%lanemask_ge": lambda g: ~(g.lanes.bits - 1),
    "%dynamic_smem_size": _uniform(lambda g: g.batch.launch.shape.dynamic_shared_bytes),
    "%total_smem_size": _uniform(lambda g: g.batch.launch.shared_bytes),
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _time),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda g: _time(g) >> 32),
}


def find(name: str) -> Reader | None:
    return _REGISTERS.get(name)


def is_unmodelled(name: str) -> bool:
    return bool(_UNMODELLED.match(name))
