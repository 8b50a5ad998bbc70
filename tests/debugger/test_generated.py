"""Generated kernels with a breakpoint somewhere, against the locals that Python has there."""

import ast
import random
import sys

import numpy as np
import pytest

import nvdsl as nv
from tests.fuzz.programs import Writer
from tests.fuzz.test_programs import THREADS, arrays_for, by_nvdsl, by_python, mostly_without_ptxas


def with_breakpoint(source, seed):
    tree = ast.parse(source)
    program = next(node for node in tree.body if getattr(node, "name", "") == "program")
    kinds = ast.If, ast.For, ast.While
    bodies = [program.body] * 2 + [n.body for n in ast.walk(program) if isinstance(n, kinds)]
    body = (draws := random.Random(seed)).choice(bodies)
    body.insert(draws.randint(len(body) // 2, len(body)), ast.parse("breakpoint()").body[0])
    return ast.unparse(tree) + "\n"


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("seed", range(60))
def test_numbers_are_those_that_python_has(seed, monkeypatch):
    program, rng = Writer(seed).program(), np.random.default_rng(seed)
    arrays, numbers = arrays_for(program, rng), (int(rng.integers(-3, 9)), rng.normal())
    source, expected, found = with_breakpoint(program.source, seed), [], []

    def in_python():
        frame = sys._getframe(1)
        # `thread` counts the calls.
        thread = frame.f_globals["thread"].__self__
        expected.append((int(repr(thread)[6:-1]) - 1, dict(frame.f_locals)))

    def in_kernel():
        frame = sys._getframe(1)
        here = np.flatnonzero(~np.ma.getmaskarray(frame.f_globals["nv"].thread_rank))
        found.extend((thread, dict(frame.f_locals)) for thread in here)

    monkeypatch.setattr(sys, "breakpointhook", in_python)
    try:
        by_python(source, arrays, numbers)
    except IndexError:
        pytest.skip("the program indexes out of range")
    monkeypatch.setattr(sys, "breakpointhook", in_kernel)
    with mostly_without_ptxas(2):
        try:
            by_nvdsl("import nvdsl as nv\n" + source, arrays, numbers)
        except nv.CompileError:
            with pytest.raises(nv.CompileError):
                by_nvdsl(program.source, arrays, numbers)
            return
    found.sort(key=lambda stop: stop[0])
    assert [thread for thread, _ in found] == [thread for thread, _ in expected]
    for (thread, shown), (_, variables) in zip(found, expected, strict=True):
        for name, value in variables.items():
            if isinstance(value, int | np.integer | np.bool_):
                own = shown[name][thread] if np.shape(shown[name]) == (THREADS,) else shown[name]
                assert own is not np.ma.masked and own == value, (name, thread, source)
