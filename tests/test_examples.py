"""Each example checks itself against NumPy."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.runtime.devices import simulator

FOLDER = Path(__file__).parents[1] / "examples"
# Those that need PyTorch are run with its other tests.
EXAMPLES = [path for path in sorted(FOLDER.glob("*.py")) if "import torch" not in path.read_text()]


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capfd):
    runpy.run_path(str(path), run_name="__main__")
    assert capfd.readouterr().out


@pytest.mark.nvdsl_sim
def test_cross_entropy_moves_unaligned_rows_16_bytes_at_a_time():
    example = runpy.run_path(str(FOLDER / "cross_entropy.py"))
    logits = np.zeros((8, 50_257), nv.bf16)
    with simulator().profile() as launches:
        example["cross_entropy"][8, 256](logits, np.zeros(8, int), np.zeros(8, np.float32))
    lines = launches[0].lines.values()
    wide = sum(line.global_bytes for line in lines if ".v4.b32" in line.ptx.text)
    # Each row is read twice and written once, and only its ends are ragged.
    assert wide >= 3 * (logits.nbytes - 8 * 32)
