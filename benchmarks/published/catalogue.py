"""All the published points."""

from benchmarks.published import (
    attention,
    b200_gemms,
    memory_bound,
    mma_sync_gemms,
    pipelined_gemms,
    simt_gemms,
    streams,
)
from benchmarks.published.points import fitted_kernels

POINTS = [*pipelined_gemms.POINTS, *attention.POINTS, *memory_bound.POINTS, *simt_gemms.POINTS]
POINTS += [*mma_sync_gemms.POINTS, *streams.POINTS, *memory_bound.A100_POINTS]
POINTS += [*b200_gemms.POINTS, *memory_bound.B200_POINTS]
FITTED = fitted_kernels(POINTS)
