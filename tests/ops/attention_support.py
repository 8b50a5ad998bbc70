"""Attention by its definition, in float64."""

import itertools

import numpy as np
from numpy.testing import assert_allclose

import nvdsl as nv
from nvdsl import ops
from tests.ops.support import poisoned, wide


def normal(rng, *shape, dtype=nv.f16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def visible(queries, keys, causal=False, window=None):
    """Of one sequence, whether each query sees each key."""
    position = np.arange(queries)[:, None] + (keys - queries) * (causal == "lower_right")
    distance = position - np.arange(keys)
    return ((distance >= 0) | (not causal)) & (abs(distance) < (window or np.inf))


def sequences(q, k, ends=None, kv_ends=None):
    """The rows of each one's queries, and of its keys."""
    if ends is None:
        return [(slice(0, q.shape[2]), slice(0, k.shape[2]))]
    bounds = (itertools.pairwise([0, *x]) for x in (ends, ends if kv_ends is None else kv_ends))
    return [(slice(*a), slice(*b)) for a, b in zip(*bounds, strict=True)]


def reference(q, k, v, causal=False, scale=None, window=None, ends=None, kv_ends=None):
    """The result and the log-sum-exp."""
    k, v = (wide(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf)
    for rows, keys in sequences(q, k, ends, kv_ends):
        scores = wide(q[:, :, rows]) @ k[:, :, keys].mT * scale
        seen = visible(*scores.shape[2:], causal, window)
        has_keys = seen.any(axis=1)
        scores = np.where(seen, scores, -np.inf)[:, :, has_keys]
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        out[:, :, rows][:, :, has_keys] = weights @ v[:, :, keys] / total
        lse[:, :, rows][:, :, has_keys] = (top + np.log(total))[..., 0]
    return out, lse


def check(q, k, v, return_lse=False, **options):
    out, (want, want_lse) = (
        poisoned((*q.shape[:3], v.shape[3]), q.dtype),
        reference(q, k, v, **options),
    )
    got = ops.attention(q, k, v, out=out, return_lse=return_lse, **options)
    tolerance = 2e-3 if q.dtype == np.float16 else 1.6e-2
    assert_allclose(wide(out), want, rtol=tolerance, atol=tolerance)
    if return_lse:
        assert got[0] is out and got[1].dtype == np.float32
        assert_allclose(got[1], want_lse, rtol=1e-5, atol=1e-5)
