"""The MLIR that nvdsl writes, at any stage, loads and runs again."""

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl.runner import stages
from tests.compiler.mlir_text import PROGRAMS, run, source_of


@nv.kernel
def scale(alpha, x, y):
    y[nv.block_idx.x, nv.thread_idx.x] += alpha * x[nv.block_idx.x, nv.thread_idx.x]


def test_a_dump_runs_again_with_an_edit(tmp_path, monkeypatch, rng):
    x, y = rng.random((2, 3, 8), np.float32)
    monkeypatch.setenv("NVDSL_DUMP", str(tmp_path))
    nv.kernel(scale.__wrapped__)[3, 5](2.0, x, y.copy())
    monkeypatch.delenv("NVDSL_DUMP")
    (dump,) = tmp_path.glob("*.mlir")
    dump.write_text(dump.read_text().replace("arith.addf", "arith.subf"))
    x, y = x[:, :5], y[:, :5]
    expected = y - 2 * x
    run(dump, 3, 1, 1, 2.0, x, y)
    np.testing.assert_allclose(y, expected, atol=1e-6)


def test_what_was_traced_apart_or_together_must_stay_so():
    x, y = np.ones((2, 1, 4), np.float32)
    apart = scale.compile(2.0, x, y, block=4).mlir
    together = scale.compile(2.0, x, x, block=4).mlir
    with pytest.raises(nv.ArgumentError, match="x and y are one array"):
        run(apart, 1, 1, 1, 2.0, x, x)
    with pytest.raises(nv.KernelError, match="traced for x and y that overlap"):
        run(together, 1, 1, 1, 2.0, x, y)
    run(together, 1, 1, 1, 2.0, x, x)
    np.testing.assert_array_equal(x, 3)


def test_a_host_program_keeps_the_types_that_mlir_lacks():
    @nv.kernel
    def pick(flags, small, large, out):
        i = nv.thread_idx.x
        out[i] = large if flags[i] else nv.u32(nv.f32(small))

    @nv.host
    def program(flags, small, large):
        out = nv.empty(2, nv.u32)
        pick[1, 2](flags, small, large, out)
        return out[0], out[1], flags[0]

    args = np.array([True, False]), ml_dtypes.float8_e4m3fn(6), np.uint32(2**32 - 2)
    text = program.compile(*args).mlir
    assert run(text, args[0], 6.0, 2**32 - 2) == (2**32 - 2, 6, True)


def after(program, name):
    return stages.mlir_after(source_of(program), name).decode()


def test_every_stage_of_a_program_runs(capfd):
    texts = {after(PROGRAMS / "squares.mlir", name) for name in (None, *stages.PASSES)}
    assert len(texts) > 10
    for text in texts:
        run(text)
        assert capfd.readouterr().out.endswith("[25,  16,  9,  4,  1,  0]\n")


@pytest.mark.parametrize("name", ["nvdsl-prepare-parameters", "convert-gpu-to-nvvm"])
def test_tensor_maps_survive_a_stage(name, rng):
    a, b = rng.integers(-3, 4, (2, 128, 128)).astype(np.float16)
    c = np.zeros((64, 128), np.float32)
    run(after(PROGRAMS / "gemm_hopper.mlir", name), a[:64], b, c)
    np.testing.assert_array_equal(c, a[:64].astype("f4") @ b)
