"""Tensor memory, its products, pairs of blocks, and the ring of accumulators."""

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers

pytestmark = pytest.mark.nvdsl_on("b200")
sweep = pytest.mark.sweep
X = np.zeros((128, 64), np.float32)


@nv.func
def in_shared(source, shape, k_major):
    """A matrix of (M or N, K), stored either way."""
    stored = shape if k_major else shape[::-1]
    tile = nv.shared(stored, source.dtype, swizzle=min(stored[1] * source.dtype.itemsize, 128))
    tile = tile if k_major else tile.T
    for i in range(nv.thread_idx.x, shape[0] * shape[1], nv.block_dim.x):
        tile[i // shape[1], i % shape[1]] = source[i // shape[1], i % shape[1]]
    nv.fence_async_proxy()
    return tile


@nv.kernel
def one_product(a, b, out, shape: nv.Const[tuple], majors: nv.Const[tuple], layout: nv.Const):
    m, n, k = shape
    acc, done = nv.tensor_memory((m, n), out.dtype), nv.mbarrier()
    if majors[0] is None:
        left = nv.tensor_memory((m, k), a.dtype)
        left.store(nv.load_fragment(a, (0, 0), (m, k)))
    else:
        left = in_shared(a, (m, k), majors[0])
    right = in_shared(b, (n, k), majors[1])
    nv.sync_threads()
    if nv.warp_idx == 1:
        acc[...] = left @ right.T
        acc += left @ right.T
        done.arrive_after_products()
    done.wait(0)
    for first in nv.unroll(range(0, n, 128)):
        acc[:, first : first + 128].load(layout).store(out, (0, first))


@pytest.mark.parametrize(
    ("types", "shape", "majors", "layout"),
    [
        ((nv.bf16, nv.bf16), (128, 24, 32), (False, True), None),
        ((nv.f16, nv.f16), (64, 32, 32), (None, False), None),
        *(
            pytest.param(*case, marks=sweep)
            for case in [
                ((nv.f16, nv.f16), (128, 256, 128), (True, False), "16x256b"),
                ((nv.f16, nv.f16), (64, 8, 16), (False, True), "16x128b"),
                ((nv.bf16, nv.bf16), (128, 64, 64), (None, False), "16x128b"),
                ((nv.f32, nv.f32), (128, 16, 32), (True, True), None),
                ((nv.f32, nv.f32), (128, 16, 16), (None, True), None),
                ((nv.f8e4m3, nv.f8e5m2), (128, 32, 64), (True, True), None),
                ((nv.f8e5m2, nv.f8e4m3), (128, 256, 64), (False, False), None),
                ((nv.f8e4m3, nv.f8e4m3), (64, 32, 64), (None, False), None),
                ((nv.i8, nv.u8), (128, 48, 64), (True, True), None),
                ((nv.u8, nv.i8), (64, 64, 32), (False, False), None),
            ]
        ),
    ],
    ids=str,
)
def test_a_product_is_numpys(rng, types, shape, majors, layout):
    m, n, k = shape
    a, b = small_integers(rng, (m, k), types[0]), small_integers(rng, (n, k), types[1])
    out = np.zeros((m, n), np.float32 if types[0].is_float else np.int32)
    run(one_product, a, b, out, shape, majors, layout, block=128)
    np.testing.assert_array_equal(out, 2 * a.astype(np.float64) @ b.astype(np.float64).T)


def test_views_share_columns_as_numpys_do(rng):
    def views(x, out, stage: nv.i32):
        before, t = (
            nv.tensor_memory((128, 5), nv.u32),
            nv.tensor_memory((128, 32), nv.u32, stages=3),
        )
        if nv.warpgroup_idx == 0:
            before.store(1, wait=False)
            for each in t:
                each.store(7)
            halves = t[stage].view(nv.u16)
            for n in range(16, 48, 16):
                halves[:, n : n + 16] = nv.load_fragment(x, (0, n), (128, 16))
        nv.sync_threads()
        if nv.warpgroup_idx == 1:
            for i in range(3):
                t[i].load("16x256b").store(out[i], (0, 0))
            t[-1, :, :5] = before.load() + t[stage, :, 8:13].load()
            t[2].load().store(out[2], (0, 0))

    x, out = rng.integers(0, 2**16, (128, 64), np.uint16), np.zeros((3, 128, 32), np.uint32)
    run(views, x, out, 1, block=256)
    expected = np.full_like(out, 7)
    expected[1].view(np.uint16)[:, 16:48] = x[:, 16:48]
    expected[2, :, :5] = 1 + expected[1, :, 8:13]
    np.testing.assert_array_equal(out, expected)


def test_a_block_that_returns_early_frees_its_memory():
    def leaves(out):
        t = nv.tensor_memory((128, 8))
        if nv.block_idx.x == 1 or nv.warpgroup_idx == 0:
            return
        t.store(3)
        t.load().store(out[nv.block_idx.x], (0, 0))

    out = np.zeros((3, 128, 8), np.float32)
    run(leaves, out, grid=3, block=256)
    assert [np.unique(each).tolist() for each in out] == [[3], [0], [3]]


@nv.kernel
def rings(a: nv.TensorMap, b: nv.TensorMap, out, pair: nv.Const[bool], multicast: nv.Const[bool]):
    """A sum of three K tiles for each of three tiles of N, through rings of two."""
    of_b = nv.Tile((16 if pair else 32, 16), nv.f16, 32)
    ring = nv.pipeline(2, a.tile, of_b, consumer_warps=1, pair=pair, multicast=multicast)
    accs = nv.accumulator_pipeline(2, (128, 32), consumers=2, pair=pair)
    m, half = nv.block_idx.x * 128, nv.cluster_rank % 2 * 16 * pair
    if nv.warp_idx == 0 and nv.elect_one():
        for step in range(9):
            with ring.produce() as (tile_a, tile_b, full):
                a.load(tile_a, (m, step % 3 * 16), full)
                # With multicast, two blocks that need the same rows of B load half each.
                own = nv.cluster_rank // (1 + pair) * b.box[0] if multicast else 0
                mask = (0b101 << nv.cluster_rank % 2 if pair else 0b11) if multicast else None
                at = step // 3 * 32 + half + own, step % 3 * 16
                b.load(tile_b[own : own + b.box[0]], at, full, multicast=mask)
        ring.drain()
    elif nv.warp_idx == 1 and (not pair or nv.cluster_rank % 2 == 0):
        for _ in range(3):
            with accs.produce() as acc:
                for step in range(3):
                    with ring.consume() as (tile_a, tile_b):
                        acc.add(tile_a @ tile_b.T, overwrite=step == 0)
    elif nv.warpgroup_idx > 0:
        column = (nv.warpgroup_idx - 1) * 16
        for n in range(0, 96, 32):
            with accs.consume() as acc:
                acc[:, column : column + 16].load().store(out, (m, n + column))


@pytest.mark.parametrize(
    ("cluster", "pair", "multicast"),
    [
        (4, True, False),
        pytest.param(1, False, False, marks=sweep),
        pytest.param(2, False, True, marks=sweep),
        pytest.param(2, True, False, marks=sweep),
        pytest.param(4, True, True, marks=sweep),
    ],
)
def test_products_release_their_slots(rng, cluster, pair, multicast):
    a, b = small_integers(rng, (512, 48), nv.f16), small_integers(rng, (96, 48), nv.f16)
    maps = nv.TensorMap(a, (128, 16), 32), nv.TensorMap(b, (32 >> pair >> multicast, 16), 32)
    out = np.zeros((512, 96), np.float32)
    rings.configure(grid=4, block=384, cluster=cluster)(*maps, out, pair, multicast)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.T.astype(np.float32))


