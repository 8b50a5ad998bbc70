"""Block scales: one factor for each block of an operand's K, in a format that their type names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FP8
from nvdsl.ops.common.types import Array, Shape


class Format(NamedTuple):
    name: str
    #: The operands' types, and the scales'.
    elements: tuple[np.dtype[Any], ...]
    scales: np.dtype[Any]
    #: The elements along K that share a scale.
    block_k: int
    #: What a target needs, any one of them.
    features: tuple[Any, ...]
    #: How many columns of b may share a scale.
    blocks_n: tuple[int, ...] = (1,)


FP8_128 = Format("fp8 in blocks of 128", FP8, np.dtype(nv.f32), 128, ("fp8",), (1, 128))
FORMATS = (FP8_128,)


class Scaling(NamedTuple):
    format: Format
    #: The rows of A, and the columns of B, that share a scale.
    block_m: int
    block_n: int


@dataclass(frozen=True)
class BlockScales:
    """A's as (batches, M / block_m, K / block_k), and B's as (batches, N / block_n, K / block_k).

    They have the result's batches, and any strides.
    """

    #: Each is an `nv.ArrayView` on the host, and an `nv.Tensor` in the kernel.
    a: Any
    b: Any
    scaling: nv.Const[Scaling]

    def swapped(self) -> BlockScales:
        """For the product's transpose."""
        kind, block_m, block_n = self.scaling
        return BlockScales(self.b, self.a, Scaling(kind, block_n, block_m))


def checked(
    given: tuple[Array, Array], a: nv.ArrayView, b: nv.ArrayView, shape: Shape, k: int
) -> BlockScales:
    """The user's pair, with the batch axes of the result, whose shape is (..., M, N)."""
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise nv.ArgumentError(
            "block_scales is not a pair", "Write block_scales=(scales_of_a, scales_of_b)."
        )
    names = "block_scales[0]", "block_scales[1]"
    of_a, of_b = map(nv.view, given, names)
    kind = _format(a, b, of_a, of_b)
    *batch, m, n = shape
    blocks = nv.ceil_div(k, kind.block_k)
    # Their last two axes never broadcast, or a shape could stand for two sizes of block.
    _require_shape(of_a, names[0], kind, [(m, blocks)[-len(a.shape) :]], a.shape)
    of_n = [(blocks, nv.ceil_div(n, block))[: len(b.shape)] for block in kind.blocks_n]
    block_n = kind.blocks_n[_require_shape(of_b, names[1], kind, of_n, b.shape)]
    of_b = of_b if len(b.shape) == 1 else arrays.transposed(of_b)
    return BlockScales(
        arrays.broadcast(of_a, (*batch, m, blocks), names[0]),
        arrays.broadcast(of_b, (*batch, nv.ceil_div(n, block_n), blocks), names[1]),
        Scaling(kind, 1, block_n),
    )


def _format(a: nv.ArrayView, b: nv.ArrayView, of_a: nv.ArrayView, of_b: nv.ArrayView) -> Format:
    for kind in FORMATS:
        if {a.dtype, b.dtype} <= {*kind.elements} and of_a.dtype == of_b.dtype == kind.scales:
            break
    else:
        known = (f"{each.scales} for {each.name}" for each in FORMATS)
        raise nv.ArgumentError(
            f"a is {a.dtype} and b is {b.dtype}, with scales of {of_a.dtype} and {of_b.dtype}",
            f"Give both scales one type: {'; '.join(known)}.",
        )
    arch = nv.Architecture.of(a.device_info.compute_capability)
    if not any(map(arch.has, kind.features)):
        raise nv.ArgumentError(
            f"{kind.name} needs {' or '.join(kind.features)}, which {arch} lacks",
            "Multiply the scales in, and convert the operands to bf16.",
        )
    return kind


def _require_shape(
    scales: nv.ArrayView, name: str, kind: Format, allowed: list[Shape], operand: Shape
) -> int:
    """Which of the shapes its last axes have."""
    if (own := scales.shape[-len(allowed[0]) :]) not in allowed or (
        len(operand) == 1 != len(scales.shape)
    ):
        raise nv.ArgumentError(
            f"{name} has shape {scales.shape}, for an operand of shape {operand} in {kind.name}",
            f"Give it the shape {' or '.join(map(str, dict.fromkeys(allowed)))} after any batches.",
        )
    return allowed.index(own)
