"""Files with tensors, through each command."""

import ctypes
from ctypes import byref
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runner import stages
from tests.cli.test_export import ARGUMENT, ASSERTION, F64, SUCCESS, Array, load
from tests.compiler.mlir_text import line_of, source_of
from tests.driver import stand_in
from tests.tensors.tensor_text import allocated_bytes, compiled, function, matrices, numbers

SPMV = function(
    "%a: !s, %x: !v, %y: !v",
    "!v, index",
    """%r = linalg.matvec ins(%a, %x : !s, !v) outs(%y : !v) -> !v
    %count = sparse_tensor.number_of_entries %a : !s
    return %r, %count : !v, index""",
    s="tensor<?x?xf64, #CSR>",
    v="tensor<?xf64>",
)
A, X, Y = matrices(6, 4)[0], numbers(4), numbers(6)
COUNT = np.count_nonzero(A)


@pytest.fixture
def files(nvdsl):
    Path("spmv.mlir").write_text(SPMV)
    for name, array in {"a": A, "x": X, "y": Y}.items():
        np.save(name, array)
    return "spmv.mlir", "a.npy", "x.npy", "y.npy"


def test_run_saves_a_tensor_and_prints_a_number(nvdsl, files):
    assert nvdsl("run", *files, "--strict", "--save", "out.npz")[:2] == (0, f"{COUNT}\n")
    with np.load("out.npz") as saved:
        assert list(saved) == ["tensor0"]
        assert_array_equal(saved["tensor0"], Y + A @ X)


@pytest.mark.sweep
def test_run_prints_a_tensor(nvdsl, files):
    assert nvdsl("run", *files)[:2] == (0, f"{Y + A @ X}\n{COUNT}\n")


@pytest.mark.sweep
def test_from_python_with_views_of_one_array(files):
    a = np.asfortranarray(A)
    a.flags.writeable = False
    result, count = nv.run_mlir("spmv.mlir", a, a[3], a[::-1, 0], strict=True)
    assert_array_equal(result, A[::-1, 0] + A @ A[3])
    assert count == COUNT


def test_compile_gives_the_kernel(nvdsl, no_child, files):
    status, ptx, _ = nvdsl("compile", "spmv.mlir")
    assert status == 0 and ".entry kernel0" in ptx and "mul.rn.f64" in ptx


@pytest.mark.sweep
def test_every_stage_runs():
    names = stages.PASSES[: stages.PASSES.index("nvdsl-check-names")]
    for text in {stages.mlir_after(source_of(SPMV), name).decode() for name in names}:
        assert_array_equal(compiled(text)(A, X, Y)[0], Y + A @ X)


@pytest.mark.sweep
@pytest.mark.parametrize(("options", "failed"), [([], 0), (["--estimate-only"], 1)])
def test_profile_shows_the_product_at_its_line(nvdsl, files, options, failed):
    status, out, _ = nvdsl("profile", *options, *files)
    assert status == failed and "kernel0" in out
    assert f"spmv.mlir:{line_of(SPMV, 'matvec')}" in out + Path("spmv.profile.html").read_text()


def passed(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return byref(Array(array.ctypes.data, F64, array.ndim, array.shape, strides))


@stand_in.on_stand_in()
def test_an_export_writes_results_to_arrays_and_holds_nothing(driver, tmp_path):
    (tmp_path / "spmv.mlir").write_text(SPMV.replace("@main", "@spmv"))
    nv.export(tmp_path / "spmv.mlir", tmp_path / "libspmv.so")
    spmv, last_error = load(tmp_path / "libspmv.so", "spmv")
    y, out, count = Y.copy(), np.zeros(6), ctypes.c_int64()
    assert spmv(None, *map(passed, (A, X, y, out)), byref(count)) == SUCCESS
    assert_array_equal([out, y], [Y + A @ X, Y])
    assert count.value == COUNT and "cuLaunchKernelEx" in driver.calls
    assert spmv(None, *map(passed, (A, X, y, y)), None) == ARGUMENT
    assert spmv(None, *map(passed, (A, X, y, out[:5])), None) == ASSERTION
    assert "tensor0 and the result differ in size on axis 0" in last_error()
    big = np.ones((256, 256))
    before = allocated_bytes()
    for _ in range(8):
        assert spmv(None, *map(passed, (big, X, y, out)), None) == ASSERTION
    assert allocated_bytes() - before < big.nbytes


def test_an_executable_cannot_return_a_tensor(nvdsl, no_child):
    text = function("", "!t", "%a = arith.constant dense<1> : !t return %a : !t", t="tensor<2xi8>")
    Path("t.mlir").write_text(text)
    assert "@main returns a tensor, so it cannot be" in nvdsl("export", "t.mlir", "-o", "t").err


def test_export_names_a_constant_without_its_data(nvdsl):
    body = "%a = arith.constant dense_resource<__elided__> : !t\nreturn %a : !t"
    Path("t.mlir").write_text(text := function("", "!t", body, t="tensor<2xi8>"))
    error = nvdsl("export", "t.mlir", "-o", "t.so").err
    assert f"t.mlir:{line_of(text, 'elided')}: error: resource does not exist" in error
