"""Tiles in memory: copies, fills, loads, stores, gathers and atomics, with edges and masks."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run, small_integers


@nv.kernel
def through_a_tile(x, out, seen, fill: nv.Const, swizzle: nv.Const, dtype: nv.Const):
    m, n = nv.block_idx.x * 24, nv.block_idx.y * 64
    tile = nv.shared((24, 64), dtype, swizzle=swizzle)
    nv.copy(tile, x[m : m + 24, n : n + 64], fill=fill)
    nv.copy(out[m : m + 24, n : n + 64], tile)
    nv.copy(seen[m : m + 24, n : n + 64].T, tile.T)


@pytest.mark.parametrize(
    ("dtype", "held", "columns", "fill", "swizzle", "copy"),
    [
        (nv.f16, nv.f16, 72, 0, 128, r"cp.async.cg.* 16,"),
        (nv.f16, nv.f32, 72, 0, None, r"ld.global\S*\.v4\.b32"),
        (nv.f32, nv.f32, 67, 0, None, r"cp.async.ca.* 4,"),
        (nv.f32, nv.f32, 68, -1.5, 64, r"ld.global\S*\.v[24]"),
        (nv.u8, nv.u8, 67, 0, None, r"ld.global\S*\.[bu]8"),
    ],
)
def test_a_copy_picks_its_instruction_and_handles_edges(
    rng, dtype, held, columns, fill, swizzle, copy
):
    x = small_integers(rng, (30, columns), dtype)
    out, seen = np.zeros_like(x), np.ones((48, 128), dtype)
    run(through_a_tile, x, out, seen, fill, swizzle, held, grid=(2, 2), block=96)
    assert_array_equal(out, x)
    assert_array_equal(seen, np.pad(x, ((0, 18), (0, 128 - columns)), constant_values=fill))
    assert re.search(copy, through_a_tile.compile(x, out, seen, fill, swizzle, held, block=96).ptx)


def test_a_copy_needs_no_cp_async():
    x = np.zeros((64, 64), np.float16)
    assert "cp.async" not in through_a_tile.compile(x, x, x, 0, 128, nv.f16, arch="sm_75").ptx


def test_each_warpgroup_fills_and_copies_its_own_tile():
    def kernel(out):
        tile = nv.shared((5, 7, 6), nv.i32, stages=2)[nv.warpgroup_idx]
        for turn in range(2):
            nv.fill(tile, nv.warpgroup_idx + turn, scope="warpgroup")
            nv.fill(tile[1:, ::2], 9, scope="warpgroup")
            nv.copy(out[nv.warpgroup_idx], tile, scope="warpgroup")

    out, expected = np.zeros((2, 2, 5, 7, 4), np.int32)
    run(kernel, out, block=256)
    expected[0], expected[1], expected[:, 1:, ::2] = 1, 2, 9
    assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [nv.f16, nv.f32])
def test_matrix_instructions_move_either_orientation(rng, dtype):
    @nv.kernel
    def kernel(x, out):
        tile, turned = nv.shared((32, 64), x.dtype, swizzle=128), nv.shared((64, 32), x.dtype)
        nv.copy(tile, x)
        f = nv.load_fragment(tile, scope="warp") - 2 * nv.load_fragment(tile.T, scope="warp").T
        nv.copy(turned.T, f)
        nv.copy(out, turned)

    x, out = small_integers(rng, (32, 64), dtype), np.zeros((64, 32), dtype)
    run(kernel, x, out, block=32)
    assert_array_equal(out, -x.T)
    found = set(
        re.findall(r"(..matrix)\S*?(\.trans|)\.shared", kernel.compile(x, out, block=32).ptx)
    )
    expected = {("ldmatrix", ""), ("ldmatrix", ".trans"), ("stmatrix", ".trans")}
    assert found == (expected if dtype is nv.f16 else set())


def test_a_masked_tile_is_rewritten_in_place(rng):
    def kernel(x):
        row = x[nv.block_idx.x, :512]
        f = nv.load_fragment(row, scope="block", fill=7)
        odd = nv.load_fragment(row, like=f, mask=f.indices[0] % 2 == 1, fill=-f)
        (odd[::-1] + f.max()).store(row, mask=f.indices[0] >= 13)

    x = small_integers(rng, (3, 500), np.float32)
    f = np.pad(x, ((0, 0), (0, 12)), constant_values=7)
    odd = np.where((np.arange(512) % 2 == 1) & (np.arange(512) < 500), f, -f)
    expected = np.where(np.arange(500) >= 13, odd[:, ::-1][:, :500] + 7, x)
    run(kernel, x, grid=3, block=64)
    assert_array_equal(x, expected)


@pytest.mark.parametrize("scope", ["warpgroup", "block"])
def test_gather_and_scatter(rng, scope):
    def kernel(table, ids, order, out, rows):
        own = nv.load_fragment(ids[:64, None], scope=scope)
        f = nv.fragment((64, 16), nv.f32, scope=scope)
        f += table[own, f.column_indices] + table[own, -1] * table[f.row_indices, 0]
        f += nv.gather(table, (own * 2, 3), mask=abs(own) < 30, fill=100)
        nv.scatter(out, (order[f.row_indices], f.column_indices), f, mask=f.column_indices < 13)
        rows[order[own[:, 0].indices[0]], 4:36] = table[own[:, 0], :32]

    table, ids = small_integers(rng, (70, 24), np.float32), rng.integers(-70, 70, 64)
    order, out, rows = (
        rng.permutation(64),
        np.zeros((64, 13), np.float32),
        np.ones((64, 32), np.float32),
    )
    run(kernel, table, ids, order, out, rows, block=128)
    extra = np.where(abs(ids) < 30, table[ids * 2 % 70, 3], 100) + table[ids, -1] * table[:64, 0]
    assert_array_equal(out[order], table[ids, :13] + extra[:, None])
    assert_array_equal(rows[order], np.hstack([np.ones((64, 4)), table[ids], np.zeros((64, 4))]))


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(
    "move", [lambda view: nv.load_fragment(view, scope="block"), lambda view: nv.fill(view, 1)]
)
def test_a_slice_that_starts_before_its_axis_is_not_taken_for_an_empty_one(move):
    def kernel(x):
        first = nv.block_idx.x * 64 - 1
        move(x[:4, first : first + 64])

    with refused("counts from the end or has wrapped: it is -1:63", error=nv.KernelError):
        run(kernel, np.zeros((4, 200), np.int32), block=32)


@pytest.mark.nvdsl_sim
def test_an_index_fragment_is_checked():
    def kernel(x):
        f = nv.fragment(64, nv.i32, scope="warp")
        x[0] = x[f.indices[0] + 1].sum()

    with refused("the index is 64, and the size is 64", "sum()", nv.KernelError):
        run(kernel, np.zeros(64, np.int32), block=32)


@pytest.mark.parametrize(
    ("dtype", "arch", "instruction"),
    [
        (nv.f32, "sm_90a", "add.v4.f32"),
        (nv.bf16, "sm_90a", "add.noftz.v4.bf16x2"),
        (nv.f16, "sm_80", "add.noftz.f16x2"),
        (nv.i32, "sm_80", "global.add"),
    ],
)
def test_atomics_take_fragments(rng, dtype, arch, instruction):
    @nv.kernel
    def kernel(x, ids, totals):
        f = nv.load_fragment(x[:32, :32], scope="block")
        index = ids[f.row_indices], f.column_indices
        nv.atomic_add(totals, index, f, mask=f.column_indices < 27)

    x, ids = small_integers(rng, (32, 32), dtype), rng.integers(0, 4, 32)
    totals, expected = np.zeros((4, 32), dtype), np.zeros((4, 32))
    run(kernel, x, ids, totals, block=64)
    np.add.at(expected[:, :27], ids, x[:, :27].astype(float))
    assert_array_equal(totals.astype(float), expected)
    assert instruction in kernel.compile(x, ids, totals, block=64, arch=arch).ptx


def test_a_copied_tile_is_multiplied_and_added_to_a_ragged_one(rng):
    def split_k(a, b, c):
        tile_a, tile_b = (nv.shared((64, 64), nv.f16, swizzle=128) for _ in (a, b))
        k = nv.block_idx.x * 64
        nv.copy(tile_a, a[:64, k : k + 64])
        nv.copy(tile_b, b[k : k + 64, :64])
        nv.atomic_add(c[:64, :64], ..., (nv.accumulator((64, 64)) + tile_a @ tile_b).wait())

    a, b = small_integers(rng, (50, 104), np.float16), small_integers(rng, (104, 37), np.float16)
    c = np.zeros((50, 37), np.float32)
    run(split_k, a, b, c, grid=2, block=128)
    assert_array_equal(c, a.astype(float) @ b)


def test_a_tensor_is_permuted_and_updated_in_place(rng):
    def kernel(x, order):
        ids = nv.load_fragment(order[:256], scope="block")
        x[ids] = x[ids.indices[0]]
        x[:256] += x[ids] * 2

    x, order = small_integers(rng, 256, np.int32), rng.permutation(256)
    expected = x[np.argsort(order)] + 2 * x
    run(kernel, x, order, block=64)
    assert_array_equal(x, expected)


def test_an_atomic_happens_once_for_an_element_that_several_threads_hold():
    def kernel(counter, out):
        f = nv.fragment((64, 8), nv.i32)
        ticket = nv.atomic_add(counter, 0, f.column_indices * 0 + 1)
        (f + ticket).store(out)

    counter, out = np.zeros(1, np.int32), np.zeros((64, 8), np.int32)
    run(kernel, counter, out, block=128)
    assert counter[0] == 8 and sorted(out[0]) == [*range(8)] and (out == out[0]).all()


def test_registers_are_unpacked_together(rng):
    def kernel(packed, out):
        words = nv.load_fragment(packed[:16, :8], scope="warp")
        wide = nv.stack([words] * 4, axis=2).reshape(16, 32)
        picked = [word >> 8 * byte & 255 for byte in range(4) for word in words.registers]
        out[:16, :32] = nv.from_registers(picked, like=wide)

    packed, out = rng.integers(0, 2**32, (16, 8), np.uint32), np.zeros((16, 32), np.uint8)
    run(kernel, packed, out, block=32)
    assert_array_equal(out, packed.view(np.uint8))


def test_map_gives_several_results(rng):
    def kernel(x, quotients, remainders):
        f = nv.load_fragment(x[:16, :8], scope="warp")
        for part in f, f.max():
            q, r = part.map(lambda v: divmod(v, 3) if v > 0 else (0, -v))
            q.store(quotients)
            r.store(remainders)

    x, q, r = small_integers(rng, (16, 8), np.int32), *np.zeros((2, 16, 8), np.int32)
    run(kernel, x, q, r, block=32)
    x[:, 0] = x.max(1)
    assert_array_equal([q, r], np.where(x > 0, np.divmod(x, 3), [0 * x, -x]))


def test_one_row_is_as_ragged_as_any_other_number():
    def kernel(x, out):
        tile = nv.shared((4, 8), nv.f32)
        nv.copy(tile, x)
        total = nv.load_fragment(x[:4, :8], scope="warp", fill=1).sum(axis=None, keepdims=True)
        nv.copy(out, tile)
        nv.atomic_add(out, (3, 0), total)

    x, out = np.full((1, 8), 2, np.float32), np.ones((4, 8), np.float32)
    run(kernel, x, out, block=32)
    expected = np.pad(x, ((0, 3), (0, 0)))
    expected[3, 0] = 16 + 24
    assert_array_equal(out, expected)


def test_overlapping_and_transposed_views_are_copied_as_in_numpy(rng):
    def kernel(x, out):
        tile = nv.shared((64, 64), nv.f32)
        tile[:] = nv.load_fragment(x[:64, :64])
        x[:64, :64] = nv.load_fragment(tile.T)
        nv.copy(tile[16:], tile[:48])
        nv.copy(tile, tile.T)
        nv.copy(out[0], tile)
        nv.copy(out[1, :64, :64], x[:64, :64].T)

    x, out = rng.standard_normal((64, 64), np.float32), np.zeros((2, 64, 64), np.float32)
    expected = [np.vstack([x[:16], x[:48]]).T, x.copy()]
    run(kernel, x, out, block=128)
    assert_array_equal(out, expected)


def test_sides_that_waste_threads_are_pointed_out():
    @nv.kernel
    def kernel(x):
        x[0] = nv.load_fragment(x[:136], scope="block").sum()

    with pytest.warns(nv.PerformanceWarning, match="17 elements for each thread, where 2 would do"):
        kernel.compile(np.zeros(136, np.float32), block=128)


def after_a_return(x):
    if nv.block_idx.x * 64 + nv.thread_idx.x >= len(x):
        return
    nv.fill(x[:32, :32], 1)


def under_a_role(x):
    role = 1 if nv.warp_idx >= 1 else 0
    if role == 1:
        x[:32, :32] = nv.fragment((32, 32), nv.f32, scope="block")


@pytest.mark.parametrize("kernel", [after_a_return, under_a_role])
def test_a_scope_that_may_be_parted_is_refused(kernel):
    with refused("only some of .* may get here", "x[:32, :32]"):
        run(kernel, np.zeros((32, 32), np.float32), block=64)


def test_a_warpgroups_matrix_is_not_stored_by_half_its_warps():
    def kernel(x):
        if nv.warp_idx >= 2:
            return
        nv.fragment((64, 8), nv.f32, 1).store(x)

    with refused("only some of the 128 threads", "store(x)"):
        run(kernel, np.zeros((64, 8), np.float32), block=128)


def test_a_role_from_a_shuffle_may_keep_a_last_warp_out():
    def kernel(x):
        if nv.shuffle(nv.thread_idx.x // 32, 0) < 4:
            ones = nv.fragment((64, 8), nv.f32, 1)
            (ones * ones.sum(axis=0)).store(x)

    x = np.zeros((64, 8), np.float32)
    run(kernel, x, block=160)
    assert (x == 64).all()


def test_warps_may_leave_whole(rng):
    def kernel(x):
        row = (nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x) // 32
        if row >= len(x):
            return
        f = nv.load_fragment(x[row, :64], scope="warp")
        x[row, :64] = f - f.max()

    x = small_integers(rng, (5, 64), np.float32)
    expected = x - x.max(1, keepdims=True)
    run(kernel, x, grid=2, block=128)
    assert_array_equal(x, expected)


def stored_by_one_thread(x, tile):
    sums = nv.load_fragment(tile, scope="warp").sum()
    if nv.thread_idx.x == 0:
        x[0, :16] = sums


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x, t: nv.copy(t, x[:8, :16]), "does not have the tile's 16 elements"),
        (lambda x, t: nv.copy(t, x[1:2, :16]), "does not have the tile's 16 elements"),
        (lambda x, t: x[:1, :16].store(nv.load_fragment(t, scope="warp")), "does not have"),
        (nv.func(stored_by_one_thread), "only some of the 32 threads"),
        (lambda x, t: nv.copy(x, x), "known at compile time"),
        (lambda x, t: nv.copy(t, x[0]), "same number of axes"),
        (lambda x, t: nv.fill(t, 1, scope="grid"), "Use one of"),
        (lambda x, t: nv.load_fragment(x, scope="warp"), "not known at compile time"),
        (lambda x, t: nv.load_fragment(x[0, :50_257], scope="block"), "for each thread"),
        (lambda x, t: x[nv.load_fragment(t, scope="warp"), 0], "Give integers"),
        (lambda x, t: x[nv.fragment(8, nv.i32, scope="warp")], "Give each slice a length"),
        (lambda x, t: nv.load_fragment(t, scope="warp", mask=1), "Give bools"),
    ],
)
def test_mistakes(mistake, words):
    def kernel(x):
        mistake(x, nv.shared((16, 16), nv.f32))

    with refused(words):
        run(kernel, np.zeros((16, 16), np.float32), block=32)
