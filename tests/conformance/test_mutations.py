"""A kernel that loses a synchronising instruction is reported, or is listed with why not.

The usual run tries a few removals from a few kernels, and `pytest --sweeps` all.
"""

import fnmatch
import re

import pytest

import nvdsl as nv
from tests.conformance.corpus import CHAPTERS, COMPILED
from tests.conformance.mutations import mutants
from tests.conformance.ptx_text import only_kernel
from tests.conformance.survivors import HARMLESS
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim

#: Of these kernels, every so-manyth removal is in the usual run.
QUICK = {
    "nvdsl-ch3": 2,
    "nvdsl-ch5": 9,
    "cuda-tma_multicast-15": 1,
    "triton-dot_sm80_tf32": 2,
    "gluon-product_tmem": 2,
    "gluon-stealing_pair": 5,
}


def by_kernel(cases):
    """The cases that launch each kernel, under the name of the first."""
    groups = {}
    for case in cases:
        groups.setdefault((case.ptx(), case.trial().kernel), []).append(case)
    return {
        cases[0].name: cases for (ptx, name), cases in groups.items() if synchronises(ptx, name)
    }


def synchronises(ptx, name):
    return any(mutants(only_kernel(ptx, name)))


#: These take minutes each, and synchronise as `cuda-cutlass_sm100a-mxfp4_mxfp6`, the cooperative
#: Hopper kernel and Triton's other B200 kernels do.
LEFT_OUT = re.compile(r"cuda-cutlass_sm1(?!00a-mxfp4)|triton-flash_sm100")
KERNELS = by_kernel(case for case in COMPILED if not LEFT_OUT.match(case.name)) | {
    case.name: [case] for case in CHAPTERS[1:]
}


def listed(name):
    """Patterns for the labels of the removals that are listed for a kernel."""
    for kernels, reasons in HARMLESS.items():
        if fnmatch.fnmatch(name, kernels):
            for entry in ";".join(reasons.values()).split(";"):
                family, *numbers = entry.split()
                yield from (f"{family} {number}" for number in numbers)


def is_reported(mutant, cases):
    for case in cases:
        trial = case.trial()
        try:
            trial.launch(mutant.ptx)
        except nv.KernelError as error:
            assert error.kind != "unsupported", error
            return True
        # A wrong answer with no report is never excused.
        trial.check()
    return False


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("name", "step"), [*QUICK.items(), *(sweep(name, 1) for name in KERNELS)])
def test_each_removal_is_reported_or_explained(name, step):
    cases = KERNELS[name]
    everything = list(mutants(only_kernel(cases[0].ptx(), cases[0].trial().kernel)))
    labels = [mutant.label for mutant in everything]
    matches = {pattern: fnmatch.filter(labels, pattern) for pattern in listed(name)}
    assert labels and all(matches.values()), "the list names an instruction that is not there"
    excused = {label for found in matches.values() for label in found}

    surprises = [
        f"{mutant.label}, at line {mutant.line}, is "
        + ("listed, but reported" if mutant.label in excused else "neither reported nor listed")
        for mutant in everything[::step]
        if is_reported(mutant, cases) == (mutant.label in excused)
    ]
    assert not surprises, "\n".join(surprises)


def test_every_entry_of_the_list_names_a_kernel():
    assert not [pattern for pattern in HARMLESS if not fnmatch.filter(KERNELS, pattern)]


@pytest.mark.sweep
def test_no_kind_of_synchronisation_is_overlooked():
    orders = re.compile(r"bar\b|barrier\.|fence|wait|commit|acq|release|arrive|dealloc")
    # These also compute or copy something, or order nothing.
    kept = ("bar.red", "tensormap.cp_fenceproxy", "mbarrier.inval", "st.async", "red.async")
    for ptx in {cases[0].ptx() for cases in KERNELS.values()}:
        removed = {mutant.line for mutant in mutants(ptx)}
        for number, line in enumerate(ptx.splitlines(), 1):
            opcode = re.match(r"[\s{]*(?:@\S+\s+)?([a-z]\w*\.[\w.:]+)\s", line.replace(";", " "))
            if opcode and orders.search(opcode[1]) and not opcode[1].startswith(kept):
                assert number in removed, line
