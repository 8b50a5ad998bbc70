"""A case of the GPU benchmark: its inputs, reference, contenders and targets."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from nvdsl import ops

BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


@dataclass
class Case:
    group: str
    name: str
    #: Makes new random inputs, and then the output. For a backward pass, that is its gradient.
    arrays: Callable[[], tuple[torch.Tensor, ...]]
    #: Takes the inputs in float64, and for a backward pass the gradient. It may give a tuple.
    reference: Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]
    ours: Callable[..., object]
    #: Of the peers named "X/a" and "X/b", the faster stands for X.
    peers: dict[str, Callable[..., object]]
    #: The least ratio of our speed to a peer's.
    targets: dict[str, float] = field(default_factory=dict)
    flops: int = 0
    #: The bytes that it must move, where those are not its arrays'.
    nbytes: int = 0
    #: Multiplies the error that the check allows.
    slack: float = 1

    @property
    def is_backward(self) -> bool:
        return self.group.endswith("_backward")


class Setup:
    """What the command line chooses for every case."""

    def __init__(self, device: str, tiny: bool, tune: bool) -> None:
        self.device, self.tiny, self.suffix = device, tiny, " tuned" * tune
        self.matmul = functools.partial(ops.matmul, tune=tune)

    def sizes(self, *sizes: int) -> list[int]:
        return [min(size, 32) if self.tiny else size for size in sizes]

    def random(self, *shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype)

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def backward(forward: Callable[..., torch.Tensor], *places: int) -> Callable[..., tuple]:
    """Takes the inputs of `forward` and a gradient, and gives the gradients of those at `places`.

    Only the first call on a set of arrays runs the forward pass. `nv.benchmark` holds the stream
    while autograd queues the kernels, so their time has none of the host's in it.
    """
    graphs = WeakTensorKeyDictionary()

    def gradients(*arrays: torch.Tensor) -> tuple:
        *inputs, grad = arrays
        if grad not in graphs:
            leaves = [x.detach().requires_grad_(i in places) for i, x in enumerate(inputs)]
            graphs[grad] = forward(*leaves), [leaves[i] for i in places]
        return torch.autograd.grad(*graphs[grad], grad, retain_graph=True)

    return gradients


def uneven_ends(count: int, rows: int, multiple: int = 1) -> list[int]:
    """Cuts the rows at random, the same way in every run."""
    cuts = random.Random(0).choices(range(0, rows + 1, multiple), k=count - 1)
    return [*sorted(cuts), rows]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
