"""Waits that never end, and barriers in divergent code."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim


@nv.kernel
def fetch(source: nv.TensorMap, out, arrivals: nv.Const[int], extra_bytes, phase):
    tile = nv.shared(source.tile)
    full = nv.mbarrier(arrivals)
    if nv.thread_idx.x == 0:
        full.arrive(expect_bytes=source.tile.nbytes + extra_bytes)
        source.load(tile, (0, 0), full)
    full.wait(0)
    full.wait(phase)
    out[nv.thread_idx.x] = tile[1, nv.thread_idx.x]


@pytest.mark.parametrize(
    ("arguments", "line", "match"),
    [
        ((3, 0, 0), "wait(0)", "phase 0 .* lacks 2 of its 3 arrivals"),
        ((1, 64, 0), "wait(0)", "phase 0 .* lacks 64 of its 320 bytes"),
        ((1, -64, 0), "wait(0)", "expects 192 bytes but got 256"),
        ((1, 0, 1), "wait(phase)", "phase 1 .* lacks 1 of its 1 arrivals"),
    ],
)
def test_mbarrier(arguments, line, match):
    x, out = np.arange(64, dtype="f").reshape(2, 32), np.zeros(32, "f")
    fetch[1, 32](nv.TensorMap(x, x.shape), out, 1, 0, 0)
    assert (out == x[1]).all()
    with reported("deadlock", line, match=match, buffer="full", block=0, thread=0):
        fetch[1, 32](nv.TensorMap(x, x.shape), out, *arguments)


def test_each_side_of_a_cycle_is_named():
    @nv.kernel
    def greet(out, polite):
        left, right = nv.mbarrier(32), nv.mbarrier(32)
        if nv.warp_idx == 0:
            left.wait(0)
            right.arrive()
            out[nv.thread_idx.x] = 1
        else:
            if polite:
                right.wait(0)
            left.arrive()

    out = np.zeros(32, np.int32)
    greet[1, 64](out, 0)
    assert out.all()
    with reported("deadlock", ".wait(0)", ".wait(0)") as caught:
        greet[1, 64](out, 1)
    assert "left.wait" in str(caught.value) and "right.wait" in str(caught.value)


def test_named_barrier():
    @nv.kernel
    def meet(out, warps):
        if nv.warp_idx < warps:
            nv.barrier_sync(3, 96)
        out[nv.thread_idx.x] = 1

    out = np.zeros(128, np.int32)
    meet[1, 128](out, 3)
    assert out.all()
    with reported("deadlock", "barrier_sync", match="barrier 3 has 64 of its 96 threads"):
        meet[1, 128](out, 2)


@nv.kernel
def guarded(out, limit):
    if nv.thread_idx.x < limit:
        nv.sync_threads()
    out[nv.thread_idx.x] = 1


@nv.kernel
def guarded_then_counted(out, limit):
    if nv.thread_idx.x < limit:
        nv.sync_threads()
    nv.atomic_add(out, nv.thread_idx.x, 1)


@nv.kernel
def guarded_then_whole(out, limit):
    if nv.thread_idx.x < limit:
        nv.sync_threads()
    nv.sync_threads()
    out[nv.thread_idx.x] = 1


@nv.kernel
def uneven_loop(out, limit):
    for _ in range(nv.thread_idx.x, nv.block_dim.x + limit, nv.block_dim.x):
        nv.sync_threads()
    out[nv.thread_idx.x] = 1


@pytest.mark.parametrize("limit", [1, 16, 32, 48])
@pytest.mark.parametrize("kernel", [guarded, guarded_then_counted, guarded_then_whole, uneven_loop])
def test_barrier_in_divergent_code(kernel, limit):
    out = np.zeros(64, np.int32)
    kernel[1, 64](out, 64)
    assert (out == 1).all()
    with reported("deadlock", "nv.sync_threads()", match="divergent"):
        kernel[1, 64](out, limit)


def test_shuffle_in_divergent_code():
    @nv.kernel
    def spread(out, limit):
        value = nv.thread_idx.x
        if nv.thread_idx.x < limit:
            value = nv.shuffle(value, 3)
        nv.sync_threads()
        out[nv.thread_idx.x] = value

    out = np.zeros(32, np.int64)
    spread[1, 32](out, 32)
    assert (out == 3).all()
    with reported("deadlock", "nv.shuffle", match="lanes 0xffff0000"):
        spread[1, 32](out, 16)


def test_a_flag_that_nothing_sets():
    text = "SPIN: ld.acquire.gpu.global.b32 a, [base];\nsetp.eq.u32 p, a, 0; @p bra SPIN;"
    run_ptx(ptx(text), np.ones(1, np.int32))
    with reported("deadlock", "ld.acquire", match="no thread will change"):
        run_ptx(ptx(text))


def test_a_grid_barrier_needs_every_block_on_the_gpu():
    text = """setp.ne.u32 p, t, 0; @p bra END; red.global.add.u32 [base], 1; mov.u32 b, %nctaid.x;
    SPIN: ld.acquire.gpu.global.b32 a, [base];
    setp.lt.u32 p, a, b; @p bra SPIN;
    END: bar.sync 0;"""
    assert run_ptx(ptx(text), grid=2 * 132, block=1024)[0] == 2 * 132
    with reported("deadlock", "ld.acquire", match="Only 264 of the 265 blocks"):
        run_ptx(ptx(text), grid=2 * 132 + 1, block=1024)


def test_registers_that_no_warp_gives_back():
    text = """setp.lt.u32 p, t, 128; @p bra GIVE;
    setmaxnreg.inc.sync.aligned.u32 {};
    bra END; GIVE: setmaxnreg.dec.sync.aligned.u32 40;
    END: barrier.sync 0;"""
    run_ptx(ptx(text.format(232)), block=384)
    with reported("deadlock", "setmaxnreg.inc", match="240 registers"):
        run_ptx(ptx(text.format(240)), block=384)


@pytest.mark.parametrize(
    ("kind", "text", "line", "match"),
    [
        ("deadlock", "wgmma.fence.sync.aligned;", "wgmma", "all 128 threads"),
        ("deadlock", "barrier.cluster.wait;", "cluster.wait", "in turn"),
        ("deadlock", "LOOP: bra LOOP;", "LOOP", "nothing changes"),
        ("uninitialized", "mbarrier.arrive.shared.b64 _, [m];", "arrive", "before `mbarrier.init`"),
        ("illegal", "bar.sync 16;", "bar.sync", "numbered 0 to 15"),
        ("illegal", "vote.sync.any.pred p, q, 1;", "vote", "not in its mask"),
    ],
)
def test_misuse(kind, text, line, match):
    with reported(kind, line, match=match):
        run_ptx(ptx(text, ".shared .b64 m;"))
