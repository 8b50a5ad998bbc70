"""What the GPU benchmark runs: each case's inputs, reference, contenders and targets."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import nvdsl as nv
from benchmarks.gemm_estimates import TRANSFORMER_SHAPES
from nvdsl import ops
from tutorials import ch5_warp_specialised_gemm as chapter5

BF16, F16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
_SDPA_BACKENDS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")


@dataclass
class Case:
    group: str
    name: str
    #: Makes new random inputs, and then the output.
    arrays: Callable[[], tuple[torch.Tensor, ...]]
    #: Takes the inputs in float64.
    reference: Callable[..., torch.Tensor]
    ours: Callable[..., object]
    #: Of the peers named "X/a" and "X/b", the faster stands for X.
    peers: dict[str, Callable[..., object]]
    #: The least ratio of our speed to a peer's.
    targets: dict[str, float] = field(default_factory=dict)
    flops: int = 0


class Cases:
    def __init__(self, device: str, tiny: bool, tune: bool) -> None:
        self._device, self._tiny = device, tiny
        self._suffix = " tuned" * tune
        self._matmul = functools.partial(ops.matmul, tune=tune)

    def __iter__(self) -> Iterator[Case]:
        arch = nv.Architecture.of(nv.device_info().compute_capability)
        if arch.has("wgmma"):
            yield self._chapter_5(*self._sizes(4096, 4096, 4096))
        for side in (4096, 8192):
            yield self._product("matmul", *self._sizes(side, side, side), target=1.0)
        yield self._product("matmul", *self._sizes(4096, 4096, 4096), dtype=F16)
        if arch.has("fp8"):
            yield self._scaled_product(*self._sizes(8192, 8192, 8192))
            yield self._block_scaled_product(*self._sizes(8192, 8192, 8192))
        for shape in TRANSFORMER_SHAPES:
            yield self._product("transformer", *self._sizes(*shape), as_layer=True)
        for width, causal, length in itertools.product((128, 64), (False, True), (4096, 16384)):
            yield self._attention(*self._sizes(length), width, causal)
        yield self._attention(*self._sizes(8192), 128, True, group=4, dtype=F16)
        for width in (4096, 128, 1024, 2**15, 50257, 2**18):
            yield from self._rows(*self._sizes(2**27 // width, width))

    def _sizes(self, *sizes: int) -> list[int]:
        return [min(size, 32) if self._tiny else size for size in sizes]

    def _random(self, *shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
        return torch.randn(shape, device=self._device).to(dtype)

    def _chapter_5(self, m: int, n: int, k: int) -> Case:
        def ours(a, b, c):
            chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS](*chapter5.arguments(a, b, c))

        case = self._product("chapter5", m, n, k, dtype=F16)
        case.ours, case.name = ours, case.name.removesuffix(self._suffix)
        return case

    def _product(self, group, m, n, k, dtype=BF16, target=None, as_layer=False) -> Case:
        def arrays():
            b = self._random(n, k, dtype=dtype).T if as_layer else self._random(k, n, dtype=dtype)
            return self._random(m, k, dtype=dtype), b, self._random(m, n, dtype=dtype)

        return Case(
            *(group, f"{_name(dtype)} {m}x{n}x{k}{self._suffix}", arrays, torch.matmul),
            ours=lambda a, b, out: self._matmul(a, b, out=out),
            peers={"cuBLAS": lambda a, b, out: torch.matmul(a, b, out=out)},
            targets={"cuBLAS": target} if target else {},
            flops=2 * m * n * k,
        )

    def _scaled_product(self, m: int, n: int, k: int) -> Case:
        def arrays():
            scales = (torch.full((), scale, device=self._device) for scale in (0.5, 3.0))
            a, b = self._random(m, k, dtype=FP8), self._random(n, k, dtype=FP8).T
            return a, b, *scales, self._random(m, n)

        return Case(
            *("matmul", f"fp8 {m}x{n}x{k}{self._suffix}", arrays),
            reference=lambda a, b, s, t: a @ b * s * t,
            ours=lambda a, b, s, t, out: self._matmul(a, b, scale_a=s, scale_b=t, out=out),
            peers={"cuBLAS": lambda a, b, s, t, _: torch._scaled_mm(a, b, s, t, out_dtype=BF16)},
            flops=2 * m * n * k,
        )

    def _block_scaled_product(self, m: int, n: int, k: int) -> Case:
        """cuBLAS has such scales on Hopper alone, and wants their first axes contiguous."""

        def arrays():
            a, b = self._random(m, k, dtype=FP8), self._random(n, k, dtype=FP8).T
            shapes = (nv.ceil_div(k, 128), m), (nv.ceil_div(n, 128), nv.ceil_div(k, 128))
            scales = (0.5 + torch.rand(shape, device=self._device).T for shape in shapes)
            return a, b, *scales, self._random(m, n)

        def reference(a, b, s, t):
            s, t = s.repeat_interleave(128, 1), t.repeat_interleave(128, 0)
            return (a * s[:, :k]) @ (b * t.repeat_interleave(128, 1)[:k, :n])

        def with_one_scale(a, b, s, t, _):
            torch._scaled_mm(a, b, s[0, 0], t[0, 0], out_dtype=BF16)

        return Case(
            *("matmul", f"fp8 in blocks {m}x{n}x{k}{self._suffix}", arrays, reference),
            ours=lambda a, b, s, t, out: self._matmul(a, b, block_scales=(s, t), out=out),
            peers={
                "cuBLAS": lambda a, b, s, t, _: torch._scaled_mm(a, b, s, t, out_dtype=BF16),
                "cuBLAS with one scale": with_one_scale,
            },
            flops=2 * m * n * k,
        )

    def _attention(self, length, width, causal, group=1, dtype=BF16) -> Case:
        batch, heads = (1, group) if self._tiny else (16384 // length, 2048 // width)

        def arrays():
            counts = heads, heads // group, heads // group, heads
            return tuple(self._random(batch, n, length, width, dtype=dtype) for n in counts)

        def reference(q, k, v):
            result = torch.empty_like(q)
            hidden = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1) & causal
            for b, h in itertools.product(range(batch), range(heads)):
                scores = q[b, h] @ k[b, h // group].T / width**0.5
                result[b, h] = scores.masked_fill_(hidden, -torch.inf).softmax(1) @ v[b, h // group]
            return result

        def peer(backend, q, k, v, _):
            with sdpa_kernel(getattr(SDPBackend, backend)):
                functional.scaled_dot_product_attention(
                    q, k, v, is_causal=causal, enable_gqa=group > 1
                )

        name = f"{_name(dtype)} {length}x{width}{' causal' * causal}{' grouped' * (group > 1)}"
        return Case(
            *("attention", name, arrays, reference),
            ours=lambda q, k, v, out: ops.attention(q, k, v, causal=causal, out=out),
            peers={f"SDPA/{each}": functools.partial(peer, each) for each in _SDPA_BACKENDS},
            targets={"SDPA": 0.9},
            flops=(2 if causal else 4) * batch * heads * length**2 * width,
        )

    def _rows(self, rows: int, width: int) -> Iterator[Case]:
        def arrays():
            return self._random(rows, width), self._random(width), self._random(rows, width)

        def softmax(x, _):
            return x.softmax(1)

        def rms_norm(x, w):
            return functional.rms_norm(x, (width,), w, 1e-6)

        ours = {
            softmax: lambda x, _, out: ops.softmax(x, out=out),
            rms_norm: lambda x, w, out: ops.rms_norm(x, w, out=out),
        }
        backend = "inductor" if self._device == "cuda" else "aot_eager"
        for function in ours:
            compiled = torch.compile(function, dynamic=False, backend=backend)
            yield Case(
                *(function.__name__, f"bfloat16 {rows}x{width}", arrays, function, ours[function]),
                peers={
                    "copy": lambda x, _, out: out.copy_(x),
                    "torch.compile": lambda x, w, _, compiled=compiled: compiled(x, w),
                },
                targets={"copy": 0.9, "torch.compile": 1.0},
            )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
