"""The LLVM dialect to PTX or LLVM bitcode, through MLIR's NVVM target."""

from __future__ import annotations

import os
from typing import Any

from nvdsl.arch import architecture
from nvdsl.compiler import toolchain
from nvdsl.compiler.options import Options
from nvdsl.compiler.pipeline import Step, refuse_unlowered, run_steps
from nvdsl.errors import CompileError
from nvdsl.ir.bindings import gpu, ir
from nvdsl.ir.rewriting import children, symbol_name

# LLVM aborts on an intrinsic newer than its PTX version, so it gets the newest that it and every
# ptxas of CUDA 13 know. `ptxas.assemble` then lowers the version to what the code needs.
_PTX_FEATURE = "+ptx90"
# Given no toolkit, MLIR links the libdevice of one that it finds on the system. Given a path that
# is no folder, it only emits a remark.
_NO_TOOLKIT = os.devnull


def serialize(module: Any, options: Options, form: str = "isa") -> bytes:
    """Consumes a module that holds one lowered `gpu.module`. `form` is `isa` or `llvm`."""
    (unit,) = children(module, "gpu.module")
    _attach_target(unit, options)
    try:
        run_steps(module, [Step(f"gpu-module-to-binary{{format={form} toolkit={_NO_TOOLKIT}}}")])
    except CompileError:
        # Translation fails on any unlowered op. The search for one is slow, so it waits till now.
        refuse_unlowered(module, ("llvm.", "nvvm.", "gpu.module"), "the GPU")
        raise
    (binary,) = children(module, "gpu.binary")
    return bytes(gpu.ObjectAttr(binary.attributes["objects"][0]).object)


def _attach_target(unit: Any, options: Options) -> None:
    with unit.context:
        # MLIR's check of ops against the chip knows no family, and refuses tcgen05 on sm_103a.
        fields = f'O = 3, chip = "{options.arch}", features = "{_PTX_FEATURE}"'
        fields += ", verifyTarget = false" * architecture(options.arch).has("tcgen05")
        if any(symbol_name(op).startswith("__nv_") for op in children(unit, "llvm.func")):
            fields += f", link = [{ir.StringAttr.get(str(toolchain.libdevice()))}]"
        unit.attributes["targets"] = ir.Attribute.parse(f"[#nvvm.target<{fields}>]")
