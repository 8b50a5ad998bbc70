"""Tensor maps that are chosen or made at run time, and TMA's cache hints."""

import re

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers
from tests.sweeps import sweep

BOX = (8, 32)


def mapped(array):
    return nv.TensorMap(array, box=BOX)


@nv.func
def copy_box(source, destination, corner=(0, 0), **hints):
    """One warp copies a box through shared memory."""
    tile, loaded = nv.shared(source.tile), nv.mbarrier()
    if nv.elect_one():
        loaded.arrive(expect_bytes=source.tile.nbytes)
        source.load(tile, corner, loaded, cache=hints.get("cache"))
        loaded.wait(0)
        destination.store(tile, corner, **hints)
        nv.wait_stores()


def by_condition(maps, i):
    return maps[0] if i == 0 else maps[1] if i == 1 else maps[2]


def by_index(maps, i):
    return maps[i]


def by_index_from_the_end(maps, i):
    return list(maps)[i - 3]


def by_rotation(maps, i):
    a, b, c = maps
    for _ in range(i):
        a, b, c = b, c, a
    return a


@pytest.mark.parametrize("choose", [by_condition, by_index, by_index_from_the_end, by_rotation])
def test_a_map_is_chosen_at_run_time(rng, choose):
    choose = nv.func(choose)

    @nv.kernel
    def scatter(sources, destinations, rows):
        i = nv.block_idx.x
        source = choose(sources, i)
        copy_box(source, choose(destinations, (i + 1) % 3))
        rows[i] = source.shape[0]

    xs = [rng.standard_normal((n, 32), np.float32) for n in (8, 3, 5)]
    ys, rows = [np.ones(BOX, np.float32) for _ in xs], np.zeros(3, np.int64)
    scatter[3, 32](tuple(map(mapped, xs)), tuple(map(mapped, ys)), rows)
    assert rows.tolist() == [8, 3, 5]
    for x, y in zip(xs, ys[1:] + ys[:1], strict=True):
        np.testing.assert_array_equal(y, np.pad(x, [(0, 8 - len(x)), (0, 0)]))


def test_a_host_program_chooses_among_pairs_of_maps(rng):
    @nv.kernel
    def copy(source, destination):
        copy_box(source, destination)

    @nv.host
    def one_way(x, y, i):
        copy[1, 32](*((x, y), (y, x))[i])

    x, y = rng.standard_normal((2, *BOX), np.float32)
    expected = y.copy()
    one_way(mapped(x), mapped(y), 1)
    np.testing.assert_array_equal([x, y], [expected] * 2)


def test_tensors_are_chosen_by_index_too():
    @nv.kernel
    def number(arrays):
        arrays[nv.block_idx.x][-1] = nv.block_idx.x + 1

    arrays = tuple(np.zeros(n, np.int64) for n in (2, 3))
    number[2, 1](arrays)
    assert [each.tolist() for each in arrays] == [[0, 1], [0, 0, 2]]


@pytest.mark.nvdsl_sim
def test_a_choice_of_maps_is_checked():
    @nv.kernel
    def pick(maps, i):
        maps[i].prefetch()

    x = np.zeros((8, 64), np.float32)
    with refused("the index is 2, and the size is 2", "maps[i]", nv.KernelError):
        pick[1, 1]((mapped(x), mapped(x)), 2)
    with refused(r"between a tensor map .* \(8, 32\) .* and .* \(4, 32\)", "maps[i]"):
        pick[1, 1]((mapped(x), nv.TensorMap(x, box=(4, 32))), 0)


@nv.kernel
def grouped_gemm(a, b, c, ends, workspace):
    """Each block takes group after group, and describes each anew in the same workspace."""
    ring = nv.pipeline(2, nv.Tile((64, 64), a.dtype, 128), nv.Tile((8, 64), b.dtype, 128))
    for group in range(nv.block_idx.x, len(ends), nv.grid_dim.x):
        start, end = ends[group - 1] if group else 0, ends[group]
        if nv.warp_idx == 4:
            rows = nv.TensorMap(a[start:end], (64, 64), workspace=workspace[nv.block_idx.x, 0])
            weights = nv.TensorMap(b[group], (8, 64), workspace=workspace[nv.block_idx.x, 1])
            if nv.elect_one():
                for k in range(0, a.shape[1], 64):
                    with ring.produce() as (tile_a, tile_b, full):
                        rows.load(tile_a, (0, k), full)
                        weights.load(tile_b, (0, k), full)
        else:
            acc = nv.accumulator((64, 8))
            for _ in range(0, a.shape[1], 64):
                with ring.consume() as (tile_a, tile_b):
                    acc += tile_a @ tile_b.T
            acc.wait().store(c[group], (0, 0))


