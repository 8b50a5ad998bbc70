"""The cases of chapter 5, `matmul` and `grouped_matmul`."""

import torch
from torch.nn import functional

import nvdsl as nv
from benchmarks.gpu_cases.case import BF16, F16, FP8, Case, Setup, backward, name_of, uneven_ends
from nvdsl import ops
from tutorials import ch5_warp_specialised_gemm as chapter5


def chapter_5(setup: Setup, m: int, n: int, k: int) -> Case:
    def ours(a, b, c):
        chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS](*chapter5.arguments(a, b, c))

    case = product(setup, "chapter5", m, n, k, dtype=F16)
    case.ours, case.name = ours, case.name.removesuffix(setup.suffix)
    return case


def product(setup: Setup, group, m, n, k, dtype=BF16, target=None, as_layer=False) -> Case:
    def arrays():
        b = setup.random(n, k, dtype=dtype).T if as_layer else setup.random(k, n, dtype=dtype)
        return setup.random(m, k, dtype=dtype), b, setup.random(m, n, dtype=dtype)

    return Case(
        *(group, f"{name_of(dtype)} {m}x{n}x{k}{setup.suffix}", arrays, torch.matmul),
        ours=lambda a, b, out: setup.matmul(a, b, out=out),
        peers={"cuBLAS": lambda a, b, out: torch.matmul(a, b, out=out)},
        targets={"cuBLAS": target} if target else {},
        flops=2 * m * n * k,
    )


def scaled_product(setup: Setup, m: int, n: int, k: int) -> Case:
    def arrays():
        scales = (torch.full((), scale, device=setup.device) for scale in (0.5, 3.0))
        a, b = setup.random(m, k, dtype=FP8), setup.random(n, k, dtype=FP8).T
        return a, b, *scales, setup.random(m, n)

    return Case(
        *("matmul", f"fp8 {m}x{n}x{k}{setup.suffix}", arrays),
        reference=lambda a, b, s, t: a @ b * s * t,
        ours=lambda a, b, s, t, out: setup.matmul(a, b, scale_a=s, scale_b=t, out=out),
        peers={"cuBLAS": lambda a, b, s, t, _: torch._scaled_mm(a, b, s, t, out_dtype=BF16)},
        flops=2 * m * n * k,
    )


def block_scaled_product(setup: Setup, m: int, n: int, k: int) -> Case:
    """cuBLAS has such scales on Hopper alone, and wants their first axes contiguous."""

    def arrays():
        a, b = setup.random(m, k, dtype=FP8), setup.random(n, k, dtype=FP8).T
        shapes = (nv.ceil_div(k, 128), m), (nv.ceil_div(n, 128), nv.ceil_div(k, 128))
        scales = (0.5 + torch.rand(shape, device=setup.device).T for shape in shapes)
        return a, b, *scales, setup.random(m, n)

    def reference(a, b, s, t):
        s, t = s.repeat_interleave(128, 1), t.repeat_interleave(128, 0)
        return (a * s[:, :k]) @ (b * t.repeat_interleave(128, 1)[:k, :n])

    def with_one_scale(a, b, s, t, _):
        torch._scaled_mm(a, b, s[0, 0], t[0, 0], out_dtype=BF16)

    return Case(
        *("matmul", f"fp8 in blocks {m}x{n}x{k}{setup.suffix}", arrays, reference),
        ours=lambda a, b, s, t, out: setup.matmul(a, b, block_scales=(s, t), out=out),
        peers={
            "cuBLAS": lambda a, b, s, t, _: torch._scaled_mm(a, b, s, t, out_dtype=BF16),
            "cuBLAS with one scale": with_one_scale,
        },
        flops=2 * m * n * k,
    )


def product_backward(setup: Setup, m: int, n: int, k: int, target=None, as_layer=False) -> Case:
    return Case(
        *("matmul_backward", f"bfloat16 {m}x{n}x{k}{' layer' * as_layer}"),
        arrays=product(setup, "matmul", m, n, k, as_layer=as_layer).arrays,
        reference=backward(torch.matmul, 0, 1),
        ours=backward(ops.matmul, 0, 1),
        peers={"cuBLAS": backward(torch.matmul, 0, 1)},
        targets={"cuBLAS": target} if target else {},
        flops=4 * m * n * k,
    )


def grouped_product(setup: Setup, groups: int, rows: int, n: int, k: int, gradient="") -> Case:
    """`gradient` is "a" or "b" for that operand's part of the backward pass."""
    # PyTorch's weight gradient needs each group to be a multiple of 16 bytes long.
    ends = uneven_ends(groups, rows, multiple=8)

    def arrays():
        a, b = setup.random(rows, k), setup.random(groups, n, k).mT
        return a, b, setup.integers(ends), setup.random(rows, n)

    def reference(a, b, _):
        return torch.cat([x @ y for x, y in zip(a.tensor_split(ends[:-1]), b, strict=True)])

    def peer(a, b, ends, _=None):
        return functional.grouped_mm(a, b, offs=ends)

    def ours(a, b, ends, out=None):
        return ops.grouped_matmul(a, b, ends, out=out)

    group, name = "grouped_matmul", f"bfloat16 {rows}x{n}x{k} in {groups} groups"
    if gradient:
        group, name = f"{group}_backward", f"{name} d{gradient}"
        reference, peer, ours = (backward(f, "ab".index(gradient)) for f in (reference, peer, ours))
    return Case(
        *(group, name, arrays, reference, ours, {"grouped_mm": peer}, {"grouped_mm": 1.0}),
        flops=2 * rows * n * k,
    )
