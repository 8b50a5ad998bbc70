"""What the cases launch, with NumPy's answers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl import ops
from tests.conformance.cases.triton import row_softmax

LENGTH = 200


@nv.kernel
def doubled(x, y):
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    if i < y.shape[0]:
        y[i] = 2 * x[i]


def double(x, y, stream=None):
    doubled.configure(grid=2, block=128, stream=stream)(x, y)


@nv.host
def quadruple(x, y):
    middle = nv.empty(x.shape, x.dtype)
    doubled[2, 128](x, middle)
    doubled[2, 128](middle, y)


def ramp(start=0):
    return np.arange(start, start + LENGTH, dtype=np.float32)


def repeated(test):
    """The first call compiles, and so is too late to race. Later ones take the quicker paths."""

    @functools.wraps(test)
    def four_times(**arguments):
        for _ in range(4):
            test(**arguments)

    return four_times


class Op(NamedTuple):
    call: Callable
    reference: Callable
    #: The inputs' shapes, where `n` is a length that the case chooses.
    shapes: Callable

    def inputs(self, rng, small):
        shapes = self.shapes(24 if small else 1000)
        return [rng.standard_normal(shape).astype(np.float16) for shape in shapes]

    def expected(self, inputs):
        return self.reference(*(x.astype(np.float64) for x in inputs))

    def check(self, got, inputs):
        want = self.expected(inputs)
        typical = np.sqrt(np.mean(want**2))
        np.testing.assert_allclose(np.asarray(got), want, rtol=4e-3, atol=8e-3 * typical)


def attention(q, k, v):
    return row_softmax(q @ k.mT / np.sqrt(q.shape[-1])) @ v


def rms_norm(x, w):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * w


OPS = {
    "matmul": Op(ops.matmul, np.matmul, lambda n: [(n, 72), (72, n)]),
    # TMA cannot take rows of an odd length, so this one makes temporaries.
    "matmul_odd": Op(ops.matmul, np.matmul, lambda n: [(n, 37), (37, n + 1)]),
    "attention": Op(ops.attention, attention, lambda n: [(1, 2, n, 64)] * 3),
    "softmax": Op(ops.softmax, row_softmax, lambda n: [(n, 136)]),
    "rms_norm": Op(ops.rms_norm, rms_norm, lambda n: [(n, 136), (136,)]),
}
