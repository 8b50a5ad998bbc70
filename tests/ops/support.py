import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.gemm import dispatch
from nvdsl.ops.gemm.dispatch import ranked
from nvdsl.ops.gemm.problem import Problem

#: For the `force` fixture.
BOTH_SIZES = pytest.mark.parametrize("size", ["large", "skinny"])


def target():
    return nv.Architecture.of(nv.device_info().compute_capability)


def exact(rng, shape, dtype):
    """Small integers, whose products sum exactly in any order."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def poisoned(shape, dtype):
    return np.full(shape, np.nan, np.float32).astype(dtype)


def check(a, b, dtype=nv.f32, **options):
    """Holds `matmul` to NumPy, on operands whose sums are exact."""
    want = wide(a) @ wide(b)
    out = poisoned(want.shape, dtype)
    assert ops.matmul(a, b, out=out, **options) is out
    assert_array_equal(wide(out), wide(want.astype(np.float32).astype(dtype)))


@nv.func
def biased_relu(x, bias, slope):
    if x + bias > 0:
        return x + bias
    return (x + bias) * slope


def opcodes(binary):
    return re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", binary.sass)


def slices_of(config):
    """How many blocks share a tile's K, through a workspace or in a cluster."""
    in_cluster = 1 if getattr(config, "persistent", True) else config.cluster
    return dispatch.backend_of(config).workspace_slices(config) * in_cluster


def configurations(split=True, **kind):
    """All that `matmul` may take on this GPU for a `kind` of Problem, but for most ways to split K.

    A workspace's slices are a run-time number, so one odd count stands for them all.
    """
    found = ranked(Problem(target(), 1024, 1, 128, 128, 2**16, **kind))
    assert found
    return [
        config
        for config in found
        if slices_of(config) == 1
        or (split and dispatch.backend_of(config).workspace_slices(config) in (1, 3))
    ]
