"""Every op of `gpu` and `nvgpu` runs to NumPy's values, or is refused by name at its line."""

import importlib
import re

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler.gpu_binary import UNITS
from nvdsl.compiler.kernels import compile_gpu_module
from nvdsl.compiler.options import Options
from nvdsl.host_program.lowering.pipeline import lower_host
from nvdsl.ir.rewriting import children, op_names
from nvdsl.runner import stages
from nvdsl.runner.reading import Target, parse
from tests.compiler.mlir_text import launch, line_of, main, run, source_of
from tests.compiler.op_cases import copies, host, tensor_cores, threads  # noqa: F401
from tests.compiler.op_cases.case import CASES
from tests.compiler.op_cases.refusals import REFUSALS, WHOLE_OPS

ONE = np.ones(1, np.int32)


@pytest.mark.nvdsl_on("h100")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sweep] * sweep) for name, (_, sweep) in CASES.items()],
)
def test_values(name, rng, capfd):
    case = CASES[name][0](rng)
    run(case.text, *case.arrays.values())
    for array, expected in case.expected.items():
        np.testing.assert_array_equal(case.arrays[array], expected, array)
    assert capfd.readouterr().out == case.printed


@pytest.mark.parametrize("refusal", REFUSALS, ids=[f"{r.op}: {r.message}" for r in REFUSALS])
def test_refusals(refusal):
    with pytest.raises(nv.CompileError) as raised:
        ((arch, module),) = stages.load([Target(source_of(refusal.text), refusal.arch)]).items()
        lower_host(module)
        for unit in children(module, *UNITS):
            compile_gpu_module(unit, Options(arch))
    error = raised.value
    assert re.search(refusal.message, str(error), re.DOTALL) and refusal.op in error.cause
    assert error.place[:2] == ("t.mlir", line_of(refusal.text, "// here"))
    # MLIR's verifier, whose message starts with the op's name, has no remedies.
    assert error.remedy or re.match(f"'{refusal.op}'(:| op )", error.cause)


def test_another_device_is_refused_at_run_time():
    text = main("%number = memref.load %x[%c0] : !x\ngpu.set_default_device %number", x=ONE)
    with pytest.raises(nv.KernelError, match="only device 0") as raised:
        run(text, ONE)
    assert raised.value.place[:2] == ("t.mlir", line_of(text, "set_default_device"))


def test_a_helper_that_passes_an_nvgpu_type_to_itself_is_refused():
    call = "func.call @wait(%token) : (!token) -> ()"
    helper = f"""!token = !nvgpu.device.async.token
        func.func private @wait(%token: !token) {{ nvgpu.device_async_wait %token
          {call} return }} // here"""
    text = main(launch(f"%token = nvgpu.device_async_create_group {call}"), helper)
    with pytest.raises(nv.CompileError, match="@wait calls itself") as raised:
        run(text)
    assert raised.value.place[:2] == ("t.mlir", line_of(text, "// here"))


@pytest.fixture(scope="module")
def lowered():
    """The ops of the cases in the default run."""
    cases = [build(np.random.default_rng(0)) for build, sweep in CASES.values() if not sweep]
    names = {name for case in cases for name in op_names(parse(source_of(case.text)))}
    return {name for name in names if name.startswith(("gpu.", "nvgpu."))}


def test_every_op_of_the_bindings_runs_or_is_refused(lowered):
    registered = {
        op.OPERATION_NAME
        for dialect in ("gpu", "nvgpu")
        for op in vars(importlib.import_module(f"mlir.dialects.{dialect}")).values()
        if getattr(op, "OPERATION_NAME", "").startswith(f"{dialect}.")
    }
    refused = {refusal.op for refusal in WHOLE_OPS}
    assert lowered == registered - refused and refused < registered


def test_the_manual_lists_every_op(lowered, request):
    _, *sections = (request.config.rootpath / "docs/mlir-ops.md").read_text().split("\n## ")
    listed = {"lowered": [], "refused": []}
    for section in sections:
        first_column = " ".join(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
        names = re.findall(r"`((?:nv)?gpu\.[\w.]+)`", first_column)
        listed["refused" if section.startswith("Refused") else "lowered"] += names
    assert sorted(listed["lowered"]) == sorted(lowered)
    assert sorted(listed["refused"]) == sorted(refusal.op for refusal in WHOLE_OPS)
