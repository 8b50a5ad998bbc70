"""Other compilers' kernels, and our own, give NumPy's answers, and raise no report."""

import re
import subprocess

import pytest

from nvdsl.compiler import toolchain
from tests.conformance import hardware
from tests.conformance.case import PTX_FOLDER
from tests.conformance.corpus import ALL, BLACKWELL_FORMS, CASES, COMPILED, FORMS
from tests.conformance.instructions.form import HEADER
from tests.conformance.ptx_text import kernel_names, retargeted
from tests.hardware.results import is_stand_in
from tests.sweeps import sweep

#: The usual run keeps three of CUTLASS's kernels. The ops have their own tests.
SLOW = re.compile(
    r"cuda-cutlass(-pingpong|_sm100a[-_](?!mxfp4)|_sm120a)|nvdsl-(attention|matmul)"
    r"|triton-(flash_sm100|tma_dot_scaled_mixed)"
)


@pytest.fixture(scope="module")
def recorded():
    recordings = hardware.recordings()
    assert not any(is_stand_in(each.gpu) for each in recordings), "the stand-in is not hardware"
    return recordings


@pytest.mark.parametrize("name", [sweep(name) if SLOW.match(name) else name for name in CASES])
def test_case(name, recorded):
    hardware.verify(CASES[name], recorded)


def test_no_case_hides_another():
    assert len(CASES) == len(ALL)


def test_every_kept_kernel_has_a_case():
    launched = {(case.ptx(), case.trial().kernel) for case in COMPILED}
    texts = {path.name: path.read_text() for path in PTX_FOLDER.glob("*/*.ptx")}
    idle = [
        f"{file}: {kernel}"
        for file, ptx in texts.items()
        for kernel in kernel_names(ptx)
        if (ptx, kernel) not in launched
    ]
    assert texts and not idle


@pytest.mark.parametrize("forms", [FORMS, BLACKWELL_FORMS], ids=lambda forms: forms[0].target)
def test_ptxas_accepts_every_instruction_form(tmp_path, forms):
    source, target = tmp_path / "forms.ptx", forms[0].target
    source.write_text(retargeted(HEADER, target) + "".join(form.entry() for form in forms))
    command = [toolchain.ptxas(), f"-arch={target}", "-O0", source]
    ptxas = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ptxas.returncode == 0, ptxas.stderr
