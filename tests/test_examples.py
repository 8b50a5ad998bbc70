"""Each example checks itself against NumPy."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "examples"
# Those that need PyTorch are run with its other tests.
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if "import torch" not in path.read_text()]


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capfd):
    runpy.run_path(str(path), run_name="__main__")
    assert capfd.readouterr().out


def test_the_examples_and_tutorials_pass_a_type_checker(tmp_path):
    pytest.importorskip("mypy")
    lenient = ["--allow-untyped-defs", "--allow-incomplete-defs", "--allow-untyped-calls"]
    command = [
        sys.executable,
        "-m",
        "mypy",
        *lenient,
        "--follow-imports=silent",
        "--allow-subclassing-any",
    ]
    folders = ["examples", "tutorials", f"--cache-dir={tmp_path}"]
    done = subprocess.run([*command, *folders], cwd=FOLDER.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
