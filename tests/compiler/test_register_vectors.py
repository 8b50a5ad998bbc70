"""Whole vectors in inline PTX and around wgmma, in files as people edit them."""

import numpy as np
import pytest

import nvdsl as nv
from tests.compiler.mlir_text import launch, run, run_main
from tests.language.support import small_integers


def test_a_vector_is_a_list_of_registers_in_inline_ptx():
    x = np.array([1, 2, 0, 0], np.int32)
    body = """
      %pair = vector.load %x[%c0] : !x, vector<2xi32>
      %five = arith.constant 5 : i64
      %sum = llvm.inline_asm "{ .reg .b64 t; mov.b64 t, $1; add.s64 t, t, $2; mov.b64 $0, t; }",
          "=r,r,l" %pair, %five : (vector<2xi32>, i64) -> vector<2xi32>
      vector.store %sum, %x[%c2] : !x, vector<2xi32>
    """
    run_main(launch(body), x=x)
    assert x.tolist() == [1, 2, 6, 2]


@nv.kernel
def multiply(a, b, c):
    left, right = (nv.shared(shape, nv.f16, swizzle=64) for shape in ((64, 32), (8, 32)))
    nv.copy(left, a[:64, :32])
    nv.copy(right, b[:8, :32])
    nv.fence_async_proxy()
    nv.sync_threads()
    (nv.accumulator((64, 8)) + left @ right.T).wait().store(c)


@pytest.mark.parametrize("negated", [0, 1, 2])
def test_a_traced_wgmma_runs_from_its_file_with_an_edit(rng, negated):
    """Each of the two instructions has 16 of K, and the edit negates A in the last `negated`."""
    a, b = small_integers(rng, (64, 32), np.float16), small_integers(rng, (8, 32), np.float16)
    c = np.zeros((64, 8), np.float32)
    parts = multiply.compile(a, b, c, block=128).mlir.rsplit("A[<f16>, <one>", negated)
    run("A[<f16>, <neg>".join(parts), 1, 1, 1, a, b, c)
    signs = np.where(np.arange(32) < 32 - 16 * negated, 1.0, -1.0)
    np.testing.assert_array_equal(c, a * signs @ b.T)
