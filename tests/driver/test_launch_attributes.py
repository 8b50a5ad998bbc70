"""Cooperative and dependent launches reach the driver as such, by every path."""

from ctypes import c_int64

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runner.reading import Source
from nvdsl.runner.running import Program
from tests.cli.test_export import ARGUMENT, SUCCESS, address_of, load, vector
from tests.driver.bindings import captured, enter_gpu, ok
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import new_stream

I64 = 5
COOPERATIVE, DEPENDENT, PLAIN = (True, False), (False, True), (False, False)
START = np.arange(64)


@nv.kernel
def reverse(x):
    i = nv.block_idx.x * 32 + nv.thread_idx.x
    value = x[63 - i]
    nv.sync_grid()
    x[i] = value


@nv.kernel
def double(x):
    nv.grid_dependency_wait()
    x[nv.block_idx.x * 32 + nv.thread_idx.x] *= 2


@nv.kernel
def increment(x):
    nv.launch_dependents()
    x[nv.block_idx.x * 32 + nv.thread_idx.x] += 1


def all_three(x, blocks=2, stream=None):
    for kernel in reverse, increment, double:
        kernel.configure(grid=blocks, block=32, stream=stream)(x)


@nv.host
def program(x, blocks):
    all_three(x, blocks)


def check(driver, x, last=DEPENDENT):
    assert [launch[1:] for launch in driver.launches] == [COOPERATIVE, PLAIN, last]
    assert_array_equal(np.asarray(x), (START[::-1] + 1) * 2)
    driver.launches.clear()


@on_stand_in()
def test_from_python(driver, tmp_path):
    for _ in range(3):
        all_three(x := nv.to_device(START))
        check(driver, x)
    program(x := nv.to_device(START), 2)
    check(driver, x)

    x, stream = nv.to_device(START), new_stream()
    with captured(stream) as graph:
        all_three(x, stream=stream)
    ok(cu.cuGraphLaunch(graph[0], stream))
    check(driver, x)

    (path := tmp_path / "program.mlir").write_text(program.compile(START.copy(), 2).mlir)
    outcome = Program(Source.read(path), None, None).run([START.copy(), 2], None)
    check(driver, outcome.changed[0][1])

    x = nv.to_device(START)
    for cluster in None, 2:
        assert reverse.max_resident_blocks(x, block=32, cluster=cluster) == 132 * 32
        reverse.configure(grid=2, block=32, cluster=cluster)(x)
        with pytest.raises(nv.ArgumentError, match="holds 4224 of them"):
            reverse.configure(grid=4226, block=32, cluster=cluster)(x)
    assert_array_equal(x.numpy(), START)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("export") / "libprogram.so", START.copy()
    nv.export([program.compile(x, 2, arch=arch) for arch in ("sm_80", "sm_90a")], path)
    return path


@on_stand_in(gpus=(90, 80, 100))
def test_from_an_export_only_code_that_has_the_wait_starts_early(driver, library):
    """The newest GPU takes sm_80's PTX, which has none."""
    function, last_error = load(library, "program")
    for index, last in enumerate([DEPENDENT, PLAIN, PLAIN]):
        enter_gpu(index)
        x = START.copy()
        array = vector(address_of(x), 64, I64)
        assert function(None, array, c_int64(2)) == SUCCESS, last_error()
        check(driver, x, last)
    assert function(None, array, c_int64(5000)) == ARGUMENT
    assert "all its 5000 blocks must be on the GPU at once" in last_error()
