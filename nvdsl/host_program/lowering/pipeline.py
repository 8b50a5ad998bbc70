"""The host pipeline: from a module's functions to the LLVM dialect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.compiler.gpu_binary import UNITS
from nvdsl.compiler.passes.addressing import allow_signed_strides, mark_signed_strides
from nvdsl.compiler.passes.atomics import SWAP_FLOATS_AS_BITS
from nvdsl.compiler.pipeline import Step, needed, refuse_unlowered, run_steps, verify
from nvdsl.host_program.lowering.checks import check_statuses, poll_in_loops
from nvdsl.host_program.lowering.gpu_ops import KERNELS, lower_gpu_ops
from nvdsl.host_program.lowering.printers import define_printers
from nvdsl.host_program.lowering.support import define_support
from nvdsl.host_program.lowering.temporaries import lower_temporaries
from nvdsl.ir.rewriting import children, module_of, op_names

_FROM_LIBM = tuple(
    f"math.{name}" for name in ("acosh", "asinh", "atanh", "cbrt", "erf", "expm1", "log1p")
)


def _refuse_unlowered(module: Any) -> None:
    refuse_unlowered(module, ("llvm.",), "the host")


#: docs/pipeline.md gives the reason for each step.
HOST_STEPS = (
    Step("symbol-dce"),
    Step("nvdsl-lower-temporaries", lower_temporaries, ("memref.alloc",)),
    Step("nvdsl-lower-gpu-ops", lower_gpu_ops),
    Step("convert-complex-to-standard", only_for=("complex.",)),
    Step("convert-math-to-funcs", only_for=("math.ipowi", "math.fpowi")),
    Step("convert-vector-to-scf", only_for=("vector.",)),
    Step("convert-vector-to-llvm", only_for=("vector.",)),
    Step("nvdsl-define-printers", define_printers),
    Step("math-expand-ops{ops=rsqrt}", only_for=("math.rsqrt",)),
    Step("convert-math-to-libm", only_for=_FROM_LIBM),
    Step("expand-strided-metadata"),
    Step("lower-affine"),
    Step("convert-scf-to-cf"),
    Step("nvdsl-mark-signed-strides", mark_signed_strides),
    Step("convert-to-llvm"),
    Step("reconcile-unrealized-casts"),
    SWAP_FLOATS_AS_BITS,
    Step("nvdsl-allow-signed-strides", allow_signed_strides),
    Step("nvdsl-refuse-unlowered", _refuse_unlowered),
    Step("nvdsl-check-statuses", check_statuses),
    Step("nvdsl-define-support", define_support),
    Step("nvdsl-verify", verify),
)
_AT = [step.title for step in HOST_STEPS].index("nvdsl-check-statuses")
#: In this process, a loop must also let Python handle signals and run its other threads.
JIT_STEPS = (*HOST_STEPS[:_AT], Step("nvdsl-poll-in-loops", poll_in_loops), *HOST_STEPS[_AT:])


def host_part(module: Any) -> Any:
    """A copy of a `builtin.module` without its kernels."""
    ops = [op for op in children(module) if op.name not in UNITS]
    host = module_of(ops, module.operation.location)
    if KERNELS in module.operation.attributes:
        host.operation.attributes[KERNELS] = module.operation.attributes[KERNELS]
    return host


def lower_host(module: Any, steps: Sequence[Step] = HOST_STEPS) -> Any:
    """Returns the host part of a `builtin.module`, which is left unchanged, in the LLVM dialect."""
    verify(module)
    host = host_part(module)
    run_steps(host, needed(steps, op_names(host)))
    return host


def launched_kernels(host: Any) -> list[tuple[str, str]]:
    """The `gpu.module` and the kernel that each kernel number of a lowered program stands for."""
    return [(kernel.value[0], kernel.value[-1]) for kernel in host.operation.attributes[KERNELS]]
