import sys
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)


@pytest.fixture
def stops(monkeypatch):
    """The locals at each stop, with `nv` as the prompt has it."""
    found = []

    def hook():
        frame = sys._getframe(1)
        found.append(SimpleNamespace(**frame.f_locals, nv=frame.f_globals.get("nv")))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return found
