import re

import pytest

from nvdsl.ops.fmha import interface as attention
from nvdsl.ops.gemm import dispatch
from nvdsl.ops.gemm.problem import Problem
from nvdsl.specialisation.builds import Build


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The binaries that a test launches. None of them may spill, or draw a note from ptxas.

    One that starts early must leave global memory alone until its wait.
    """
    binaries, load = [], Build.function_on

    def function_on(build, device):
        binaries.append(build.binary)
        return load(build, device)

    monkeypatch.setattr(Build, "function_on", function_on)
    yield binaries
    for binary in binaries:
        assert "Performance Loss" not in binary.log
        early, waits, _ = binary.ptx.partition("griddepcontrol.wait")
        assert not waits or not re.search(r"^\s*(?!cvta)\S.*\.global\b", early, re.M)
        assert not waits or ".nc" not in binary.ptx
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in binary.log


@pytest.fixture
def use_sms(monkeypatch):
    """Gives attention's forward pass so few SMs that each block takes several tiles."""
    launch = attention._launch
    return lambda sms: monkeypatch.setattr(
        attention, "_launch", lambda *args: launch(*args[:-1], sms)
    )


_SIZES = {"large": (8192, 8192, 16384), "skinny": (16, 1024, 32768)}


@pytest.fixture
def force(monkeypatch):
    """Fixes `matmul`'s configuration: a given one, or that of a "large" or a "skinny" product.

    The GPU then has so few SMs that each block of a persistent kernel takes several tiles.
    """
    ranked, problem_of = dispatch.ranked, Problem.of

    def choose(choice):
        def only(problem):
            if not isinstance(choice, str):
                return (choice,)
            m, n, k_bytes = _SIZES[choice]
            return ranked(problem._replace(sms=128, batches=1, m=m, n=n, k_bytes=k_bytes))[:1]

        monkeypatch.setattr(dispatch, "ranked", only)
        monkeypatch.setattr(Problem, "of", lambda gemm: problem_of(gemm)._replace(sms=2))

    return choose
