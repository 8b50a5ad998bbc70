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
from tests.compiler.mlir_text import line_of, run, source_of
from tests.compiler.op_cases import copies, host, tensor_cores, threads  # noqa: F401
from tests.compiler.op_cases.case import CASES
from tests.compiler.op_cases.refusals import REFUSALS, WHOLE_OPS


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
