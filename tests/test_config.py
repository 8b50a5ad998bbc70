import re
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import config


@nv.kernel
def fill(x):
    x[0] = 1


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("name", ["NVDSL_CHECK_BOUNDS", "NVDSL_SIM_CHECKS", "NVDSL_DEVICE"])
def test_a_bad_value_is_refused_even_after_a_warm_launch(monkeypatch, name):
    x, host = nv.zeros(1, nv.i32), np.zeros(1, np.int32)
    for _ in range(3):
        fill[1, 1](x)
    monkeypatch.setenv(name, "false")
    with pytest.raises(nv.ArgumentError, match=f"{name} is 'false'"):
        fill[1, 1](host if name == "NVDSL_DEVICE" else x)


@pytest.mark.parametrize(("text", "command"), [(" ", ["cc"]), ("'my cc' -g", ["my cc", "-g"])])
def test_the_c_compiler_is_a_shell_command(monkeypatch, text, command):
    monkeypatch.setenv("CC", text)
    assert config.c_compiler() == command
    monkeypatch.setenv("CC", f'{text} "')
    with pytest.raises(nv.ArgumentError, match="CC is"):
        config.c_compiler()


def test_the_manual_lists_every_setting():
    page = Path(__file__).parents[1] / "docs" / "settings.md"
    ours, listed = (re.findall(r"NVDSL_\w+", f.read_text()) for f in (Path(config.__file__), page))
    assert set(ours) == set(listed)
