"""A few rewrites of published GEMMs. `python -m benchmarks.published --check` runs them all."""

import numpy as np
import pytest

import nvdsl as nv
from benchmarks.published import mma_sync_gemms, pipelined_gemms, simt_gemms
from benchmarks.published.wgmma_specialised import hilbert
from tests.sweeps import sweep

KERNELS = {point.kernel: point for point in (*pipelined_gemms.POINTS, *simt_gemms.POINTS)}


@pytest.mark.nvdsl_sim
@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    "kernel",
    [
        "Gluon overlapped, 3 stages of 64",
        sweep("fast.cu 11"),
        sweep("h100_gemm wgmma"),
        sweep("h100_gemm coalesced bf16"),
        "h100_gemm vectorised bf16",
    ],
)
def test_a_rewrite_agrees_with_numpy_at_its_originals_occupancy(kernel):
    KERNELS[kernel].check()


@pytest.mark.nvdsl_sim
@pytest.mark.nvdsl_on("rtx4090")
def test_a_ring_of_mma_sync_tiles_agrees_with_numpy():
    next(point for point in mma_sync_gemms.POINTS if point.kernel == "mma-matmul 3.0").check()


def test_the_hilbert_curve_steps_to_a_neighbour_and_visits_every_cell():
    @nv.kernel
    def walk(cells):
        i = nv.thread_idx.x
        cells[i, 0], cells[i, 1] = hilbert(i, 16)

    cells = np.zeros((256, 2), np.int32)
    walk[1, 256](cells)
    assert sorted(map(tuple, cells)) == list(np.ndindex(16, 16))
    assert (abs(np.diff(cells, axis=0)).sum(axis=1) == 1).all()
