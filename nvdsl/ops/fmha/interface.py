"""`attention` on the host: layouts, and the choice of a main loop and its tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.types import Array, ArrayT
from nvdsl.ops.fmha import sm80, sm90, sm100, sm120
from nvdsl.ops.fmha.arguments import Arguments, flag
from nvdsl.ops.fmha.config import HEAD_DIMS, Config, MainLoop, Problem
from nvdsl.ops.fmha.mask import Causal
from nvdsl.ops.fmha.packed_scheduler import PackedScheduler
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import DenseScheduler, TileScheduler

#: A GPU takes the first whose feature it has, and that has a configuration for the problem.
MAIN_LOOPS: dict[Any, MainLoop] = {"tcgen05": sm100, "wgmma": sm90, "tma": sm120, "mma.sync": sm80}


@overload
def attention(
    q: ArrayT,
    k: Array,
    v: Array,
    causal: Causal = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    ends: Array | None = None,
    kv_ends: Array | None = None,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
    out: ArrayT | None = None,
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: Array,
    v: Array,
    causal: Causal = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    ends: Array | None = None,
    kv_ends: Array | None = None,
    deterministic: bool = False,
    return_lse: Literal[True],
    out: ArrayT | None = None,
) -> tuple[ArrayT, ArrayT]: ...
def attention(
    q: ArrayT,
    k: Array,
    v: Array,
    causal: Causal = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    ends: Array | None = None,
    kv_ends: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: ArrayT | None = None,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """`softmax(q @ k.mT * scale) @ v`, as FlashAttention or `scaled_dot_product_attention`.

    Args:
        q: (batch, heads, length, head dim), in f16 or bf16.
        k, v: Of the same type. They may have another length, a batch of 1, and fewer heads, each of
            which serves a group of consecutive ones. `v` may have another head dim.
        causal: With True, query i sees keys 0 to i, as in PyTorch. "lower_right" aligns the last
            query with the last key instead.
        scale: A finite number. By default it is 1 / sqrt(head dim).
        window: An int from 1. A query sees only the keys that are less than this far away.
        ends: For sequences that lie end to end in a batch of 1, each one's last row plus one, as
            int32 or int64. Only the device reads it.
        kv_ends: The same for the keys, if they differ.
        deterministic: Makes the backward pass give the same bits every time. The forward pass
            always does.
        return_lse: Adds each row's log-sum-exp as a second result: f32, of (batch, heads, length).
        out: An array for the result.

    Returns:
        `out`, or a new array of the library of `q`. A row that sees no key gives zeros.

    Limits:
        Head dims go up to 256, and lengths to 10⁹. Ends that decrease, are negative or pass the
        last row are an `nv.KernelError`.

    GPUs:
        sm_80 and later.
    """
    arguments = Arguments.checked(q, k, v, causal, scale, window, ends, kv_ends)
    flag(deterministic, "deterministic")
    result, *statistics = _attend(q, arguments, out, flag(return_lse, "return_lse"))
    return (result, statistics[0]) if return_lse else result


def attention_with_statistics(
    q: ArrayT,
    k: Array,
    v: Array,
    causal: Causal,
    scale: float | None,
    window: int | None,
    ends: Array | None,
    kv_ends: Array | None,
) -> tuple[ArrayT, ...]:
    """The result, and both arrays of its `Statistics`."""
    return _attend(q, Arguments.checked(q, k, v, causal, scale, window, ends, kv_ends), None, True)


def _attend(
    like: Array, arguments: Arguments, out: Array | None, has_statistics: bool
) -> tuple[Any, ...]:
    shape, inputs = arguments.result_shape, arguments[:3]
    result, view = arrays.result_array(like, out, shape, arguments.q.dtype)
    shapes = (shape[:3], (2, *shape[:3])) if has_statistics else ()
    row_results = [nv.empty_like(like, each, nv.f32) for each in shapes]
    if 0 not in (shape[:3] if has_statistics else shape):
        q, k, v = (x if arrays.tma_can_load(x) else arrays.packed(like, x) for x in inputs)
        # Values of no columns still have statistics, for which the keys stand in.
        v = v if shape[3] else k
        is_direct = shape[3] and arrays.tma_can_store(view) and not any(map(view.overlaps, inputs))
        target = view if is_direct else arrays.padded(like, (*shape[:3], v.shape[3]), view.dtype)
        statistics = Statistics(*map(nv.view, row_results)) if has_statistics else None
        _launch(like, arguments._replace(q=q, k=k, v=v), target, statistics, q.device_info.sm_count)
        if shape[3] and not is_direct:
            arrays.copy(view, target.as_strided(shape, target.strides))
    result = nv.same_kind(result, like) if out is None else out
    return result, *(nv.same_kind(each, like) for each in row_results)


def problem_of(arguments: Arguments, has_statistics: bool) -> Problem:
    of_q, of_v = arguments.q.shape[3], arguments.v.shape[3]
    dims = next(pair for pair in HEAD_DIMS if of_q <= pair[0] and of_v <= pair[1])
    causal, window = arguments.masking
    return Problem(*dims, causal, window is not None, arguments.ends is not None, has_statistics)


@functools.lru_cache(maxsize=1024)
def main_loop_for(arch: nv.Architecture, problem: Problem) -> tuple[MainLoop, Config]:
    for feature, main_loop in MAIN_LOOPS.items():
        if arch.has(feature) and (config := main_loop.config_for(arch, problem)):
            return main_loop, config
    raise nv.CompileError(f"attention needs mma.sync, which {arch} lacks", "Use sm_80 or later.")


def kernel_call(
    like: Array,
    arguments: Arguments,
    out: nv.ArrayView,
    statistics: Statistics | None,
    sms: int,
    arch: nv.Architecture,
) -> tuple[MainLoop, int, tuple[Any, ...]]:
    """The main loop, its grid and its kernel's arguments. Packed tiles are listed by a launch."""
    q, k, v, masking, _, ends, kv_ends = arguments
    problem = problem_of(arguments, statistics is not None)
    main_loop, config = main_loop_for(arch, problem)
    resident = sms * config.blocks_per_sm
    tiles: TileScheduler
    if ends is None:
        tiles = DenseScheduler.of(
            q.shape, k.shape[2], config.tile_q, resident, bool(masking.causal), problem.is_windowed
        )
    else:
        tiles = PackedScheduler.of(like, ends, kv_ends, q.shape[1], masking, config)
    operands = main_loop.operands(problem, config, q, k, v, out)
    blocks = min(tiles.tiles, resident) if config.is_persistent else tiles.tiles
    return (
        main_loop,
        blocks,
        (*operands, statistics, tiles, masking, *arguments.kernel_scales, config),
    )


def _launch(
    like: Array, arguments: Arguments, out: nv.ArrayView, statistics: Statistics | None, sms: int
) -> None:
    arch = arrays.architecture_of(out)
    main_loop, blocks, call = kernel_call(like, arguments, out, statistics, sms, arch)
    _launcher(main_loop.flash_attention, blocks, call[-1].threads)(*call)


@functools.lru_cache(maxsize=1024)
def _launcher(kernel: nv.Kernel, blocks: int, threads: int) -> Callable[..., None]:
    return kernel.configure(grid=blocks, block=threads)