def test_a_kernel_makes_a_map_for_each_group(rng):
    ends = np.array([40, 40, 104, 105, 130])
    a, b = small_integers(rng, (130, 136), nv.bf16), small_integers(rng, (5, 8, 136), nv.bf16)
    c, expected = np.ones((5, 64, 8), np.float32), np.zeros((5, 64, 8), np.float32)
    grouped_gemm[2, 160](a, b, c, ends, np.zeros((2, 2, 128), np.uint8))
    for group, rows in enumerate(np.split(a.astype(np.float32), ends[:-1])):
        expected[group, : len(rows)] = rows @ b[group].astype(np.float32).T
    np.testing.assert_array_equal(c, expected)


@nv.kernel
def add_to_view(source: nv.TensorMap, y, rows, first, last, workspace):
    view = nv.TensorMap(y[:rows, first:last], source.box, source.swizzle, workspace=workspace)
    copy_box(source, view, reduce="add")


@pytest.mark.parametrize("dtype", [nv.bf16, nv.i32], ids=str)
def test_a_store_is_clipped_to_the_view_that_a_kernel_mapped(rng, dtype):
    x, y = small_integers(rng, (2, 8, 64), dtype)
    expected, source = y.copy(), nv.TensorMap(x, (8, 64), 64)
    for rows in 5, 0:
        add_to_view[1, 32](source, y, rows, 8, 32, np.zeros(128, np.uint8))
        expected[:rows, 8:32] += x[:rows, :24]
        np.testing.assert_array_equal(y, expected)


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(
    ("columns", "first", "last", "workspace", "message"),
    [
        (32, 1, 9, 128, "does not start on a multiple of 16"),
        (30, 0, 8, 128, "that of axis 0 is 120"),
        (32, 0, 7, 128, "this one has 28"),
        (32, 0, 8, 64, "workspace needs 128 bytes"),
    ],
)
def test_a_map_that_breaks_a_rule_is_reported(columns, first, last, workspace, message):
    y, source = np.zeros((8, columns), np.float32), mapped(np.ones(BOX, np.float32))
    with refused(message, error=nv.KernelError):
        add_to_view[1, 32](source, y, 8, first, last, np.zeros(workspace, np.uint8))
    assert not y.any()


@pytest.mark.nvdsl_sim
def test_blocks_that_share_a_workspace_race():
    def shared_workspace(x, workspace):
        nv.TensorMap(x[nv.block_idx.x], BOX, workspace=workspace).prefetch((0, 0))

    x, workspace = np.zeros((2, *BOX), np.float32), np.zeros(128, np.uint8)
    with refused("race.*workspace", "nv.TensorMap", nv.KernelError):
        run(shared_workspace, x, workspace, grid=2, block=32)


def test_a_map_needs_a_whole_warp_and_a_workspace():
    def one_thread(x, workspace):
        if nv.thread_idx.x == 0:
            nv.TensorMap(x, BOX, workspace=workspace)

    def elected(x, workspace):
        if nv.elect_one():
            nv.TensorMap(x, BOX, workspace=workspace)

    x = np.zeros(BOX, np.float32)
    for kernel in one_thread, elected:
        with refused("a whole warp", "nv.TensorMap"):
            run(kernel, x, np.zeros(128, np.uint8), block=32)
    with refused("needs a row of global memory", "nv.TensorMap"):
        run(one_thread, x, None, block=32)


@pytest.mark.parametrize(("cache", "reduce"), [("evict_first", None), ("evict_last", "add")])
def test_cache_hints_reach_every_copy(rng, cache, reduce):
    @nv.kernel
    def hinted(source, destination):
        source.prefetch((0, 0), cache=cache)
        copy_box(source, destination, cache=cache, reduce=reduce)

    x, y = rng.standard_normal(BOX, np.float32), np.ones(BOX, np.float32)
    hinted[1, 32](mapped(x), mapped(y))
    np.testing.assert_array_equal(y, x + 1 if reduce else x)
    ptx = hinted.compile(mapped(x), mapped(y), block=32).ptx
    copies = re.findall(r"async\.bulk\.(?:prefetch\.)?tensor\S*", ptx)
    assert ["L2::cache_hint" in copy for copy in copies] == [True] * 3
    assert f"createpolicy.fractional.L2::{cache}" in ptx


