"""The stand-in refuses what the driver refuses. Without that, passing on it would show nothing."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cu

import nvdsl as nv
from nvdsl.compiler import toolchain
from nvdsl.device import TensorMapFields
from nvdsl.runtime.cuda import CudaDevice
from tests.driver import stand_in
from tests.driver.bindings import captured, enter_gpu, ok
from tests.driver.kernels import CLUSTER_SIZE, INCREMENT
from tests.driver.stand_in import on_stand_in


def refused(driver, returned, code):
    assert returned[0].name == f"CUDA_ERROR_{code}", returned[0].name
    driver.broken_rules.pop()


def function_of(ptx, name):
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(ptx.encode() + b"\0")), name.encode()))


def launch(function, *addresses, grid=1, block=1, shared=0, stream=0, cluster=None):
    values = np.array([*map(int, addresses)], np.uint64)
    table = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    if cluster:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = attribute.value.clusterDim
        sides.x, sides.y, sides.z = cluster, 1, 1
        config.attrs, config.numAttrs = [attribute], 1
    return cu.cuLaunchKernelEx(config, function, table.ctypes.data, 0)


def read_word(address):
    word = np.zeros(1, np.int32)
    ok(cu.cuMemcpyDtoH(word, address, 4))
    return word[0]


@on_stand_in(gpus=(90, 90))
def test_calls_need_a_started_driver_and_the_right_context(driver):
    refused(driver, cu.cuDeviceGetCount(), "NOT_INITIALIZED")
    ok(cu.cuInit(0))
    refused(driver, cu.cuMemAlloc(4), "INVALID_CONTEXT")
    refused(driver, cu.cuDeviceGet(2), "INVALID_DEVICE")
    enter_gpu(0)
    increment, stream = function_of(INCREMENT, "increment"), ok(cu.cuStreamCreate(1))
    first = ok(cu.cuMemAlloc(4))
    enter_gpu(1)
    refused(driver, launch(increment, first, first), "INVALID_HANDLE")
    increment = function_of(INCREMENT, "increment")
    refused(driver, launch(increment, first, first, stream=stream), "INVALID_HANDLE")
    ok(launch(increment, first, first))
    assert cu.cuCtxSynchronize()[0] == cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    assert cu.cuMemAlloc(4)[0] == cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS


@on_stand_in()
def test_memory_calls_check_their_ranges(driver):
    enter_gpu(0)
    refused(driver, cu.cuMemAlloc(0), "INVALID_VALUE")
    address = int(ok(cu.cuMemAlloc(16)))
    assert driver.leaks() == ["16 bytes of device memory"]
    refused(driver, cu.cuMemcpyHtoD(address + 4, bytes(16), 16), "INVALID_VALUE")
    refused(driver, cu.cuMemsetD32Async(address + 2, 0, 1, 0), "INVALID_VALUE")
    refused(driver, cu.cuMemFree(address + 4), "INVALID_VALUE")
    ok(cu.cuMemFree(address))
    refused(driver, cu.cuMemFree(address), "INVALID_VALUE")
    refused(driver, cu.cuMemcpyHtoD(address, bytes(4), 4), "INVALID_VALUE")
    assert not driver.leaks()


@on_stand_in()
def test_launches_keep_to_the_limits(driver):
    enter_gpu(0)
    reserve, y = function_of(INCREMENT, "reserve"), ok(cu.cuMemAlloc(64))
    refused(driver, launch(reserve, y, grid=0), "INVALID_VALUE")
    refused(driver, launch(reserve, y, block=65), "INVALID_VALUE")
    ok(launch(reserve, y, shared=40 * 1024))
    refused(driver, launch(reserve, y, shared=40 * 1024 + 1), "INVALID_VALUE")
    dynamic = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    refused(driver, cu.cuFuncSetAttribute(reserve, dynamic, 219 * 1024 + 1), "INVALID_VALUE")
    ok(cu.cuFuncSetAttribute(reserve, dynamic, 219 * 1024))
    ok(launch(reserve, y, shared=219 * 1024))
    assert read_word(y) == 219 * 1024

    cluster_size = function_of(CLUSTER_SIZE, "cluster_size")
    refused(driver, launch(cluster_size, y, grid=3, cluster=2), "INVALID_CLUSTER_SIZE")
    refused(driver, launch(cluster_size, y, grid=16, cluster=16), "INVALID_CLUSTER_SIZE")


@on_stand_in()
def test_tensor_maps_keep_to_the_limits(driver):
    device = CudaDevice(0)
    good = TensorMapFields(6, device.alloc(4096), (64, 8), (128,), (64, 8), (1, 1), swizzle=3)
    assert len(device.encode_tensor_map(good)) == 128
    for change, rule in [
        ({"address": good.address + 8}, "address"),
        ({"sizes": (0, 8)}, "size"),
        ({"strides": (200,)}, "multiples of 16"),
        ({"box": (64, 257)}, "256"),
        ({"box": (4, 8)}, "16 bytes"),
        ({"swizzle": 2}, "wider"),
        ({"element_strides": (1, 9)}, "element stride"),
        ({"interleave": 1}, "rank"),
        ({"data_type": 1, "oob_fill": 1}, "NaN"),
    ]:
        with pytest.raises(nv.DeviceError, match="cannot take the tensor map"):
            device.encode_tensor_map(good._replace(**change))
        assert rule in driver.broken_rules.pop(), change


@pytest.mark.parametrize(
    ("order", "seen"), [("none", 1), ("event", 2), ("synchronize", 2), ("blocking", 2)]
)
@on_stand_in()
def test_work_is_ordered_only_by_streams_and_events(driver, order, seen):
    enter_gpu(0)
    x, event = ok(cu.cuMemAlloc(4)), ok(cu.cuEventCreate(0))
    ok(cu.cuMemsetD32Async(x, 1, 1, 0))
    ok(cu.cuCtxSynchronize())
    side = ok(cu.cuStreamCreate(0 if order == "blocking" else 1))
    ok(launch(function_of(INCREMENT, "increment"), x, x, stream=side))
    if order == "event":
        ok(cu.cuEventRecord(event, side))
        ok(cu.cuStreamWaitEvent(0, event, 0))
    if order == "synchronize":
        ok(cu.cuStreamSynchronize(side))
    assert read_word(x) == seen


@pytest.mark.parametrize("offence", ["allocate", "wait", "wait for all"])
@on_stand_in()
def test_a_capture_is_wrecked_by_what_it_forbids(driver, offence):
    enter_gpu(0)
    stream = ok(cu.cuStreamCreate(1))
    offend = {
        "allocate": lambda: cu.cuMemAlloc(4),
        "wait": lambda: cu.cuStreamSynchronize(stream),
        "wait for all": cu.cuCtxSynchronize,
    }[offence]
    with pytest.raises(AssertionError, match="CAPTURE_INVALIDATED"), captured(stream):
        refused(driver, offend(), "STREAM_CAPTURE_UNSUPPORTED")
    driver.broken_rules.pop()


@on_stand_in()
def test_an_idle_driver_runs_nothing(driver):
    enter_gpu(0)
    x, increment = ok(cu.cuMemAlloc(4)), function_of(INCREMENT, "increment")
    ok(cu.cuMemsetD32Async(x, 7, 1, 0))
    driver.set_idle(True)
    ok(launch(increment, x, x))
    driver.set_idle(False)
    assert read_word(x) == 7 and "cuLaunchKernelEx" not in driver.calls


@pytest.fixture(scope="module")
def c_program(tmp_path_factory):
    """The program, in a folder with its kernel in each form that a driver takes."""
    folder = tmp_path_factory.mktemp("c")
    (folder / "ptx").write_text(INCREMENT)
    ptxas, fatbinary = map(toolchain.tool, ["ptxas", "fatbinary"])
    images = ["--image3=kind=elf,sm=80,file=80", "--image3=kind=ptx,sm=80,file=ptx"]
    for command in [
        [ptxas, "-lineinfo", "-arch=sm_80", "ptx", "-o", "80"],
        [fatbinary, "--create=fatbin", "--compress=false", *images],
    ]:
        subprocess.run(command, cwd=folder, check=True)
    return stand_in.compile_c(folder / "increment", Path(__file__).with_name("increment.c"))


@pytest.mark.parametrize(("image", "gpu"), [("80", 86), ("fatbin", 90)])
def test_a_c_program_runs(c_program, image, gpu):
    run = stand_in.run([c_program, c_program.with_name(image)], gpus=[gpu])
    assert (run.stdout, run.broken_rules, run.leaks) == ("11 21 31 0\n", [], [])


def test_a_c_program_meets_an_injected_failure_and_its_leak_is_counted(c_program):
    command = [c_program, c_program.with_name("ptx")]
    run = stand_in.run(command, fail_at="cuLaunchKernel", failure="LAUNCH_OUT_OF_RESOURCES")
    assert (run.returncode, run.stdout) == (1, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES\n")
    assert run.leaks == ["16 bytes of device memory"]


@on_stand_in()
def test_giving_memory_back_waits_for_nothing(driver):
    enter_gpu(0)
    first, second = (ok(cu.cuStreamCreate(1)) for _ in range(2))
    plain, pooled = ok(cu.cuMemAlloc(4)), ok(cu.cuMemAllocAsync(4, first))
    refused(driver, cu.cuMemsetD32Async(pooled, 1, 1, second), "INVALID_VALUE")
    for address in plain, pooled:
        ok(cu.cuMemsetD32Async(address, 1, 1, first))
    refused(driver, cu.cuMemFree(plain), "INVALID_VALUE")
    refused(driver, cu.cuMemFreeAsync(pooled, second), "INVALID_VALUE")
    ok(cu.cuMemFreeAsync(pooled, first))
    ok(cu.cuStreamSynchronize(first))
    ok(cu.cuMemFree(plain))
    assert not driver.allocations
