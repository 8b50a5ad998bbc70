"""Estimates of kernels whose times follow from an H100's published rates, by arithmetic."""

import inspect
import re

import numpy as np
import pytest

import nvdsl as nv
from examples.sparse_matvec import Csr, matvec
from nvdsl.estimator import sampling
from nvdsl.estimator.replay import steady
from tests.sweeps import sweep
from tutorials import ch4_multistage_gemm as chapter4
from tutorials import ch5_warp_specialised_gemm as chapter5

pytestmark = pytest.mark.nvdsl_sim

SMS, TENSOR_FLOPS_PER_CYCLE, DRAM_BYTES_PER_MS = 132, 4096, 3.01e9


def launch_of(function, clock_mhz=1500):
    (launch,) = nv.estimate(function, clock_mhz=clock_mhz).launches
    return launch


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def gemm(m, n, k, stages=4):
    a, b, c = nv.empty((m, k), nv.f16), nv.empty((k, n), nv.f16), nv.empty((m, n), nv.f32)
    launch = chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS]
    return lambda: launch(*chapter5.arguments(a, b, c), stages)


def test_a_long_gemm_runs_at_the_tensor_cores_rate():
    m, n, k = 12 * 128, 11 * 256, 32768
    launch = launch_of(gemm(m, n, k))
    least = 2 * m * n * k / SMS / TENSOR_FLOPS_PER_CYCLE
    assert least < launch.cycles < 1.06 * least
    assert launch.ms == pytest.approx(launch.cycles / 1.5e6)
    assert launch.flops == pytest.approx(2 * m * n * k, rel=0.01)
    assert launch.utilisation["tensor cores"] == pytest.approx(least / launch.cycles, rel=0.01)
    assert (launch.limit, launch.waves, launch.assumptions) == ("tensor cores", 1, ())
    # One wave shares its tiles in L2, so DRAM has each array once.
    assert launch.dram_bytes == pytest.approx(2 * (m + n) * k + 4 * m * n, rel=0.1)
    assert launch.l2_bytes == pytest.approx(SMS * (128 + 256) * k * 2 + 4 * m * n, rel=0.02)


def test_one_block_more_than_a_wave_takes_a_second_wave():
    one, two = (launch_of(gemm(128 * tiles, 256, 8192)) for tiles in (SMS, SMS + 1))
    assert two.cycles / one.cycles == pytest.approx(2, abs=0.15)


def test_the_default_clock_falls_as_the_tensor_cores_work():
    light, heavy = (launch_of(gemm(size, size, size), None).clock_mhz for size in (128, 4096))
    assert light == 1980
    assert 1350 < heavy < 1650


def test_extrapolating_gives_what_replaying_every_iteration_does(monkeypatch):
    work = gemm(2048, 4096, 4096, stages=2)
    short = launch_of(work)
    monkeypatch.setattr(steady, "_WINDOW_CYCLES", np.inf)
    whole = launch_of(work)
    assert [any(x.kind == "repeat" for x in each.timeline) for each in (short, whole)] == [1, 0]
    assert short.cycles == pytest.approx(whole.cycles, rel=0.02)


def test_a_shallow_pipeline_s_wait_is_charged_to_its_lines():
    launch = launch_of(gemm(1536, 2816, 8192, stages=2))
    wait, load = (line_of(chapter5.gemm, text) for text in ("pipeline.consume", "b.load"))
    for role in "consumers", "tensor cores":
        stall = next(each for each in launch.stalls if each.role == role)
        assert (stall.place.line, stall.awaited, stall.origin.line) == (wait, "the loads", load)
    assert re.search(rf"the consumers wait \d+% of the time at line {wait} of ch5", str(launch))
    idle = sum(each.share for each in launch.stalls if each.role == "tensor cores")
    assert idle + launch.utilisation["tensor cores"] == pytest.approx(1, abs=0.03)
    assert launch.limit == "latency"
    assert launch.cycles > 1.2 * launch_of(gemm(1536, 2816, 8192)).cycles


