"""The simulator as a `Device`: lenient runs, kinds of memory, and streams."""

import ctypes

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.sim import Simulator
from tests.sim.support import download, launch, ptx, reported, upload

NUMBER = ptx("st.global.b32 [own], t;")


@pytest.mark.parametrize(
    ("kind", "body", "want"),
    [
        ("race", "st.global.b32 [own], t; ld.global.b32 a, [base+12];", [3] * 32),
        ("uninitialized", "ld.shared.b32 a, [s];", [0] * 32),
        ("out-of-bounds", "st.global.b32 [own+128], t; mov.b32 a, t;", range(32)),
        ("illegal", "shfl.sync.idx.b32 a, t, 2, 31, 15;", [2] * 32),
        (
            "deadlock",
            "setp.lt.u32 p, t, 8; mov.b32 a, 9; @p shfl.sync.idx.b32 a, t, 2, 31, -1;",
            [2] * 8 + [9] * 24,
        ),
    ],
)
def test_a_lenient_run_warns_once_and_carries_on(kind, body, want):
    faults, text = [], ptx(f"{body}\nbar.sync 0; st.global.b32 [own], a;", ".shared .b32 s;")
    strict, lenient = Simulator(), Simulator(on_fault=faults.append)
    with reported(kind, body):
        launch(strict, text, upload(strict, np.ones(32, np.int32)))
    address = upload(lenient, np.ones(32, np.int32))
    for _ in range(2):
        launch(lenient, text, address)
    assert [fault.kind for fault in faults if fault.place.text == body] == [kind]
    assert download(lenient, address, 32).tolist() == list(want)


def test_a_lenient_run_still_stops_at_a_wild_address():
    simulator = Simulator(on_fault=print)
    with reported("out-of-bounds", "st.global"):
        launch(simulator, NUMBER, simulator.alloc(128) + 2**20)


def test_freed_memory():
    simulator = Simulator()
    simulator.free(address := simulator.alloc(128))
    with reported("out-of-bounds", "st.global", match="no live global allocation"):
        launch(simulator, NUMBER, address)
    with pytest.raises(nv.DeviceError, match="not the start of a live allocation"):
        simulator.free(address)


def test_managed_memory():
    simulator = Simulator()
    launch(simulator, NUMBER, address := simulator.alloc_managed(128))
    assert list((ctypes.c_int32 * 32).from_address(address)) == list(range(32))


def test_host_memory_is_reachable_while_it_is_registered():
    simulator, array = Simulator(), np.zeros(33, np.int32)[1:]
    simulator.register_host(array.ctypes.data, array.nbytes)
    launch(simulator, NUMBER, array.ctypes.data)
    assert array.tolist() == list(range(32))
    simulator.unregister_host(array.ctypes.data)
    with reported("out-of-bounds", "st.global"):
        launch(simulator, NUMBER, array.ctypes.data)


def volley(first):
    """Turns each of 3 values that it waits for into the next."""
    return ptx(f"""mov.u32 b, {first};
    WAIT: ld.acquire.gpu.global.b32 a, [base];
    setp.ne.u32 p, a, b; @p bra WAIT;
    red.release.gpu.global.add.u32 [base], 1; add.u32 b, b, 2; setp.lt.u32 p, b, 6; @p bra WAIT;""")


def test_kernels_on_two_streams_wait_for_each_other():
    simulator = Simulator()
    address = upload(simulator, np.zeros(1, np.int32))
    for first in 1, 0:
        launch(simulator, volley(first), address, block=1, stream=simulator.create_stream())
    simulator.synchronize()
    assert download(simulator, address, 1) == 6


def test_an_event_that_orders_them_makes_a_deadlock():
    simulator = Simulator()
    address, done = upload(simulator, np.zeros(1, np.int32)), simulator.create_event()
    one, other = simulator.create_stream(), simulator.create_stream()
    launch(simulator, volley(1), address, block=1, stream=one)
    simulator.record_event(done, one)
    simulator.wait_event(done, other)
    launch(simulator, volley(0), address, block=1, stream=other)
    with reported("deadlock", "ld.acquire"):
        simulator.synchronize()


@pytest.mark.parametrize(
    ("grid", "block", "match"), [(1, 1025, "block"), (2**31, 1, "grid"), (0, 1, "grid")]
)
def test_launch_shapes_that_the_driver_refuses(grid, block, match):
    with pytest.raises(nv.ArgumentError, match=match):
        launch(Simulator(), NUMBER, 0, grid=grid, block=block)
