"""Each simulated GPU's limits, and its instructions, which ptxas is the judge of."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler import toolchain
from nvdsl.sim.hardware import Target
from nvdsl.sim.ptx.parser import parse
from nvdsl.sim.ptx.syntax import Function
from nvdsl.sim.targets import refusals
from tests.conformance.instructions import FORMS
from tests.conformance.instructions.form import HEADER
from tests.sim.support import ptx, run_ptx
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim

CORPUS = sorted((Path(__file__).parents[1] / "conformance" / "ptx").glob("*/*.ptx"))
TARGETS = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100a", "sm_103a", "sm_120a"]


def retargeted(text, target):
    text = re.sub(r"\.target\s+\w+", f".target {target}", text)
    return re.sub(r"\.version\s+\S+", ".version 9.1", text)


def refused_lines(text, target, folder):
    """By the simulator, and by ptxas."""
    text = retargeted(text, target)
    module, (number, suffix) = parse(text), re.findall(r"(\d+)(\w?)", target)[0]
    functions = [each for each in module.scope.names.values() if isinstance(each, Function)]
    own = Target(int(number), suffix)
    ours = {error.place.line for each in functions for error in refusals(module, each, own)}
    # The last kernel is wrong for every target, so that ptxas stops after parsing.
    (folder / "k.ptx").write_text(text + "\n.entry wrong() { mov.u32 nothing, 0; }\n")
    command = [toolchain.ptxas(), "-arch", target, "k.ptx"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    assert "nothing" in log, log
    lines = text.splitlines()
    theirs = set(map(int, re.findall(r"line (\d+); error.*(?:\.target|sm_\d)", log)))
    theirs = {line for line in theirs if ";" in lines[line - 1]}
    return ({lines[line - 1].strip() for line in found} for found in (ours, theirs))


@pytest.mark.parametrize("target", [each if each == "sm_80" else sweep(each) for each in TARGETS])
def test_the_arithmetic_that_is_refused_is_what_ptxas_refuses(target, tmp_path):
    ours, theirs = refused_lines(HEADER + "".join(form.entry() for form in FORMS), target, tmp_path)
    assert ours == theirs


@pytest.mark.sweep
@pytest.mark.parametrize("path", CORPUS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_other_compilers_instructions_are_refused_where_ptxas_refuses_them(path, tmp_path):
    for target in TARGETS:
        ours, theirs = refused_lines(path.read_text(), target, tmp_path)
        assert ours == theirs, target


@pytest.mark.nvdsl_on("h100")
def test_an_instruction_is_refused_by_the_ptxs_target_and_not_the_gpus():
    with pytest.raises(nv.CompileError, match=r"`elect.sync` needs sm_90 or later, .* is sm_80"):
        run_ptx(retargeted(ptx("elect.sync _|p, -1;"), "sm_80"))


@pytest.mark.nvdsl_on("a100", "b200")
def test_ptx_for_another_gpu_names_the_setting():
    with pytest.raises(nv.DeviceError, match=r"(?s)is for sm_90a.*NVDSL_SIM_GPU to h100"):
        run_ptx(ptx(""))


@nv.kernel
def describe(out):
    out[0] = nv.target().compute_capability[0]
    out[1] = nv.ptx("mov.u32 $0, %nsmid;", returns=nv.i32)


def test_one_process_compiles_for_and_runs_on_each_gpu(monkeypatch):
    for name, expected in {"a100": [8, 108], "b200": [10, 148], "rtx5090": [12, 170]}.items():
        monkeypatch.setenv("NVDSL_SIM_GPU", name)
        on_host, on_device = np.zeros(2, np.int32), nv.zeros(2, nv.i32)
        for out in on_host, on_device, on_device:
            describe[1, 1](out)
        assert on_host.tolist() == on_device.numpy().tolist() == expected


def test_arrays_of_two_simulated_gpus_do_not_mix(monkeypatch):
    @nv.kernel
    def copy(x, y):
        x[0] = y[0]

    monkeypatch.setenv("NVDSL_SIM_GPU", "a100")
    x = nv.zeros(1, nv.i32)
    monkeypatch.setenv("NVDSL_SIM_GPU", "b200")
    with pytest.raises(nv.ArgumentError, match=r"x is on the simulated A100 SXM, but y .* B200"):
        copy[1, 1](x, nv.zeros(1, nv.i32))


@pytest.mark.nvdsl_on("rtx4090")
def test_a_gpus_own_limits_hold():
    kernel = nv.load_ptx(retargeted(ptx(""), "sm_80"))["k"]
    with pytest.raises(nv.ArgumentError, match="the limit is 101376"):
        kernel.configure(grid=1, block=32, shared_bytes=100 << 10)(np.zeros(1))
    with pytest.raises(nv.ArgumentError, match="a cluster has 2 blocks"):
        kernel.configure(grid=2, block=32, cluster=2)(np.zeros(1))
