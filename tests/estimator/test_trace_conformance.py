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
from tests.conformance import ptx_text
from tests.conformance.case import gpu_for
from tests.conformance.corpus import CASES, CHAPTERS, COMPILED, FORMS, OPERATIONS
from tests.conformance.instructions import BLACKWELL_FORMS
from tests.conformance.instructions.form import HEADER
from tests.conformance.porting import CannotRun, ptx_for
from tests.conformance.ptx_text import only_kernel, target_of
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
    "|generic_pointers|warp_specialized|device_tensor_map|flash_sm|im2col_wide|async_releases"
)
#: A trace takes a store with a mask of bytes or words to write them all.
MASKS_STORES = re.compile("clear_and_mask|wide_accesses")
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
        each.check(has_masked_stores=bool(MASKS_STORES.search(name)))


def retargeted(ptx):
    """For the simulated GPU, whose own SASS it then becomes."""
    return ptx_text.retargeted(ptx, GPUS[config.sim_gpu()].target)


def on_blackwell(name):
    case, gpu = CASES[name], config.sim_gpu()
    trial = case.trial()
    try:
        ptx = retargeted(ptx_for(case, trial, config.SIM_GPUS[gpu]))
    except CannotRun as reason:
        pytest.skip(str(reason))
    if gpu == "rtx5090" and re.search(
        r"cp\.async\.bulk\S*multicast", only_kernel(ptx, trial.kernel)
    ):
        with pytest.raises(nv.EstimateError, match="call of the driver"):
            compare(lambda: trial.launch(ptx))
        return
    for each in compare(lambda: trial.launch(ptx)):
        assert not each.refusal and (MAY_GUESS.search(name) or not each.guesses)
        each.check(has_masked_stores=bool(MASKS_STORES.search(name)))


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize("name", ["gluon-stealing_pair", "cuda-recursion"])
def test_part_of_the_corpus_on_the_b200(name):
    on_blackwell(name)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
@pytest.mark.parametrize("name", [each.name for each in COMPILED])
def test_corpus_as_blackwells_sass(name):
    on_blackwell(name)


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


@pytest.mark.nvdsl_on("b200")
def test_packed_floats(one_disassembly):
    check_forms([form for form in BLACKWELL_FORMS if "f32x2" in form.name][::5])


@pytest.mark.nvdsl_on("rtx5090")
def test_integers_of_64_bits(one_disassembly):
    check_forms([x for x in FORMS if re.fullmatch(r"(add|sub|min|selp|setp_lt)_[sub]64", x.name)])


def check_forms(forms):
    assert forms
    header, faults = retargeted(HEADER), []
    kernels = nv.load_ptx(header + "".join(form.entry() for form in forms))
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
