"""Races between lanes, warps and blocks."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx

pytestmark = pytest.mark.nvdsl_sim


@nv.kernel
def swap(out, partner, barrier: nv.Const[str]):
    t = nv.thread_idx.x
    tile = nv.shared(64, nv.i64)
    tile[t] = t
    if barrier == "block":
        nv.sync_threads()
    elif barrier == "warp":
        nv.sync_warp()
    out[t] = tile[t ^ partner]


@pytest.mark.parametrize(
    ("partner", "enough", "too_little"), [(1, "warp", ""), (32, "block", "warp")]
)
def test_read_after_write(partner, enough, too_little):
    out = np.zeros(64, np.int64)
    swap[1, 64](out, partner, enough)
    assert (out == np.arange(64) ^ partner).all()
    other = rf"thread \({partner}, 0, 0\)"
    with reported("race", "tile[t ^ partner]", "tile[t] = t", match=other, buffer="tile", thread=0):
        swap[1, 64](out, partner, too_little)


def test_write_after_read():
    @nv.kernel
    def rotate(out, laps, whole: nv.Const[bool]):
        t = nv.thread_idx.x
        tile = nv.shared(64, nv.i64)
        value = t
        for _ in range(laps):
            tile[t] = value
            nv.sync_threads()
            value = tile[(t + 1) % 64]
            if whole:
                nv.sync_threads()
        out[t] = value

    out = np.zeros(64, np.int64)
    rotate[1, 64](out, 3, True)
    assert (out == np.roll(np.arange(64), -3)).all()
    with reported("race", "tile[t] = value", "tile[(t + 1) % 64]", buffer="tile"):
        rotate[1, 64](out, 3, False)


def test_a_read_that_comes_first_is_still_a_race():
    text = """setp.lt.u32 p, t, 32; @!p bra WRITE;
    ld.shared.b32 a, [s];
    st.global.b32 [own], a; ret;
    WRITE: st.shared.b32 [s], 1;"""
    with reported("race", "st.shared", "ld.shared", thread=32):
        run_ptx(ptx(text, ".shared .b32 s;"), block=64)


@pytest.mark.parametrize("blocks", [2, 600], ids=["one batch", "two batches"])
def test_blocks_that_write_one_element(blocks):
    @nv.kernel
    def number(out, size):
        if nv.thread_idx.x == 0:
            out[nv.block_idx.x % size] = nv.block_idx.x

    out = np.zeros(blocks, np.int64)
    number[blocks, 32](out, blocks)
    assert (out == np.arange(blocks)).all()
    with reported("race", "= nv.block_idx.x", "= nv.block_idx.x", buffer="out") as caught:
        number[blocks, 32](out, blocks - 1)
    assert f"block ({blocks - 1}, 0, 0)" in str(caught.value)


@pytest.mark.parametrize(("grid", "block"), [(1, 2), (2, 1), (3, 64)])
def test_lost_update(grid, block):
    @nv.kernel
    def count(total, whole: nv.Const[bool]):
        if whole:
            nv.atomic_add(total, 0, 1)
        else:
            total[0] += 1

    total = np.zeros(1, np.int32)
    count[grid, block](total, True)
    assert total[0] == grid * block
    with reported("race", "total[0] += 1", "total[0] += 1", buffer="total"):
        count[grid, block](total, False)


def test_accesses_of_different_widths():
    text = "st.global.b32 [own], t;\nld.global.u8 a, [own+{}];\nst.global.b32 [own], a;"
    assert (run_ptx(ptx(text.format(0)))[:32] == np.arange(32)).all()
    with reported("race", "ld.global.u8", "[own], t", match="byte 5 "):
        run_ptx(ptx(text.format(5)))


@nv.kernel
def hand_over(data, flag, release: nv.Const[str], acquire: nv.Const[str]):
    if nv.block_idx.x == 0:
        while nv.atomic_load(flag, 0, order=acquire) == 0:
            pass
        data[1] = data[0]
    elif nv.block_idx.x == nv.grid_dim.x - 1:
        data[0] = 42
        nv.atomic_store(flag, 0, 1, order=release)


@pytest.mark.parametrize("blocks", [2, 600])
def test_a_flag_between_blocks(blocks):
    def run(*orders):
        data = np.zeros(2, np.int32)
        hand_over[blocks, 1](data, np.zeros(1, np.int32), *orders)
        return data[1]

    assert run("release", "acquire") == 42
    for orders in ("relaxed", "acquire"), ("release", "relaxed"):
        with reported("race", "data[1] = data[0]", "data[0] = 42", block=0):
            run(*orders)


def test_distributed_shared_memory():
    @nv.kernel
    def exchange(out, missing: nv.Const[str]):
        t = nv.thread_idx.x
        tile = nv.shared(32, nv.i64)
        tile[t] = nv.cluster_rank
        if missing != "first":
            nv.sync_cluster(relaxed=missing == "release")
        out[nv.cluster_rank, t] = nv.remote(tile, 1 - nv.cluster_rank)[t]
        if missing != "last":
            nv.sync_cluster()

    out, run = np.zeros((2, 32), np.int64), exchange.configure(grid=2, block=32, cluster=2)
    run(out, "")
    assert (out == [[1], [0]]).all()
    with reported("race", "nv.remote", match="may not have started"):
        run(out, "first")
    with reported("race", "nv.remote", "tile[t] =", match="no release", buffer="tile"):
        run(out, "release")
    with reported("race", "nv.remote", match="may have exited"):
        run(out, "last")


def test_two_pairs_of_warps_on_one_named_barrier():
    text = "shr.u32 a, t, 6; mad.lo.u32 a, a, {}, 1;\nbar.sync a, 64;"
    run_ptx(ptx(text.format(1)), block=128)
    with reported("race", "bar.sync", match="counts 64 threads, but 128"):
        run_ptx(ptx(text.format(0)), block=128)


def test_a_replica_that_keeps_its_value():
    update = """ld.global.b32 a, [base];
    add.s32 b, a, 1; setp.eq.u32 p, t, 0;
    @p st.global.b32 [base], b;
    """
    assert run_ptx(ptx(update), block=64)[0] == 1
    with reported("race", "@p st", "ld.global"):
        run_ptx(ptx(update + "st.global.b32 [own+4], a;"))
    with reported("race", "@p st", "ld.global"):
        run_ptx(ptx(update), grid=2)


def test_a_read_is_remembered_among_many_like_it():
    @nv.kernel
    def late_write(x, out):
        i = nv.block_idx.x * 256 + nv.thread_idx.x
        out[i] = x[i]
        if i == len(x) - 1:
            x[150 * 256 + 9] = 5

    with pytest.raises(nv.KernelError, match=r"thread \(9, 0, 0\) of block \(150, 0, 0\)"):
        late_write[256, 256](*(np.zeros(256 * 256, np.int32) for _ in range(2)))
