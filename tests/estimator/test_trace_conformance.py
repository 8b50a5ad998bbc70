"""The tracer against the simulator, on other compilers' kernels and on every instruction form.

A part is tried, unless NVDSL_TEST_ALL_TRACES is set.
"""

import functools
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import config
from nvdsl.compiler import toolchain
from nvdsl.estimator.gpus import GPUS
from nvdsl.estimator.sass import cubins
from nvdsl.tuning.interception import launches_of
from tests.conformance.case import gpu_for
from tests.conformance.corpus import CASES, CHAPTERS, COMPILED, FORMS, OPERATIONS
from tests.conformance.instructions.form import HEADER
from tests.conformance.ptx_text import target_of
from tests.estimator.differential import compare, traced
from tests.fuzz.programs import Writer
from tests.fuzz.test_programs import arrays_for, by_nvdsl, by_python

pytestmark = pytest.mark.nvdsl_sim

EVERYTHING = bool(os.environ.get("NVDSL_TEST_ALL_TRACES"))
QUICK = ["cuda-cub-merge_sort", "cuda-cutlass-cooperative", "cuda-masked_reductions"]
EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
#: Locks and flags, calls through pointers, variables, and tensor maps made on the device.
MAY_GUESS = re.compile(
    "atomics|lock|chained_scan|grid_barrier|function_pointers|initialised_data|libdevice-f64"
    "|generic_pointers|warp_specialized|device_tensor_map"
)
#: The forms that no path is likely to depend on, whose results a trace does not know.
NOT_DECODED = re.compile(
    "sad|dp[24]a|add_[us]16x2|prmt_b32_|xorsign|^set_.*x2$|approx.*f16|cvt_sat_|cvt_r.i_u8_f32"
    "|tf32|satfinite|e4m3|e5m2|cvt_pack"
)


@pytest.mark.parametrize(
    "name", [each.name for each in (*COMPILED, *CHAPTERS, *OPERATIONS)] if EVERYTHING else QUICK
)
def test_corpus(name, monkeypatch):
    if ptx := CASES[name].ptx():
        monkeypatch.setenv("NVDSL_SIM_GPU", gpu_for(target_of(ptx)))
    for each in compare(CASES[name].run):
        assert not each.refusal and (MAY_GUESS.search(name) or not each.guesses)
        each.check()


def retargeted(ptx):
    """For the simulated GPU, whose own SASS it then becomes."""
    ptx = re.sub(r"\.version \S+", ".version 9.0", ptx)
    return re.sub(r"\.target \w+", f".target {GPUS[config.sim_gpu()].target}", ptx)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
@pytest.mark.parametrize("case", COMPILED, ids=lambda case: case.name)
def test_older_corpus_as_blackwells_sass(case):
    if re.search(r"wgmma\.|\.target sm_1", case.ptx()):
        pytest.skip("it is for one chip")
    for each in compare(lambda: case.trial().launch(retargeted(case.ptx()))):
        assert not each.refusal and (MAY_GUESS.search(case.name) or not each.guesses)
        each.check()


@pytest.mark.skipif(not EVERYTHING, reason="NVDSL_TEST_ALL_TRACES is not set")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path):
    for each in compare(lambda: runpy.run_path(str(path), run_name="__main__")):
        each.check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", range(200 if EVERYTHING else 1))
def test_generated_program(seed):
    program, rng = Writer(seed).program(), np.random.default_rng(seed)
    arguments = program.source, arrays_for(program, rng), (int(rng.integers(-3, 9)), rng.normal())
    try:
        by_python(*arguments)
    except IndexError:
        pytest.skip("it indexes out of range on purpose")
    try:
        comparisons = compare(lambda: by_nvdsl(*arguments))
    except nv.CompileError:
        assert program.may_be_refused
        pytest.skip("it does not compile, on purpose")
    for each in comparisons:
        each.check(has_dead_loads=True)


@pytest.fixture
def one_disassembly(monkeypatch, tmp_path):
    """nvdisasm takes half a second to start, so it lists all of a module's kernels at once."""

    @functools.cache
    def listings(cubin):
        (path := tmp_path / "forms.cubin").write_bytes(cubin)
        text = toolchain.output_of(toolchain.tool("nvdisasm"), "-c", "-hex", path)
        return dict(re.findall(r"(?s)\.section\s+\.text\.(\w+),(.*?)(?=\.section\s|\Z)", text))

    def listing(cubin, symbol, _):
        return listings(cubin)[cubins._contents(cubin)[1][symbol]]

    monkeypatch.setattr(cubins, "_listing", listing)


def test_instruction_forms(one_disassembly):
    check_forms(FORMS if EVERYTHING else FORMS[::11])


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
def test_instruction_forms_as_blackwells_sass(one_disassembly):
    check_forms(FORMS)


def check_forms(forms):
    kernels, faults = nv.load_ptx(retargeted(HEADER) + "".join(x.entry() for x in forms)), []
    for form in forms:
        trial = form.case().trial()
        arrays = [nv.to_device(each.view(f"u{each.itemsize}")) for each in trial.args]
        (launch,) = launches_of(functools.partial(kernels[form.name][1, trial.block], *arrays))
        stored = sorted(traced(launch).values.items())
        if any(value < 0 for _, (value, _) in stored):
            faults += [] if NOT_DECODED.search(form.name) else [f"{form.name} is not decoded"]
            continue
        data = b"".join(value.to_bytes(nbytes, "little") for _, (value, nbytes) in stored)
        trial.outputs[0].array.reshape(-1).view(np.uint8)[:] = list(data)
        faults += [f"{form.name} is wrong"] if trial.outputs[0].mismatches().any() else []
    assert not faults, "\n".join(faults)
