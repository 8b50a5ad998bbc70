"""`attention` on the host: checks, layouts and the choice of tiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FLOAT16S
from nvdsl.ops.common.types import Array, ArrayT, Shape
from nvdsl.ops.fmha import sm80, sm90, sm100, sm120
from nvdsl.ops.fmha.config import Config, MainLoop
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

#: A GPU takes the first whose feature it has.
MAIN_LOOPS: dict[Any, MainLoop] = {"tcgen05": sm100, "wgmma": sm90, "tma": sm120, "mma.sync": sm80}
#: The copies pad any other with zeros, up to the next of these.
HEAD_DIMS = 64, 128
#: A scale of 0 would turn a masked score into NaN.
#: With the least f32, every exponent still rounds to 0.
_LEAST_SCALE, _MOST_SCALE = 2.0**-149, float(np.finfo(np.float32).max)


def attention(
    q: ArrayT,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: ArrayT | None = None,
) -> ArrayT:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of (batch, heads, length, head dim).

    As in PyTorch, `scale` is 1 / sqrt(head dim) unless given, and with `causal` query i sees keys 0
    to i. If `k` and `v` have fewer heads than `q`, each serves a group of consecutive ones.
    """
    inputs = [arrays.checked(x, name, FLOAT16S) for x, name in ((q, "q"), (k, "k"), (v, "v"))]
    query, key, value = inputs
    if not query.dtype == key.dtype == value.dtype:
        raise nv.ArgumentError(
            f"q, k and v are {query.dtype}, {key.dtype} and {value.dtype}", "Give them one type."
        )
    if not isinstance(causal, int | np.bool_):
        raise nv.ArgumentError("causal is not True or False", "Attention takes no other mask.")
    shape = _result_shape(query.shape, key.shape, value.shape)
    scale = query.shape[3] ** -0.5 if scale is None else arrays.number(scale, "scale")
    if not math.isfinite(scale):
        raise nv.ArgumentError(f"scale is {scale}", "Pass a finite number.")
    result, view = arrays.result_array(q, out, shape, query.dtype)
    if 0 not in shape:
        is_direct = arrays.tma_can_store(view) and not any(map(view.overlaps, inputs))
        target = view if is_direct else arrays.padded(q, shape, view.dtype)
        query, key, value = (x if arrays.tma_can_load(x) else arrays.packed(q, x) for x in inputs)
        _launch(query, key, value, target, bool(causal), scale, query.device_info.sm_count)
        if not is_direct:
            arrays.copy(view, target.as_strided(shape, target.strides))
    return nv.same_kind(result, q) if out is None else out


@functools.lru_cache(maxsize=1024)
def _result_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    def refuse(remedy: str) -> nv.ArgumentError:
        return nv.ArgumentError(f"q, k and v have shapes {q}, {k} and {v}", remedy)

    if not len(q) == len(k) == len(v) == 4:
        raise refuse("Give each as (batch, heads, length, head dim).")
    if k[:3] != v[:3] or q[3] != k[3]:
        raise refuse("Give k the batch, heads and length of v, and the head dim of q.")
    if k[0] not in (q[0], 1):
        raise refuse("Give k and v the batch size of q, or 1.")
    if q[1] != k[1] and (k[1] == 0 or q[1] % k[1]):
        raise refuse("Make the heads of q a multiple of those of k and v.")
    if q[3] == 0 or max(q[3], v[3]) > max(HEAD_DIMS):
        raise refuse(f"Use a head dim from 1 to {max(HEAD_DIMS)}.")
    return (*q[:3], v[3])


def main_loop_for(arch: nv.Architecture) -> MainLoop:
    for feature, main_loop in MAIN_LOOPS.items():
        if arch.has(feature):
            return main_loop
    raise nv.CompileError(f"attention needs mma.sync, which {arch} lacks", "Use sm_80 or later.")


def kernel_call(
    q: nv.ArrayView,
    k: nv.ArrayView,
    v: nv.ArrayView,
    out: nv.ArrayView,
    causal: bool,
    scale: float,
    sms: int,
    arch: nv.Architecture,
) -> tuple[Any, ...]:
    """The arguments of the architecture's `flash_attention`."""
    main_loop = main_loop_for(arch)
    head_dim = next(dim for dim in HEAD_DIMS if max(q.shape[3], v.shape[3]) <= dim)
    config = main_loop.config_for(arch, head_dim)
    q_tiles = nv.ceil_div(q.shape[2], config.tile_q)
    scale *= math.log2(math.e)
    # The kernel's scale must be a positive f32, so its sign and any excess are split off.
    prescale = (-1 if scale < 0 else 1) * (2 if abs(scale) > _MOST_SCALE else 1)
    return (
        *main_loop.operands(config, q, k, v, out),
        TileScheduler.of(q.shape[0], q.shape[1], q_tiles, sms * config.blocks_per_sm),
        min(max(scale / prescale, _LEAST_SCALE), _MOST_SCALE),
        prescale,
        causal,
        config,
    )


def _launch(
    q: nv.ArrayView,
    k: nv.ArrayView,
    v: nv.ArrayView,
    out: nv.ArrayView,
    causal: bool,
    scale: float,
    sms: int,
) -> None:
    arch = arrays.architecture_of(q)
    call = kernel_call(q, k, v, out, causal, scale, sms, arch)
    tiles, config = call[-5].tiles, call[-1]
    _launcher(arch, min(tiles, sms) if config.is_persistent else tiles, config)(*call)


@functools.lru_cache(maxsize=1024)
def _launcher(arch: nv.Architecture, blocks: int, config: Config) -> Callable[..., None]:
    return main_loop_for(arch).flash_attention.configure(grid=blocks, block=config.threads)
