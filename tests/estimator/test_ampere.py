"""What the SASS of sm_80 and sm_89 does in its own way: mbarriers, cp.async and the MMAs' rates."""

import numpy as np
import pytest

import nvdsl as nv
from tests.estimator.differential import agree
from tests.sweeps import all_but_first

pytestmark = pytest.mark.nvdsl_sim


@nv.kernel
def handed_over(x, rows, out, steps):
    """One warp fetches each row's number, and the other reads that row of `x`."""
    ring = nv.pipeline(2, nv.Tile((32,), nv.i32), consumer_warps=1, producer_threads=32)
    total = nv.f32(0)
    for step in range(steps):
        if nv.warp_idx == 0:
            with ring.produce() as (numbers, _):
                nv.copy(numbers, rows[step, :32], scope="warp", wait=False)
        else:
            with ring.consume() as (numbers,):
                total += x[numbers[nv.lane_idx]]
    out[nv.thread_idx.x] = total


@pytest.mark.nvdsl_on("a100")
def test_a_consumer_waits_for_its_producers_copies(rng):
    x, rows = np.ones(4096, np.float32), rng.integers(4096, size=(64, 32), dtype=np.int32)
    out = np.zeros(64, np.float32)
    agree(lambda: handed_over[1, 64](x, rows, out, 5))
    estimate = nv.estimate(lambda: handed_over[1, 64](x, rows, out, 64))
    # Two slots are in flight, and gpu-benches gives DRAM a latency of 552 cycles.
    assert not estimate.launches[0].assumptions and estimate.launches[0].cycles > 32 * 552


def _mma(shape, types, d, a, b):
    def registers(first, count):
        return "{" + ", ".join(f"r{first + at}" for at in range(count)) + "}"

    sums = [registers(8 + 4 * at, d) for at in range(8)]
    mmas = (
        f"mma.sync.aligned.{shape}.row.col.{types} {x}, {registers(0, a)}, {registers(4, b)}, {x};"
        for x in sums
    )
    words = [*range(6), *(8 + 4 * at + word for at in range(8) for word in range(d))]
    return f"""
        .reg .b32 r<40>, n; .reg .b64 x; .reg .pred p;
        ld.param.u64 x, [array]; mov.u32 n, 0;
        {"".join(f"ld.global.b32 r{at}, [x+{4 * at}];" for at in words)}
        LOOP: {"".join(mmas)}
        add.u32 n, n, 1; setp.lt.u32 p, n, 4096; @p bra LOOP;
        {"".join(f"st.global.b32 [x+{4 * at}], r{at};" for at in words[6:])}"""


F32_SUMS = _mma("m16n8k16", "f32.f16.f16.f32", 4, 4, 2)
F16_SUMS = _mma("m16n8k16", "f16.f16.f16.f16", 2, 4, 2)
TF32 = _mma("m16n8k8", "f32.tf32.tf32.f32", 4, 4, 2)
INT8 = _mma("m16n8k32", "s32.s8.s8.s32", 4, 4, 2)
FP8 = _mma("m16n8k32", "f32.e4m3.e4m3.f32", 4, 4, 2)
#: The boost clocks and dense rates, in TFLOP/s, of NVIDIA's white papers.
CHIPS = {"a100": ("sm_80", 1410), "rtx4090": ("sm_89", 2520), "rtx5090": ("sm_120", 2407)}
PEAKS = {
    "rtx4090 f16 sums": (F16_SUMS, 330.3),
    "a100 f32 sums": (F32_SUMS, 312),
    "a100 f16 sums": (F16_SUMS, 312),
    "a100 tf32": (TF32, 156),
    "a100 int8": (INT8, 624),
    "rtx4090 f32 sums": (F32_SUMS, 165.2),
    "rtx4090 tf32": (TF32, 82.6),
    "rtx4090 int8": (INT8, 660.6),
    "rtx4090 fp8": (FP8, 330.3),
    "rtx5090 f32 sums": (F32_SUMS, 209.5),
    "rtx5090 int8": (INT8, 838),
    "rtx5090 fp8": (FP8, 419),
}


@pytest.mark.parametrize("name", all_but_first(PEAKS))
def test_a_loop_of_mmas_runs_at_the_data_sheets_rate(name):
    gpu, (body, tflops) = name.split()[0], PEAKS[name]
    target, mhz = CHIPS[gpu]
    header = f".version 8.7\n.target {target}\n.address_size 64\n"
    kernel = nv.load_ptx(f"{header}.visible .entry k(.param .u64 array) {{ {body} }}")["k"]
    x = nv.empty(64, np.int32)
    (launch,) = nv.estimate(lambda: kernel[nv.device_info().sm_count, 512](x), gpu, mhz).launches
    assert launch.flops / launch.ms / 1e9 == pytest.approx(tflops, rel=0.03)
