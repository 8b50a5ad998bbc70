"""Plain `torch.compile` breaks its graph at a launch, whichever library was imported first."""

import subprocess
import sys

import pytest

from tests.driver.stand_in import ROOT
from tests.sweeps import sweep

pytest.importorskip("torch")

SCRIPT = """
{imports}
import re
import numpy as np
from nvdsl import ops
from tests.driver.box_kernels import add_box
from tests.driver.kernels import INCREMENT


@nv.kernel
def add(amount: float, x, y):
    y[nv.thread_idx.x] += amount * x[nv.thread_idx.x]


@nv.host
def program(x, y):
    add[1, 8](1.0, x, y)


@nv.autotune(block=[8, 4])
@nv.kernel
def tuned(x):
    for i in range(nv.thread_idx.x, 8, nv.block_dim.x):
        x[i] += 1


def step(x):
    y = nv.empty_like(x := x * 2).fill_(1)
    add[nv.ceil_div(len(x), 8), 8](1 / np.sqrt(len(x)), x, y)
    add.configure(grid=1, block=8)(1.0, nv.view(x), y)
    add_box[1, 1](nv.TensorMap(x, 8, None), y)
    program(x + 1, y)
    tuned[1](y)
    nv.load_ptx(INCREMENT)["increment"][1, 8](y.view(torch.int32), y.view(torch.int32))
    on_device = nv.to_device(y)
    add[1, 8](1.0, on_device, on_device)
    y = torch.from_numpy(on_device.numpy()) + ops.rms_norm(y, eps=np.sqrt(len(x)))
    square = (y[:, None] - y).half()
    return ops.matmul(square, square.T, dtype=torch.float32) + 1


graphs = []
compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
for seed in range(3):
    x = torch.arange(8.0) / 8 + seed
    assert torch.equal(compiled(x), step(x))
nodes = [node for graph in graphs for node in graph.graph.nodes]
assert torch.ops.nvdsl.matmul.default in [node.target for node in nodes]
assert not any(re.search("nvdsl/(?!ops/|jit/fast_path/ops)", n.stack_trace or "") for n in nodes)


@torch.compile(backend="aot_eager")
def loss(x):
    return (x + ops.rms_norm(x * 2, out=torch.empty(8))).sum()


try:
    loss(x.requires_grad_()).backward()
except NotImplementedError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "imports", ["import nvdsl as nv, torch", sweep("import torch, torch._dynamo, nvdsl as nv")]
)
def test_it_gives_eagers_answer(imports, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(imports=imports))
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(script)!r})"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no backward pass" in done.stdout and "dynamo" not in done.stderr.lower(), done.stderr
