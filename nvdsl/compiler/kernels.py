"""Compiles a `gpu.module`: the pass pipeline, then PTX, then ptxas, behind the cache."""

from __future__ import annotations

from typing import Any

from nvdsl.compiler import cache, kernel_passes
from nvdsl.compiler.addressing import allow_signed_strides, mark_signed_strides
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.diagnostics import place_of
from nvdsl.compiler.options import Options
from nvdsl.compiler.pipeline import Step, needed, run_steps, verify
from nvdsl.compiler.ptxas import assemble
from nvdsl.compiler.rewriting import children, generic_text, module_of, op_names
from nvdsl.compiler.serialize import serialize

_VIEWS = ("memref.subview", "memref.expand_shape", "memref.collapse_shape", "memref.extract_")

#: docs/pipeline.md gives the reason for each step.
KERNEL_STEPS = (
    Step("nvdsl-check-names", kernel_passes.check_names),
    Step("nvdsl-prepare-parameters", kernel_passes.prepare_parameters),
    Step("canonicalize"),
    Step("convert-nvgpu-to-nvvm", only_for=("nvgpu.",)),
    Step("convert-vector-to-scf", only_for=("vector.transfer_",)),
    Step("expand-strided-metadata", only_for=_VIEWS),
    Step("lower-affine", only_for=("affine.", "vector.transfer_", *_VIEWS)),
    Step("convert-scf-to-cf"),
    Step("nvdsl-mark-signed-strides", mark_signed_strides),
    Step("convert-gpu-to-nvvm", anchor="gpu.module"),
    Step("convert-nvvm-to-llvm", only_for=("nvvm.", "nvgpu.")),
    Step("reconcile-unrealized-casts"),
    Step("nvdsl-allow-signed-strides", allow_signed_strides),
    Step("ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"),
    Step("nvdsl-restore-parameters", kernel_passes.restore_parameters),
    Step("nvdsl-require-block-size", kernel_passes.require_block_size),
    Step("nvdsl-declare-shared-memory", kernel_passes.declare_shared_memory),
)


def compile_gpu_module(op: Any, options: Options) -> Binary:
    """Compiles a `gpu.module` operation, which is left unchanged."""
    module = module_of([op], op.location)
    text = generic_text(module)

    def build() -> Binary:
        verify(module)
        functions = children(op, "gpu.func", "llvm.func")
        place = place_of((functions[0] if len(functions) == 1 else op).location)
        run_steps(module, needed(KERNEL_STEPS, op_names(text)))
        return assemble(serialize(module, options).decode(), options, place)

    return cache.cached(cache.key(text, options), build)
