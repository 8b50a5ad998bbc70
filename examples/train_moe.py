"""Trains a Llama-style mixture of experts on nvdsl.ops, beside the same model on PyTorch's ops.

    python examples/train_moe.py
    torchrun --nproc-per-node 2 examples/train_moe.py

Every product, attention, norm and softmax of the model is nvdsl's, forward and backward, and a step
never waits for the GPU. It fails unless the two losses follow each other and fall. With a GPU the
model is larger, and is timed. Without one it runs on the simulator, which checks every launch.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import nvdsl as nv
import nvdsl.ops

#: PyTorch's counterparts, under the names of nvdsl.ops.
PYTORCH = SimpleNamespace(
    matmul=torch.matmul,
    softmax=lambda x: x.softmax(-1),
    rms_norm=lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    attention=lambda q, k, v, causal: functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=True
    ),
    grouped_matmul=lambda a, b, ends: functional.grouped_mm(a.bfloat16(), b.bfloat16(), offs=ends),
)
#: The most that the losses may differ at any step, as a share of the first.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Config:
    layers: int = 4
    width: int = 1024
    heads: int = 8
    kv_heads: int = 2
    experts: int = 8
    top_k: int = 2
    expert_width: int = 2048
    vocabulary: int = 1024
    batch: int = 4
    length: int = 2048
    steps: int = 30
    learning_rate: float = 3e-4


TINY = Config(
    layers=1,
    width=32,
    heads=2,
    kv_heads=1,
    expert_width=32,
    vocabulary=16,
    batch=2,
    length=24,
    steps=6,
    learning_rate=0.007,
)


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / shape[-2] ** 0.5)


def rope(x: Tensor) -> Tensor:
    length, half = x.shape[2], x.shape[3] // 2
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self, config: Config, ops: Any) -> None:
        super().__init__()
        self.config, self.ops, width = config, ops, config.width
        self.heads = config.heads, config.kv_heads, config.kv_heads
        self.attention_gain = nn.Parameter(torch.ones(width))
        self.qkv = weight(width, sum(self.heads) * width // config.heads)
        self.projection = weight(width, width)
        self.experts_gain = nn.Parameter(torch.ones(width))
        self.router = weight(width, config.experts)
        self.gate_and_up = weight(config.experts, width, 2 * config.expert_width)
        self.down = weight(config.experts, config.expert_width, width)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is (tokens, width), with the batch's sequences one after another."""
        x = x + self.attention(self.ops.rms_norm(x, self.attention_gain))
        return x + self.experts(self.ops.rms_norm(x, self.experts_gain))

    def attention(self, x: Tensor) -> Tensor:
        ops, config = self.ops, self.config
        qkv = ops.matmul(x, self.qkv).view(config.batch, config.length, sum(self.heads), -1)
        q, k, v = qkv.transpose(1, 2).split(self.heads, 1)
        mixed = ops.attention(rope(q), rope(k), v, causal=True)
        return ops.matmul(mixed.transpose(1, 2).reshape(x.shape), self.projection)

    def experts(self, x: Tensor) -> Tensor:
        ops, config = self.ops, self.config
        shares, chosen = ops.softmax(ops.matmul(x, self.router).float()).topk(config.top_k)
        # Sorted by expert, each one's rows lie together. Only the device learns where they end.
        chosen, order = chosen.flatten().sort(stable=True)
        every = torch.arange(config.experts, device=x.device)
        ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
        gate, up = ops.grouped_matmul(x[order // config.top_k], self.gate_and_up, ends).chunk(2, 1)
        results = ops.grouped_matmul(functional.silu(gate) * up, self.down, ends)
        return (shares[..., None] * results[order.argsort().view_as(shares)]).sum(1)


class Model(nn.Module):
    def __init__(self, config: Config, ops: Any) -> None:
        super().__init__()
        self.ops, self.embedding = ops, nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.Sequential(*(Layer(config, ops) for _ in range(config.layers)))
        self.gain = nn.Parameter(torch.ones(config.width))
        self.head = weight(config.width, config.vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.layers(self.embedding(tokens.flatten()))
        return self.ops.matmul(self.ops.rms_norm(x, self.gain), self.head)


def text(config: Config, seed: int) -> Tensor:
    """A batch for each step. A sequence counts in ones or twos, and attention can tell which."""
    shape, generator = (config.steps, config.batch, 1), torch.Generator().manual_seed(seed)
    start = torch.randint(config.vocabulary, shape, generator=generator)
    stride = 1 + torch.arange(config.batch)[:, None] % 2
    return (start + stride * torch.arange(config.length + 1)) % config.vocabulary


def train(config: Config, ops: Any, batches: Tensor) -> tuple[Tensor, Model, float]:
    """Gives each step's loss, the model, and the mean seconds of the later half of the steps."""
    torch.manual_seed(0)
    model = Model(config, ops).to(batches.device)
    forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer, losses = torch.optim.AdamW(model.parameters(), config.learning_rate), []
    # The first half compiles and warms up. Reading a half's losses waits for its steps.
    for half in batches.chunk(2):
        began, so_far = time.perf_counter(), []
        for tokens in half:
            with torch.autocast(tokens.device.type, torch.bfloat16):
                loss = functional.cross_entropy(forward(tokens[:, :-1]), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            so_far.append(loss.detach())
        losses.append(torch.stack(so_far).cpu())
    return torch.cat(losses), model, (time.perf_counter() - began) / len(half)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="the simulator's model, on a GPU too")
    tiny = parser.parse_args().tiny

    rank, device = int(os.environ.get("RANK", 0)), torch.device("cpu")
    if on_gpu := torch.cuda.is_available() and nv.device_info().kind == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    config = Config() if on_gpu and not tiny else TINY
    batches = text(config, seed=rank).to(device)
    ours, model, our_seconds = train(config, nvdsl.ops, batches)
    theirs, _, their_seconds = train(config, PYTORCH, batches)
    if dist.is_initialized():
        dist.destroy_process_group()

    pairs = enumerate(zip(ours, theirs, strict=True))
    lines = [f"step {step}: loss {a:.4f} on nvdsl, {b:.4f} on PyTorch" for step, (a, b) in pairs]
    lines.append(f"|router| {model.layers[0].router.norm():.6f}")
    if on_gpu:
        lines.append(f"{our_seconds * 1e3:.1f} ms a step, and PyTorch {their_seconds * 1e3:.1f}")
    print("".join(f"rank {rank}, {line}\n" for line in lines), end="")
    if not (ours - theirs).abs().max() <= TOLERANCE * theirs[0]:
        sys.exit("The losses do not follow PyTorch's.")
    if not ours[-1] < 0.75 * ours[0]:
        sys.exit("The loss did not fall by a quarter.")


if __name__ == "__main__":
    main()
