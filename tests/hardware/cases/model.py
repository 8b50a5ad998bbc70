"""A whole model, which checks itself against PyTorch. It times itself too, so it runs alone."""

import importlib.util
import subprocess
import sys

import pytest

from tests.hardware.pool import ROOT

EXAMPLE = ROOT / "examples/gpt2.py"


@pytest.mark.nvdsl_gpu("sm_80")
def test_gpt2(small, record_property):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    command = [sys.executable, EXAMPLE, "--tiny" if small else "--random"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    record_property("printed", done.stdout[-2000:])
    assert done.returncode == 0, done.stdout
