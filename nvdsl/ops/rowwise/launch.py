"""A row-wise operation on the host: the arrays as matrices, and the choice of a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES, copy, flattened, packed, scratch
from nvdsl.ops.common.types import Array
from nvdsl.ops.rowwise import streamed
from nvdsl.ops.rowwise.column_sums import sum_rows
from nvdsl.ops.rowwise.plans import Plan, choose_plan
from nvdsl.ops.rowwise.row import WARP
from nvdsl.ops.rowwise.staged import staged_rows


class _Launch(NamedTuple):
    kernel: nv.Kernel
    #: Gives the kernel's arguments, less the operation's, for a workspace of partial sums.
    arguments: Callable[[nv.ArrayView | None], tuple[Any, ...]]
    threads: int
    cluster: int
    rows_per_cluster: int
    lanes: int
    #: Rows that are a multiple of this apart have their columns in the same threads' registers.
    period: int = 1


def for_each_row(
    like: Array,
    inputs: Sequence[nv.ArrayView],
    out: nv.ArrayView,
    padding: float,
    operation: Callable[..., None],
    *arguments: Any,
    column_sums: nv.ArrayView | None = None,
) -> None:
    """Runs `operation(row, *arguments)` along the last axis. `padding` must not affect it.

    The inputs have the shape and type of `out`. With `column_sums`, that is a new array.
    """
    if 0 in out.shape:
        if column_sums is not None and out.shape[-1]:
            sum_rows(like, scratch(like, (0, out.shape[-1]), column_sums.dtype), column_sums)
        return
    target = flattened(out, 1)
    if target is None or any(
        isinstance(given, nv.ArrayView) and out.overlaps(given) for given in (*inputs, *arguments)
    ):
        result = scratch(like, out.shape, out.dtype)
        for_each_row(like, inputs, result, padding, operation, *arguments)
        copy(out, result)
        return
    sources = tuple(flattened(x, 1) or _packed_rows(like, x) for x in inputs)
    launch = _staged(sources, target, padding) or _streamed(sources, target)
    rows, width = target.shape
    clusters, partial_sums = nv.ceil_div(rows, launch.rows_per_cluster), None
    if column_sums is not None:
        dtype = np.promote_types(out.dtype, np.float32)
        example = *launch.arguments(scratch(like, (1, 1), dtype)), operation, *arguments
        clusters = min(clusters, _persistent_clusters(launch, example))
        shape = min(clusters * launch.threads // launch.lanes, rows), width
        partial_sums = nv.view(nv.empty_like(like, shape, dtype))
    run = _configured(launch.kernel, clusters, launch.threads, launch.cluster)
    run(*launch.arguments(partial_sums), operation, *arguments)
    if column_sums is not None and partial_sums is not None:
        sum_rows(like, partial_sums, column_sums)


def _packed_rows(like: Array, x: nv.ArrayView) -> nv.ArrayView:
    rows = flattened(packed(like, x), 1)
    assert rows
    return rows


def _staged(inputs: Sequence[nv.ArrayView], out: nv.ArrayView, padding: float) -> _Launch | None:
    matrices, vector_width = (out, *inputs), VECTOR_BYTES // out.dtype.itemsize
    strides = tuple(x.strides for x in matrices)
    staging = choose_plan(out.shape, strides, vector_width, out.device_info.compute_capability)
    if staging is None or any(x.address % VECTOR_BYTES for x in matrices):
        return None
    plan, ragged = staging
    leading = tuple(map(_flat, matrices)), tuple(x.strides[0] for x in matrices), *out.shape

    def arguments(sums: nv.ArrayView | None) -> tuple[Any, ...]:
        return *leading, sums and _flat(sums), plan, ragged, padding

    kernel = _staged_kernel(_registers(plan, ragged, out.dtype.itemsize))
    period = vector_width // math.gcd(out.strides[0], vector_width)
    return _Launch(kernel, arguments, plan.threads, plan.cluster, plan.rows, plan.lanes, period)


def _flat(x: nv.ArrayView) -> nv.ArrayView:
    return x.as_strided(((x.shape[0] - 1) * x.strides[0] + x.shape[1],), (1,))


def _registers(plan: Plan, ragged: bool, itemsize: int) -> int:
    """Unbounded, ptxas spills to reach 32, though shared memory is what limits occupancy."""
    if plan.inputs > 1:
        # These may keep column sums.
        return 80 if plan.vectors_per_lane <= 4 and not ragged else 128
    # f64 needs more, and with the longest rows shared memory limits occupancy first.
    return 64 if itemsize == 8 or plan.vectors_per_lane > 8 else 48


@functools.cache
def _staged_kernel(registers: int) -> nv.Kernel:
    return nv.kernel(staged_rows, max_registers=registers)


def _streamed(inputs: Sequence[nv.ArrayView], out: nv.ArrayView) -> _Launch:
    width, threads = out.shape[1], streamed.THREADS
    lanes = 1 if width <= 16 else WARP if width <= 2048 else threads
    shape = threads, 1, threads // lanes, lanes
    return _Launch(streamed.streamed_rows, lambda sums: (inputs, out, sums, lanes), *shape)


def _persistent_clusters(launch: _Launch, arguments: tuple[Any, ...]) -> int:
    shape: dict[str, Any] = {"block": launch.threads, "cluster": launch.cluster}
    resident = launch.kernel.max_resident_blocks(*arguments, **shape) // launch.cluster
    unit = launch.period // math.gcd(launch.period, launch.rows_per_cluster)
    return max(resident // unit, 1) * unit


@functools.lru_cache(maxsize=1024)
def _configured(kernel: nv.Kernel, clusters: int, block: int, cluster: int) -> Callable[..., None]:
    return kernel.configure(grid=clusters * cluster, block=block, cluster=cluster)
