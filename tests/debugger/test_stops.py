"""When a launch stops, and that it computes and reports what it would with no breakpoint."""

# ruff: noqa: F841

import contextlib
import linecache
import re
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.driver import stand_in
from tests.language.support import run


def threads_at(stop):
    return np.flatnonzero(~np.ma.getmaskarray(stop.nv.thread_rank)).tolist()


@nv.kernel
def double(x):
    v = x[nv.thread_idx.x] * 2
    breakpoint()
    x[nv.thread_idx.x] = v


def test_blocks_stop_once_each_and_in_order(stops):
    def kernel(x, where):
        i = nv.block_idx.x * 1024 + nv.thread_idx.x
        # The index is one that the checked build has to try.
        v = x[where[i]] + 1 if i % 2 else -1
        if nv.block_idx.x % 5 == 2:
            breakpoint()

    run(kernel, np.arange(3), np.full(40 * 1024, 2), grid=40, block=1024)
    assert [at.nv.block_idx.x for at in stops] == list(range(2, 40, 5))
    assert all(at.v.tolist() == [-1, 3] * 512 for at in stops)


@pytest.mark.parametrize("seed", ["", "1", "2"])
def test_it_waits_for_threads_that_are_on_their_way(stops, monkeypatch, seed):
    def kernel():
        ready = nv.mbarrier()
        if nv.warp_idx < 2:
            if nv.warp_idx == 1:
                ready.wait(0)
            breakpoint()
        elif nv.thread_idx.x == 64:
            ready.arrive()

    monkeypatch.setenv("NVDSL_SIM_SEED", seed)
    run(kernel, block=96)
    assert list(map(threads_at, stops)) == [list(range(64))]


def test_it_does_not_wait_for_threads_that_wait_for_it(stops):
    def kernel():
        turn = nv.mbarrier()
        if nv.warp_idx == 1:
            turn.wait(0)
        breakpoint()
        if nv.thread_idx.x == 0:
            turn.arrive()

    run(kernel, block=64)
    assert list(map(threads_at, stops)) == [list(range(32)), list(range(32, 64))]


def test_the_other_threads_have_not_run_ahead(stops):
    def kernel(x):
        for k in range(2):
            if nv.thread_idx.x == 0:
                breakpoint()
            x[nv.thread_idx.x] = k + 1

    run(kernel, np.zeros(64), block=64)
    assert [at.x.tolist() for at in stops] == [[0] * 64, [1] * 64]


@pytest.mark.sweep
def test_blocks_stop_in_order_after_a_grid_barrier(stops):
    def kernel(x):
        x[nv.block_idx.x] = 1
        nv.sync_grid()
        breakpoint()

    run(kernel, np.zeros(3), grid=3)
    assert [(at.nv.block_idx.x, at.x.sum()) for at in stops] == [(0, 3), (1, 3), (2, 3)]


def test_it_hides_no_race(stops):
    def kernel(x):
        t, tile = nv.thread_idx.x, nv.shared(64, nv.f32)
        tile[t] = x[t]
        breakpoint()
        x[t] = tile[63 - t]

    with pytest.raises(nv.KernelError, match="race"):
        run(kernel, np.ones(64, np.float32), block=64)
    assert len(stops) == 1


def test_it_stops_before_an_index_that_is_out_of_range(stops, capsys):
    def kernel(x):
        column = nv.thread_idx.x + 1
        x[0, 0] = 1
        print("once") if column == 1 else None
        breakpoint()
        x[0, column] = 2

    x = nv.to_device(np.zeros((2, 4)))
    with pytest.raises(nv.KernelError, match="out of bounds"):
        nv.kernel(kernel)[1, 4](x)
    assert [at.column.tolist() for at in stops] == [[1, 2, 3, 4]]
    assert capsys.readouterr().out == "once\n"
    assert not x.numpy().any()


def test_it_stops_before_a_nan_that_is_trapped(stops, monkeypatch):
    def kernel(x):
        v = x[0]
        breakpoint()
        x[0] = v / v

    monkeypatch.setenv("NVDSL_SIM_TRAP", "nan")
    with pytest.raises(nv.KernelError, match="gives nan"):
        run(kernel, np.zeros(1, np.float32))
    assert [at.v for at in stops] == [0]


def test_earlier_prints_come_first(monkeypatch, capsys):
    def kernel(x):
        print(nv.load_fragment(x, (0, 0), (2, 2), scope="warp"))
        breakpoint()
        if nv.thread_idx.x == 0:
            print("after")

    monkeypatch.setattr(sys, "breakpointhook", lambda: print("stop"))
    run(kernel, x := np.eye(2, dtype=np.int32), block=32)
    assert capsys.readouterr().out == f"{x}\nstop\nafter\n"


