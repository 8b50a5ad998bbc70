"""Refuses a host op in a kernel, a kernel's op on the host, and the ops that need cuSPARSE."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops

_BEFORE_THE_LAUNCH = "Move it out of the kernel, before the launch."
_NO_LAUNCH = "Launch both kernels from the host."
#: Each with what to do in a kernel. Every other op of the two dialects is a kernel's.
_HOST_OPS = {
    "gpu.alloc": "Allocate before the launch, or use a workgroup or private attribution.",
    "gpu.dealloc": "Move it out of the kernel, after the launch.",
    "gpu.host_register": _BEFORE_THE_LAUNCH,
    "gpu.host_unregister": "Move it out of the kernel, after the launch.",
    "gpu.launch": _NO_LAUNCH,
    "gpu.launch_func": _NO_LAUNCH,
    "gpu.memcpy": "In a kernel, use memref.copy or nvgpu.device_async_copy.",
    "gpu.memset": "In a kernel, use linalg.fill.",
    "gpu.set_default_device": _BEFORE_THE_LAUNCH,
    "gpu.wait": "To wait for a block's threads, use gpu.barrier.",
    "nvgpu.tma.create.descriptor": _BEFORE_THE_LAUNCH,
}
_CUSPARSE = tuple(
    f"gpu.{start}"
    for start in ("create_", "destroy_", "sddmm", "set_csr_", "spgemm_", "spmat_", "spmm", "spmv")
)


def _dialect_ops(root: Any) -> list[Any]:
    """Those inside `root`, but for terminators, which go with their parents."""
    ends = ("gpu.yield", "gpu.terminator")
    ops = [op for op in all_ops(root)[:-1] if op.name.startswith(("gpu.", "nvgpu."))]
    return [op for op in ops if op.name not in ends]


def _refuse_cusparse(op: Any) -> None:
    if op.name.startswith(_CUSPARSE):
        raise error_at(
            op,
            f"'{op.name}' is a call of cuSPARSE, which nvdsl does not use",
            "Write the product with linalg on tensors that have a #sparse_tensor.encoding, "
            "which runs as a kernel.",
        )


def kernel_ops(root: Any) -> list[Any]:
    return [op for op in _dialect_ops(root) if op.name not in _HOST_OPS]


def check_kernel(root: Any) -> None:
    for op in _dialect_ops(root):
        _refuse_cusparse(op)
        if op.name in _HOST_OPS:
            cause = f"'{op.name}' runs only on the host, and this is in a kernel"
            raise error_at(op, cause, _HOST_OPS[op.name])


def check_host(root: Any) -> None:
    for op in kernel_ops(root):
        _refuse_cusparse(op)
        raise error_at(
            op,
            f"'{op.name}' runs only in a kernel, and this is on the host",
            "On the host, use vector.print."
            if op.name == "gpu.printf"
            else "Move it into a gpu.launch or a gpu.func.",
        )
