"""tcgen05, pairs of blocks, work stealing and block scales, in the trace and in the replay."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.tuning.interception import launches_of
from tests.estimator.differential import agree, traced
from tests.sweeps import sweep
from tutorials import ch6_blackwell_gemm as chapter

pytestmark = [pytest.mark.nvdsl_sim]
on_b200 = pytest.mark.nvdsl_on("b200")

LONG = 4000


def mma_loop(m, n, blocks=1, kind="f16", a="a", columns=512, waits=False):
    """One thread issues MMAs, and waits for each or only for the last."""
    group, descriptor = f"cta_group::{blocks}", m >> 4 << 24 | n >> 3 << 17
    scales = ".block_scale.scale_vec::4X" * (kind == "mxf4nvf4")
    mma = f"""tcgen05.mma.{group}.kind::{kind}{scales} [d], {a}, a, {descriptor}
        {", [d], [d]" * bool(scales)}, 1;"""
    wait = f"""tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster.b64 [done];
        WAIT: mbarrier.try_wait.parity.shared.b64 p, [done], phase; @!p bra WAIT;
        xor.b32 phase, phase, 1;"""
    ptx = f""".version 8.8
        .target sm_100a
        .address_size 64
        .visible .entry k(.param .u32 count) .reqntid 32 .reqnctapercluster {blocks} {{
        .shared .b64 done; .shared .b32 slot;
        .reg .b32 d, left, rank, phase; .reg .b64 a; .reg .pred p;
        tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [slot], {columns};
        tcgen05.relinquish_alloc_permit.{group}.sync.aligned;
        ld.shared.b32 d, [slot]; ld.param.u32 left, [count]; mov.b64 a, 0; mov.b32 phase, 0;
        mov.u32 rank, %cluster_ctarank; setp.ne.u32 p, rank, 0; @p bra END;
        elect.sync _|p, -1; @!p bra END;
        mbarrier.init.shared.b64 [done], 1;
        LOOP: {mma + wait if waits else mma * 4}
        sub.u32 left, left, {1 if waits else 4}; setp.ne.u32 p, left, 0; @p bra LOOP;
        {wait * (not waits)}
        END: barrier.cluster.arrive; barrier.cluster.wait;
        tcgen05.dealloc.{group}.sync.aligned.b32 d, {columns}; }}"""
    return nv.load_ptx(ptx)["k"]


def launch_of(kernel, grid, count=LONG):
    return nv.estimate(lambda: kernel[grid, 32](count), clock_mhz=1000).launches[0]


def cycles_of_each(kernel, grid):
    return (launch_of(kernel, grid, 2 * LONG).cycles - launch_of(kernel, grid).cycles) / LONG


# The cycles are those that SemiAnalysisAI/microbench-blackwell measured, in umma_throughput.
@on_b200
@pytest.mark.parametrize(
    ("m", "n", "blocks", "kind", "a", "cycles", "limit"),
    [
        (128, 64, 1, "f16", "a", 48.6, "shared memory and L1"),
        (128, 64, 1, "f16", "[d]", 32.5, "tensor cores"),
        (256, 128, 2, "f16", "a", 64.8, "tensor cores"),
        sweep(64, 128, 1, "f16", "a", 64.6, "tensor cores"),
        sweep(128, 96, 1, "f16", "a", 56.6, "shared memory and L1"),
        sweep(128, 128, 2, "f16", "a", 32.7, "tensor cores"),
        sweep(128, 96, 1, "f8f6f4", "a", 56.2, "shared memory and L1"),
        sweep(128, 128, 1, "mxf4nvf4", "a", 64.2, "tensor cores"),
    ],
)
def test_mmas_follow_each_other_as_on_a_b200(m, n, blocks, kind, a, cycles, limit):
    kernel, k = mma_loop(m, n, blocks, kind, a), {"f16": 16, "f8f6f4": 32, "mxf4nvf4": 64}[kind]
    assert cycles_of_each(kernel, blocks) == pytest.approx(cycles, rel=0.04)
    launch = launch_of(kernel, 148)
    assert launch.limit == limit and not launch.assumptions
    assert launch.flops == pytest.approx(2 * m * n * k * LONG * 148 / blocks, rel=0.01)


# Likewise, in umma_latency. That has no loop, whose branch and counters add a little here.
@on_b200
@pytest.mark.parametrize(
    ("m", "n", "blocks", "a", "cycles"),
    [(128, 256, 1, "a", 264), sweep(128, 64, 1, "[d]", 136), sweep(256, 256, 2, "a", 298)],
)
def test_an_mma_is_seen_as_late_as_on_a_b200(m, n, blocks, a, cycles):
    assert 0 <= cycles_of_each(mma_loop(m, n, blocks, a=a, waits=True), blocks) - cycles < 70


@on_b200
def test_blocks_wait_for_room_in_tensor_memory():
    """Two blocks that wait for each small MMA could share an SM's tensor cores at no cost."""
    half, whole = (mma_loop(128, 32, columns=each, waits=True) for each in (256, 512))
    alone = launch_of(half, 148).cycles
    assert launch_of(half, 296).cycles == pytest.approx(alone, rel=0.05)
    in_turn = launch_of(whole, 296)
    assert in_turn.cycles == pytest.approx(2 * alone, rel=0.05)
    assert "room in tensor memory" in [each.awaited for each in in_turn.stalls]


