"""Shared memory that is freed and reused, or viewed in another layout."""

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers

#: Two tensors of this many i32 do not fit in a block's shared memory together.
LARGE = 32 * 1024


def shared_bytes(kernel, *arguments, block=64):
    resources = kernel.compile(*arguments, block=block).resources
    return resources.static_shared_bytes + resources.dynamic_shared_bytes


@nv.func
def reversed_through(buffer, value):
    buffer[-64:][nv.thread_idx.x] = value
    nv.sync_threads()
    return buffer[-1 - nv.thread_idx.x]


def test_phases_that_do_not_fit_together_take_turns():
    def phases(x, rounds):
        i, kept = nv.thread_idx.x, nv.shared(64, nv.i32)
        kept[i] = x[i]
        for _ in range(rounds):
            first = nv.shared(LARGE, nv.i32)
            value = reversed_through(first, x[i]) + i
            nv.free_shared(first)
            second, third = nv.shared(LARGE // 2, nv.i32), nv.shared(LARGE // 2, nv.f32)
            third[-64:][i] = 1.0
            x[i] = reversed_through(second, value) + kept[i] + int(third[-1])
            nv.free_shared(second, third)

    x = np.arange(64, dtype=np.int32) ** 2
    expected = x + 3 * (np.arange(64)[::-1] + x + 1)
    run(phases, x, 3, block=64)
    np.testing.assert_array_equal(x, expected)


def in_a_loop_without_a_free(x):
    for _ in x:
        first = nv.shared(1024, nv.i32)
        x[0] = reversed_through(first, x[1])
        nv.free_shared(first)
        x[0] = reversed_through(nv.shared(1024, nv.i32), x[1])


def freed_on_one_path(x):
    first = nv.shared(1024, nv.i32)
    x[0] = reversed_through(first, x[1])
    if x[2] > 0:
        nv.free_shared(first)
    x[0] = reversed_through(nv.shared(1024, nv.i32), x[1])


def made_before_the_free(x):
    first, second = nv.shared(1024, nv.i32), nv.shared(1024, nv.i32)
    x[0] = reversed_through(first, x[1])
    nv.free_shared(first)
    x[0] = reversed_through(second, x[1])


@pytest.mark.parametrize(
    "function", [in_a_loop_without_a_free, freed_on_one_path, made_before_the_free]
)
def test_lifetimes_that_may_meet_do_not_overlap(function):
    assert shared_bytes(nv.kernel(function), np.zeros(3, np.int32)) >= 2 * 4096


@nv.kernel
def gemm(a: nv.TensorMap, b: nv.TensorMap, c: nv.TensorMap, waits: nv.Const[bool] = True):
    """The consumers stage their result in what was the ring, and the producer comes after."""
    ring = nv.pipeline(2, a.tile, b.tile, consumers=2)
    if nv.warpgroup_idx < 2:
        row, acc = nv.warpgroup_idx * 64, nv.accumulator((64, 32))
        for _ in range(0, a.shape[1], 64):
            with ring.consume() as (tile_a, tile_b):
                acc += tile_a[row : row + 64] @ tile_b.T
        total = acc.wait() if waits else nv.fragment((64, 32), nv.f32)
        nv.free_shared(ring)
        staged = nv.shared(c.tile)
        total.store(staged, (row, 0))
        nv.fence_async_proxy()
        nv.barrier_sync(1, 256)
        if nv.thread_idx.x == 0:
            c.store(staged, (0, 0))
            nv.wait_stores()
        acc.wait()
    elif nv.elect_one():
        for k in range(0, a.shape[1], 64):
            with ring.produce() as (tile_a, tile_b, full):
                a.load(tile_a, (0, k), full)
                b.load(tile_b, (0, k), full)


def gemm_arguments(rng):
    a, b = small_integers(rng, (128, 192), nv.f16), small_integers(rng, (32, 192), nv.f16)
    c, boxes = np.zeros((128, 32), np.float32), ((128, 64), (32, 64), (128, 32))
    return (a, b, c), list(map(nv.TensorMap, (a, b, c), boxes))


def test_an_epilogue_reuses_a_finished_pipeline(rng):
    (a, b, c), maps = gemm_arguments(rng)
    gemm[1, 288](*maps)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)
    assert shared_bytes(gemm, *maps, block=288) < 2 * (128 + 32) * 64 * 2 + 1024


@pytest.mark.nvdsl_sim
def test_freeing_what_a_product_still_reads_races(rng):
    with refused(r"race.*ring\.tiles\[0\] \| staged", "total.store", nv.KernelError):
        gemm[1, 288](*gemm_arguments(rng)[1], False)


@pytest.mark.nvdsl_sim
def test_reused_memory_starts_undefined():
    def stale(x):
        first = nv.shared(64, nv.i32)
        if nv.warp_idx == 2:
            return
        first[nv.thread_idx.x] = 0
        nv.free_shared(first)
        second = nv.shared(64, nv.i32)
        x[nv.thread_idx.x] = second[nv.thread_idx.x]

    with refused("which nothing has written", "= second[", nv.KernelError):
        run(stale, np.zeros(64, np.int32), grid=2, block=96)