def test_a_kernel_maps_an_empty_argument():
    def first_tile(x, out, workspace):
        source = nv.TensorMap(x, BOX, workspace=workspace)
        tile, loaded = nv.shared(source.tile), nv.mbarrier()
        if nv.elect_one():
            loaded.arrive(expect_bytes=tile.nbytes)
            source.load(tile, (0, 0), loaded)
        loaded.wait(0)
        nv.copy(out, tile)

    x, out = np.zeros((0, 8), np.float32), np.ones(BOX, np.float32)
    nv.kernel(first_tile)[1, 32](x, out, np.zeros(128, np.uint8))
    assert not out.any()


@nv.kernel
def move_rows(x: nv.TensorMap, out: nv.TensorMap, sources, targets):
    tile, full = nv.shared((16, x.box[1]), x.dtype, swizzle=x.swizzle), nv.mbarrier()
    if nv.lane_idx == 0:
        full.arrive(expect_bytes=tile.nbytes)
    if nv.lane_idx < 4:
        first = 4 * nv.lane_idx
        x.gather(tile[first : first + 4], sources[first : first + 4], 8, full)
    full.wait(0)
    if nv.elect_one():
        out.scatter(tile, targets[:16].load(), 0)
        nv.wait_stores()


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(("columns", "swizzle"), [(64, 128), sweep(16, 32), sweep(24, None)])
def test_rows_are_gathered_and_scattered(rng, columns, swizzle):
    x, out = rng.random((20, 80), np.float32), np.ones((30, columns), np.float32)
    sources, targets = rng.integers(0, 20, 16, np.int32), rng.permutation(30)[:16].astype(np.int32)
    sources[5] = 20
    maps = (nv.TensorMap(array, (1, columns), swizzle) for array in (x, out))
    expected = out.copy()
    expected[targets] = np.pad(x, [(0, 1), (0, 0)])[sources, 8 : 8 + columns]
    move_rows[1, 32](*maps, sources, targets)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.nvdsl_on("b200")
def test_a_row_past_32_bits_does_not_wrap_into_the_array():
    x, out = np.ones((16, 16), np.float32), np.full((16, 8), 2, np.float32)
    sources, targets = np.arange(16), np.arange(16)
    sources[3] += 2**32
    targets[7] += 2**32
    move_rows[1, 32](*(nv.TensorMap(a, (1, 8), None) for a in (x, out)), sources, targets)
    assert out[:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1, 2, *[1] * 8]


@pytest.mark.nvdsl_needs("tma")
@pytest.mark.parametrize("start", [(2**32, 0), (0, -(2**32))])
def test_a_box_past_32_bits_is_zeros(start):
    @nv.kernel
    def kernel(x: nv.TensorMap, out, row, column):
        tile, loaded = nv.shared(x.tile), nv.mbarrier()
        loaded.arrive(expect_bytes=tile.nbytes)
        x.load(tile, (row, column), loaded)
        loaded.wait(0)
        out[0] = tile[0, 0]

    out = np.ones(1, np.float32)
    kernel[1, 1](nv.TensorMap(np.ones((8, 32), np.float32), (8, 32)), out, *start)
    assert out[0] == 0


@pytest.mark.parametrize(
    ("box", "arch", "message"),
    [
        ((1, 32), "sm_90a", "gather needs sm_100 or later, and the target is sm_90a"),
        ((1, 32), "sm_120a", "scatter needs sm_100a.* the target is sm_120a"),
        ((4, 32), "sm_100a", "a box of one row"),
        ((1, 4), "sm_100a", "32 bytes or more"),
    ],
)
def test_rows_that_cannot_be_gathered(box, arch, message):
    x, rows = nv.TensorMap(np.zeros((8, 32), np.float32), box, None), np.zeros(16, np.int32)
    with refused(message):
        move_rows.compile(x, x, rows, rows, block=32, arch=arch)
