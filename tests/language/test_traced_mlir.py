"""The MLIR of a trace is for people to read."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tutorials import ch5_warp_specialised_gemm as chapter5


def ops_of(compiled):
    kernel = re.search(r"gpu\.func.*gpu\.return", compiled.mlir, re.DOTALL)[0]
    return set(re.findall(r'(?:= |^ +)"?([a-z]+\.[\w.]+)', kernel, re.MULTILINE))


def test_chapter_5_is_short():
    a, c = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float32)
    mlir = chapter5.gemm.compile(*chapter5.arguments(a, a, c), block=chapter5.THREADS).mlir
    assert len(mlir.splitlines()) < 1000
    assert mlir.count("unrealized_conversion_cast") < 20


def test_a_view_is_indices_into_its_array():
    @nv.kernel
    def kernel(x, y):
        y.T[4:8, nv.block_idx.x] = x[nv.thread_idx.x][4:8].load()

    mlir = kernel.compile(np.zeros((8, 8), np.float32), np.zeros((8, 8), np.float32), block=8).mlir
    assert "vector.load %x[%thread_id_x, %c4] {alignment = 16" in mlir
    assert re.search(r"vector.store %\d+, %y\[%block_id_x, %c4\]", mlir)


def test_memory_needs_no_llvm_ops():
    @nv.kernel
    def kernel(x, y):
        own, tile = nv.local(4, nv.f32), nv.shared((8, 64), nv.f32, swizzle=128)
        t, row = nv.thread_idx.x, x[0]
        for i in range(x.shape[0]):
            own[:] += row[0:4].load(cache="streaming")
            row = y[i]
        tile[t, 4:8] = own.load()
        nv.atomic_add(y.reshape(-1), t, tile[t, 5])
        print(f"{own[0]:.3e} {t:b}")

    x = np.zeros((8, 8), np.float32)
    compiled = kernel.compile(x, x.copy(), block=8)
    ops = ops_of(compiled)
    assert {"linalg.fill", "vector.load", "vector.store", "memref.atomic_rmw"} <= ops
    assert {op for op in ops if op.startswith(("llvm.", "builtin."))} == {"llvm.intr.assume"}
    assert "ld.global.cs.v4" in compiled.ptx and "atom.relaxed.gpu.global.add.f32" in compiled.ptx


def test_an_i64_takes_one_access():
    @nv.kernel
    def kernel(x, y):
        y[nv.thread_idx.x] = x[nv.thread_idx.x]

    ptx = kernel.compile(np.zeros(8, np.int64), np.zeros(8, np.int64), block=8).ptx
    assert re.findall(r"(?:ld|st)\.global\S*?(\d+)\s", ptx) == ["64", "64"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_holds_views_of_arrays_of_other_ranks_and_types(rng, order):
    @nv.kernel
    def kernel(x, y, out):
        t = nv.thread_idx.x
        row = x[t, ::-1] if t % 2 else y.view(nv.i32)[t : t + 4]
        for k in range(4):
            out[t, k] = row[k]

    x = rng.integers(99, size=(8, 4), dtype=np.int32)[::order]
    y, out = rng.integers(99, size=24, dtype=np.int16), np.zeros((8, 4), np.int32)
    kernel[1, 8](x, y, out)
    assert_array_equal(out, [x[t, ::-1] if t % 2 else y.view("i4")[t : t + 4] for t in range(8)])


def test_a_guarded_store_has_no_else():
    def guarded(x, on):
        x[0, :4].store(1.0, mask=on)
        nv.load_fragment(x, (0, 0), (3, 5), scope="warp").store(x, (1, 1))

    mlir = nv.kernel(guarded).compile(np.zeros((4, 8), np.float32), True, block=32).mlir
    assert "scf.if" in mlir and not re.search(r"else \{\s*\}", mlir)
