"""The hardware's limits on one kernel, checked before LLVM or ptxas meets them."""

from __future__ import annotations

from collections.abc import Iterable

from nvdsl.arch import ARCHITECTURES, MAX_PARAMETER_BYTES
from nvdsl.errors import ArgumentError, CompileError, MissingFeature
from nvdsl.ir.target import Target
from nvdsl.ir.trace import WARP
from nvdsl.language.memory.shared_plan import SharedPlan
from nvdsl.language.target import device_target
from nvdsl.runtime import abi
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT
from nvdsl.specialisation.specs import Spec


def check_target(target: Target) -> None:
    if target.cluster != (1, 1, 1):
        device_target("a cluster of blocks", "clusters")
    arch, blocks = target.arch, target.blocks_per_sm or 1
    threads = blocks * -(-target.threads // WARP) * WARP
    if threads > arch.max_threads_per_sm:
        raise ArgumentError(
            f"{blocks} blocks have {threads} threads, "
            f"and an SM holds {arch.max_threads_per_sm} on {arch}",
            "Lower blocks_per_sm, or use a smaller block.",
        )
    if blocks > arch.max_blocks_per_sm:
        raise ArgumentError(
            f"blocks_per_sm is {blocks}, and an SM holds {arch.max_blocks_per_sm} blocks on {arch}",
            "Lower blocks_per_sm.",
        )
    if (registers := threads * (target.max_registers or 0)) > arch.registers_per_sm:
        raise ArgumentError(
            f"{threads} threads of {target.max_registers} registers need {registers}, "
            f"and an SM has {arch.registers_per_sm}",
            "Lower max_registers, or use a smaller block.",
        )


def check_parameter_bytes(specs: Iterable[Spec]) -> None:
    total = abi.parameter_bytes(field for spec in specs for field in spec.fields)
    if total > MAX_PARAMETER_BYTES:
        raise ArgumentError(
            f"the arguments take {total} bytes, and the limit is {MAX_PARAMETER_BYTES}",
            "Gather numbers into an array, and arrays into a larger one.",
        )


def check_shared_bytes(plan: SharedPlan, target: Target) -> None:
    if plan.dynamic_bytes > (limit := target.arch.max_shared_bytes_per_block):
        largest = max(plan.buffers, key=lambda buffer: buffer.nbytes)
        fits_elsewhere = any(
            plan.dynamic_bytes <= arch.max_shared_bytes_per_block for arch in ARCHITECTURES.values()
        )
        raise (MissingFeature if fits_elsewhere else CompileError)(
            f"the kernel needs {plan.dynamic_bytes} bytes of shared memory, and a block on "
            f"{target.arch} may have {limit}; `{largest.name}` takes {largest.nbytes}",
            "Use smaller tiles or fewer stages.",
            largest.place,
        )


def check_stored_rows(name: str, columns: int, itemsize: int) -> None:
    if columns * itemsize % TMA_ALIGNMENT:
        raise ArgumentError(
            f"a row of {name} is {columns * itemsize} bytes, and a TMA store would write on past "
            f"its end to the next multiple of {TMA_ALIGNMENT}",
            f"Map a multiple of {TMA_ALIGNMENT // itemsize} columns, or use ordinary stores.",
        )
