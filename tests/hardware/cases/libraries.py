"""One face for each library's GPU arrays, streams and graphs, so that all share their cases.

Every stream is non-blocking, and everything but `array` uses the library's current one.
"""

import contextlib
import functools

import numpy as np
import pytest
from cuda.bindings import driver as cu

import nvdsl as nv
from tests.driver.bindings import captured, enter_gpu, ok
from tests.hardware.results import is_stand_in
from tests.interop.producers import ByInterface, new_stream

NAP = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry nap(.param .u32 count) {
  .reg .u32 %left;
  .reg .pred %more;
  ld.param.u32 %left, [count];
again:
  nanosleep.u32 500000;
  sub.u32 %left, %left, 1;
  setp.ne.u32 %more, %left, 0;
  @%more bra again;
  ret;
}
\0"""


@functools.cache
def _nap():
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(NAP)), b"nap"))


def hold(stream, naps=200):
    """Keeps a stream busy for about half a millisecond a nap, so that a missing wait shows.

    It goes straight to the driver, since nvdsl might order the streams itself.
    """
    enter_gpu(0)
    count = np.array([naps], np.uint32)
    table = np.array([count.ctypes.data], np.uint64)
    ok(cu.cuLaunchKernel(_nap(), 1, 1, 1, 1, 1, 1, 0, handle(stream), table.ctypes.data, 0))


def handle(stream):
    return stream if isinstance(stream, int) else stream.__cuda_stream__()[1]


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        self.new_stream, self.using = self.torch.cuda.Stream, self.torch.cuda.stream

    def array(self, values):
        array = self.torch.from_numpy(values).cuda()
        self.torch.cuda.synchronize()
        return array

    def read(self, array):
        return array.cpu().numpy()

    def copy(self, target, source):
        target.copy_(source)

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            work()
        return graph.replay


class CuPy:
    def __init__(self):
        if is_stand_in(nv.device_info().name):
            pytest.skip("CuPy cannot run on the stand-in")
        self.cupy = pytest.importorskip("cupy")
        if not self.cupy.is_available():
            pytest.skip("CuPy sees no GPU")

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def array(self, values):
        array = self.cupy.asarray(values)
        self.cupy.cuda.runtime.deviceSynchronize()
        return array

    def read(self, array):
        return array.get()

    def copy(self, target, source):
        self.cupy.copyto(target, source)

    def capture(self, work):
        with self.new_stream() as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch


class Interface:
    """A library of the driver's own calls and `__cuda_array_interface__`. The stand-in runs it."""

    def __init__(self):
        enter_gpu(0)
        self.new_stream = new_stream
        self.Array = type("Array", (ByInterface,), {})

    @contextlib.contextmanager
    def using(self, stream):
        previous, self.Array.stream = self.Array.stream, stream
        try:
            yield
        finally:
            self.Array.stream = previous

    def array(self, values):
        return self.Array(values)

    def read(self, array):
        return array.read(self.Array.stream)

    def copy(self, target, source):
        nbytes = source.dtype.itemsize * int(np.prod(source.shape))
        ok(cu.cuMemcpyAsync(target.address, source.address, nbytes, self.Array.stream))

    def capture(self, work):
        with self.using(stream := new_stream()), captured(stream) as graph:
            work()
        return lambda: ok(cu.cuGraphLaunch(graph[0], self.Array.stream))


LIBRARIES = {"torch": Torch, "cupy": CuPy, "interface": Interface}
