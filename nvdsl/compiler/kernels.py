"""Compiles a `gpu.module`: the pass pipeline, then PTX, then ptxas, behind the cache."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from nvdsl.compiler import cache, gpu_binary
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.checks import features
from nvdsl.compiler.options import Options
from nvdsl.compiler.passes import (
    accesses,
    carried_sums,
    kernel_passes,
    lanes,
    mma_sync,
    nvgpu_types,
    printf,
    reductions,
    register_vectors,
    shuffles,
    warpgroup,
    wgmma_chains,
    wmma,
)
from nvdsl.compiler.passes.addressing import allow_signed_strides, mark_signed_strides
from nvdsl.compiler.passes.atomics import SWAP_FLOATS_AS_BITS
from nvdsl.compiler.passes.float_results import DROP_MARKS, with_marks
from nvdsl.compiler.pipeline import Step, needed, run_steps, verify
from nvdsl.compiler.ptxas import assemble
from nvdsl.compiler.serialize import serialize
from nvdsl.ir.bindings import ir, new_context
from nvdsl.ir.diagnostics import place_of
from nvdsl.ir.rewriting import bytecode, children, module_of, op_names

_this_thread = threading.local()

_VIEWS = (
    "memref.subview",
    "memref.expand_shape",
    "memref.collapse_shape",
    "memref.extract_strided",
)
_TENSOR_MAP_FENCES = (kernel_passes.TENSOR_MAP_FENCE,)
_SHUFFLED = (*shuffles.RULES, *reductions.OPS)
_TAKE_VECTORS_APART = (*mma_sync.OPS, wmma.PREFIX, "gpu.warp_execute_on_lane_0")
# `convert-gpu-to-nvvm` lowers the other vector ops, and does it sooner.
_COMPOUND_VECTOR_OPS = tuple(
    f"vector.{name}"
    for name in (
        *("broadcast", "constant_mask", "contract", "create_mask", "deinterleave"),
        *("extract_strided_slice", "fma", "gather", "insert_strided_slice", "interleave", "mask"),
        *("outerproduct", "shape_cast", "step", "transfer_", "transpose", "bitcast", "to_elements"),
    )
)

#: docs/pipeline.md gives the reason for each step.
KERNEL_STEPS = (
    Step("nvdsl-check-names", kernel_passes.check_names),
    DROP_MARKS,
    Step("nvdsl-drop-parameter-fences", kernel_passes.drop_parameter_fences, _TENSOR_MAP_FENCES),
    Step("nvdsl-prepare-parameters", kernel_passes.prepare_parameters),
    Step("nvdsl-match-printf", printf.match_formats, ("gpu.printf",)),
    Step("nvdsl-spread-carried-sums", carried_sums.spread_carried_sums, carried_sums.OPS),
    Step("nvdsl-lower-mma-sync", mma_sync.lower_missing_forms, mma_sync.OPS),
    Step("nvdsl-lower-warpgroup-mma", warpgroup.lower_warpgroup_ops, (warpgroup.PREFIX,)),
    Step("nvdsl-fuse-wgmma", wgmma_chains.fuse_chains, (wgmma_chains.OP,)),
    Step(
        "nvdsl-spread-vectors",
        register_vectors.spread_vectors,
        (*register_vectors.OPS, warpgroup.PREFIX),
    ),
    Step("nvdsl-lower-zero-fills", accesses.lower_zero_fills, ("linalg.fill",)),
    Step("nvdsl-lower-cache-operators", accesses.lower_cache_operators, accesses.PLAIN),
    Step("nvdsl-lower-atomics", accesses.lower_atomics, ("memref.atomic_rmw",)),
    Step("canonicalize"),
    Step("convert-complex-to-standard", only_for=("complex.",)),
    Step("nvdsl-expand-warp-queries", lanes.expand_queries, tuple(lanes.QUERIES)),
    Step("nvdsl-expand-reductions", reductions.expand_reductions, reductions.OPS),
    Step("nvdsl-expand-shuffles", shuffles.expand_shuffles, tuple(shuffles.RULES)),
    Step("nvdsl-lower-wmma-fragments", wmma.lower_fragment_ops, wmma.OPS),
    Step("nvdsl-carry-nvgpu-types", nvgpu_types.carry_through_scf, ("nvgpu.",)),
    Step("nvdsl-carry-wmma-registers", nvgpu_types.carry_wmma_registers, wmma.OPS),
    Step("convert-nvgpu-to-nvvm", only_for=("nvgpu.",)),
    Step("convert-vector-to-scf{full-unroll}", only_for=("vector.transfer_",)),
    Step("expand-strided-metadata", only_for=_VIEWS),
    Step("lower-affine", only_for=("affine.", "vector.transfer_", *_VIEWS)),
    Step("convert-scf-to-cf"),
    Step("convert-vector-to-llvm", only_for=(*_COMPOUND_VECTOR_OPS, *_TAKE_VECTORS_APART)),
    Step("nvdsl-mark-signed-strides", mark_signed_strides),
    Step("convert-gpu-to-nvvm", anchor="gpu.module"),
    Step("convert-math-to-llvm", only_for=("math.ct", "math.trunc")),
    Step("convert-nvvm-to-llvm", only_for=("nvvm.", "nvgpu.")),
    Step("nvdsl-fix-wmma-loads", wmma.load_single_registers, wmma.OPS),
    Step("nvdsl-split-shuffles", shuffles.split_shuffles, _SHUFFLED),
    Step("reconcile-unrealized-casts"),
    SWAP_FLOATS_AS_BITS,
    Step("nvdsl-allow-signed-strides", allow_signed_strides),
    Step("nvdsl-restore-parameters", kernel_passes.restore_parameters),
    Step("nvdsl-require-block-size", kernel_passes.require_block_size),
    Step("nvdsl-declare-shared-memory", kernel_passes.declare_shared_memory),
    Step("ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"),
)


def lower_gpu_module(op: Any, steps: Sequence[Step] = KERNEL_STEPS) -> Any:
    """A `builtin.module` that holds a lowered copy of the `gpu.module` `op`."""
    module = module_of([op], op.location)
    verify(module)
    run_steps(module, needed(steps, op_names(module)))
    return module


def compile_gpu_module(op: Any, options: Options) -> Binary:
    """Compiles a `gpu.module` or a `gpu.binary`, which is left unchanged."""
    code = _verified_bytecode(op)

    def build() -> Binary:
        if op.name == "gpu.binary":
            return assemble(gpu_binary.ptx_of(op), options, place_of(op.location))
        functions = children(op, "gpu.func", "llvm.func")
        place = place_of((functions[0] if len(functions) == 1 else op).location)
        return assemble(_ptx_of(code, options), options, place)

    return cache.cached(cache.key(code, options), build)


def compile_to_ptx(op: Any, options: Options, marks_floats: bool = False) -> str:
    """The same without ptxas, for code that only the simulator runs."""
    if op.name == "gpu.binary":
        return gpu_binary.ptx_of(op)
    code, steps = _verified_bytecode(op), with_marks(KERNEL_STEPS) if marks_floats else KERNEL_STEPS
    key = cache.key(f"PTX alone, {marks_floats}".encode() + code, options)
    return cache.cached(key, lambda: Binary(_ptx_of(code, options, steps), b"", "")).ptx


def _verified_bytecode(op: Any) -> bytes:
    verify(module := module_of([op], op.location))
    return bytecode(module)


def _ptx_of(code: bytes, options: Options, steps: Sequence[Step] = KERNEL_STEPS) -> str:
    # MLIR holds a context's lock while Python handles a diagnostic. Another thread that took the
    # GIL then, and made an op in the same context, would deadlock with this one.
    if not hasattr(_this_thread, "context"):
        _this_thread.context = new_context()
    module = ir.Module.parse(code, context=_this_thread.context)
    names = op_names(module)
    features.refuse_missing(module, names, options.arch)
    run_steps(module, needed(steps, names))
    return serialize(module, options).decode()
