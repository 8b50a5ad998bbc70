"""Run-time indices and slices select what NumPy's do."""

import copy
import itertools

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

ENDS = (-(2**63), -9, -6, -5, -1, 0, 1, 4, 5, 9, 2**63 - 1)


def in_space(x, space):
    if space == "global":
        return x
    own = nv.local(5, x.dtype) if space == "local" else nv.shared((128, 5), x.dtype)[nv.thread_rank]
    own[:] = x[:5]
    return own


@pytest.mark.parametrize("space", ["global", "shared", "local"])
def test_slices(space):
    def slices(x, start, stop):
        steps = 1, 2, -1, -3
        cuts = [(start, stop), (start, None), (None, stop), (-2, stop), (start, 3), (None, None)]
        return [x[a:b:step] for (a, b), step in zip(cuts * 2, steps * 2 + steps[::-1], strict=True)]

    def digest(part):
        total = 0
        for element in part:
            total = total * 10 + element
        return total * 10 + len(part)

    traced = nv.func(digest)

    def kernel(x, ends, out):
        i = nv.thread_idx.x
        parts = slices(in_space(x, space), ends[i, 0], ends[i, 1])
        for k, part in enumerate(parts):
            out[i, k] = traced(part)

    x, ends = np.arange(1, 6), np.array(list(itertools.product(ENDS, ENDS)))
    out = np.zeros((len(ends), 12), np.int64)
    run(kernel, x, ends, out, block=len(ends))
    assert out.tolist() == [[digest(part) for part in slices(x, *pair)] for pair in ends.tolist()]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.uint64])
def test_bounds_of_every_type(dtype):
    def lengths(x, a):
        return len(x[a:]), len(x[:a]), len(x[a::-1]), len(x[:a:-1]), len(x[a : a + 4])

    traced = nv.func(lengths)

    def kernel(x, ends, out):
        out[nv.thread_idx.x, :5] = traced(x, ends[nv.thread_idx.x])

    limits = np.iinfo(dtype)
    x, ends = np.zeros(200), np.array([limits.min, 2, 100, limits.max - 1, limits.max], dtype)
    out = np.zeros((5, 5), np.int64)
    run(kernel, x, ends, out, block=5)
    with np.errstate(over="ignore"):
        assert out.tolist() == [list(lengths(x, a)) for a in ends]


@pytest.mark.parametrize("space", ["global", "shared", "local"])
def test_negative_indices(space):
    def kernel(x, out):
        i, own = nv.thread_idx.x - 4, in_space(x, space)
        out[i, :4] = own[i], own.at(i).load(), own[::-1][i], own[1:][i]

    x, out = np.arange(5), np.zeros((8, 4), np.int64)
    run(kernel, x, out, block=8)
    for i in range(-4, 4):
        assert out[i].tolist() == [x[i], x[i], x[::-1][i], x[1:][i]]


def test_atomics_and_barriers_count_from_the_end():
    def kernel(x, i):
        barriers = nv.mbarriers(3)
        barriers[i].arrive()
        nv.atomic_add(x, (i, i - 1), 1 + barriers[2].test(0))

    x = np.zeros((2, 3), np.int32)
    run(kernel, x, -1)
    assert x.tolist() == [[0, 0, 0], [0, 2, 0]]


