"""From tensors to memrefs and kernels.

These are the passes of `sparsification-and-bufferization`, one by one. As a whole it refuses a loop
that yields a new tensor, which every iterative solver has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.compiler.pipeline import Step
from nvdsl.runner.tensors import (
    aliases,
    buffers,
    checks,
    dense,
    entries,
    launches,
    sparse,
    sparse_checks,
    sparse_fusion,
    sparse_kernels,
    sparse_outputs,
)
from nvdsl.runner.tensors.types import ANY_TENSOR, SPARSE_TENSOR

_ONE_SHOT_OPTIONS = (
    "bufferize-function-boundaries allow-return-allocs-from-loops allow-unknown-ops "
    "function-boundary-type-conversion=identity-layout-map "
    "unknown-type-conversion=identity-layout-map"
)


def _any(name: str, function: Callable[[Any], None] | None = None) -> Step:
    return Step(name, function, (ANY_TENSOR,))


def _sparse(name: str, function: Callable[[Any], None] | None = None, anchor: str = "") -> Step:
    return Step(name, function, (SPARSE_TENSOR,), anchor)


#: docs/pipeline.md gives the reason for each step.
TENSOR_STEPS = (
    _any("nvdsl-wrap-entries", entries.wrap_entries),
    _any("symbol-dce"),
    Step("nvdsl-lower-globals", buffers.lower_globals, ("ml_program.global",)),
    _any("nvdsl-separate-memrefs", buffers.separate_memrefs),
    _any("nvdsl-stage-tensors", launches.stage_tensors),
    _any("nvdsl-lift-branches", dense.lift_branches),
    _any("nvdsl-decompose-linalg", dense.decompose),
    _any("nvdsl-convert-elementwise", dense.convert_elementwise),
    Step("nvdsl-check-sizes", checks.check_sizes, (ANY_TENSOR, "linalg.")),
    _sparse("nvdsl-check-encodings", sparse_checks.check_encodings),
    _sparse("linalg-generalize-named-ops"),
    _sparse("linalg-inline-scalar-operands"),
    _sparse("nvdsl-prepare-sparse-ops", sparse.prepare),
    _sparse("nvdsl-fuse-sparse-ops", sparse_fusion.fuse),
    _sparse("nvdsl-store-by-rows", sparse_kernels.store_by_rows),
    _sparse("sparse-reinterpret-map"),
    _sparse("nvdsl-copy-sparse-outputs", sparse_outputs.copy_what_is_written),
    _sparse("nvdsl-mark-parallel-ops", sparse_kernels.mark_parallel_ops),
    _sparse("sparsification"),
    _sparse("nvdsl-densify-the-rest", sparse.densify_the_rest),
    _any("nvdsl-check-bodies", checks.check_bodies),
    _sparse("stage-sparse-ops", anchor="func.func"),
    _sparse("lower-sparse-ops-to-foreach{enable-runtime-library=false}"),
    _sparse("sparse-reinterpret-map{scope=except-generic}"),
    _sparse("lower-sparse-foreach-to-scf", anchor="func.func"),
    _sparse("nvdsl-mark-casts", sparse_checks.mark_casts),
    _sparse("nvdsl-sparse-tensor-codegen", sparse.lower_to_buffers),
    _sparse("nvdsl-refuse-sparse-tensors", sparse.refuse_the_rest),
    _sparse("sparse-buffer-rewrite"),
    _sparse("nvdsl-check-widths", sparse_checks.check_widths),
    _sparse("sparse-storage-specifier-to-llvm"),
    _any("empty-tensor-to-alloc-tensor"),
    _any("nvdsl-separate-results", aliases.separate_results),
    _any("nvdsl-mark-accesses", buffers.mark_accesses),
    _any(f"one-shot-bufferize{{{_ONE_SHOT_OPTIONS}}}"),
    _any("nvdsl-refuse-tensors", buffers.refuse_tensors),
    _sparse("expand-realloc"),
    _any("nvdsl-mark-temporaries", buffers.mark_temporaries),
    _sparse("loop-invariant-code-motion"),
    _sparse("nvdsl-sparse-gpu-codegen", sparse_kernels.make_kernels),
)
