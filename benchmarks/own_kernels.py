"""Our kernels as the benchmarks that need no GPU compile them."""

import numpy as np

import nvdsl as nv
from nvdsl.ops import fmha
from nvdsl.ops.gemm import sm90
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from tutorials import ch5_warp_specialised_gemm as chapter5


@nv.kernel
def _fill(x):
    x[nv.thread_idx.x] = 1.0


@nv.kernel
def saxpy_kernel(alpha, x, y):
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    if i < y.shape[0]:
        y[i] += alpha * x[i]


def _arrays(count, shape, dtype):
    return [nv.view(np.zeros(shape, dtype)) for _ in range(count)]


def fill() -> nv.CompiledKernel:
    return _fill.compile(*_arrays(1, 256, nv.f32), block=256)


def saxpy() -> nv.CompiledKernel:
    return saxpy_kernel.compile(2.0, *_arrays(2, 256, nv.f32), block=256)


def chapter_5() -> nv.CompiledKernel:
    arguments = chapter5.arguments(*_arrays(3, (256, 256), nv.bf16))
    return chapter5.gemm.compile(*arguments, block=chapter5.THREADS)


def matmul() -> nv.CompiledKernel:
    product = Gemm(None, *_arrays(3, (1, 256, 256), nv.bf16), None, Traits(True, True, False))
    problem = Problem(nv.Architecture.of("sm_90a"), 132, 1, 256, 256, 512)
    return sm90.BACKEND.launch(product, problem, sm90.BACKEND.configs[0]).compile("sm_90a")


def attention(causal: bool = True) -> nv.CompiledKernel:
    """The causal one has a tile of 128 by 128, which Triton can have too."""
    arrays, arch = _arrays(4, (1, 1, 256, 128), nv.bf16), nv.Architecture.of("sm_90a")
    arguments = fmha.arguments.Arguments.checked(*arrays[:3], causal)
    *_, call = fmha.interface.kernel_call(arrays[0], arguments, arrays[3], None, 132, arch)
    return fmha.sm90.flash_attention.compile(*call, block=call[-1].threads, arch=arch.name)


def full_attention() -> nv.CompiledKernel:
    return attention(causal=False)


def attention_tile(arch: nv.Architecture) -> tuple[tuple[int, int], int, int]:
    """For Triton's kernel at head dim 128: the queries and keys of a step, warps and stages."""
    _, config = fmha.interface.main_loop_for(arch, fmha.config.Problem(128, 128, causal=True))
    warps = (config.threads - 128 * arch.has("tma")) // 32
    # Triton finds no room in tensor memory for both halves of our tile.
    halves = 2 if arch.has("tcgen05") else 1
    return (config.tile_q // halves, config.tile_kv), warps // halves, max(config.stages, 2)
