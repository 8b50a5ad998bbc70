"""From the simplest launch to the ops, a step at a time, so that the first failure says most."""

import contextlib
import io
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from tests.conformance import hardware
from tests.conformance.chapters import CHAPTERS
from tests.conformance.operations import OPERATIONS
from tests.driver.kernels import INCREMENT
from tests.hardware.cases.kernels import LENGTH, double, quadruple, ramp


def test_a_copy_there_and_back():
    assert_array_equal(nv.to_device(ramp()).numpy(), ramp())


def test_ptx_that_the_driver_compiles():
    x, y = np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
    nv.load_ptx(INCREMENT)["increment"][1, 4](x, y)
    assert_array_equal(y, x + 1)


def test_a_kernel_on_device_arrays():
    x, y = nv.to_device(ramp()), nv.zeros(LENGTH, nv.f32)
    double(x, y)
    assert_array_equal(y.numpy(), 2 * ramp())


def test_a_host_program_on_host_arrays():
    quadruple(ramp(), y := ramp())
    assert_array_equal(y, 4 * ramp())


def test_libdevice():
    @nv.kernel
    def sines(x):
        x[nv.thread_idx.x] = nv.sin(x[nv.thread_idx.x])

    sines[1, LENGTH](x := ramp())
    assert_allclose(x, np.sin(ramp()), atol=1e-6)


@pytest.mark.parametrize("case", [*CHAPTERS, *OPERATIONS], ids=lambda case: case.name)
def test_our_kernel(case):
    hardware.verify(case, [])


@pytest.mark.parametrize("arrays", ["host", "device"])
def test_print_reaches_stdout_in_order(arrays):
    @nv.kernel
    def show(x, i):
        print(f"device {x[i]}")

    x = np.array([7, 8], np.int32)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for i in range(2):
            print("host", i)
            show[1, 1](x if arrays == "host" else (_kept := nv.to_device(x)), i)
            if arrays == "device":
                nv.synchronize()
    assert printed.getvalue() == "host 0\ndevice 7\nhost 1\ndevice 8\n"


def test_a_float_prints_as_numpy_shows_it():
    """Its digits reach printf as a string in local memory."""

    @nv.kernel
    def show(x):
        print(x[0])
        print(x[1], x[2], x[3])

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        show[1, 1](np.array([0.1, -2.5, 1e-7, np.inf], np.float32))
    assert printed.getvalue() == "0.1\n-2.5 1e-07 inf\n"


def test_a_tile_and_a_fragment_print_as_numpy_shows_them():
    """Each warp's copy arrives whole, and together they pass the driver's default of 1 MiB."""

    @nv.kernel
    def show(x):
        tile = nv.shared((8, 64), nv.f16, swizzle=128)
        nv.copy(tile, x[:8, :64])
        print(tile, nv.load_fragment(tile, scope="block").T)

    x = np.arange(512, dtype=np.float16).reshape(8, 64)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        show[16, 256](x)
    assert printed.getvalue() == 16 * f"{x} {x.T}\n"


def test_the_timer_tells_more_work_from_less(on_hardware):
    if not on_hardware:
        pytest.skip("the stand-in has no GPU's clock")

    @nv.kernel
    def nap(x, count):
        for _ in range(count):
            nv.sleep(10_000)

    x = nv.zeros(1, nv.i32)
    times = nv.benchmark({count: lambda n=count: nap[1, 1](x, n) for count in (1, 1000)}, rounds=9)
    assert 0 < times[1].median_ms < times[1000].median_ms


def fail_an_assertion():
    @nv.kernel
    def positive(x):
        assert x[0] > 0

    with pytest.raises(nv.KernelError) as fault:
        positive[1, 1](np.zeros(1, np.int32))
    assert fault.value.kind == "assert"


def test_a_fault_arrives_as_an_error():
    """In a process of its own, whose context it spoils."""
    code = "from tests.hardware.cases import smoke; smoke.fail_an_assertion()"
    assert subprocess.call([sys.executable, "-c", code]) == 0
