"""Drivers up to 13.1 set bit 85 in small tensors' maps, and nvdsl clears it, in Python and in C."""

import ctypes
from unittest import mock

import numpy as np
import pytest

import nvdsl as nv
from tests.cli.test_export import F32, Array, address_of, load
from tests.driver.model import tensor_maps
from tests.driver.stand_in import on_stand_in


@nv.kernel
def corner(x: nv.TensorMap, out):
    tile, full = nv.shared(x.tile), nv.mbarriers(1)
    full[0].arrive(expect_bytes=x.tile.nbytes)
    x.load(tile, (0, 0), full[0])
    full[0].wait(0)
    out[0] = tile[0, 0]


def bits_85(driver, launch):
    """The bit in the map that each launch gets, for tensors just under and at 128 KiB."""
    found = []

    def watch(kernel, shape, parameters):
        (tensor_map,) = (each for each in parameters if len(each) == 128)
        found.append(bool(int.from_bytes(tensor_map, "little") & tensor_maps.BIT_85))

    with driver.simulator.watched_by(watch):
        for rows in 511, 511, 512:
            x, out = nv.to_device(np.full((rows, 64), rows, np.float32)), nv.zeros(1, nv.f32)
            nv.synchronize()
            launch(x, out)
            nv.synchronize()
            assert out.numpy() == rows
    return found


def from_python(x, out):
    corner[1, 1](nv.TensorMap(x, (8, 32)), out)


@on_stand_in(gpus=(100,), version=13010)
def test_an_old_drivers_bit_is_cleared(driver):
    assert bits_85(driver, from_python) == [False, False, True]


@pytest.mark.sweep
@on_stand_in(gpus=(100,), version=13020)
def test_a_new_drivers_bit_is_left(driver):
    with mock.patch.object(tensor_maps, "LAST_FAULTY_DRIVER", 13020):
        assert bits_85(driver, from_python) == [True, True, True]


@on_stand_in(gpus=(100,), version=13010)
def test_an_export_clears_it_too(driver, tmp_path):
    example = nv.TensorMap(np.zeros((8, 64), np.float32), (8, 32)), np.zeros(1, np.float32)
    nv.export(corner.compile(*example, block=1, arch="sm_100a"), tmp_path / "libcorner.so")
    function, last_error = load(tmp_path / "libcorner.so", "corner")

    def from_c(x, out):
        matrix = Array(address_of(x), F32, 2, x.shape, (64, 1))
        arrays = map(ctypes.byref, (matrix, Array(address_of(out), F32, 1, (1,), (1,))))
        assert function(None, *[ctypes.c_int64(1)] * 3, *arrays) == 0, last_error()

    assert bits_85(driver, from_c) == [False, False, True]
