"""One product, as every architecture's kernels get it: its arrays, and its sizes alone."""

from __future__ import annotations

import functools
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.gemm.block_scales import BlockScales, Scaling
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.groups import Groups


class Traits(NamedTuple):
    """How the operands are stored, and how their products are summed."""

    a_k_major: bool
    b_k_major: bool
    #: Some tensor cores sum fp8 with fewer bits than f32 has. Promotion adds each K tile's sum in
    #: f32.
    promotes: bool


#: Interned, because the launch fast path compares constants by identity first.
traits_of = functools.cache(Traits)


class Gemm(NamedTuple):
    """The arrays, each with one batch axis. An operand that all batches share has one batch.

    The operands' rows start on 16 bytes, and `out` has any strides.
    """

    #: The kind of array that a workspace is.
    like: nv.ArrayLike
    #: (batches, M, K) if it is K-major, and else (batches, K, M).
    a: nv.ArrayView
    #: (batches, N, K) if it is K-major, and else (batches, K, N).
    b: nv.ArrayView
    out: nv.ArrayView
    epilogue: Epilogue | None
    traits: Traits
    scales: BlockScales | None = None
    groups: Groups | None = None

    def is_ragged(self, dimensions: str) -> bool:
        """Whether groups divide one of those of "m" and "k"."""
        return self.groups is not None and self.groups.ragged in dimensions


class Problem(NamedTuple):
    """What the choice of a configuration depends on."""

    arch: nv.Architecture
    sms: int
    batches: int
    m: int
    n: int
    k_bytes: int
    #: Of an element of A.
    itemsize: int = 2
    promotes: bool = False
    scaling: Scaling | None = None
    has_epilogue_function: bool = False
    #: See `Epilogue.reads`.
    epilogue_reads: int = 0

    @classmethod
    def of(cls, gemm: Gemm) -> Problem:
        device, itemsize, epilogue = gemm.a.device_info, gemm.a.dtype.itemsize, gemm.epilogue
        batches, m, n = gemm.out.shape
        return cls(
            *(nv.Architecture.of(device.compute_capability), device.sm_count, batches, m, n),
            k_bytes=gemm.a.shape[2 if gemm.traits.a_k_major else 1] * itemsize,
            itemsize=itemsize,
            promotes=gemm.traits.promotes,
            scaling=gemm.scales.scaling if gemm.scales else None,
            has_epilogue_function=bool(epilogue and epilogue.function),
            epilogue_reads=epilogue.reads if epilogue else 0,
        )
