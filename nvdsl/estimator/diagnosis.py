"""Reads a replay's accounts: how busy each unit was, which one limits, and who waited where."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nvdsl.errors import Place
from nvdsl.estimator.replay.accounts import Accounts
from nvdsl.estimator.replay.segments import PIPES
from nvdsl.estimator.replay.state import LSU, SCHEDULERS, SM_UNITS, UNITS_PER_SM
from nvdsl.estimator.results import TENSOR_CORES, Stall
from nvdsl.estimator.roles import IDLE

#: The units as a result names them. The busiest of its parts stands for each.
_UNITS = {
    TENSOR_CORES: ("tensor",),
    "tensor memory": ("tmem",),
    "issue slots": ("issue", "uniform"),
    "register banks": ("bank0", "bank1"),
    "FMA pipes": ("fma", "imad"),
    "integer ALUs": ("alu",),
    "special function units": ("xu",),
    "FP64 pipes": ("fp64",),
    "shared memory and L1": ("shared",),
    "TMA": ("tma",),
    "SM bandwidth": ("reads", "writes"),
    "L2": ("l2",),
    "L2 atomics": ("atomics",),
    "DRAM": ("dram",),
    "block dispatch": ("dispatch",),
}
#: Those that all the SMs share, and that more SMs would not relieve.
_SHARED_UNITS = ("L2", "L2 atomics", "DRAM")
#: A unit that is busy for less of a kernel's time than this is not what limits it.
_SATURATED = 0.75
#: A unit that is only so much busier than the tensor cores is keeping up with them.
_FED = 0.05
_LEAST_SHARE = 0.001


def utilisation(accounts: Accounts, cycles: float) -> dict[str, float]:
    by_sm = np.reshape(accounts.busy, (-1, UNITS_PER_SM))
    pipes = by_sm[:, :LSU].reshape(-1, SCHEDULERS, len(PIPES)).mean(axis=(0, 1))
    busy = dict(zip((*PIPES, *SM_UNITS), (*pipes, *by_sm[:, LSU:].mean(axis=0)), strict=True))
    return {
        name: min(float(max(busy[part] for part in parts)) / cycles, 1.0)
        for name, parts in _UNITS.items()
    }


def limit(busy: dict[str, float], running: float, sms: float) -> str:
    """`running` is the share of the time after the launch, and `sms` that of the SMs with work."""
    busiest = max(busy, key=lambda unit: busy[unit] + _FED * (unit == TENSOR_CORES))
    is_saturated = busy[busiest] >= _SATURATED * running
    if running < 0.5:
        return "launch"
    if sms < 0.5 and not (is_saturated and busiest in _SHARED_UNITS):
        return "idle SMs"
    return busiest if is_saturated else "latency"


def stalls(accounts: Accounts, cycles: float, tensor_idle: float) -> tuple[Stall, ...]:
    """`tensor_idle` is the share of `cycles` in which the kernel runs and they have no MMA."""
    by_line: dict[tuple[str, Place | None, str, Place | None], float] = defaultdict(float)
    totals = defaultdict(float, accounts.totals)
    for (role, step, (awaited, origin)), waited in accounts.stalls.items():
        source = origin.instruction.place if origin else None
        by_line[role, step.instruction.place, awaited, source] += waited
        totals[role] += waited
    if accounts.mma_role:
        whole = cycles * SCHEDULERS * len(accounts.busy) / UNITS_PER_SM
        charged, idle = totals[TENSOR_CORES], max(tensor_idle * whole, 1.0)
        by_line[TENSOR_CORES, None, "blocks to start and end", None] = idle - charged
        # A warp is charged ahead of time, and another may still fill the gap.
        totals[TENSOR_CORES] = whole * max(charged / idle, 1)
    found = [
        Stall(role, waited / totals[role], place, awaited, source)
        for (role, place, awaited, source), waited in by_line.items()
        if role != IDLE and waited >= totals[role] * _LEAST_SHARE
    ]
    return tuple(sorted(found, key=lambda each: -each.share))
