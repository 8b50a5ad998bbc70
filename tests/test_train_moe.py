"""examples/train_moe.py, whose own check holds its losses to PyTorch's."""

import os
import re
import subprocess
import sys

import pytest

from nvdsl import ops

torch = pytest.importorskip("torch")
example = pytest.importorskip("examples.train_moe")
pytestmark = pytest.mark.nvdsl_sim

#: Any product, attention, softmax or norm, whole or in parts, and any wait for a value.
HEAVY = re.compile(r"mm|mv|dot|matmul|conv|attention|softmax|norm|sqrt|mean|exp\.|scalar|nonzero")


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(str(op))
        return op(*args, **kwargs or {})


def one_step(library):
    """The heavy ops that ran, and the gradients."""
    torch.manual_seed(0)
    model, tokens = example.Model(example.TINY, library), example.text(example.TINY, 0)[0, :, :-1]
    with Recorder() as recorder:
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(tokens)
        logits.backward(torch.randn(logits.shape))
    return set(filter(HEAVY.search, recorder.names)), [each.grad for each in model.parameters()]


def test_no_product_attention_or_norm_is_left_to_pytorch():
    """Fake tensors have no values, so no kernel runs, and nothing can wait for one."""
    with torch._subclasses.FakeTensorMode():
        ours, gradients = one_step(ops)
    assert all(name.startswith("nvdsl.") for name in ours) and all(x is not None for x in gradients)
    theirs, _ = one_step(example.PYTORCH)
    for kind in "aten.mm", "grouped_mm", "attention", "softmax", "sqrt":
        assert any(kind in name for name in theirs), "the recorder would have missed it"


@pytest.mark.sweep
def test_every_gradient_is_near_pytorchs():
    (names, ours), (_, theirs) = one_step(ops), one_step(example.PYTORCH)
    assert all(name.startswith("nvdsl.") for name in names)
    for got, want in zip(ours, theirs, strict=True):
        assert (got - want).norm() < 0.03 * want.norm()


@pytest.mark.sweep
def test_two_ranks_follow_pytorch_and_keep_the_same_weights():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NVDSL_DEVICE": "sim"}
    done = subprocess.run(
        [*torchrun, example.__file__], env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    one, other = re.findall(r"step 0: loss (\S+)", done.stdout)
    assert one != other, "each rank has its own text"
    one, other = re.findall(r"\|router\| (\S+)", done.stdout)
    assert one == other


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ([3, 2, 1], [3, 2.1, 1], "do not follow"),
        ([3, torch.nan, 1], [3, 2, 1], "do not follow"),
        ([3, 3, 2.9], [3, 3, 2.9], "did not fall"),
    ],
)
def test_bad_losses_fail_it(ours, theirs, message, monkeypatch):
    def train(config, library, batches):
        return torch.tensor(ours if library is ops else theirs), example.Model(config, library), 1

    monkeypatch.setattr(example, "train", train)
    monkeypatch.setattr(sys, "argv", ["train_moe.py"])
    with pytest.raises(SystemExit, match=message):
        example.main()
