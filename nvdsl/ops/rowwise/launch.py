"""A row-wise operation on the host: the arrays as matrices, and the choice of a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES, copy, flattened, packed, scratch
from nvdsl.ops.common.types import Array
from nvdsl.ops.rowwise.kernels import (
    STAGED_48_REGISTERS,
    STAGED_64_REGISTERS,
    STREAMING_THREADS,
    WARP,
    streamed_rows,
)
from nvdsl.ops.rowwise.plans import Plan, choose_plan


def for_each_row(
    like: Array,
    x: nv.ArrayView,
    out: nv.ArrayView,
    padding: float,
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    """Runs `operation(row, *arguments)` along the last axis. `padding` must not affect it."""
    if 0 in x.shape:
        return
    target = flattened(out, 1)
    if target is None or any(
        isinstance(given, nv.ArrayView) and out.overlaps(given) for given in (x, *arguments)
    ):
        result = scratch(like, out.shape, out.dtype)
        for_each_row(like, x, result, padding, operation, *arguments)
        copy(out, result)
        return
    source = flattened(x, 1)
    if source is None:
        for_each_row(like, packed(like, x), out, padding, operation, *arguments)
        return

    rows, width = source.shape
    vector_width, capability = VECTOR_BYTES // x.dtype.itemsize, x.device_info.compute_capability
    staging = choose_plan(source.shape, source.strides, target.strides, vector_width, capability)
    if staging is None or (source.address | target.address) % VECTOR_BYTES:
        lanes = 1 if width <= 16 else WARP if width <= 2048 else STREAMING_THREADS
        grid = nv.ceil_div(rows, STREAMING_THREADS // lanes)
        streamed_rows[grid, STREAMING_THREADS](source, target, lanes, operation, *arguments)
        return
    plan, ragged = staging
    strides = source.strides[0], target.strides[0]
    flat = [v.as_strided(((rows - 1) * v.strides[0] + width,), (1,)) for v in (source, target)]
    launch = _launcher(nv.ceil_div(rows, plan.rows), plan, x.dtype.itemsize)
    launch(*flat, rows, width, *strides, plan, ragged, padding, operation, *arguments)


@functools.lru_cache(maxsize=1024)
def _launcher(clusters: int, plan: Plan, itemsize: int) -> Callable[..., None]:
    # f64 needs more registers, and with the longest rows shared memory limits occupancy first.
    kernel = (
        STAGED_64_REGISTERS if itemsize == 8 or plan.vectors_per_lane > 8 else STAGED_48_REGISTERS
    )
    return kernel.configure(grid=clusters * plan.cluster, block=plan.threads, cluster=plan.cluster)
