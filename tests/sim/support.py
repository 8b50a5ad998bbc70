"""What the simulator's tests share."""

import contextlib

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.device import Image, LaunchShape
from nvdsl.runtime.abi import PackedParameters

HEADER = ".version 9.0\n.target sm_90a\n.address_size 64\n"


def ptx(body, declarations=""):
    """A kernel `k` of one array. `t` is the thread, `base` the array and `own` its word `t`."""
    return f"""{HEADER}{declarations}
.visible .entry k(.param .u64 data)
{{
.reg .pred p, q; .reg .b16 h; .reg .b32 t, a, b, c, d, r<8>; .reg .b64 base, own, x, y;
mov.u32 t, %tid.x; ld.param.u64 base, [data]; mad.wide.u32 own, t, 4, base;
{body}
ret;
}}
"""


def run_ptx(text, data=None, grid=1, block=32, **shape):
    data = np.zeros(max(block, 64), np.int32) if data is None else data
    nv.load_ptx(text)["k"].configure(grid=grid, block=block, **shape)(data)
    return data


def launch(simulator, text, address, block=32, grid=1, stream=0):
    """Through the `Device` interface, for tests that need a simulator of their own."""
    packed = PackedParameters([address.to_bytes(8, "little")])
    shape = LaunchShape((grid, 1, 1), (block, 1, 1))
    simulator.launch(simulator.load(Image(text), "k"), shape, packed.address, stream)


def upload(simulator, array):
    address = simulator.alloc(array.nbytes, "data")
    simulator.copy(address, array.ctypes.data, array.nbytes)
    simulator.synchronize(0)
    return address


def download(simulator, address, count):
    array = np.empty(count, np.int32)
    simulator.copy(array.ctypes.data, address, array.nbytes)
    return array


@contextlib.contextmanager
def reported(kind, *lines, match=None, buffer=None, block=None, thread=None):
    """The report must be at the first of `lines`, and also point at each of the others."""
    with pytest.raises(nv.KernelError, match=match) as caught:
        yield caught
    error = caught.value
    assert error.kind == kind, error
    assert lines[0] in error.place.excerpt(), error
    for line in lines[1:]:
        assert any(line in place.excerpt() for _, place in error.related), error
    assert buffer is None or buffer in error.buffer, error
    assert block is None or error.block == (block, 0, 0), error
    assert thread is None or error.thread == (thread, 0, 0), error
