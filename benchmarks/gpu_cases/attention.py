"""The cases of `attention` and `paged_attention`."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

import nvdsl as nv
from benchmarks.gpu_cases.case import BF16, Case, Setup, backward, name_of, uneven_ends
from nvdsl import ops

_SDPA_BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")


@dataclass
class Attention:
    """16,384 tokens, whose heads are 2,048 wide together. A window or sequences need `causal`."""

    setup: Setup
    length: int
    width: int
    causal: bool
    group: int = 1
    dtype: torch.dtype = BF16
    window: int | None = None
    sequences: int = 1
    lse: bool = False
    deterministic: bool = False

    def __post_init__(self) -> None:
        self.batch, self.heads = 16384 // self.length, 2048 // self.width
        if self.setup.tiny:
            self.batch, self.heads, self.length, self.window = 1, 4, 32, self.window and 8
        self.starts = [0, *uneven_ends(self.sequences, self.length)]
        self.lengths = [end - start for start, end in itertools.pairwise(self.starts)]

    def forward(self) -> Case:
        peers = {
            name: lambda *arrays, peer=peer: peer(*arrays[:-1])
            for name, peer in self._peers().items()
        }
        return Case(
            *("attention", self._name(), self._arrays, self._reference, self._ours, peers),
            targets={"SDPA": 1.0},
            flops=4 * self._products(),
        )

    def backward(self) -> Case:
        peers = {name: backward(peer, 0, 1, 2) for name, peer in self._peers().items()}
        if self.deterministic:
            peers = {name: functools.partial(_deterministic, peer) for name, peer in peers.items()}
        return Case(
            *("attention_backward", self._name(), self._arrays),
            *(backward(self._reference, 0, 1, 2), backward(self._ours, 0, 1, 2), peers),
            targets={"SDPA": 0.9},
            flops=10 * self._products(),
            # dS subtracts a sum over the rounded output, so PyTorch's own kernels need this too.
            slack=3,
        )

    def _name(self) -> str:
        traits = {
            "causal": self.causal,
            "grouped": self.group > 1,
            f"window {self.window}": self.window,
            "packed": self.sequences > 1,
            "lse": self.lse,
            "deterministic": self.deterministic,
        }
        size = f"{name_of(self.dtype)} {self.length}x{self.width}"
        return " ".join([size, *filter(traits.get, traits)])

    def _products(self) -> int:
        """The multiply-adds of `q @ k.mT` that no mask hides. The diagonal counts half."""
        pairs = sum(n**2 - max(n - (self.window or n), 0) ** 2 for n in self.lengths)
        return self.batch * self.heads * self.width * pairs // (2 if self.causal else 1)

    def _arrays(self) -> tuple[torch.Tensor, ...]:
        kv_heads = self.heads // self.group
        q, k, v, out = (
            self.setup.random(self.batch, heads, self.length, self.width, dtype=self.dtype)
            for heads in (self.heads, kv_heads, kv_heads, self.heads)
        )
        if self.window or self.sequences > 1:
            # varlen_attn wants a token's heads together.
            q, k, v, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v, out))
        return q, k, v, self.setup.integers(self.starts), out

    def _visible(self) -> torch.Tensor:
        return _visible(tuple(self.lengths), self.causal, self.window, self.setup.device)

    def _reference(self, q, k, v, _):
        def head(q, k, v):
            scores = (q @ k.T / self.width**0.5).masked_fill_(~self._visible(), -torch.inf)
            return scores.softmax(1) @ v, scores.detach().logsumexp(1)

        k, v = (x.repeat_interleave(self.group, 1) for x in (k, v))
        # Autograd would otherwise keep every head's scores.
        heads = [
            checkpoint(head, *each, use_reentrant=False)
            for each in zip(*(x.flatten(0, 1) for x in (q, k, v)), strict=True)
        ]
        out, lse = (torch.stack(x).unflatten(0, q.shape[:2]) for x in zip(*heads, strict=True))
        return (out, lse) if self.lse else out

    def _ours(self, q, k, v, starts, out=None):
        return ops.attention(
            *(q, k, v, self.causal),
            window=self.window,
            ends=starts[1:] if self.sequences > 1 else None,
            deterministic=self.deterministic,
            return_lse=self.lse,
            out=out,
        )

    def _peers(self) -> dict[str, Callable[..., torch.Tensor]]:
        def dense(backend, q, k, v, _):
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return functional.scaled_dot_product_attention(
                    q, k, v, is_causal=self.causal, enable_gqa=self.group > 1
                )

        def masked(q, k, v, _):
            return functional.scaled_dot_product_attention(q, k, v, self._visible())

        def varlen(q, k, v, starts):
            tokens = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
            longest, window = max(self.lengths), ((self.window or 0) - 1, 0)
            out = varlen_attn(*tokens, starts, starts, longest, longest, window_size=window)
            return out.transpose(0, 1)[None]

        if self.window or self.sequences > 1:
            return {"SDPA/varlen_attn": varlen, "SDPA/mask": masked}
        return {f"SDPA/{each}": functools.partial(dense, each) for each in _SDPA_BACKENDS}


@functools.lru_cache(maxsize=1)
def _visible(lengths: tuple[int, ...], causal: bool, window: int | None, device: str):
    mask = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool, device=device) for n in lengths))
    return mask.tril().triu(1 - (window or len(mask))) if causal else mask


def _deterministic(peer: Callable, *arrays: torch.Tensor) -> object:
    # The mode would also fill each new tensor, which is no part of the peer's work.
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True)
    try:
        return peer(*arrays)
    finally:
        torch.use_deterministic_algorithms(False)


def paged_attention(setup: Setup, batch, length, page, width=128, group=4, ragged=False) -> Case:
    """Every page of the cache is in use, and they lie in a random order."""
    kv_heads = 32 // group
    if setup.tiny:
        batch, length, page, kv_heads = 2, 32, 16, 1
    lengths = [1 + (2 * i + 1) * length // batch if ragged else length for i in range(batch)]
    counts = [nv.ceil_div(each, page) for each in lengths]

    def arrays():
        q, out = (setup.random(batch, kv_heads * group, width) for _ in range(2))
        k, v = (setup.random(sum(counts), page, kv_heads, width) for _ in range(2))
        pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).to(setup.device)
        return q, k, v, table, setup.integers(lengths), out

    def reference(q, k, v, table, _):
        rows = []
        for query, pages, used in zip(q, table, lengths, strict=True):
            keys, values = (x[pages].flatten(0, 1)[:used].transpose(0, 1) for x in (k, v))
            scores = query.view(kv_heads, group, width) @ keys.mT / width**0.5
            rows.append((scores.softmax(2) @ values).flatten(0, 1))
        return torch.stack(rows)

    name = f"bfloat16 {batch}x{length}x{width} pages of {page}"
    return Case(
        *(
            "paged_attention",
            name + " grouped" * (group > 1) + " ragged" * ragged,
            arrays,
            reference,
        ),
        ours=lambda *arrays: ops.paged_attention(*arrays[:-1], out=arrays[-1]),
        # Reading one half and writing the other moves as many bytes as reading the whole cache.
        peers={"copy": lambda _, k, v, *rest: v.copy_(k)},
        targets={"copy": 0.85},
    )