def test_the_timeline_has_each_role_and_every_wgmma():
    launch = launch_of(gemm(128, 256, 256))
    tracks = list(dict.fromkeys(span.track for span in launch.timeline))
    warps = ["warp 0 (producer)", "warp 4 (consumer)", "warp 8 (consumer)"]
    assert tracks == [*warps, "tensor cores", "copies"]
    mmas = [span for span in launch.timeline if span.kind == "mma"]
    assert [span.end - span.start for span in mmas] == pytest.approx([128] * (2 * 256 // 16))
    assert all(0 <= span.start < span.end <= launch.cycles for span in launch.timeline)
    first_copy = min(span.end for span in launch.timeline if span.kind == "copy")
    assert first_copy < mmas[0].start


def test_the_order_of_tiles_decides_what_l2_saves():
    def dram_bytes(m, n):
        a, b, c = nv.empty((m, k), nv.f16), nv.empty((k, n), nv.f16), nv.empty((m, n), nv.f32)
        launch = chapter4.gemm[(m // 128, n // 128), 128]
        return launch_of(lambda: launch(*chapter4.arguments(a, b, c), stages=5)).dram_bytes

    # Blocks go down M. A wave of a tall result has one column of tiles, and reads all of A again.
    k, tall, wide = 2048, 128 * SMS, 128 * 4
    out = 4 * tall * wide
    assert dram_bytes(tall, wide) == pytest.approx(2 * k * (4 * tall + wide) + out, rel=0.1)
    assert dram_bytes(wide, tall) == pytest.approx(2 * k * (tall + wide) + out, rel=0.1)


@nv.kernel
def copy(x, y):
    at = (nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x) * 8
    y[at : at + 8] = x[at : at + 8]


def copying(x, y):
    return lambda: copy[x.size // 8 // 256, 256](x, y)


def test_a_large_copy_runs_at_dram_s_rate_whatever_the_clock():
    x, y = nv.empty(1 << 27, nv.f16), nv.empty(1 << 27, nv.f16)
    for clock in 1200, 1980:
        launch = launch_of(copying(x, y), clock)
        assert launch.ms == pytest.approx(4 * x.size / DRAM_BYTES_PER_MS, rel=0.06)
        assert launch.limit == "DRAM"


def test_a_launch_finds_in_l2_what_the_last_one_left():
    x, y, z = (nv.empty(1 << 22, nv.f16) for _ in range(3))
    first, second = nv.estimate(lambda: (copying(x, y)(), copying(y, z)())).launches
    assert first.dram_bytes == pytest.approx(4 * x.size, rel=0.05)
    assert second.dram_bytes == pytest.approx(2 * x.size, rel=0.05)


def test_a_tiny_kernel_takes_its_launch():
    x = nv.empty(2048, nv.f16)
    launch = launch_of(copying(x, nv.empty(2048, nv.f16)), None)
    assert 0.002 < launch.ms < 0.0035
    assert launch.limit == "launch"


@nv.kernel
def strided_sum(out, stride, steps):
    table = nv.shared(2048, nv.f32)
    table[nv.thread_idx.x] = 1.0
    nv.sync_threads()
    total = nv.f32(0)
    for step in range(steps):
        with nv.region("reads"):
            total += table[(nv.thread_idx.x * stride + step) % 2048]
    out[nv.block_idx.x, nv.thread_idx.x] = total


@pytest.mark.parametrize(("stride", "ways"), [(32, 32), (48, 16)])
def test_each_bank_conflict_costs_a_cycle(stride, ways):
    out, steps = nv.empty((SMS, 1024), nv.f32), 1024
    launch = launch_of(lambda: strided_sum[SMS, 1024](out, stride, steps))
    assert launch.cycles == pytest.approx(32 * steps * ways, rel=0.03)
    assert launch.limit == "shared memory and L1"
    assert {span.label for span in launch.timeline if span.kind == "region"} == {"reads"}


def test_a_loop_too_long_to_write_out_keeps_its_pace():
    out, steps = nv.empty((1, 1024), nv.f32), 10**8
    launch = launch_of(lambda: same_bank[1, 1024](out, steps))
    assert launch.cycles == pytest.approx(32 * 32 * steps, rel=0.02)
    assert launch.limit == "idle SMs"


@nv.kernel
def same_bank(out, steps):
    table = nv.shared(1024, nv.f32)
    for _ in range(steps):
        table[nv.lane_idx * 32] = 1.0
        nv.sync_threads()
    out[0, nv.thread_idx.x] = table[0]


def test_a_wave_too_costly_to_follow_still_shares_l2(monkeypatch):
    x, out = nv.empty(1 << 26, nv.f32), nv.empty((SMS, 1024), nv.f32)
    monkeypatch.setattr(sampling, "_WAVE_BUDGET", 1_000_000)
    launch = launch_of(lambda: read_together[SMS, 1024](x, out))
    assert launch.dram_bytes == pytest.approx(200 * 4096 + 4 * out.size, rel=0.1)


@nv.kernel
def read_together(x, out):
    total = nv.f32(0)
    for step in nv.unroll(range(200), 1):
        total += x[step * step * 1024 + nv.thread_idx.x]
    out[nv.block_idx.x, nv.thread_idx.x] = total


@nv.kernel
def chain(lengths, out):
    x = nv.f32(nv.thread_idx.x)
    for _ in range(lengths[nv.block_idx.x]):
        x = x * x + 0.25
    out[nv.block_idx.x, nv.thread_idx.x] = x


def test_one_slow_block_among_many_sets_the_time():
    lengths = np.full(30_000, 4, np.int32)
    lengths[23_456] = steps = 1_000_000
    out = nv.empty((len(lengths), 32), nv.f32)
    launch = launch_of(lambda: chain[len(lengths), 32](lengths, out))
    # An FMA's result is ready after four cycles.
    assert 4 * steps < launch.cycles < 6 * steps
    assert (launch.limit, launch.assumptions) == ("idle SMs", ())
    assert launch.stalls[0].awaited == "their own arithmetic"


@pytest.mark.parametrize("rows", [12_000, sweep(84_000)])
@pytest.mark.parametrize("order", ["rising", sweep("shuffled"), sweep("falling")])
def test_a_very_uneven_grid_reads_each_of_its_entries_once(rng, order, rows):
    """The row lengths come through the read-only cache, and follow a power law."""
    lengths = np.minimum((rng.pareto(1.1, rows) + 1) * 5, rows // 8).astype(int)
    ordered = {"rising": np.sort(lengths), "shuffled": lengths, "falling": np.sort(lengths)[::-1]}
    starts = np.cumsum([0, *ordered[order]]).astype(np.uint32)
    columns = rng.integers(rows, size=starts[-1], dtype=np.uint32)
    matrix = Csr(*map(nv.to_device, (starts, columns)), nv.empty(len(columns), nv.f32))
    x, y = nv.empty(rows, nv.f32), nv.empty(rows, nv.f32)
    launch = launch_of(lambda: matvec[rows // 4, 128](matrix, x, y))
    assert launch.dram_bytes == pytest.approx(8 * len(columns) + 12 * rows, rel=0.2)
    assert launch.l2_bytes > launch.dram_bytes and not launch.assumptions


def test_a_launch_is_estimated_anew_when_its_read_only_data_change():
    lengths, out = nv.zeros(1, nv.i32), nv.empty((1, 32), nv.f32)

    def twice():
        for steps in 10, 100_000:
            lengths.copy_from(np.int32([steps]))
            chain[1, 32](lengths, out)
            chain[1, 32](lengths, out)

    *_, short, _, long = nv.estimate(twice).launches
    assert short.cycles < 4 * 100_000 < long.cycles


@nv.kernel
def scratch(out, size):
    values = nv.local(1024, nv.f32)
    for at in nv.unroll(range(size), 1):
        values[at] = at
    out[nv.block_idx.x, nv.thread_idx.x] = values[nv.thread_idx.x % size]


def test_local_memory_that_outgrows_the_caches_goes_to_dram():
    out = nv.empty((8 * SMS, 256), nv.f32)
    few, all_ = (launch_of(lambda n=n: scratch[8 * SMS, 256](out, n)) for n in (2, 1024))
    assert all_.dram_bytes - few.dram_bytes == pytest.approx(out.size * 1022 * 4, rel=0.1)


@nv.kernel
def look_up(table, indices, out):
    at = nv.block_idx.x * 256 + nv.thread_idx.x
    out[at] = table[indices[at]]


def test_unknown_indices_miss_no_more_than_their_table_has():
    table, indices, out = (nv.empty(size, nv.u32) for size in (1024, 1 << 22, 1 << 22))
    launch = launch_of(lambda: look_up[out.size // 256, 256](table, indices, out))
    assert launch.dram_bytes == pytest.approx(8 * out.size, rel=0.05)
    assert "scattered" in launch.assumptions[0]


@nv.kernel
def count(counters, spread):
    nv.atomic_add(counters, (nv.block_idx.x * 256 + nv.thread_idx.x) % spread, 1.0)


def test_atomics_on_one_address_take_turns():
    counters = nv.empty(1 << 20, nv.f32)
    one, many = (launch_of(lambda n=n: count[4096, 256](counters, n)) for n in (1, 1 << 20))
    assert one.limit == "L2 atomics"
    assert one.cycles > 1 << 20 > 20 * many.cycles


FOREIGN = """
.version 8.0
.target sm_90
.address_size 64
.entry chain(.param .u64 out) {
    .reg .b64 p;
    .reg .b32 x;
    ld.param.u64 p, [out];
    ld.global.u32 x, [p];
    st.global.u32 [p+4], x;
    ret;
}
"""


def test_ptx_with_no_source_lines_is_charged_by_its_own():
    x = nv.empty(2, nv.u32)
    stall = launch_of(lambda: nv.load_ptx(FOREIGN)["chain"][1, 32](x)).stalls[0]
    lines = FOREIGN.splitlines()
    assert "st.global" in lines[stall.place.line - 1]
    assert "ld.global" in lines[stall.origin.line - 1]


@nv.kernel
def never_signalled():
    barrier = nv.mbarrier()
    barrier.wait(phase=0)


def test_a_deadlock_has_no_time():
    with pytest.raises(nv.EstimateError, match="wait here for ever") as caught:
        nv.estimate(lambda: never_signalled[1, 32]())
    assert caught.value.place.line == line_of(never_signalled, "barrier.wait")


@pytest.mark.parametrize("clock", [0, 1.5, -1500, "1500", True, float("nan"), 1.5e9])
def test_a_clock_is_in_mhz(clock):
    with pytest.raises(nv.ArgumentError, match="clock_mhz is"):
        nv.estimate(lambda: None, clock_mhz=clock)
