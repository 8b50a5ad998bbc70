"""NVIDIA GPU kernels in Python. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING

from nvdsl.aot.exporting import export
from nvdsl.arch import Architecture
from nvdsl.device import DeviceInfo
from nvdsl.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    Error,
    EstimateError,
    KernelError,
    PerformanceWarning,
)
from nvdsl.frontend.functions import func
from nvdsl.host_program.memory import empty, zeros
from nvdsl.interop.torch_ops import torch_op
from nvdsl.jit import dynamo as _dynamo
from nvdsl.jit.compiled import CompiledKernel, CompiledProgram, Resources
from nvdsl.jit.hosts import Host, host
from nvdsl.jit.kernels import Kernel, kernel
from nvdsl.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from nvdsl.language.copy.cp_async import commit_copies, copy_async, wait_copies
from nvdsl.language.copy.st_async import store_async
from nvdsl.language.copy.tiles import copy, fill
from nvdsl.language.copy.tma import TensorMap, fence_async_proxy, wait_stores
from nvdsl.language.core.arithmetic import (
    arange,
    assume,
    assume_multiple,
    ceil_div,
    fmax,
    fmin,
    maximum,
    minimum,
    saturate,
    where,
)
from nvdsl.language.core.arithmetic import make_vector as vector
from nvdsl.language.core.bits import (
    funnel_shift,
    leading_zeros,
    multiply_high,
    permute_bytes,
    popcount,
    reverse_bits,
    trailing_zeros,
)
from nvdsl.language.core.conversion import bitcast
from nvdsl.language.core.indices import (
    block_dim,
    block_idx,
    block_idx_in_cluster,
    cluster_dim,
    cluster_idx,
    cluster_rank,
    grid_dim,
    lane_idx,
    reread_indices,
    thread_idx,
    thread_rank,
    warp_idx,
    warpgroup_idx,
)
from nvdsl.language.core.maths import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cbrt,
    ceil,
    copysign,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    fast_cos,
    fast_exp,
    fast_exp2,
    fast_log,
    fast_log2,
    fast_reciprocal,
    fast_rsqrt,
    fast_sin,
    fast_sqrt,
    fast_tanh,
    floor,
    fma,
    fmod,
    hypot,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    rint,
    rsqrt,
    signbit,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from nvdsl.language.core.ranges import unroll
from nvdsl.language.core.types import (
    DType,
    bf16,
    bool_,
    f4e2m1,
    f4e2m1x2,
    f6e2m3,
    f6e3m2,
    f8e4m3,
    f8e5m2,
    f8e8m0,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from nvdsl.language.core.values import Scalar, Vector
from nvdsl.language.fragments.creation import (
    concatenate,
    fragment,
    from_registers,
    load_fragment,
    stack,
)
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.gather import gather, scatter
from nvdsl.language.fragments.packing import pack_fp4, unpack_fp4
from nvdsl.language.inline_ptx import ptx
from nvdsl.language.lifetimes import free_shared
from nvdsl.language.memory.allocation import Tile, local, reinterpret, shared
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Accumulator, accumulator
from nvdsl.language.mma.completion import wait_products
from nvdsl.language.mma.loads import load_operands
from nvdsl.language.mma.scale_layout import interleave_scales, scale_index
from nvdsl.language.mma.scaled import Scaled, scaled
from nvdsl.language.pipelines import Pipeline, Slot, pipeline
from nvdsl.language.random import philox, rand, randint, randn
from nvdsl.language.regions import region
from nvdsl.language.target import target
from nvdsl.language.threads.clusters import cluster_arrive, cluster_wait, remote, sync_cluster
from nvdsl.language.threads.grids import grid_dependency_wait, launch_dependents, sync_grid
from nvdsl.language.threads.mbarriers import MBarrier, MBarriers, mbarrier, mbarriers
from nvdsl.language.threads.reductions import block_reduce, block_scan, warp_reduce, warp_scan
from nvdsl.language.threads.registers import set_registers
from nvdsl.language.threads.synchronization import (
    barrier_arrive,
    barrier_sync,
    fence,
    sleep,
    sync_threads,
    sync_threads_count,
    sync_warp,
)
from nvdsl.language.threads.warps import (
    ballot,
    elect_one,
    match_any,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
    warp_all,
    warp_any,
)
from nvdsl.language.threads.work_queue import WorkQueue, work_queue
from nvdsl.language.tmem.pipelines import AccumulatorPipeline, AccumulatorSlot, accumulator_pipeline
from nvdsl.language.tmem.tensors import TensorMemory, tensor_memory
from nvdsl.reports.pictures import Picture, draw_fragment, draw_swizzle
from nvdsl.reports.recording import LaunchRecording, Recording, RegionTotal, record_regions
from nvdsl.runner.running import FaultWarning, run_mlir
from nvdsl.runtime.arrays import DeviceArray, empty_like, pinned, same_kind, to_device
from nvdsl.runtime.arrays import require_view as view
from nvdsl.runtime.devices import device_info, synchronize
from nvdsl.runtime.driver_maps import CUtensorMap
from nvdsl.runtime.foreign_ptx import load_ptx
from nvdsl.runtime.signatures import ArrayLike, DTypeLike, StreamLike
from nvdsl.runtime.streams import Event, Stream
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.annotations import Const
from nvdsl.tuning.autotune import Autotuned, Choice, autotune
from nvdsl.tuning.estimates import Estimate, estimate
from nvdsl.tuning.timing import Timing, benchmark

_dynamo.hide_when_dynamo_loads()

if TYPE_CHECKING:
    from nvdsl import ops
else:

    def __getattr__(name):
        # The ops are written on the names above, so they load after them, at first use.
        if name == "ops":
            return importlib.import_module("nvdsl.ops")
        raise AttributeError(f"module 'nvdsl' has no attribute {name!r}")


__all__ = [
    "Accumulator",
    "AccumulatorPipeline",
    "AccumulatorSlot",
    "Architecture",
    "ArgumentError",
    "ArrayLike",
    "ArrayView",
    "Autotuned",
    "CUtensorMap",
    "Choice",
    "CompileError",
    "CompiledKernel",
    "CompiledProgram",
    "Const",
    "DType",
    "DTypeLike",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "Estimate",
    "EstimateError",
    "Event",
    "FaultWarning",
    "Fragment",
    "Host",
    "Kernel",
    "KernelError",
    "LaunchRecording",
    "MBarrier",
    "MBarriers",
    "PerformanceWarning",
    "Picture",
    "Pipeline",
    "Recording",
    "RegionTotal",
    "Resources",
    "Scalar",
    "Scaled",
    "Slot",
    "Stream",
    "StreamLike",
    "Tensor",
    "TensorMap",
    "TensorMemory",
    "Tile",
    "Timing",
    "Vector",
    "WorkQueue",
    "accumulator",
    "accumulator_pipeline",
    "acos",
    "acosh",
    "arange",
    "asin",
    "asinh",
    "assume",
    "assume_multiple",
    "atan",
    "atan2",
    "atanh",
    "atomic_add",
    "atomic_and",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "atomic_xor",
    "autotune",
    "ballot",
    "barrier_arrive",
    "barrier_sync",
    "benchmark",
    "bf16",
    "bitcast",
    "block_dim",
    "block_idx",
    "block_idx_in_cluster",
    "block_reduce",
    "block_scan",
    "bool_",
    "cbrt",
    "ceil",
    "ceil_div",
    "cluster_arrive",
    "cluster_dim",
    "cluster_idx",
    "cluster_rank",
    "cluster_wait",
    "commit_copies",
    "concatenate",
    "copy",
    "copy_async",
    "copysign",
    "cos",
    "cosh",
    "device_info",
    "draw_fragment",
    "draw_swizzle",
    "elect_one",
    "empty",
    "empty_like",
    "erf",
    "erfc",
    "estimate",
    "exp",
    "exp2",
    "expm1",
    "export",
    "f4e2m1",
    "f4e2m1x2",
    "f6e2m3",
    "f6e3m2",
    "f8e4m3",
    "f8e5m2",
    "f8e8m0",
    "f16",
    "f32",
    "f64",
    "fast_cos",
    "fast_exp",
    "fast_exp2",
    "fast_log",
    "fast_log2",
    "fast_reciprocal",
    "fast_rsqrt",
    "fast_sin",
    "fast_sqrt",
    "fast_tanh",
    "fence",
    "fence_async_proxy",
    "fill",
    "floor",
    "fma",
    "fmax",
    "fmin",
    "fmod",
    "fragment",
    "free_shared",
    "from_registers",
    "func",
    "funnel_shift",
    "gather",
    "grid_dependency_wait",
    "grid_dim",
    "host",
    "hypot",
    "i8",
    "i16",
    "i32",
    "i64",
    "interleave_scales",
    "isfinite",
    "isinf",
    "isnan",
    "kernel",
    "lane_idx",
    "launch_dependents",
    "leading_zeros",
    "load_fragment",
    "load_operands",
    "load_ptx",
    "local",
    "log",
    "log1p",
    "log2",
    "log10",
    "match_any",
    "maximum",
    "mbarrier",
    "mbarriers",
    "minimum",
    "multiply_high",
    "ops",
    "pack_fp4",
    "permute_bytes",
    "philox",
    "pinned",
    "pipeline",
    "popcount",
    "ptx",
    "rand",
    "randint",
    "randn",
    "record_regions",
    "region",
    "reinterpret",
    "remote",
    "reread_indices",
    "reverse_bits",
    "rint",
    "rsqrt",
    "run_mlir",
    "same_kind",
    "saturate",
    "scale_index",
    "scaled",
    "scatter",
    "set_registers",
    "shared",
    "shuffle",
    "shuffle_down",
    "shuffle_up",
    "shuffle_xor",
    "signbit",
    "sin",
    "sinh",
    "sleep",
    "sqrt",
    "stack",
    "store_async",
    "sync_cluster",
    "sync_grid",
    "sync_threads",
    "sync_threads_count",
    "sync_warp",
    "synchronize",
    "tan",
    "tanh",
    "target",
    "tensor_memory",
    "thread_idx",
    "thread_rank",
    "to_device",
    "torch_op",
    "trailing_zeros",
    "trunc",
    "u8",
    "u16",
    "u32",
    "u64",
    "unpack_fp4",
    "unroll",
    "vector",
    "view",
    "wait_copies",
    "wait_products",
    "wait_stores",
    "warp_all",
    "warp_any",
    "warp_idx",
    "warp_reduce",
    "warp_scan",
    "warpgroup_idx",
    "where",
    "work_queue",
    "zeros",
]