def test_helpers_of_every_kind_and_the_hooks_arguments(monkeypatch):
    def plain(a):
        breakpoint(a, header="plain")
        return a + 1

    @nv.func
    def decorated(b):
        return (lambda c: plain(c + 1))(b + 1)

    def kernel(x):
        x[0] = decorated(x[0])

    def hook(a, header):
        frame = sys._getframe(1)
        seen.append((a, header))
        for name in "acbx":
            seen.append((frame.f_code.co_name, np.asarray(frame.f_locals[name]).tolist()))
            frame = frame.f_back

    seen = []
    monkeypatch.setattr(sys, "breakpointhook", hook)
    run(kernel, x := np.array([10]))
    calls = [("plain", 12), ("<lambda>", 11), ("decorated", 10), ("kernel", [10])]
    assert (seen, x[0]) == ([(12, "plain"), *calls], 13)


def test_every_way_to_launch_stops(stops):
    host, device = np.ones(2, np.float32), nv.to_device(np.ones(2, np.float32))
    for _ in range(3):
        double[1, 2](device)
    double.configure(grid=1, block=2, stream=nv.Stream())(device)
    double[1, 2](host)
    (thread := threading.Thread(target=double[1, 2], args=[host])).start()
    thread.join()
    assert [at.v[0] for at in stops] == [2, 4, 8, 16, 2, 4]
    assert (device.numpy()[0], host[0]) == (16, 4)


@pytest.mark.sweep
def test_a_kernel_that_waits_for_another_stream(stops, monkeypatch):
    @nv.kernel
    def wait(flag):
        while (seen := nv.atomic_load(flag, 0)) == 0:
            pass
        breakpoint()

    @nv.kernel
    def signal(flag):
        nv.atomic_store(flag, 0, 7)

    flag, first, second = nv.to_device(np.zeros(1, np.int32)), nv.Stream(), nv.Stream()
    # nvdsl would otherwise order the two launches, since they use one array.
    monkeypatch.setattr(
        "nvdsl.jit.kernels.in_order", lambda stream, *_: contextlib.nullcontext(stream._handle)
    )
    wait.configure(grid=1, block=1, stream=first)(flag)
    assert not stops
    signal.configure(grid=1, block=1, stream=second)(flag)
    first.synchronize()
    assert [at.seen[0] for at in stops] == [7]


def test_the_environment_chooses_the_hook_at_each_launch(monkeypatch, capsys):
    x = nv.to_device(np.ones(2, np.float32))
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    for hook, printed in ("0", ""), ("print", "\n"), ("0", ""):
        monkeypatch.setenv("PYTHONBREAKPOINT", hook)
        double[1, 2](x)
        assert capsys.readouterr().out == printed
    assert x.numpy()[0] == 8


def test_the_device_refuses_work_at_a_stop_and_is_usable_afterwards(monkeypatch):
    x = nv.to_device(np.ones(2, np.float32))
    monkeypatch.setattr(sys, "breakpointhook", x.numpy)
    with pytest.raises(nv.DeviceError, match="stopped at a breakpoint"):
        double[1, 2](x)
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    double[1, 2](x)
    assert x.numpy().tolist() == [2, 2]


def test_an_estimate_and_tuning_do_not_stop(stops):
    x = nv.to_device(np.ones(32, np.float32))
    assert nv.estimate(lambda: double[1, 32](x)).cycles > 0
    assert not stops
    nv.autotune(block=[16, 32])(lambda x, block: double[1, block](x))(x)
    assert [at.v[0] for at in stops] == [2]


@pytest.mark.sweep
@stand_in.on_stand_in()
def test_a_gpu_warns_once_and_runs_on(driver):
    x = nv.to_device(np.ones(2, np.float32))
    with pytest.warns(RuntimeWarning, match="a GPU does not stop") as caught:
        for _ in range(3):
            double[1, 2](x)
    assert [linecache.getline(w.filename, w.lineno).strip() for w in caught] == ["breakpoint()"]
    assert x.numpy().tolist() == [8, 8]


@nv.kernel
def products(x, out, n, looks: nv.Const[bool]):
    def look():
        if looks and t % 2 == 0:
            breakpoint()

    t = nv.thread_idx.x
    a, b, c, d = x[t, :4].load()
    first = a * b
    look()
    out[t, 0] = first + c
    second = a * c
    out[t, 1] = second + b * d
    third = -(b * c)
    if t > 3:
        dead = third
    out[t, 2] = d - third
    own, pair = nv.local(1, x.dtype), x[t, :2].load() * d
    own[0] = c * d
    look()
    out[t, 3] = own[0] + a
    out[t, 4:6].store(pair + c)
    total = a
    for k in range(n):
        term = x[t, k] * total
        look()
        total = b - term
    out[t, 6] = total


def test_products_fuse_as_they_do_with_no_breakpoint(stops, rng, monkeypatch):
    x = rng.standard_normal((32, 4)).astype(np.float32)
    plain, stopped = np.zeros((2, 32, 7), np.float32)
    run(products, x, plain, 3, False, block=32)
    run(products, x, stopped, 3, True, block=32)
    assert len(stops) == 5
    assert_array_equal(stopped, plain)
    assert (plain[:, 0] != x[:, 0] * x[:, 1] + x[:, 2]).any()


def test_the_code_that_ships_has_no_breakpoint():
    def instructions(looks):
        ptx = products.compile(x, x, 3, looks, block=32, arch="sm_90a").ptx
        return re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)", ptx, re.MULTILINE)

    x = np.zeros((32, 8), np.float32)
    assert instructions(True) == instructions(False)
