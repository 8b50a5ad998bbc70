"""Arrays of other libraries on the stand-in's GPUs, each speaking one protocol and nothing else."""

import collections
import ctypes
import sys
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


class Tensor(OnGpu):
    """What is asked of a CUDA tensor and its storage, for tests that need no real PyTorch."""

    is_cuda, requires_grad, negated, strides = True, False, False, (1,)

    def __getattr__(self, name):
        answers = {"is_neg": self.negated, "stride": self.strides, "untyped_storage": self}
        answers |= {"get_device": self.gpu, "data_ptr": self.address, "nbytes": 2**30}
        return lambda: answers[name]


def pretend_pytorch():
    """Makes `Tensor` PyTorch's. Gives the table of each GPU's current stream."""
    current = collections.defaultdict(int)
    sys.modules["torch"] = SimpleNamespace(
        Tensor=Tensor,
        _C=SimpleNamespace(_cuda_getCurrentRawStream=current.__getitem__, _increment_version=len),
        autograd=SimpleNamespace(
            graph=SimpleNamespace(increment_version=id),
            forward_ad=SimpleNamespace(_current_level=-1),
        ),
        cuda=SimpleNamespace(is_initialized=lambda: True),
    )
    return current


def pytorch_on_the_stand_in(pool_bytes=0):
    """The real PyTorch, whose CPU tensors from now on answer as if they were on GPU 0.

    Those from its `on_gpu`, `empty` and `new_empty` lie in managed memory, which both sides reach.
    With `pool_bytes` they are cut from one block, so that a capture can allocate, as PyTorch's can.
    """
    import torch

    def allocate(nbytes):
        nonlocal free
        if not pool_bytes:
            return int(ok(cu.cuMemAllocManaged(nbytes, 1)))
        start, free = free, free + nbytes + -nbytes % 512
        return start

    def empty(shape, dtype, device=None):
        nbytes = dtype.itemsize * int(np.prod(shape))
        address = allocate(nbytes)
        memory = torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)
        return plain_empty(0, dtype=dtype).set_(memory.untyped_storage(), 0, shape)

    enter_gpu(0)
    free = pool_bytes and int(ok(cu.cuMemAllocManaged(pool_bytes, 1)))
    plain_empty, torch.empty = torch.empty, empty
    torch.on_gpu = lambda x: empty(x.shape, x.dtype).copy_(x)
    torch.Tensor.new_empty = lambda _, shape, dtype: empty(shape, dtype)
    torch.Tensor.is_cuda, torch.Tensor.get_device = True, lambda _: 0
    torch.current_stream = 0
    torch._C._cuda_getCurrentRawStream = lambda _: torch.current_stream
    return torch


def new_stream():
    return int(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
