import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers


@nv.kernel
def ring_product(a: nv.TensorMap, b: nv.TensorMap, c, steps, stages: nv.Const[int]):
    """Two tiles in turn, so that the ring's place must outlast each loop."""
    ring = nv.pipeline(stages, a.tile, b.tile)
    if nv.warpgroup_idx == 0:
        for tile in range(2):
            acc = nv.accumulator((64, 8))
            for _ in range(steps):
                with ring.consume() as (tile_a, tile_b):
                    acc += tile_a @ tile_b.T
            acc.wait().store(c, (tile * 64, 0))
    elif nv.elect_one():
        for tile in range(2):
            for step in range(steps):
                with ring.produce() as (tile_a, tile_b, full):
                    a.load(tile_a, (tile * 64, step * 64), full)
                    b.load(tile_b, (0, step * 64), full)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("steps", [0, 1, 3, 4])
def test_a_pipeline_of_any_length(rng, stages, steps):
    a, b = small_integers(rng, (128, 256), nv.f16), small_integers(rng, (8, 256), nv.f16)
    c = np.ones((128, 8), np.float32)
    ring_product[1, 160](
        nv.TensorMap(a, box=(64, 64)), nv.TensorMap(b, box=(8, 64)), c, steps, stages
    )
    np.testing.assert_array_equal(c, a[:, : 64 * steps].astype(np.float32) @ b[:, : 64 * steps].T)


def test_a_pipeline_that_threads_fill(rng):
    def column_sums(x, out):
        ring = nv.pipeline(2, nv.Tile((32,), x.dtype), consumer_warps=1, producer_threads=32)
        total = 0
        for row in x:
            if nv.warp_idx == 0:
                with ring.produce() as (tile, _):
                    tile[nv.lane_idx] = row[31 - nv.lane_idx]
            else:
                slot = ring.acquire()
                total += slot.tiles[0][31 - nv.lane_idx]
                slot.release()
        if nv.warp_idx == 1:
            out[nv.lane_idx] = total

    x, out = rng.integers(100, size=(7, 32)), np.zeros(32, np.int64)
    run(column_sums, x, out, block=64)
    np.testing.assert_array_equal(out, x.sum(axis=0))


def test_a_barrier_counts_threads_whose_copies_are_done():
    def reverse_rows(x, out):
        i = nv.thread_idx.x
        tile, copied = nv.shared((64, 4), nv.f32), nv.mbarrier(arrivals=64)
        nv.copy_async(tile[i], x[i, 0:4])
        copied.arrive_after_copies()
        copied.wait(0)
        out[i, 0:4] = tile[63 - i].load()

    x, out = np.arange(256, dtype=np.float32).reshape(64, 4), np.zeros((64, 4), np.float32)
    run(reverse_rows, x, out, block=64)
    np.testing.assert_array_equal(out, x[::-1])


@pytest.fixture
def ampere(monkeypatch):
    """Launches compile for sm_80, which every later GPU runs too."""
    monkeypatch.setattr("nvdsl.runtime.devices.native_target", lambda _: "sm_80")


def reversed_sums(x, out, specialised: nv.Const[bool], commit: nv.Const = nv.Slot.commit):
    """Sums blocks of 4 rows. Each thread reads what another warp's thread copied."""
    assert not nv.target().has("mbarrier.try_wait")
    ring = nv.pipeline(2, nv.Tile((4, 64), x.dtype), consumer_warps=2, producer_threads=64)
    i, total = nv.thread_idx.x % 64, 0
    for top in range(-4, len(x), 4):
        if (not specialised or nv.warp_idx >= 2) and top + 4 < len(x):
            slot = ring.reserve()
            row, column = i // 16, i % 16 * 4
            nv.copy_async(
                slot.tiles[0][row, column : column + 4], x[top + 4 + row, column : column + 4]
            )
            commit(slot)
        if nv.warp_idx < 2 and top >= 0:
            with ring.consume() as (tile,):
                total += sum(tile[:, 63 - i])
    if nv.warp_idx < 2:
        out[i] = total


@pytest.mark.parametrize(("specialised", "block"), [(False, 64), (True, 128)])
def test_cp_async_fills_a_pipeline_on_sm_80(rng, ampere, specialised, block):
    x, out = rng.integers(100, size=(28, 64), dtype=np.int32), np.zeros(64, np.int64)
    run(reversed_sums, x, out, specialised, block=block)
    np.testing.assert_array_equal(out, x.sum(axis=0)[::-1])


@pytest.mark.nvdsl_sim
def test_a_slot_that_is_handed_on_before_its_copies_are_done_races(ampere):
    x, out = np.zeros((8, 64), np.int32), np.zeros(64, np.int64)
    with refused("race.*ring.tiles", error=nv.KernelError):
        run(reversed_sums, x, out, True, lambda slot: slot.full.arrive(), block=128)


