"""The kernels of `nvdsl.ops` as cases."""

import dataclasses

import numpy as np

from nvdsl import ops
from tests.conformance.arrays import blank, normal, product, summable
from tests.conformance.case import Case, Output, Trial
from tests.conformance.cases.triton import row_softmax

OPERATIONS: list[Case] = []


@dataclasses.dataclass(frozen=True)
class OperationTrial(Trial):
    """The operation picks its own kernel and launch."""

    def launch(self, ptx):
        self.outputs[0].array[...] = getattr(ops, self.kernel)(*self.args)


def operation(build):
    def trial(rng):
        args, output = build(rng)
        return OperationTrial(build.__name__, args, [output])

    OPERATIONS.append(Case(f"nvdsl-{build.__name__}", lambda: None, trial))


@operation
def matmul(rng):
    a, b = summable(rng, (136, 104), "f16"), summable(rng, (104, 72), "f16")
    return (a, b), Output(blank((136, 72), "f16"), product(a, b))


@operation
def attention(rng):
    q, k, v = normal(rng, (3, 1, 1, 150, 64), "f16")
    want = product(row_softmax(product(q[0, 0], k[0, 0].T) / 8), v)
    return (q, k, v), Output(blank(q.shape, "f16"), want, 2e-3, 2e-3)


@operation
def softmax(rng):
    x = 4 * normal(rng, (5, 201))
    return (x,), Output(blank(x.shape, "f32"), row_softmax(x.astype(np.float64)), rtol=1e-5)


@operation
def rms_norm(rng):
    x, gain = 100 * normal(rng, (5, 200)), normal(rng, 200)
    want = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, 1, keepdims=True)) * gain
    return (x, gain), Output(blank(x.shape, "f32"), want, rtol=1e-5)
