"""What a kernel takes of an SM, and how many of its blocks fit on one of an H100."""

from __future__ import annotations

import math

from nvdsl.compiler import Resources
from nvdsl.sim.engine.lanes import WARP
from nvdsl.sim.hardware import H100, MAX_BLOCKS_PER_SM

_SCHEDULERS = 4
_REGISTER_STEP, _SHARED_STEP, _SHARED_RESERVED = 8, 128, 1024


def occupancy(threads: int, registers: int, shared_bytes: int) -> tuple[int, str]:
    """The blocks on an SM, and what keeps out the next one."""
    warps = math.ceil(threads / WARP)
    warp_registers = math.ceil(max(registers, 1) / _REGISTER_STEP) * _REGISTER_STEP * WARP
    # Each scheduler has its own quarter of the registers.
    most_warps = H100.registers_per_sm // _SCHEDULERS // warp_registers * _SCHEDULERS
    shared = math.ceil(shared_bytes / _SHARED_STEP) * _SHARED_STEP + _SHARED_RESERVED
    limits = {
        "threads": H100.max_threads_per_sm // WARP // warps,
        "block slots": MAX_BLOCKS_PER_SM,
        "registers": most_warps // warps,
        "shared bytes": H100.shared_bytes_per_sm // shared,
    }
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit


def describe(used: Resources, dynamic_shared_bytes: int, threads: int) -> list[tuple[str, str]]:
    shared = used.static_shared_bytes + dynamic_shared_bytes
    blocks, limit = occupancy(threads, used.registers, shared)
    share = blocks * math.ceil(threads / WARP) * WARP / H100.max_threads_per_sm
    spills = f"{used.spill_store_bytes} bytes stored and {used.spill_load_bytes} loaded"
    return [
        ("Registers", f"{used.registers} for each of {threads} threads"),
        ("Spills", spills if used.spill_store_bytes or used.spill_load_bytes else "none"),
        ("Shared memory", f"{shared:,} bytes"),
        ("Occupancy", f"{share:.0%} on an H100; {limit} limit blocks per SM to {blocks}"),
    ]