@nv.kernel
def gathered_product(a, rows, b: nv.TensorMap, scales, c, announced: nv.Const = None):
    """One slot takes rows by cp.async, a tile by TMA, and ordinary stores."""
    tiles = nv.Tile((64, 64), a.dtype, 128), b.tile, nv.Tile((32,), nv.f32)
    ring = nv.pipeline(2, *tiles, producer_threads=32)
    if nv.warp_idx == 4:
        for k in range(0, a.shape[1], 64):
            with ring.produce() as (tile_a, tile_b, tile_scales, full):
                if nv.elect_one():
                    if announced is not None:
                        full.expect_bytes(announced)
                    b.load(tile_b, (0, k), full)
                for row in range(nv.lane_idx, 64, 32):
                    nv.copy_async(tile_a[row], a[rows[row], k : k + 64])
                tile_scales[nv.lane_idx] = scales[k // 64]
    else:
        total = nv.fragment((64, 8), nv.f32)
        for _ in range(0, a.shape[1], 64):
            with ring.consume() as (tile_a, tile_b, tile_scales):
                total += (nv.accumulator((64, 8)) + tile_a @ tile_b.T).wait() * tile_scales[7]
        total.store(c, (0, 0))


def gather_and_multiply(rng, announced):
    a, b = small_integers(rng, (90, 320), nv.f16), small_integers(rng, (8, 320), nv.f16)
    rows, scales = rng.permutation(90)[:64], np.arange(1, 6, dtype=np.float32)
    c = np.zeros((64, 8), np.float32)
    gathered_product[1, 160](a, rows, nv.TensorMap(b, box=(8, 64)), scales, c, announced)
    np.testing.assert_array_equal(c, a[rows] * scales.repeat(64) @ b.T)


@pytest.mark.parametrize("announced", [None, 8 * 64 * 2])
def test_a_slot_mixes_tma_with_cp_async_and_stores(rng, announced):
    gather_and_multiply(rng, announced)


@pytest.mark.nvdsl_sim
def test_a_slot_that_expects_too_many_bytes_is_reported(rng):
    with refused("ring.full.*lacks 16 of its 1040 bytes", "ring.consume", nv.KernelError):
        gather_and_multiply(rng, 1040)


def test_sm_80_has_no_tma_to_fill_a_pipeline():
    def by_tma():
        nv.pipeline(2, nv.Tile((8, 8), nv.f16))

    with refused("without producer_threads.* needs sm_90", "nv.pipeline"):
        nv.kernel(by_tma).compile(block=128, arch="sm_80")


@nv.kernel
def handed_over(x, out, producers: nv.Const):
    ring = nv.pipeline(2, nv.Tile((64,), nv.f32), consumer_warps=1, producer_threads=producers)
    for row in range(len(x)):
        if nv.warp_idx >= 1:
            with ring.produce() as (tile, _):
                tile[nv.thread_idx.x - 32] = x[row, nv.thread_idx.x - 32]
        else:
            with ring.consume() as (tile,):
                out[row, nv.lane_idx] = tile[2 * nv.lane_idx]


def test_more_producers_than_the_pipeline_has_are_refused(rng):
    x, out = small_integers(rng, (3, 64), nv.f32), np.zeros((3, 32), np.float32)
    for producers in None, 32:
        with refused("(?s)64 threads .*Pass producer_threads=64", "ring.produce"):
            handed_over.compile(x, out, producers, block=96)
    run(handed_over, x, out, 64, block=96)
    np.testing.assert_array_equal(out, x[:, ::2])


@pytest.mark.parametrize("chosen_by", ["range", "while"])
def test_a_loop_may_choose_the_producer(rng, chosen_by):
    def first_row(x: nv.TensorMap, out):
        ring = nv.pipeline(2, x.tile, consumer_warps=1)

        def load():
            with ring.produce() as (tile, full):
                x.load(tile, (0, 0), full)

        if chosen_by == "range":
            for _ in range(1 if nv.thread_idx.x == 0 else 0):
                load()
        else:
            turn = nv.thread_idx.x
            while turn < 1:
                load()
                turn += 1
        with ring.consume() as (tile,):
            out[nv.lane_idx] = tile[0, nv.lane_idx]

    x, out = small_integers(rng, (8, 32), nv.f32), np.zeros(32, np.float32)
    run(first_row, nv.TensorMap(x, (8, 32)), out, block=32)
    np.testing.assert_array_equal(out, x[0])


@nv.kernel
def interleave(x, out):
    ring = nv.pipeline(2, nv.Tile((32,), nv.i32), consumer_warps=1, producer_threads=32)
    if nv.warp_idx == 2:
        for row in out:
            with ring.consume() as (tile,):
                row[nv.lane_idx] = tile[31 - nv.lane_idx]
    else:
        ring.skip(nv.warp_idx, producer=True)
        for row in x[nv.warp_idx]:
            with ring.produce() as (tile, _):
                tile[nv.lane_idx] = row[nv.lane_idx]
            ring.skip(1, producer=True)


def test_producers_take_turns():
    x, out = np.arange(2 * 5 * 32, dtype=np.int32).reshape(2, 5, 32), np.zeros((10, 32), np.int32)
    interleave[1, 96](x, out)
    np.testing.assert_array_equal(out, x.transpose(1, 0, 2).reshape(10, 32)[:, ::-1])