def matrices(m, n, k):
    return nv.zeros((m, k), nv.f16), nv.zeros((k, n), nv.f16), nv.zeros((m, n), nv.f32)


@pytest.mark.sweep
@on_b200
def test_pairs_that_steal_work_are_traced_as_the_simulator_runs_them():
    agree(lambda: chapter.launch(*matrices(512, 256, 128)))


@on_b200
def test_each_tile_is_stolen_once():
    (launch,) = launches_of(lambda: chapter.launch(*matrices(512, 768, 64)))
    found = traced(launch, started=2)
    assert not found.guesses
    _, starts, sizes = np.concatenate(found.accesses["writes"], axis=1)
    ((low, high),) = found.ranges("writes", by_block=False)
    assert high - low == sizes.sum() == 512 * 768 * 4 and len(set(starts)) == len(starts)


@on_b200
def test_a_stolen_tiles_products_overlap_the_last_epilogue():
    m, n, k = 256 * 74, 256 * 4, 2048
    arrays = nv.empty((m, k), nv.f16), nv.empty((k, n), nv.f16), nv.empty((m, n), nv.f32)
    (launch,) = nv.estimate(lambda: chapter.launch(*arrays), clock_mhz=1200).launches
    assert launch.flops == pytest.approx(2 * m * n * k, rel=0.01) and not launch.assumptions
    # NVIDIA's 8,192 operations a cycle. An SM stores 32 bytes a cycle, so an epilogue is 4,096.
    products, launching = 2 * m * n * k / 148 / 8192, launch.gpu.launch_us * 1200
    assert 4096 < launch.cycles - launching - products < 3 * 4096
    assert launch.limit == "tensor cores"
    assert {"producers", "MMA warps", "consumers"} <= {each.role for each in launch.stalls}
    tracks = {each.track for each in launch.timeline}
    assert {"warp 0 (producer)", "warp 1 (MMA warp)", "warp 4 (consumer)", "tensor cores"} <= tracks


@pytest.mark.nvdsl_on("rtx5090")
@pytest.mark.parametrize(
    ("form", "tflops"),
    [
        ("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", 1676),
        sweep("m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0", 838),
    ],
)
def test_block_scaled_mmas_run_at_the_data_sheets_rate(form, tflops):
    sums = [f"{{r{at}, r{at + 1}, r{at + 2}, r{at + 3}}}" for at in range(8, 40, 4)]
    operands = "{r0, r1, r2, r3}, {r4, r5}"
    mmas = (
        f"mma.sync.aligned.{form} {x}, {operands}, {x}, r6, {{0, 0}}, r7, {{0, 0}};" for x in sums
    )
    kernel = nv.load_ptx(f""".version 8.8
        .target sm_120a
        .address_size 64
        .visible .entry k(.param .u64 array) {{
        .reg .b32 r<40>, n; .reg .b64 x; .reg .pred p;
        ld.param.u64 x, [array]; mov.u32 n, 0;
        {"".join(f"ld.global.b32 r{at}, [x+{4 * at}];" for at in range(40))}
        LOOP: {"".join(mmas)}
        add.u32 n, n, 1; setp.lt.u32 p, n, 4096; @p bra LOOP;
        {"".join(f"st.global.b32 [x+{4 * at}], r{at};" for at in range(8, 40))} }}""")["k"]
    x = nv.empty(64, np.int32)
    (launch,) = nv.estimate(lambda: kernel[170, 512](x), clock_mhz=2407).launches
    assert launch.flops / launch.ms / 1e9 == pytest.approx(tflops, rel=0.03)


@nv.kernel
def stealing(x, tiles: nv.Const[str]):
    for block in nv.work_queue():
        total = nv.f32(0)
        for step in range(400 if tiles == "uneven" and block.x == 0 else 4):
            total += x[step]
        x[512 + block.x] = total


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
@pytest.mark.parametrize("tiles", ["even", "uneven"])
def test_an_estimate_says_when_it_deals_uneven_tiles_evenly(tiles):
    x = nv.empty(4096, nv.f32)
    (launch,) = nv.estimate(lambda: stealing[1500, 1024](x, tiles)).launches
    assert any("as many tiles" in each for each in launch.assumptions) == (tiles == "uneven")
