"""Each `Example::` of the language's docstrings runs in a kernel, and gives NumPy's answer."""

import inspect
import runpy
import textwrap

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import run, small_integers

X = small_integers(np.random.default_rng(0), (128, 64), np.float32)
SOFTMAX = np.exp(X[:16]) / np.exp(X[:16]).sum(1, keepdims=True)
TILES = """
a, b = (nv.shared((128, 64), nv.f16, swizzle=128) for _ in "ab")
nv.copy(a, x[:128, :64])
nv.copy(b, x[:128, :64])
"""
SCALED = """
a, b = (nv.load_fragment(x[:n, :64], scope="warp").astype(nv.f8e4m3) for n in (16, 8))
scales_a, scales_b = (nv.fragment((n, 2), nv.f8e8m0, 2.0, scope="warp") for n in (16, 8))
"""
#: The GPU, the block, the code before the example and after it, and what `out` should then hold.
CASES = {
    "TensorMap": ("h100", 32, "", "nv.copy(out[:8, :32], tile)", X[8:16, :32]),
    "accumulator": ("h100", 128, TILES, "", X[:64] @ X.T),
    "accumulator_pipeline": ("b200", 160, TILES, "", X @ X.T),
    "load_fragment": ("a100", 32, "", "", SOFTMAX),
    "pipeline": ("h100", 64, "", "", X[8, :32]),
    "ptx": ("a100", 1, "x = out\nx[0] = 0x123456", "", np.array([0x34], np.uint32)),
    "scaled": ("rtx5090", 32, SCALED, "", 4 * X[:16] @ X[:8].T),
    "tensor_memory": ("b200", 128, TILES, "", X @ X.T),
    "work_queue": ("b200", 64, "out[0, nv.thread_rank] = 1\nx = out", "", np.full((1, 64), 2)),
}


def example_of(name):
    return textwrap.dedent((inspect.getdoc(getattr(nv, name)) or "").partition("Example::")[2])


def test_each_example_has_a_case():
    homes = {name: getattr(getattr(nv, name), "__module__", "") for name in nv.__all__}
    names = [name for name, home in homes.items() if home.startswith("nvdsl.language")]
    assert set(filter(example_of, names)) == set(CASES)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.nvdsl_on(CASES[name][0])) for name in CASES]
)
def test_an_example(name, tmp_path):
    gpu, block, before, after, expected = CASES[name]
    body = textwrap.indent("\n".join([before, example_of(name), after]), "    ")
    (path := tmp_path / "example.py").write_text(f"def kernel(x, m, out):\n{body}\n")
    kernel = runpy.run_path(str(path), {"nv": nv, "np": np})["kernel"]
    mapped = None if gpu == "a100" else nv.TensorMap(nv.to_device(X), box=(8, 32))
    out = np.zeros_like(expected)
    run(kernel, X.copy(), mapped, out, block=block)
    np.testing.assert_allclose(out, expected, rtol=1e-5)
