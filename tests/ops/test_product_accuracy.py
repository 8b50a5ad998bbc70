"""`matmul`, `grouped_matmul` and its weights' gradient, beside PyTorch's products."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.grouped.interface import weight_gradient
from tests.ops.accuracy import as_tensor, assert_as_accurate
from tests.ops.support import wide
from tests.sweeps import sweep


def inputs(rng, dtype, longest):
    """By kind, factors of (16, K) and (K, 16)."""
    a, b = rng.standard_normal((16, 200)), rng.standard_normal((200, 16))
    huge, tiny = (50, 2e-4) if dtype == nv.f16 else (1e18, 1e-18)
    spread = 2.0 ** rng.integers(-12, 12, 200)
    kinds = {
        "ordinary": (a, b),
        "huge": (a * huge / 4, b * huge),
        "tiny": (a * tiny, b * tiny**0.5),
        "of mixed sizes": (a * spread, b / spread[:, None]),
        "cancelling": (np.hstack([a, -a]), np.vstack([b, b * 1.01])),
        "long and positive": (rng.random((16, longest)), rng.random((longest, 16))),
    }
    return {kind: [x.astype(np.float32).astype(dtype) for x in xs] for kind, xs in kinds.items()}


def check(rng, dtype, longest=4096):
    for kind, (a, b) in inputs(rng, dtype, longest).items():
        theirs, exact = as_tensor(a) @ as_tensor(b), wide(a) @ wide(b)
        results = {
            "matmul": ops.matmul(a, b),
            "grouped_matmul": ops.grouped_matmul(a, np.stack([b, b]), np.int32([5, 16])),
            "weight_gradient": weight_gradient(a.T.copy(), b, np.int32([0, len(b)]))[1],
        }
        for name, ours in results.items():
            assert_as_accurate(ours, theirs, exact, f"{name} on {kind} numbers")


@pytest.mark.parametrize(("dtype", "longest"), [(nv.bf16, 200), sweep(nv.bf16, 4096)])
def test_the_error_is_at_most_twice_pytorchs(rng, dtype, longest):
    check(rng, dtype, longest)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_the_same_with_the_tensor_cores_own_rounding(rng, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_EXACT", "1")
    check(rng, nv.f16)
