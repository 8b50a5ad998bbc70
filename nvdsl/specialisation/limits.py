"""The hardware's limits on one kernel, checked before LLVM or ptxas meets them."""

from __future__ import annotations

from collections.abc import Iterable

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.errors import ArgumentError, CompileError
from nvdsl.ir.trace import MOST_SHARED_KIB, MissingFeature, Target, device_target
from nvdsl.language.memory.allocation import SharedPlan
from nvdsl.language.threads.registers import REGISTERS_PER_SM
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT
from nvdsl.specialisation.specs import ArraySpec, MapSpec, Spec

MAX_PARAMETER_BYTES = 4096
MAX_THREADS_PER_SM = 2048
_MAP_ALIGNMENT = 64


def check_target(target: Target) -> None:
    if target.cluster != (1, 1, 1):
        device_target("a cluster of blocks", sm=90)
    threads = target.threads * (target.blocks_per_sm or 1)
    if threads > MAX_THREADS_PER_SM:
        raise ArgumentError(
            f"{target.blocks_per_sm} blocks have {threads} threads, "
            f"and an SM holds {MAX_THREADS_PER_SM}",
            "Lower blocks_per_sm, or use a smaller block.",
        )
    if (registers := threads * (target.max_registers or 0)) > REGISTERS_PER_SM:
        raise ArgumentError(
            f"{threads} threads of {target.max_registers} registers need {registers}, "
            f"and an SM has {REGISTERS_PER_SM}",
            "Lower max_registers, or use a smaller block.",
        )


def check_parameter_bytes(specs: Iterable[Spec]) -> None:
    total = 0
    for spec in specs:
        if isinstance(spec, ArraySpec):
            alignment, size = 8, 8 * (3 + 2 * spec.rank)
        elif isinstance(spec, MapSpec):
            alignment, size = _MAP_ALIGNMENT, TENSOR_MAP_BYTES + 4 * spec.array.rank
        else:
            alignment = size = spec.dtype.itemsize
        total += -total % alignment + size
    if total > MAX_PARAMETER_BYTES:
        raise ArgumentError(
            f"the arguments take {total} bytes, and the limit is {MAX_PARAMETER_BYTES}",
            "Gather numbers into an array, and arrays into a larger one.",
        )


def check_shared_bytes(plan: SharedPlan, target: Target) -> None:
    if plan.dynamic_bytes > (limit := target.max_shared_bytes):
        largest = max(plan.buffers, key=lambda buffer: buffer.nbytes)
        fits_elsewhere = plan.dynamic_bytes <= MOST_SHARED_KIB * 1024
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
