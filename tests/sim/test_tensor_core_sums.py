"""Tensor cores' sums, against those that Khattak and Mikaitis recorded on real GPUs."""

from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import ops

RECORDS = Path(__file__).parents[3] / "shared" / "tensor-core-records" / "records.npz"
TYPES = {"f16": nv.f16, "bf16": nv.bf16, "tf32": nv.f32, "e4m3": nv.f8e4m3, "e5m2": nv.f8e5m2}
#: The L40S has the RTX 4090's chip.
RECORDED = {"a100": "a100", "l40s": "rtx4090", "h100": "h100", "b200": "b200"}
SETS = [
    (gpu, kind, result)
    for gpu in RECORDED
    for kind in list(TYPES)[: 5 if gpu in ("l40s", "h100") else 3]
    for result in ["d", "d16"][: 1 + (kind == "f16")]
]
ROWS = 64


@nv.kernel
def products(a, b, c, scope: nv.Const[str]):
    tile_a, tile_b = (
        nv.shared((ROWS, 32 // x.dtype.itemsize), x.dtype, swizzle=32) for x in (a, b)
    )
    nv.copy(tile_a, a[nv.block_idx.x])
    nv.copy(tile_b, b[nv.block_idx.x])
    nv.fence_async_proxy()
    nv.sync_threads()
    acc = nv.accumulator(nv.load_fragment(c[nv.block_idx.x], (0, 0), (ROWS, ROWS), scope=scope))
    acc += tile_a @ tile_b.T
    acc.wait().store(c[nv.block_idx.x])


def dot_products(a, b, c, scope="warpgroup"):
    """Each row of `a` times that of `b`, plus `c`, as the diagonals of tiles."""
    k = 32 // a.itemsize
    a, b = (np.pad(x, [(0, 0), (0, k - x.shape[1])]).reshape(-1, ROWS, k) for x in (a, b))
    tiles = np.repeat(c.reshape(-1, ROWS, 1), ROWS, axis=2)
    products[len(a), 32 if scope == "warp" else 128](a, b, tiles, scope)
    return tiles.diagonal(axis1=1, axis2=2).ravel()


@pytest.mark.skipif(not RECORDS.exists(), reason="needs the recorded sums")
@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(("gpu", "kind", "result"), SETS)
def test_recorded_sums_come_out_bit_for_bit(gpu, kind, result, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_GPU", RECORDED[gpu])
    # fp8's short sums need no setting.
    monkeypatch.setenv("NVDSL_SIM_EXACT", str(int(TYPES[kind].itemsize > 1)))
    with np.load(RECORDS) as records:
        a, b, c, d = (records[f"{gpu}_{kind}_{part}"] for part in ("a", "b", "c", result))
    total = np.float16 if result == "d16" else np.float32
    got = dot_products(a.astype(TYPES[kind]), b.astype(TYPES[kind]), c.astype(total))
    np.testing.assert_array_equal(got.astype(np.float32).view(np.uint32), d.view(np.uint32))


@pytest.mark.nvdsl_on("rtx4090", "h100", "rtx5090")
def test_fp8_keeps_13_bits_before_blackwell(nvdsl_device):
    ones = np.ones((ROWS, 32), nv.f8e4m3)
    start = np.float32(2.0) ** np.resize([12, 14], ROWS).astype(np.float32)
    kept = np.resize([32, 32 * (nvdsl_device.compute_capability[0] >= 10)], ROWS)
    np.testing.assert_array_equal(dot_products(ones, ones, start), start + kept)


@pytest.mark.nvdsl_on("h100")
@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
def test_hoppers_mma_sync_multiplies_fp8_as_f16():
    ones, start = np.ones((ROWS, 32), nv.f8e4m3), np.full(ROWS, 2.0**20, np.float32)
    np.testing.assert_array_equal(dot_products(ones, ones, start, "warp"), start + 32)


@pytest.mark.nvdsl_on("a100", "h100")
def test_exact_sums_keep_infinities_and_nans(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_EXACT", "1")
    rows = [[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [2.0**127, 2.0**127], [-(2.0**-130), 0]]
    a = np.resize(np.array(rows, nv.bf16), (ROWS, 2))
    got = dot_products(a, np.ones_like(a), np.zeros(ROWS, np.float32))
    np.testing.assert_array_equal(got[:5], [np.inf, np.nan, np.nan, np.inf, -(2.0**-130)])


@pytest.mark.parametrize("size", [40, 128])
def test_equal_dot_products_have_equal_bits(size):
    row, column = np.random.default_rng(size).normal(size=(2, 64)).astype(np.float16)
    a, b = np.tile(row, (size, 1)), np.tile(column[:, None], (1, size))
    (total,) = np.unique(ops.matmul(a, b, dtype=nv.f32))
    assert total == pytest.approx(row.astype(float) @ column.astype(float), abs=1e-4)