def view_after_free(x):
    tile = nv.shared((2, 4), nv.i32)
    row = tile[1] if x[0] else tile[0]
    if x[1]:
        nv.free_shared(tile)
    row[0] = 1


def pipeline_after_free(x):
    ring = nv.pipeline(2, nv.Tile((4,), nv.i32), consumer_warps=1)
    nv.free_shared(ring)
    x[0] = ring.acquire().tiles[0][0]


def freed_twice(x):
    tile = nv.shared(4, nv.i32)
    nv.free_shared(tile)
    nv.free_shared(tile[:])


def freed_each_round(x):
    tile = nv.shared(4, nv.i32)
    for _ in x:
        nv.free_shared(tile)


def part_freed(x):
    nv.free_shared(nv.shared(4, nv.i32)[:2])


def too_large(x):
    nv.reinterpret(nv.shared((4, 64), nv.f16), (8, 32), nv.f32)


def with_gaps(x):
    nv.reinterpret(nv.shared((16, 128), nv.f16, swizzle=128)[:8], 8, nv.f32)


def off_an_atom(x):
    nv.reinterpret(nv.shared((32, 64), nv.f16)[4:], (8, 32), nv.f32, swizzle=128)


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (view_after_free, "`tile` is used after nv.free_shared", "row[0] = 1"),
        (pipeline_after_free, r"`ring.tiles\[0\]` is used after", "ring.acquire"),
        (freed_twice, "used after", "tile[:]"),
        (freed_each_round, "freed in a loop", "free_shared"),
        (part_freed, "not a whole shared tensor", "free_shared"),
        (too_large, "takes 1024 bytes, and .* has 512", "reinterpret"),
        (with_gaps, "not one run of bytes", "reinterpret"),
        (off_an_atom, "must start on 1024 bytes", "reinterpret"),
    ],
)
def test_misuse_is_refused(function, message, line):
    with refused(message, line):
        run(function, np.zeros(2, np.int32), block=32)


def test_a_swizzled_tile_reinterpreted_shows_its_bytes(rng):
    def dump(x, out):
        nv.shared(1, nv.u8)[0] = 0
        stages = nv.shared((2, 512), nv.u32)
        words = stages[nv.block_idx.x]
        nv.copy(nv.reinterpret(words, (16, 64), nv.f16, swizzle=128), x[:16, :64])
        nv.copy(out[nv.block_idx.x, :512], words)

    x, out = rng.standard_normal((16, 64)).astype(np.float16), np.zeros((2, 512), np.uint32)
    run(dump, x, out, grid=2, block=32)
    # Each row's 16-byte chunks are exchanged by the row's number.
    rows = np.arange(16)[:, None]
    expected = x.reshape(16, 8, 8)[rows, np.arange(8) ^ rows % 8].view(np.uint32).ravel()
    np.testing.assert_array_equal(out, [expected] * 2)


def test_a_held_slot_stages_another_type_for_tma(rng):
    @nv.kernel
    def widen(x: nv.TensorMap, out: nv.TensorMap):
        ring = nv.pipeline(2, x.tile, consumer_warps=1)
        for top in range(0, x.shape[0], 8):
            if nv.elect_one():
                with ring.produce() as (tile, full):
                    x.load(tile, (top, 0), full)
            with ring.consume() as (tile,):
                half = nv.load_fragment(tile[:, :64], scope="warp")
                nv.sync_warp()
                staged = nv.reinterpret(tile, out.tile)
                nv.f32(half).store(staged, (0, 0))
                nv.fence_async_proxy()
                nv.sync_warp()
                if nv.elect_one():
                    out.store(staged, (top, 0))
                    nv.wait_stores()

    x, out = small_integers(rng, (24, 128), nv.f16), np.zeros((24, 64), np.float32)
    widen[1, 32](nv.TensorMap(x, (8, 128)), nv.TensorMap(out, (8, 64), 64))
    np.testing.assert_array_equal(out, x[:, :64])


def test_a_role_in_a_variable_is_counted_when_it_frees():
    def kernel(out):
        tile = nv.shared(32, nv.i32)
        role = 1 if nv.thread_idx.x >= 32 else 0
        if role == 1:
            tile[nv.lane_idx] = nv.lane_idx
            out[nv.lane_idx] = tile[nv.lane_idx]
            nv.free_shared(tile)
        nv.sync_threads()

    out = np.zeros(32, np.int32)
    run(kernel, out, block=64)
    assert out.tolist() == [*range(32)]


def test_a_freed_tensor_may_pass_through_a_branch_and_is_then_still_refused():
    @nv.kernel
    def reverse(x, reads_again: nv.Const[bool]):
        if x[0] < 0:
            return
        tile = nv.shared(32, nv.i32)

        def mirrored():
            return tile[31 - nv.thread_idx.x]

        tile[nv.thread_idx.x] = x[nv.thread_idx.x]
        nv.sync_threads()
        x[nv.thread_idx.x] = mirrored()
        nv.free_shared(tile)
        if reads_again:
            x[0] = (nv.shared(32, nv.i32) if x[1] else tile)[0]

    x = np.arange(32, dtype=np.int32)
    reverse[1, 32](x, False)
    assert x.tolist() == list(range(32))[::-1]
    with pytest.raises(nv.CompileError, match=r"used after nv\.free_shared"):
        reverse[1, 32](x, True)
