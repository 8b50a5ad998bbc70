"""The grid barrier and programmatic dependent launch, on whichever device there is."""

import numpy as np
import pytest

import nvdsl as nv


@nv.kernel
def rotate(x, rounds):
    """In each round every thread takes what one in the next block has just written."""
    block = (nv.block_idx.z * nv.grid_dim.y + nv.block_idx.y) * nv.grid_dim.x + nv.block_idx.x
    threads = nv.block_dim.x * nv.block_dim.y
    i = block * threads + nv.thread_rank
    for _ in range(rounds):
        taken = x[(i + threads + 1) % x.shape[0]]
        nv.sync_grid()
        x[i] = taken + i
        nv.sync_grid()


def rotated(x, threads, rounds):
    for _ in range(rounds):
        x = np.roll(x, -threads - 1) + np.arange(len(x))
    return x


@nv.kernel
def step(x, weights, out):
    i = nv.block_idx.x * 32 + nv.thread_idx.x
    weight = weights[i]
    nv.grid_dependency_wait()
    nv.launch_dependents()
    out[i] = x[x.shape[0] - 1 - i] + weight


@nv.host
def two_steps(x, weights, out):
    step[2, 32](x, weights, out)
    step[2, 32](out, weights, x)


@pytest.mark.parametrize(
    ("grid", "block", "cluster"),
    [(1, 32, None), ((3, 2, 2), (20, 2), None), (4, 64, 2), (40, 1024, None)],
)
def test_a_grid_barrier_orders_all_blocks(grid, block, cluster):
    threads = int(np.prod(block))
    x = np.arange(np.prod(grid) * threads)
    expected = rotated(x, threads, 3)
    rotate.configure(grid=grid, block=block, cluster=cluster)(x, 3)
    np.testing.assert_array_equal(x, expected)


def test_repeated_launches_on_two_streams():
    start, streams = np.arange(3 * 32), [nv.Stream(), nv.Stream()]
    arrays = [nv.to_device(start), nv.to_device(start)]
    for _ in range(3):
        for x, stream in zip(arrays, streams, strict=True):
            rotate.configure(grid=3, block=32, stream=stream)(x, 1)
    for x in arrays:
        np.testing.assert_array_equal(x.numpy(), rotated(start, 32, 3))


def test_the_largest_grid_runs_and_one_more_block_is_refused():
    @nv.kernel
    def count(arrived, seen):
        if nv.thread_idx.x == 0:
            nv.atomic_add(arrived, 0, 1)
        nv.sync_grid()
        seen[nv.block_idx.x] = arrived[0]

    arrived, seen = np.zeros(1, np.int32), np.zeros(10_000, np.int32)
    shape = {"block": 32, "shared_bytes": 60_000}
    most = count.max_resident_blocks(arrived, seen, **shape)
    info = nv.device_info()
    assert most == info.sm_count * (info.shared_bytes_per_sm // 61_024)
    count.configure(grid=most, **shape)(arrived, seen)
    assert (seen[:most] == most).all()
    with pytest.raises(nv.ArgumentError, match=f"{most + 1} blocks.*holds {most} of them"):
        count.configure(grid=most + 1, **shape)(arrived, seen)


def test_registers_limit_the_largest_grid():
    @nv.kernel
    def hungry(x):
        row = x[nv.thread_idx.x, :96].load()
        nv.sync_grid()
        x[nv.thread_idx.x, :96] = row[::-1]

    x, info = np.zeros((128, 96), np.float32), nv.device_info()
    registers = hungry.compile(
        x, arch="sm_{}{}".format(*info.compute_capability)
    ).resources.registers
    assert 96 < registers <= 128
    assert hungry.max_resident_blocks(x, block=128) == info.sm_count * 4


def test_misuse_is_refused():
    @nv.kernel
    def in_one_warp():
        if nv.thread_idx.x < 32:
            nv.sync_grid()

    @nv.host
    def asks(x):
        rotate[rotate.max_resident_blocks(x, 1, block=32), 32](x, 1)

    with pytest.raises(nv.CompileError, match="only some may get here"):
        in_one_warp.compile()
    with pytest.raises(nv.CompileError, match="pass the number as an argument"):
        asks(np.arange(32))


def test_a_chain_of_dependent_launches():
    x, weights, out = np.arange(64), np.arange(64) ** 2, np.zeros(64, int)
    expected = (x[::-1] + weights)[::-1] + weights
    two_steps(x, weights, out)
    np.testing.assert_array_equal(x, expected)


def test_no_load_is_moved_above_the_wait_and_older_gpus_have_none():
    x = [np.arange(64, dtype=np.int32) for _ in range(3)]
    before, after = step.compile(*x).ptx.split("griddepcontrol.wait")
    assert before.count("ld.global") == after.count("ld.global") == 1
    assert "ld.global.nc" not in before + after
    assert "griddepcontrol" not in step.compile(*x, arch="sm_80").ptx


def test_a_kernel_that_may_skip_its_wait_still_ends_after_the_previous_one():
    @nv.kernel
    def sometimes(x, n):
        if nv.block_idx.x >= n:
            return
        nv.grid_dependency_wait()
        x[nv.block_idx.x] = 1

    ptx = sometimes.compile(np.arange(4), 2).ptx
    assert "griddepcontrol.wait" in ptx[ptx.index("st.global") :]
