"""Scores so large that one key takes each row whole, though they are not yet capped."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.fmha.backward.interface import attention_backward
from nvdsl.ops.fmha.interface import attention_with_statistics
from tests.ops.support import wide

pytestmark = [pytest.mark.sweep, pytest.mark.parametrize("dtype", [nv.f16, nv.bf16], ids=str)]


def problem(dtype):
    """Also gives the value that each query takes."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 200, 64), np.float32)
    q, k, v = (x.astype(dtype) for x in (q[:, :, :16] * 1000, k * 1000, v))
    return q, k, v, v[:, :, (wide(q) @ wide(k).mT).argmax(-1).ravel()]


def test_attention_gives_that_keys_value_and_no_gradient_of_the_scores(dtype):
    q, k, v, want = problem(dtype)
    out, _, statistics = attention_with_statistics(q, k, v, False, None, None, None, None)
    assert_array_equal(wide(out), wide(want))
    dq, dk, _ = attention_backward(want, None, q, k, v, out, statistics)
    assert not wide(dq).any() and not wide(dk).any()


def test_paged_attention_gives_that_keys_value(dtype):
    q, k, v, want = problem(dtype)
    caches = (x.reshape(10, 20, 1, 64) for x in (k, v))
    out = ops.paged_attention(q[0], *caches, np.arange(10)[None], np.array([200]))
    assert_array_equal(wide(out), wide(want[0]))
