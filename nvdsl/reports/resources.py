"""What a kernel takes of an SM, and how many of its blocks fit on one."""

from __future__ import annotations

import math

from nvdsl.arch import Architecture
from nvdsl.compiler import Resources
from nvdsl.ir.trace import WARP

_SCHEDULERS = 4
_REGISTER_STEP = 8


def occupancy(
    threads: int, registers: int, shared_bytes: int, arch: Architecture
) -> tuple[int, str]:
    """How many blocks are resident on an SM, and which resource limits that."""
    warps = math.ceil(threads / WARP)
    warp_registers = math.ceil(max(registers, 1) / _REGISTER_STEP) * _REGISTER_STEP * WARP
    # Each warp scheduler has its own quarter of the registers.
    most_warps = arch.registers_per_sm // _SCHEDULERS // warp_registers * _SCHEDULERS
    shared = (
        math.ceil(shared_bytes / arch.shared_granularity) * arch.shared_granularity
        + arch.reserved_shared_bytes
    )
    limits = {
        "threads": arch.max_threads_per_sm // WARP // warps,
        "block slots": arch.max_blocks_per_sm,
        "registers": most_warps // warps,
        "shared bytes": arch.shared_bytes_per_sm // max(shared, 1),
    }
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit


def describe(
    used: Resources, dynamic_shared_bytes: int, threads: int, arch: Architecture
) -> list[tuple[str, str]]:
    shared = used.static_shared_bytes + dynamic_shared_bytes
    blocks, limit = occupancy(threads, used.registers, shared, arch)
    share = blocks * math.ceil(threads / WARP) * WARP / arch.max_threads_per_sm
    spills = f"{used.spill_store_bytes} bytes stored and {used.spill_load_bytes} loaded"
    return [
        ("Registers", f"{used.registers} for each of {threads} threads"),
        ("Spills", spills if used.spill_store_bytes or used.spill_load_bytes else "none"),
        ("Shared memory", f"{shared:,} bytes"),
        ("Occupancy", f"{share:.0%} on {arch}; {limit} limit blocks per SM to {blocks}"),
    ]
