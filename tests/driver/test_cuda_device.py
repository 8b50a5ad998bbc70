"""The CUDA back end, through cuda.bindings, on the stand-in driver."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.compiler.options import Options
from nvdsl.compiler.ptxas import assemble
from nvdsl.device import Image
from nvdsl.runtime import devices
from nvdsl.runtime.arrays import allocate_zeros
from nvdsl.runtime.cuda import CudaDevice, device_count, device_of
from tests.conformance.corpus import CASES
from tests.driver.bindings import captured, current_context, enter_gpu, ok
from tests.driver.kernels import CLUSTER_SIZE, INCREMENT, faulty
from tests.driver.stand_in import on_stand_in


def incremented(x):
    y = np.zeros_like(x)
    nv.load_ptx(INCREMENT)["increment"][1, len(x)](x, y)
    return y


def zeros_on(index):
    return allocate_zeros(4, np.int32, devices.gpu(index))


@pytest.mark.parametrize(
    "name", ["triton-saxpy", "triton-tma_matmul-cluster", "cuda-tma_load-1-None", "cuda-by_value"]
)
@on_stand_in()
def test_foreign_kernels_run(driver, name):
    CASES[name].run().check()
    assert "cuLaunchKernelEx" in driver.calls and not driver.leaks()


@on_stand_in(gpus=(90, 86))
def test_each_gpu_is_described(driver):
    first, second = CudaDevice(0).info, CudaDevice(1).info
    assert (first.kind, first.name, first.compute_capability) == ("cuda", "Stand-in GPU 0", (9, 0))
    assert (second.index, second.max_shared_bytes_per_block) == (1, 99 * 1024)
    with pytest.raises(nv.DeviceError, match="no GPU 2: the driver sees 2"):
        CudaDevice(2)


@pytest.mark.parametrize("status", ["NO_DEVICE", "STUB_LIBRARY"])
@on_stand_in()
def test_with_no_gpu_the_simulator_stands_in(driver, status):
    driver.fail("cuInit", status)
    os.environ["NVDSL_DEVICE"] = "auto"
    assert_array_equal(incremented(np.arange(4, dtype=np.int32)), [1, 2, 3, 4])
    assert driver.calls == ["cuInit"]


@on_stand_in(fail_at="cuInit", failure="SYSTEM_DRIVER_MISMATCH")
def test_a_driver_that_fails_is_not_taken_for_no_driver(driver):
    with pytest.raises(nv.DeviceError, match=r"(?s)does not start.*MISMATCH.*NVDSL_DEVICE=sim"):
        device_count()


@on_stand_in()
def test_any_thread_may_call(driver):
    inputs = [np.arange(n, n + 8, dtype=np.int32) for n in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert_array_equal(list(threads.map(incremented, inputs)), np.add(inputs, 1))
    assert not driver.leaks()


@pytest.mark.parametrize(("theirs", "ours"), [(1, 0), (0, 1), (None, 1)])
@on_stand_in(gpus=(90, 90))
def test_a_frameworks_current_gpu_is_left_alone(driver, theirs, ours):
    context = 0 if theirs is None else enter_gpu(theirs)
    x = zeros_on(ours)
    nv.load_ptx(INCREMENT)["increment"][1, 4](x, x)
    assert_array_equal(x.numpy(), [1, 1, 1, 1])
    assert device_of(x.__cuda_array_interface__["data"][0] + 8) == ours
    driver.fail("cuLaunchKernelEx")
    with pytest.raises(nv.DeviceError):
        nv.load_ptx(INCREMENT)["increment"][1, 4](x, x)
    assert current_context() == context
    assert driver.library.stand_in_context_depth() == bool(context)


@on_stand_in(gpus=(90, 90))
def test_arrays_on_two_gpus_are_refused(driver):
    with pytest.raises(nv.ArgumentError, match="x is on GPU 0, but y is on GPU 1"):
        nv.load_ptx(INCREMENT)["increment"][1, 4](zeros_on(0), zeros_on(1))
    with pytest.raises(nv.ArgumentError, match="not in any GPU's memory"):
        device_of(np.zeros(4).ctypes.data)


@on_stand_in()
def test_large_shared_memory_is_opted_in_to(driver):
    reserve, y = nv.load_ptx(INCREMENT)["reserve"], np.zeros(1, np.int32)
    # 41 KiB needs the opt-in only with the kernel's static 8. The largest must work again later.
    for kib in (40, 41, 219, 100, 219):
        reserve.configure(grid=1, block=1, shared_bytes=kib * 1024)(y)
        assert y[0] == kib * 1024
    with pytest.raises(nv.ArgumentError, match=f"needs {228 * 1024} bytes.*is {227 * 1024}"):
        reserve.configure(grid=1, block=1, shared_bytes=220 * 1024)(y)
    with pytest.raises(nv.ArgumentError, match=r"has 65 threads.*at most 64"):
        reserve[1, 65](y)


@on_stand_in()
def test_clusters_of_every_size_launch(driver):
    cluster_size, y = nv.load_ptx(CLUSTER_SIZE)["cluster_size"], np.zeros(16, np.int32)
    for size in (1, 2, 8, 16, 2):
        cluster_size.configure(grid=16, block=1, cluster=size)(y)
        assert_array_equal(y, size)


@on_stand_in(gpus=(86,), version=13000)
def test_code_that_cannot_be_loaded_names_both_sides(driver):
    cubin = assemble(CLUSTER_SIZE, Options(arch="sm_90a")).cubin
    ours = "Stand-in GPU 0, which is sm_86 with a driver for CUDA 13.0"
    for image, error, theirs in [
        (Image(CLUSTER_SIZE, cubin), nv.DeviceError, "cubin of cluster_size, made for sm_90a"),
        (Image(CLUSTER_SIZE), nv.CompileError, "PTX of cluster_size, made for sm_90a"),
        (Image(INCREMENT.replace("8.0", "9.4")), nv.DeviceError, "with PTX 9.4"),
    ]:
        with pytest.raises(error, match=f"{theirs}.*{ours}"):
            devices.gpu(0).load(image, "cluster_size")
    with pytest.raises(nv.CompileError, match=r"line 8.*frobnicate"):
        nv.load_ptx(faulty("frobnicate to"))["faulty"][1, 1](None)
    with pytest.raises(nv.DeviceError, match="the kernel absent cannot be loaded"):
        devices.gpu(0).load(Image(INCREMENT), "absent")
    driver.broken_rules.clear()


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("st.global.u32 [to+40000], 1", "out-of-bounds"),
        ("st.global.u32 [to+2], 1", "misaligned"),
        ("trap", "illegal"),
    ],
)
@on_stand_in(gpus=(90, 90))
def test_a_fault_surfaces_at_the_next_wait_and_spoils_its_gpu(driver, statement, kind):
    y = zeros_on(0)
    nv.load_ptx(faulty(statement))["faulty"][1, 1](y)
    for later_work in (y.numpy, lambda: zeros_on(0)):
        with pytest.raises(nv.KernelError, match="error is sticky") as fault:
            later_work()
        assert fault.value.kind == kind, fault.value.kind
    assert_array_equal(zeros_on(1).numpy(), 0)


@on_stand_in(memory_bytes=1000)
def test_running_out_of_memory_names_the_array(driver):
    with pytest.raises(nv.DeviceError, match=r"cannot allocate 800 bytes for y: out of memory"):
        incremented(np.zeros(200, np.int32))
    assert not driver.leaks()


@on_stand_in()
def test_memory_streams_and_events(driver):
    device, pinned = CudaDevice(0), np.zeros(12, np.uint8)
    device.register_host(pinned.ctypes.data, 12)
    first, second = device.create_stream(), device.create_stream()
    start, end = device.create_event(timed=True), device.create_event(timed=True)
    x, managed = device.alloc(12), device.alloc_managed(12)

    device.record_event(start, first)
    for offset, pattern in [(0, b"a"), (4, b"bc"), (8, b"defg")]:
        device.fill(x + offset, pattern, 4 // len(pattern), first)
    device.record_event(end, first)
    device.wait_event(end, second)
    for target in (pinned.ctypes.data, managed):
        device.copy(target, x, 12, second)
    device.synchronize_event(end)
    assert device.elapsed_ms(start, end) > 0 and not pinned.any()
    device.synchronize(second)
    assert pinned.tobytes() == ctypes.string_at(managed, 12) == b"aaaabcbcdefg"

    device.unregister_host(pinned.ctypes.data)
    for release, handles in [
        (device.free, [x, managed]),
        (device.destroy_event, [start, end]),
        (device.destroy_stream, [first, second]),
    ]:
        list(map(release, handles))
    assert not driver.leaks()


@on_stand_in()
def test_a_launch_can_be_captured_after_warming_up_on_another_stream(driver):
    increment, x, doomed = nv.load_ptx(INCREMENT)["increment"], zeros_on(0), zeros_on(0)
    warm, capturing = (int(ok(cu.cuStreamCreate(1))) for _ in range(2))
    increment.configure(grid=1, block=4, stream=warm)(x, x)
    assert_array_equal(x.numpy(), 1)
    with captured(capturing) as graph:
        increment.configure(grid=1, block=4, stream=capturing)(x, x)
        del doomed
    assert_array_equal(x.numpy(), 1)
    for _ in range(2):
        ok(cu.cuGraphLaunch(graph[0], capturing))
    assert_array_equal(x.numpy(), 3)


@on_stand_in()
def test_a_repeated_launch_is_two_calls(driver):
    launch, x = nv.load_ptx(INCREMENT)["increment"][1, 4], zeros_on(0)
    launch(x, x)
    driver.calls.clear()
    launch(x, x)
    assert driver.calls == ["cuCtxGetCurrent", "cuLaunchKernelEx"], driver.calls
