"""Each example checks itself against NumPy."""

import runpy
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
