import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run


@nv.func
def fetched(source, corner):
    tile, loaded = nv.shared(source.tile), nv.mbarrier()
    if nv.thread_idx.x == 0:
        loaded.arrive(expect_bytes=source.tile.nbytes)
        source.load(tile, corner, loaded)
    loaded.wait(0)
    return tile


@nv.kernel
def load_box(source: nv.TensorMap, corner, out):
    tile = fetched(source, corner)
    for flat in range(nv.thread_idx.x, out.size, 32):
        index, rest = (), flat
        for side in source.box[::-1]:
            index, rest = (rest % side, *index), rest // side
        out[index] = tile[index]


@nv.kernel
def copy_box(source: nv.TensorMap, destination: nv.TensorMap, corner, reduce=None):
    tile = fetched(source, (0,) * len(corner))
    if nv.thread_idx.x == 0:
        destination.store(tile, corner, reduce=reduce)
        nv.wait_stores()


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "corner", "swizzle"),
    [
        (nv.f32, (100,), (64,), (60,), None),
        (nv.f16, (20, 200), (16, 128), (10, 104), 128),
        (nv.f8e4m3, (3, 9, 80), (2, 8, 64), (2, 3, 32), 64),
        (nv.i64, (2, 3, 5, 6), (2, 2, 4, 8), (0, 2, 2, 0), 32),
        (nv.bf16, (2, 2, 3, 3, 16), (1, 2, 2, 2, 16), (1, 1, 0, 2, 8), 16),
        (nv.f32, (300, 4), (256, 4), (100, 0), None),
    ],
    ids=str,
)
def test_tma_loads_and_fills_with_zeros(rng, dtype, shape, box, corner, swizzle):
    x, out = rng.integers(1, 15, shape).astype(dtype), np.ones(box, dtype)
    load_box[1, 32](nv.TensorMap(x, box=box, swizzle=swizzle), corner, out)
    padded = np.pad(x.astype(np.float64), [(0, side) for side in box])
    expected = padded[tuple(slice(c, c + side) for c, side in zip(corner, box, strict=True))]
    np.testing.assert_array_equal(out.astype(np.float64), expected)


def test_a_map_reads_its_view_and_the_next_call_the_next_array(rng):
    out = np.zeros((8, 32), np.float32)
    for _ in range(2):
        view = rng.standard_normal((20, 64), np.float32)[3:, 8:]
        load_box[1, 32](nv.TensorMap(view, box=(8, 32)), (0, 0), out)
        np.testing.assert_array_equal(out, view[:8, :32])


@pytest.mark.parametrize(
    ("reduce", "combine"),
    [(None, lambda old, new: new), ("add", np.add), ("min", np.minimum), ("xor", np.bitwise_xor)],
)
def test_tma_stores_and_reduces(rng, reduce, combine):
    x, y = rng.integers(-99, 99, (2, 8, 64), np.int32)
    expected = y.copy()
    expected[4:, 32:] = combine(y[4:, 32:], x[:4, :32])
    copy_box[1, 32](nv.TensorMap(x, box=(8, 64)), nv.TensorMap(y, box=(8, 64)), (4, 32), reduce)
    np.testing.assert_array_equal(y, expected)


def test_a_store_that_would_run_past_its_columns_is_refused():
    x, y = np.ones((4, 16), np.float32), np.zeros((4, 16), np.float32)
    maps = [nv.TensorMap(array, box=(4, 16), swizzle=None) for array in (x, y[:, :10])]
    with refused("a row of destination is 40 bytes", error=nv.ArgumentError):
        copy_box[1, 32](*maps, (0, 0))
    assert not y.any()


@pytest.mark.parametrize(
    ("shape", "box", "message"),
    [
        ((8, 100), (8, 64), "200 bytes, and TMA needs a multiple of 16"),
        ((512, 64), (257, 64), "1 to 256"),
        ((8, 64), (8, 40), "80 bytes"),
        ((8, 64), (64,), "has 1 axes, but the array has 2"),
    ],
)
def test_a_map_that_tma_cannot_take_is_refused(shape, box, message):
    with pytest.raises(nv.ArgumentError, match=message):
        nv.TensorMap(np.zeros(shape, np.float16), box=box)


@pytest.mark.nvdsl_sim
def test_a_load_at_column_3_is_diagnosed():
    source = nv.TensorMap(np.zeros((8, 128), np.float16), box=(8, 64))
    with refused("16", "source.load", nv.KernelError) as caught:
        load_box[1, 32](source, (0, 3), np.zeros((8, 64), np.float16))
    assert caught.value.kind == "misaligned"

    def constant(source):
        fetched(source, (0, 3))

    with refused("fall on 16 bytes", "source.load"):
        nv.kernel(constant).compile(source)


@pytest.mark.parametrize("rows", [8, 512])
def test_a_swizzled_tile_after_a_barrier_starts_on_1024_bytes(rows):
    def address(out):
        nv.mbarrier().arrive()
        tile = nv.shared((rows, 64), nv.f16, swizzle=128)
        out[0] = nv.ptx("mov.u32 $0, $1;", tile, returns=nv.u32)

    out = np.ones(1, np.uint32)
    run(address, out)
    assert out[0] % 1024 == 0


