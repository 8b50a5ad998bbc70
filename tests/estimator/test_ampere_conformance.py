"""The tracer against the simulator, on the corpus and on generated programs as sm_80 and sm_89."""

import re

import pytest

from nvdsl import config
from nvdsl.compiler import Options, ptxas
from nvdsl.errors import Error
from nvdsl.estimator.gpus import GPUS
from tests.conformance.corpus import COMPILED, FORMS
from tests.conformance.instructions.form import HEADER
from tests.conformance.ptx_text import only_kernel
from tests.estimator import test_trace_conformance as hopper
from tests.estimator.differential import compare
from tests.estimator.test_trace_conformance import one_disassembly  # noqa: F401

pytestmark = [pytest.mark.sweep, pytest.mark.nvdsl_sim, pytest.mark.nvdsl_on("a100", "rtx4090")]


def refusal(ptx):
    try:
        ptxas.assemble(ptx, Options(GPUS[config.sim_gpu()].target))
    except Error as error:
        return str(error)
    return None


@pytest.mark.parametrize("case", COMPILED, ids=lambda case: case.name)
def test_corpus(case):
    trial = case.trial()
    ptx = hopper.retargeted(only_kernel(case.ptx(), trial.kernel))
    if re.search(r"wgmma\.|tcgen05\.|cp\.async\.bulk", ptx) or refusal(ptx):
        pytest.skip("it needs a later chip")
    for each in compare(lambda: trial.launch(ptx)):
        assert not each.refusal and (hopper.MAY_GUESS.search(case.name) or not each.guesses)
        each.check()


@pytest.mark.usefixtures("one_disassembly")
def test_instruction_forms():
    header = hopper.retargeted(HEADER)
    hopper.check_forms([form for form in FORMS if not refusal(header + form.entry())])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", range(8))
def test_generated_program(seed):
    hopper.test_generated_program(seed)
