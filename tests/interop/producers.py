"""Arrays of other libraries on the stand-in's GPUs, each speaking one protocol and nothing else."""

import ctypes
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from tests.driver.bindings import enter_gpu, ok


class OnGpu:
    def __init__(self, values, gpu=0):
        enter_gpu(gpu)
        self.gpu, self.shape, self.dtype = gpu, values.shape, values.dtype
        self.address = int(ok(cu.cuMemAlloc(values.nbytes)))
        ok(cu.cuMemcpyHtoD(self.address, values.ctypes.data, values.nbytes))
        ok(cu.cuCtxSynchronize())

    def read(self, stream=0):
        """After the work on one stream. On the stand-in, no other work has run by then."""
        enter_gpu(self.gpu)
        values = np.empty(self.shape, self.dtype)
        ok(cu.cuMemcpyAsync(values.ctypes.data, self.address, values.nbytes, stream))
        return values


class ByInterface(OnGpu):
    """As CuPy does, it names the stream that is current each time that it is asked."""

    stream = 1

    @property
    def __cuda_array_interface__(self):
        layout = {"shape": self.shape, "strides": None, "typestr": self.dtype.str}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}


class ByDlpack(OnGpu):
    """Its pending work is on `stream`, which it orders before the consumer's."""

    stream = 0

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream, **_):
        enter_gpu(self.gpu)
        event = ok(cu.cuEventCreate(0))
        ok(cu.cuEventRecord(event, self.stream))
        ok(cu.cuStreamWaitEvent(stream, event, 0))
        layout = {"shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=layout)).__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # A DLTensor's device follows its data pointer.
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def new_stream():
    return int(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