@pytest.mark.parametrize(
    "arch", ["sm_103a", *(pytest.param(a, marks=sweep) for a in ("sm_100f", "sm_110a", "sm_110f"))]
)
def test_the_other_chips_compile(arch):
    a = np.zeros((128, 16), np.float16)
    maps = nv.TensorMap(a, (128, 16), 32), nv.TensorMap(a, (16, 16), 32)
    compiled = rings.compile(*maps, X, True, False, block=384, cluster=2, arch=arch)
    assert "UTCHMMA.2CTA" in compiled.sass


def tiles(dtype=nv.f16):
    return nv.shared((128, 128), dtype, swizzle=128), nv.shared((128, 128), dtype, swizzle=128).T


def in_a_loop(x):
    for _ in range(x.shape[0]):
        nv.tensor_memory((128, 32))


def too_many_columns(x):
    first = nv.tensor_memory((128, 256), stages=2)
    second = nv.tensor_memory((128, 32))
    return first, second


def mixed_groups(x):
    nv.tensor_memory((128, 32), pair=True)
    nv.tensor_memory((128, 32))


def by_a_warpgroup(x):
    acc, (a, b) = nv.tensor_memory((128, 128)), tiles()
    for _ in range(x.shape[0]):
        if x[0, 0] > 0 and nv.elect_one():
            acc += a @ b


def by_half_a_warp(x):
    acc, (a, b) = nv.tensor_memory((128, 128)), tiles()
    if nv.thread_idx.x < 16:
        acc += a @ b


def by_both_blocks(x):
    acc, (a, b) = nv.tensor_memory((128, 256), pair=True), tiles()
    if nv.thread_idx.x == 0:
        acc += a @ b


def with_all_of_b(x):
    acc, (a, b) = nv.tensor_memory((128, 128), pair=True), tiles()
    if nv.thread_idx.x == 0 and nv.cluster_rank == 0:
        acc += a @ b


def from_registers(x):
    acc, (_, b) = nv.tensor_memory((128, 128)), tiles()
    acc += nv.fragment((128, 128), nv.f16) @ b


def into_registers(x):
    acc, (_, b) = nv.accumulator((128, 128)), tiles()
    acc += nv.tensor_memory((128, 128), nv.f16) @ b


def of_bytes(x):
    acc, (a, b) = nv.tensor_memory((128, 128), nv.i32), tiles(nv.i8)
    if nv.thread_idx.x == 0:
        acc += a @ b


