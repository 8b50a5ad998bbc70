"""The ops' rule of accuracy: against float64, at most twice the error of PyTorch's own op."""

import ml_dtypes
import numpy as np
import pytest


def as_tensor(x, dtype=None):
    """A NumPy array, of bf16 too, as a new tensor of its type, or of PyTorch's `dtype`."""
    torch = pytest.importorskip("torch")
    return torch.tensor(np.asarray(x, np.float64)).to(dtype or getattr(torch, x.dtype.name))


def _wide(x):
    return x.detach().cpu().double().numpy() if hasattr(x, "detach") else np.asarray(x, np.float64)


def assert_as_accurate(ours, theirs, exact, name="the result"):
    """Takes arrays or tensors, and compares the largest error and the root mean square.

    PyTorch may hit a value by luck, so its error counts as at least that of rounding `exact`: half
    a unit in the last place. Where it overflows or gives NaN, it sets no bound.
    """
    info = ml_dtypes.finfo(str(ours.dtype).removeprefix("torch."))
    ours, theirs, exact = map(_wide, (ours, theirs, exact))
    assert ours.shape == exact.shape, name
    is_finite = np.abs(exact) <= float(info.max)
    beyond = exact[~is_finite] * np.inf
    np.testing.assert_array_equal(ours[~is_finite], beyond, name)
    ours, theirs, exact = (x[is_finite & np.isfinite(theirs)] for x in (ours, theirs, exact))
    if not exact.size:
        return
    half_ulp = 2.0 ** (np.frexp(np.maximum(np.abs(exact), float(info.tiny)))[1] - info.nmant - 2)
    error, peer = np.abs(ours - exact), np.abs(theirs - exact)
    assert error.max() <= 2 * max(peer.max(), half_ulp.max()), (name, error.max(), peer.max())
    # A rounding error is uniform within half a unit, so its root mean square is 1/sqrt(3) of that.
    error, peer, least = (np.hypot.reduce(x) for x in (error, peer, half_ulp / 3**0.5))
    assert error <= 2 * max(peer, least), (name, error, peer)
