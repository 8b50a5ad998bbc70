"""Trains a small model through a fused op, whose backward pass is a kernel too.

    python examples/train_fused_op.py
    torchrun --nproc-per-node 2 examples/train_fused_op.py

The op is silu(x + bias). With a GPU the model lives there; without one, its CPU tensors go to the
simulator, which checks every launch of the training run.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist

import nvdsl as nv

THREADS = 64


@nv.func
def sigmoid(x: Any) -> Any:
    return 1 / (1 + nv.exp(-x))


@nv.kernel
def forward(x: nv.Tensor, bias: nv.Tensor, y: nv.Tensor) -> None:
    row, column = nv.block_idx.x, nv.block_idx.y * THREADS + nv.thread_idx.x
    if column < x.shape[1]:
        shifted = x[row, column] + bias[column]
        y[row, column] = shifted * sigmoid(shifted)


@nv.kernel
def backward(
    x: nv.Tensor, bias: nv.Tensor, grad_y: nv.Tensor, grad_x: nv.Tensor, grad_bias: nv.Tensor
) -> None:
    # A thread owns a column, so the bias's gradient needs no atomics and is the same in every run.
    column = nv.block_idx.x * THREADS + nv.thread_idx.x
    if column < x.shape[1]:
        total = 0.0
        for row in range(x.shape[0]):
            shifted = x[row, column] + bias[column]
            gate = sigmoid(shifted)
            grad = grad_y[row, column] * gate * (1 + shifted * (1 - gate))
            grad_x[row, column] = grad
            total += grad
        grad_bias[column] = total


# The example arguments are only traced. The ops then take any size, float type and device.
_x, _bias = torch.empty(2, 4), torch.empty(4)
bias_silu = nv.torch_op(
    "example::bias_silu",
    forward,
    (_x, _bias),
    outputs={"y": lambda x, bias: torch.empty_like(x)},
    grid=lambda x, bias: (x.shape[0], nv.ceil_div(x.shape[1], THREADS)),
    block=THREADS,
)
bias_silu_backward = nv.torch_op(
    "example::bias_silu_backward",
    backward,
    (_x, _bias, torch.empty(2, 4)),
    outputs={
        "grad_x": lambda x, bias, grad_y: torch.empty_like(x),
        "grad_bias": lambda x, bias, grad_y: torch.empty_like(bias),
    },
    grid=lambda x, bias, grad_y: nv.ceil_div(x.shape[1], THREADS),
    block=THREADS,
)
bias_silu.register_autograd(
    lambda ctx, grad_y: bias_silu_backward(*ctx.saved_tensors, grad_y),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Model(torch.nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, width, bias=False), torch.nn.Linear(width, 1)
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, points: torch.Tensor) -> Any:
        return self.second(bias_silu(self.first(points), self.bias))


def train(model: Any, device: torch.device, steps: int, seed: int) -> list[float]:
    """Learns the product of two numbers. Returns each step's loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    points = torch.randn(32, 2, generator=torch.Generator().manual_seed(seed)).to(device)
    losses = []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(model(points), points.prod(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small model through a fused op.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--compile", action="store_true", help="run it under torch.compile")
    options = parser.parse_args()

    rank, device = int(os.environ.get("RANK", 0)), torch.device("cpu")
    if torch.cuda.is_available() and nv.device_info().kind == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model = Model().to(device)
    wrapped: Any = torch.compile(model, fullgraph=True) if options.compile else model
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(wrapped)

    first, *_, last = train(wrapped, device, options.steps, seed=rank)
    size = model.bias.norm().item()
    print(f"rank {rank}: loss {first:.4f} -> {last:.4f}, |bias| {size:.6f}\n", end="")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