def test_multicast_reaches_every_block(rng):
    @nv.kernel
    def spread(source: nv.TensorMap, out):
        tile, loaded = nv.shared(source.tile), nv.mbarrier()
        if nv.thread_idx.x == 0:
            loaded.arrive(expect_bytes=source.tile.nbytes)
            if nv.cluster_rank == 0:
                source.load(tile, 0, loaded, multicast=0b11)
        loaded.wait(0)
        out[nv.block_idx.x, nv.thread_idx.x] = tile[nv.thread_idx.x]
        nv.sync_cluster()

    x, out = rng.standard_normal(32, np.float32), np.zeros((4, 32), np.float32)
    spread.configure(grid=4, block=32, cluster=2)(nv.TensorMap(x, box=32, swizzle=None), out)
    np.testing.assert_array_equal(out, np.tile(x, (4, 1)))


def test_distributed_shared_memory_and_remote_barriers(rng):
    def rotate(x, out, counts):
        inbox, count, arrived = nv.shared(32, x.dtype), nv.shared(1, nv.i32), nv.mbarrier(32)
        count[0] = 0
        nv.sync_cluster()
        i, neighbour = nv.thread_idx.x, (nv.cluster_rank + 1) % nv.cluster_dim.x
        nv.remote(inbox, neighbour)[i] = x[nv.block_idx.x, i]
        nv.atomic_add(nv.remote(count, 0), 0, 1, scope="cluster")
        arrived.arrive(block=neighbour)
        arrived.wait(0, scope="cluster")
        out[nv.block_idx.x, i] = inbox[i]
        nv.sync_cluster()
        counts[nv.cluster_idx.x, nv.block_idx_in_cluster.x] = count[0]

    x, out = rng.standard_normal((8, 32), np.float32), np.zeros((8, 32), np.float32)
    counts = np.zeros((2, 4), np.int32)
    run(rotate, x, out, counts, grid=8, block=32, cluster=4)
    np.testing.assert_array_equal(out.reshape(2, 4, 32), np.roll(x.reshape(2, 4, 32), 1, axis=1))
    np.testing.assert_array_equal(counts, [[128, 0, 0, 0]] * 2)


def pass_round(x, out, width: nv.Const[int], waits: nv.Const[bool] = True):
    """Each thread sends `width` elements to the next block of the cluster."""
    i, inbox, arrived = nv.thread_idx.x, nv.shared((32, width), x.dtype), nv.mbarrier()
    if i == 0:
        arrived.arrive(expect_bytes=inbox.nbytes)
    row = x[nv.block_idx.x, i, :width].load()
    nv.store_async(inbox[i], row, arrived, block=(nv.cluster_rank + 1) % 4)
    if waits:
        arrived.wait(0, scope="cluster")
    out[nv.block_idx.x, i, :width] = inbox[31 - i]
    nv.sync_cluster()


@pytest.mark.parametrize(("dtype", "width"), [(nv.f32, 1), (nv.bf16, 4), (nv.i64, 4)], ids=str)
def test_st_async_completes_on_the_other_blocks_barrier(rng, dtype, width):
    x = rng.integers(-99, 99, (4, 32, width)).astype(dtype)
    run(pass_round, x, out := np.zeros_like(x), width, grid=4, block=32, cluster=4)
    np.testing.assert_array_equal(out, np.roll(x, 1, axis=0)[:, ::-1])


@pytest.mark.nvdsl_sim
def test_st_async_that_is_not_waited_for_races():
    x = np.zeros((4, 32, 1), np.float32)
    with refused("race.*inbox", error=nv.KernelError):
        run(pass_round, x, x.copy(), 1, False, grid=4, block=32, cluster=4)


@pytest.mark.parametrize(("cluster", "message"), [(1, "needs a cluster"), (4, "4, 8 or 16")])
def test_st_async_refuses_what_the_hardware_cannot_do(cluster, message):
    x = np.zeros((4, 32, 1), np.float16)
    with refused(message, "nv.store_async"):
        run(pass_round, x, x.copy(), 1, grid=4, block=32, cluster=cluster)


@nv.kernel
def split_registers(out, producer: nv.Const[int], consumer: nv.Const[int]):
    if nv.warpgroup_idx == 0:
        nv.set_registers(producer)
    else:
        nv.set_registers(consumer)
    out[nv.thread_idx.x] = nv.warpgroup_idx


def test_a_register_split_runs_or_is_refused():
    out = np.zeros(384, np.int64)
    run(split_registers, out, 40, 232, block=384)
    np.testing.assert_array_equal(out, np.arange(384) // 128)
    with refused(r"56 \+ 232 \+ 232 = 520 .* 504", "set_registers"):
        run(split_registers, out, 56, 232, block=384)


def test_spills_are_a_warning_at_the_kernel():
    @nv.kernel(max_registers=24)
    def hungry(x):
        held = [x[i] for i in nv.unroll(range(64))]
        nv.sync_threads()
        for i, value in enumerate(held):
            x[63 - i] = value

    with pytest.warns(nv.PerformanceWarning, match="registers spill") as caught:
        hungry.compile(np.zeros(64, np.float32), block=1)
    assert caught[0].filename == __file__


def test_a_print_is_named_as_what_serialises_wgmma():
    @nv.kernel
    def noisy(out):
        tile, acc = nv.shared((64, 64), nv.f16, swizzle=128), nv.accumulator((64, 64))
        for step in range(len(out)):
            acc += tile @ tile
            print(step)
        acc.wait().store(out)

    with pytest.warns(nv.PerformanceWarning, match="serialized due to .* a print or an assert$"):
        noisy.compile(np.zeros((64, 64), np.float32), block=128, arch="sm_90a")
