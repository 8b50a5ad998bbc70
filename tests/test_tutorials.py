import inspect
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from tests.sweeps import sweep

CHAPTERS = sorted(Path(__file__).parents[1].glob("tutorials/ch*.py"))


@pytest.mark.parametrize("number", range(7))
def test_a_chapter_checks_itself(number, capfd, monkeypatch):
    # Chapter 6 selects its own simulator.
    for name in "NVDSL_DEVICE", "NVDSL_SIM_GPU":
        monkeypatch.setenv(name, os.environ.get(name, ""))
    runpy.run_path(str(CHAPTERS[number]), run_name="__main__")
    output = capfd.readouterr().out
    assert f"ch{number}: matches NumPy" in output
    # What the chapter's last comment says.
    limits = {3: ["idle SMs"], 4: ["L2"], 5: ["tensor cores"], 6: ["tensor cores"]}
    assert re.findall("limited by (.*)", output) == limits.get(number, [])


def test_four_threads_say_hello(capfd):
    runpy.run_path(str(CHAPTERS[0]))["hello"][1, 4](10)
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == [f"thread {t} has {10 + t * t}" for t in range(4)]


@pytest.mark.parametrize(("number", "block", "in_a_row"), [(4, 128, 8), (5, 384, 4)])
def test_the_gemms_use_the_hardware_as_written(number, block, in_a_row):
    chapter = runpy.run_path(str(CHAPTERS[number]))
    a, c = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float32)
    compiled = chapter["gemm"].compile(*chapter["arguments"](a, a, c), 4, block=block)
    assert "UTMALDG" in compiled.sass
    assert ("USETMAXREG" in compiled.sass) == (number == 5)
    # Products are back to back if no arrive or wait stands between them.
    tensor_ops = " ".join(re.findall(r"\b(HGMMA|WARPGROUP)\.", compiled.sass))
    assert " ".join(["HGMMA"] * in_a_row) in tensor_ops
    assert compiled.resources.spill_store_bytes == compiled.resources.stack_bytes == 0
    assert "Performance Loss" not in compiled.log


@pytest.mark.parametrize("shape", [(1, 1, 1), (129, 257, 65), (64, 8, 0), (0, 8, 8), (7, 300, 640)])
@pytest.mark.parametrize("dtype", [nv.f16, nv.bf16], ids=str)
def test_chapter_5_takes_any_size(rng, shape, dtype, chapter_5):
    m, n, k = shape
    a, b = rng.integers(-3, 4, (m, k)).astype(dtype), rng.integers(-3, 4, (k, n)).astype(dtype)
    np.testing.assert_array_equal(
        chapter_5["matmul"](a, b), a.astype(np.float32) @ b.astype(np.float32)
    )


def test_chapter_5s_kernel_is_short(chapter_5):
    assert len(inspect.getsourcelines(chapter_5["gemm"])[0]) < 60


@pytest.fixture(scope="module")
def chapter_5():
    return runpy.run_path(str(CHAPTERS[5]))


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize("shape", [(1, 1, 1), sweep((257, 513, 65)), sweep((64, 8, 0))])
def test_chapter_6_takes_any_size(rng, shape, chapter_6):
    m, n, k = shape
    a, b = (rng.integers(-3, 4, sides).astype(nv.bf16) for sides in ((m, k), (k, n)))
    np.testing.assert_array_equal(
        chapter_6["matmul"](a, b), a.astype(np.float32) @ b.astype(np.float32)
    )


def test_chapter_6s_kernel_is_short_and_uses_the_hardware_as_written(chapter_6):
    assert len(inspect.getsourcelines(chapter_6["gemm"])[0]) < 50
    a, c = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float32)
    arguments = chapter_6["arguments"](a, a, c)
    compiled = chapter_6["gemm"].compile(*arguments, block=256, cluster=2, arch="sm_100a")
    for step in "UTMALDG.2D.2CTA", "UTCHMMA.2CTA", "UTCBAR.2CTA", "LDTM", "UGETNEXTWORKID":
        assert step in compiled.sass
    assert compiled.resources.spill_store_bytes == compiled.resources.stack_bytes == 0
    assert "Performance Loss" not in compiled.log


@pytest.fixture(scope="module")
def chapter_6():
    return runpy.run_path(str(CHAPTERS[6]))
