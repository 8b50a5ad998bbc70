"""`nvdsl compile`."""

import io
import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from nvdsl.runner.stages import PASSES
from tests.compiler.mlir_text import PROGRAMS

KERNELS = Path(__file__).with_name("kernels.py")
SQUARES = PROGRAMS / "squares.mlir"
SAXPY = f"{KERNELS}:saxpy", "--signature", "f32, f32[:], f32[:]"


def test_the_default_is_ptx_for_the_inferred_architecture(nvdsl):
    status, out, _ = nvdsl("compile", SQUARES)
    assert status == 0
    assert re.findall(r"^\.(?:target|visible \.entry) (\w+)", out, re.MULTILINE) == [
        *("sm_75", "square", "sm_75", "reverse")
    ]


@pytest.mark.parametrize(
    ("words", "present", "absent"),
    [
        (["--emit", "mlir"], "scf.if", "llvm.func"),
        (["--after", "convert-scf-to-cf"], "cf.cond_br", "scf.if"),
        (["--after", "convert-gpu-to-nvvm"], "nvvm.read.ptx.sreg.tid.x", "gpu.thread_id"),
        (["--after", "host:nvdsl-lower-gpu-ops"], "call @nvdslrt_launch", "gpu.launch_func"),
        (["--emit", "llvm"], "define ptx_kernel void @saxpy", "nvdslrt"),
        (["--emit", "host-llvm"], "declare i32 @nvdslrt_launch", "ptx_kernel"),
        (["--block", "16,4", "--arch", "sm_80"], ".reqntid 16, 4, 1", "sm_90"),
        (["--emit", "sass"], "FFMA", ".version"),
        (["--emit", "log", "--ptxas-options=-O1 -maxrregcount=8"], "register.* 8 ", "FFMA"),
    ],
)
def test_each_stage_of_a_python_kernel(nvdsl, no_child, words, present, absent):
    status, out, err = nvdsl("compile", *SAXPY, *words)
    assert (status, err) == (0, "")
    assert re.search(present, out) and absent not in out


def test_a_signature_with_tuples_constants_and_layouts(nvdsl, no_child):
    def parameters(array):
        signature = f"({array}, int), value=WIDTH + 1, dtype=nv.f16"
        out = nvdsl(
            "compile", "tests.cli.kernels:fill", "--signature", signature, "--emit=mlir"
        ).out
        assert "5.000000e+00 : f16" in out
        return re.search(r"func.func @fill_call.*", out)[0]

    assert re.search(r"strided<\[\?, 1\]>> \{nvdsl.alignment = 16.*row_al", parameters("f16[:, :]"))
    assert re.search(r"\[\?, 1\]>> \{nvdsl.device(?!.*align)", parameters("unaligned(f16[:, :])"))
    assert "strided<[?, ?]>" in parameters("strided(f16[:, :])")
    assert "nvdsl.device" not in parameters("host(f16[:, :])")


def test_the_suffix_chooses_the_stage(nvdsl, no_child):
    assert nvdsl("compile", SQUARES, "--module", "second", "-o", "k.cubin") == (0, "", "")
    cubin = ELFFile(io.BytesIO(Path("k.cubin").read_bytes()))
    assert cubin.get_section_by_name(".text.reverse")


def test_several_architectures_give_a_fatbin(nvdsl, no_child):
    assert nvdsl("compile", *SAXPY, "--arch=sm_75,sm_90a", "--arch=sm_120", "-o", "k").status == 0
    data = Path("k").read_bytes()
    starts = [found.start() for found in re.finditer(b"\x7fELF", data)]
    archs = [ELFFile(io.BytesIO(data[start:]))["e_flags"] >> 8 & 0xFF for start in starts]
    assert data.startswith(bytes.fromhex("50ed55ba")) and archs == [75, 90, 120]
    # A cubin keeps its own PTX with zeros for line ends, so this is the one for newer cards.
    assert re.findall(rb"\n\.target (\w+)\n", data) == [b"sm_120"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([SQUARES, "-o", "k.cubin"], "Choose one of first, second with --module"),
        ([SQUARES, "--module", "third"], "no gpu.module named third"),
        ([SQUARES, "--arch", "sm_70"], "'sm_70' is not an architecture"),
        ([SQUARES, "--arch", "sm_80,sm_90", "--emit", "cubin"], "cubin is for one architecture"),
        ([SQUARES, "--block", "32"], "only for Python"),
        ([SQUARES, "-o", "absent/k.ptx"], "absent/k.ptx cannot be written"),
        ([KERNELS], "which kernel is meant"),
        ([f"{KERNELS}:gemm"], "It has saxpy, fill, twice"),
        (["absent.py:gemm"], "there is no file absent.py"),
        ([SAXPY[0]], "Its parameters are (alpha, x, y)"),
        ([*SAXPY[:2], "f32, f32[8], f32[:]"], "each axis is written as a colon"),
        ([*SAXPY[:2], "f32, f33[:]"], "name 'f33' is not defined"),
    ],
)
def test_refusals(nvdsl, no_child, words, message):
    status, out, err = nvdsl("compile", *words)
    assert (status, out) == (1, "") and message in err
    assert "nvdsl/cli" not in err


def test_the_input_is_never_overwritten(nvdsl):
    Path("k.mlir").write_text("// mine")
    assert "would replace the input" in nvdsl("compile", "k.mlir", "-o", "./k.mlir").err
    assert Path("k.mlir").read_text() == "// mine"


def test_the_manual_gives_a_reason_for_every_pass(request):
    manual = (request.config.rootpath / "docs/pipeline.md").read_text()
    listed = re.findall(r"^\| `([a-z0-9-]+)` \|", manual, re.MULTILINE)
    # Only the JIT has this one, so `nvdsl compile` cannot stop after it.
    listed.remove("nvdsl-poll-in-loops")
    assert listed == [name.removeprefix("host:") for name in PASSES]