def agrees(function, *arguments):
    expected = copy.deepcopy(arguments)
    function(*expected)
    run(function, *arguments)
    for got, wanted in zip(arguments, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("a", [-9, -3, 0, 4, 7])
def test_a_short_slice_is_clamped_for_len_sum_and_loops(a):
    def kernel(x, out, a):
        part = x[0, a : a + 4]
        out[0], out[1], out[2] = len(part), sum(part), sum(v * v for v in part[1:])
        for i, v in enumerate(reversed(part)):
            out[3] += i * v
        out[4] = part[9] if len(part) > 9 else part[-1] if len(part) else -1
        out[5] = len(x[:, :100][0]) + part[::2].size + max(x[1, a : a - 1], default=100)

    agrees(kernel, np.arange(12).reshape(2, 6), np.zeros(6, np.int64), a)


@pytest.mark.parametrize("a", [0, 2, -8])
def test_overlapping_assignments(a):
    def kernel(x, a):
        x[1:5] = x[0:4]
        x[a : a + 4] += x[a + 1 : a + 5]
        x[a + 1 : a + 5] *= x[a : a + 4]
        x[:6] = x[5::-1][:6]
        x[-3:] -= 1

    agrees(kernel, np.arange(1, 10), a)


@pytest.mark.nvdsl_on("h100", "b200")
@pytest.mark.parametrize("start", [8, -8])
def test_a_vector_stays_wide_though_its_start_may_be_negative(start):
    @nv.kernel
    def kernel(x, out, start, flip):
        a = nv.assume_multiple(start, 4)
        part = x[a : a + 4] if flip else x[a:][:4]
        out[a : a + 4] = part.load() + 1

    x, out = np.arange(15, dtype=np.float32), np.zeros(15, np.float32)
    expected = out.copy()
    expected[start : start + 4] = x[start : start + 4] + 1
    kernel[1, 1](x, out, start, True)
    np.testing.assert_array_equal(out, expected)
    sass = kernel.compile(x, out, start, True, block=1).sass
    assert "LDG.E.128" in sass and "STG.E.128" in sass


def test_a_view_as_words_from_the_end():
    def kernel(x, out, i):
        out[0] = x[8 * i : 8 * i + 8].view(nv.u32)[1]

    x, out = np.arange(22, dtype=np.float16), np.zeros(1, np.uint32)
    run(kernel, x, out, -2)
    assert out[0] == x[-16:-8].view(np.uint32)[1]


def test_an_index_that_cannot_be_negative_costs_nothing():
    @nv.kernel
    def kernel(x, at, out):
        i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
        if i > 0 and i < len(x):
            out[i - 1] = x[at[i]] + x[len(x) - 1] + x[min(i + 1, len(x) - 1)]
        for j in range(i, len(x), nv.grid_dim.x * nv.block_dim.x):
            out[j] += 1

    x = nv.zeros(8, nv.f32)
    assert "arith.select" in kernel.compile(x, nv.zeros(8, nv.i32), x).mlir
    ptx = kernel.compile(x, nv.zeros(8, nv.u32), x).ptx
    assert "selp" not in ptx and "shr.s" not in ptx and "call" not in ptx


@pytest.mark.parametrize("start", [-3, -20, 2, 20])
def test_host_programs(start):
    @nv.kernel
    def add(x):
        for i in range(len(x)):
            x[i] += 10

    @nv.host
    def program(x, start):
        add[1, 1](x[start:])
        add[1, 1](x[start : start + 2][::-1])
        return len(x[:start]), x[start % 3 - 3]

    x = np.arange(6)
    expected = x.copy()
    expected[start:] += 10
    expected[start : start + 2] += 10
    assert program(x, start) == (len(expected[:start]), expected[start % 3 - 3])
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("k", [1, -2])
def test_a_host_program_keeps_a_slice_aligned_where_it_is(k):
    @nv.kernel
    def double(x):
        x[:4] *= 2

    @nv.host
    def program(x, k):
        double[1, 1](x[4 * k :])
        return x[4 * k]

    x = np.arange(11, dtype=np.float32)
    expected = x.copy()
    expected[4 * k :][:4] *= 2
    assert program(x, k) == expected[4 * k]
    np.testing.assert_array_equal(x, expected)
    assert ["LDG.E.128" in each.sass for each in program.compile(x, k).kernels] == [True, False]


@pytest.mark.parametrize("static", [False, True])
def test_fragments_are_clipped_at_every_edge(static):
    def kernel(x, out, loaded, origins, a):
        for k in nv.unroll(range(2)) if static else range(len(origins)):
            origin = ORIGINS[k] if static else (origins[k, 0], origins[k, 1])
            part = nv.load_fragment(x[1:, a : a + 16][:-1], origin, (16, 8), scope="warp")
            part.store(loaded[k])
            (part + 1000).store(out[k].T[a : a + 16].T[1:-1], origin)

    x = np.arange(1, 1 + 22 * 14, dtype=np.float32).reshape(22, 14)
    out = np.zeros((len(ORIGINS), *x.shape), np.float32)
    loaded = np.zeros((len(ORIGINS), 16, 8), np.float32)
    run(kernel, x, out, loaded, np.array(ORIGINS), 3, block=32)
    for k, origin in enumerate(ORIGINS[:2] if static else ORIGINS):
        row, column = np.clip(origin, -40, 40) + 64
        window = np.s_[row : row + 16, column : column + 8]
        np.testing.assert_array_equal(loaded[k], np.pad(x[1:-1, 3:], 64)[window])
        canvas, expected = np.zeros((20 + 128, 11 + 128)), np.zeros(x.shape)
        canvas[window] = loaded[k] + 1000
        expected[1:-1, 3:] = canvas[64:-64, 64:-64]
        np.testing.assert_array_equal(out[k], expected)


ORIGINS = (
    *((-4, -3), (9, -1), (-15, 6), (2, 2), (0, -8), (-16, 0), (20, 0)),
    *((2**63 - 2, 0), (0, 2**63 - 2), (-(2**63), 0), (0, -(2**63))),
)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_tensor_is_not_copied(duplicate):
    def kernel(x):
        duplicate(x)[0] = 1

    with refused("no memory to copy it to", "duplicate(x)"):
        run(kernel, np.zeros(2))


def test_a_fragment_is_not_assigned_to_an_element():
    def kernel(x):
        x[0, 0] = nv.fragment((16, 8), nv.f32, scope="warp")

    with refused("Store it in a slice", "x[0, 0]"):
        run(kernel, np.zeros((16, 8), np.float32), block=32)


def test_the_remedy_for_a_vector_of_indices():
    def by_vector(x, out):
        out[:2] = x[nv.vector([-1, 3])]

    def remedy(x, out):
        out[:2] = nv.vector([x[i] for i in nv.vector([-1, 3])])

    x, out = np.arange(16.0), np.zeros(2)
    with refused("for i in indices", "x[nv.vector"):
        run(by_vector, x, out)
    run(remedy, x, out)
    np.testing.assert_array_equal(out, [15, 3])


def test_reread_indices_keep_their_values_and_are_not_hoisted():
    @nv.kernel
    def count(out, rereads: nv.Const[bool]):
        for i in nv.unroll(range(len(out)), 1):
            if rereads:
                nv.reread_indices()
            out[i, nv.thread_rank] = nv.u32(nv.lane_idx * 4 ^ 21) + nv.u32(nv.warp_idx * 1000)
        out[0, nv.thread_rank] += nv.u32(nv.lane_idx)

    rank = np.arange(96)
    want = np.tile((rank % 32 * 4 ^ 21) + rank // 32 * 1000, (3, 1))
    want[0] += rank % 32
    for rereads in False, True:
        out = np.zeros((3, 96), np.uint32)
        count[1, (48, 2)](out, rereads)
        assert (out == want).all()
        loop = count.compile(out, rereads, block=(48, 2)).ptx.partition('"nounroll"')[2]
        assert ("xor.b32" in loop) == rereads


@pytest.mark.parametrize(("threads", "shuffles"), [(64, 2), (40, 1)])
def test_a_role_of_whole_warps_rereads_its_warp_index_by_a_shuffle(threads, shuffles):
    @nv.kernel
    def roles(out):
        out[nv.thread_rank] = nv.warp_idx
        if nv.thread_idx.x < threads:
            nv.reread_indices()
            out[nv.thread_rank] += 10 * (nv.grid_dim.x + nv.block_idx.x + nv.warp_idx)

    out, rank = np.zeros(96, np.int64), np.arange(96)
    roles[1, 96](out)
    assert (out == rank // 32 + (rank < threads) * (10 + rank // 32 * 10)).all()
    assert roles.compile(out, block=96).ptx.count("shfl") == shuffles
