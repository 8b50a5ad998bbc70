"""The simulator reports what would raise in Python, and a launch still happens exactly once."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.runtime.devices import default_device
from nvdsl.specialisation import checked_builds
from tests.language.support import refused, run

pytestmark = pytest.mark.nvdsl_sim


def column(x, i):
    x[0, 0] = x[0, i]


def unused_row(x, i):
    x[i]


def of_a_slice(x, i):
    x[:, 1:][0, i - 1] = 1


def of_a_clamped_slice(x, i):
    x[0, i - 2 : i + 2][2] = 1


def from_the_end(x, i):
    x[1, -1 - i] = 1


def unsigned(x, i):
    x[1, nv.u64(3 - i)] = 1


def atomic(x, i):
    nv.atomic_add(x, (0, i), 1)


def shared(x, i):
    nv.shared((4, 4), nv.i32)[1, i] = 1


def local(x, i):
    nv.local((4, 4), nv.i32)[1, i] = 1


def barrier(x, i):
    nv.mbarriers(4)[i].arrive()


def vector(x, i):
    x[0, i - 3 : i + 1] += 1


def unpacked(x, i):
    _, _ = x[0, i - 1 : i + 1]


def copied(x, i):
    nv.copy_async(nv.shared(8, nv.i32), x[0, :8], count=i + 1), nv.commit_copies(), nv.wait_copies()


def from_memory(x, i):
    x[0, 0] = x[1, x[2, 0] + i]


def fragment(x, i):
    nv.fragment((16, 8), nv.i32, scope="warp").store(nv.shared((32, 11), nv.i32), (1, i))


def fragment_before(x, i):
    nv.fragment((16, 8), nv.i32, scope="warp").store(nv.shared((32, 16), nv.i32), (1, 3 - i))


@pytest.mark.parametrize(
    "function",
    [
        *(column, unused_row, of_a_slice, of_a_clamped_slice, from_the_end, unsigned, atomic),
        *(shared, local, barrier, vector, unpacked, copied, from_memory, fragment, fragment_before),
    ],
)
def test_the_last_index_passes_and_the_next_is_reported(function):
    kernel, x = nv.kernel(function), np.zeros((4, 4), np.int32)
    block = 32 if "fragment" in function.__name__ else 1
    run(kernel, x, 3, block=block)
    with refused("out of bounds", error=nv.KernelError) as caught:
        run(kernel, x, 4, block=block)
    assert caught.value.kind == "out-of-bounds"
    assert caught.value.place[:2] == (__file__, function.__code__.co_firstlineno + 1)


@nv.kernel
def fill(x):
    x[nv.block_idx.x * 4 + nv.thread_idx.x] = 1


@nv.host
def fill_some(x, n):
    fill[2, 4](x[:n])


@pytest.mark.parametrize("way", ["device", "host", "program", "tuned"])
def test_past_a_slice_on_every_way_to_a_launch(way):
    tuned = nv.autotune(blocks=[2])(lambda x, *, blocks: fill[blocks, 4](x))
    warm, x = ((np if way == "host" else nv).zeros(16, nv.i32) for _ in range(2))

    def launch(x, n):
        fill_some(x, n) if way == "program" else tuned(x[:n]) if way == "tuned" else fill[2, 4](
            x[:n]
        )

    for _ in range(3):
        launch(warm, 8)
    with refused("`x`: the index is 6, and the size is 6", "x[nv.block", nv.KernelError) as caught:
        launch(x, 6)
    error = caught.value
    assert (error.kind, error.buffer) == ("out-of-bounds", "x")
    assert (error.block, error.thread) == ((1, 0, 0), (2, 0, 0))
    assert not (x if way == "host" else x.numpy()).any()


def test_nothing_happens_twice(capsys):
    traces = []

    @nv.kernel
    def gather(x, at, count):
        traces.append(1)
        print("at", at[0])
        x[at[0]] += 1
        nv.atomic_add(count, 0, 1)

    x, count = nv.zeros(4, nv.i32), nv.zeros(1, nv.i32)
    with default_device().profile() as checked:
        gather[1, 1](x, np.array([2]), count)
    assert (x.numpy().tolist(), count.numpy()[0], len(traces)) == ([0, 0, 1, 0], 1, 1)
    assert capsys.readouterr().out == "at 2\n"
    with default_device().profile() as unchecked:
        nv.kernel(gather.__wrapped__, check_bounds=False)[1, 1](x, np.array([2]), count)
    counts = [
        [line.warp_instructions for launch in launches for line in launch.lines.values()]
        for launches in (checked, unchecked)
    ]
    assert counts[0] and counts[0] == counts[1]
    capsys.readouterr()
    with refused("the index is 7", error=nv.KernelError):
        gather[1, 1](x, np.array([7]), count)
    assert capsys.readouterr().out == "at 7\n"


def test_the_checks_leave_nothing_in_the_code_that_ships():
    x = nv.zeros((4, 4), nv.i32)
    compiled = nv.kernel(from_memory).compile(x, 0)
    assert "call" not in compiled.ptx and "nvdsl$" not in compiled.mlir


def test_no_second_build_where_the_launch_proves_every_index(monkeypatch):
    monkeypatch.setattr(checked_builds, "compile_to_ptx", None)

    @nv.kernel
    def smooth(x, out, rows):
        row = nv.block_idx.x
        if row >= rows:
            return
        for j in range(nv.thread_idx.x * 4, x.shape[1], 4 * nv.block_dim.x):
            out[row, j : j + 4] = x[row, j : j + 4].load() + x[row - 1, -1] + x[row, j // 2]

    x, out = np.arange(3 * 64).reshape(3, 64), np.zeros((3, 64), np.int64)
    run(smooth, x, out, 3, grid=4, block=8)
    halves = x[:, np.arange(64) // 4 * 2]
    np.testing.assert_array_equal(out, x + np.roll(x[:, -1:], 1, 0) + halves)


def test_what_holds_in_a_loop_or_an_arm_proves_nothing_after_it():
    def after_a_loop(x):
        for j in range(nv.thread_idx.x, x.shape[1]):
            x[0, j]
        x[0, nv.thread_idx.x] = 1

    def after_an_arm(x):
        i = nv.thread_idx.x
        x[0, 0 if i == 0 else 3 % i]
        x[1, i % 4] // i

    with refused("the index is 4", "= 1", nv.KernelError):
        run(after_a_loop, np.zeros((2, 4), np.int64), block=5)
    with refused("division by zero", "// i", nv.KernelError):
        run(after_an_arm, np.zeros((2, 4), np.int64), block=4)


def test_a_copy_of_nothing_may_start_anywhere():
    def kernel(x, row, count):
        tile = nv.shared(4, nv.i32)
        nv.copy_async(tile, x[row, :4], count=count)
        nv.commit_copies()
        nv.wait_copies()
        x[0, :4] = tile

    x = np.ones((2, 4), np.int32)
    run(kernel, x, 5, 0)
    assert x.tolist() == [[0] * 4, [1] * 4]
    with refused("the index is 5", "x[row, :4]", nv.KernelError):
        run(kernel, x, 5, 1)


def test_an_assumption_spares_tests_until_its_branch_ends():
    @nv.kernel
    def kernel(x, out, length):
        if length > 0:
            nv.assume(length <= len(x))
            out[0] = len(x[:length])
        out[1] = len(x[: length + 4])

    x, out = np.zeros(6), np.zeros(2, np.int64)
    kernel[1, 1](x[:3], out, 0)
    assert out.tolist() == [0, 3]
    kernel[1, 1](x, out, 5)
    assert out.tolist() == [5, 6]
    assert kernel.compile(x, out, 5, block=1).ptx.count("min.") == 1
    with pytest.raises(nv.KernelError, match="assumed is false"):
        kernel[1, 1](x, out, 7)


def test_division_and_promises():
    def kernel(x, divisor, offset):
        x[0] = x[1] // divisor
        x[1] = nv.assume_multiple(offset, 4)

    x = np.array([0, 6])
    with refused("division by zero", "// divisor", nv.KernelError):
        run(kernel, x, 0, 4)
    with refused("not a multiple of 4", "assume_multiple", nv.KernelError):
        run(kernel, x, 2, 6)