def loaded_by_a_warp(x):
    t = nv.tensor_memory((128, 32))
    if nv.warp_idx == 0:
        t.load()


def for_warpgroups(x):
    acc, (_, b) = nv.tensor_memory((128, 128)), tiles()
    ring = nv.pipeline(2, nv.Tile((128, 128), nv.f16, 128))
    if nv.warp_idx == 0:
        with ring.consume() as (a,):
            acc += a @ b


def released_above(x):
    acc, (_, b) = nv.tensor_memory((128, 128)), tiles()
    ring = nv.pipeline(2, nv.Tile((128, 128), nv.f16, 128), consumer_warps=1)
    if nv.warp_idx == 0:
        slot = ring.acquire()
        slot.release()
        acc += slot.tiles[0] @ b


def waits_at_the_leader(x):
    nv.mbarrier().leader.wait(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (in_a_loop, "Make it before the loop"),
        (too_many_columns, r"544 columns of tensor memory \(`first` 512, `second` 32\)"),
        (mixed_groups, "one cta_group"),
        (by_a_warpgroup, "4 warps may get here"),
        (by_half_a_warp, "part of a warp"),
        (by_both_blocks, "the other block may get here"),
        (with_all_of_b, "half of B's columns"),
        (from_registers, "reads no registers"),
        (into_registers, "cannot read 128x128 f16 in tensor memory"),
        (loaded_by_a_warp, "takes all of its 128 threads"),
        (for_warpgroups, "consumer_warps=1"),
        (released_above, "below the product"),
        (waits_at_the_leader, "takes only arrive"),
        (lambda x: nv.tensor_memory((96, 32)), "64 or 128 rows"),
        (lambda x: nv.tensor_memory((128, 32), nv.f64), "cannot hold f64"),
        (lambda x: nv.tensor_memory((128, 32))[:64], "of nothing else"),
        (lambda x: nv.tensor_memory((128, 32), nv.f16)[:, 1:3], "multiples of 2"),
        (lambda x: nv.tensor_memory((128, 32))[:, : x.shape[0]], "known only at run time"),
        (lambda x: nv.tensor_memory((64, 32)).load("32x32b"), "128 rows or more"),
        (lambda x: nv.tensor_memory((128, 32), stages=2).load(), "Choose one"),
        (lambda x: nv.tensor_memory((128, 32)) * 2, r"\.load\(\)"),
        (lambda x: nv.tensor_memory((128, 32)).wait(), "arrive_after_products"),
        (lambda x: nv.mbarrier().arrive_after_products(), "the kernel has none"),
    ],
)
def test_misuse_is_refused_with_a_remedy(function, message):
    with refused(message):
        nv.kernel(function).compile(X, cluster=2)


@nv.kernel
def squares(out, slip: nv.Const[str]):
    tile, done = nv.shared((128, 32), nv.f16, swizzle=64), nv.mbarrier()
    total = nv.tensor_memory((128, 128))
    nv.fill(tile, 1)
    total[...] = 1
    nv.fence_async_proxy()
    nv.sync_threads()
    right = tile.T
    if nv.warp_idx == 3:
        if slip == "renames":
            _ = tile @ right
        elif slip == "overlaps":
            total[...] = total.view(nv.f16)[:, :32] @ right
        else:
            total.add(tile @ right, overwrite=nv.warp_idx == out.shape[0])
        done.arrive_after_products()
    done.wait(0)
    total[:, :32].load().store(out)


def test_a_product_is_added_once_and_apart_from_its_operand():
    out = np.zeros((128, 32), np.float32)
    squares[1, 128](out, "")
    assert (out == 33).all()
    with refused("never added"):
        squares[1, 128](out, "renames")
    with pytest.raises(nv.KernelError, match="while it writes D there"):
        squares[1, 128](out, "overlaps")


def test_a_pair_needs_a_cluster():
    with refused("cluster=2"):
        nv.kernel(mixed_groups).compile(X)


def test_a_slice_past_the_end_is_an_error():
    def overruns(out, n: nv.i32):
        t = nv.tensor_memory((128, 32), stages=2)
        t[0, :, n : n + 16] = 1

    with pytest.raises(nv.KernelError, match="16 of 32 columns from 24"):
        run(overruns, X.copy(), 24, block=128)


@pytest.mark.parametrize(
    ("function", "arch", "needed"),
    [
        (in_a_loop, "sm_90a", "tensor memory needs sm_100a, sm_103a or sm_110a"),
        (in_a_loop, "sm_121a", "tensor memory needs sm_100a"),
        (in_a_loop, "sm_100", "tensor memory needs sm_100a"),
        (waits_at_the_leader, "sm_120a", "leader needs sm_100a"),
        (of_bytes, "sm_103a", "i8 by i8 needs sm_100a or sm_110a"),
        (of_bytes, "sm_100f", "i8 by i8 needs sm_100a or sm_110a"),
    ],
)
def test_a_missing_feature_names_itself_and_the_target(function, arch, needed):
    with refused(f"{needed}.* the target is {arch}"):
        nv.kernel(function).compile(X, cluster=2, arch=arch)
