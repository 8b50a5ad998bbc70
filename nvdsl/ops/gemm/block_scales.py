"""Block scales: one factor for each block of an operand's K, in a format that their type names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FP4, FP6, FP8, type_name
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
_BLACKWELL = "tcgen05", "mma.block_scale"
MX = Format("mxfp8, mxfp6 or mxfp4", (*FP8, *FP6, *FP4), np.dtype(nv.f8e8m0), 32, _BLACKWELL)
NVFP4 = Format("nvfp4", FP4, np.dtype(nv.f8e4m3), 16, _BLACKWELL)
FORMATS = (FP8_128, MX, NVFP4)

#: Interleaved scales, as from `nv.interleave_scales`, are atoms of so many rows and blocks.
ATOM_ROWS, ATOM_BLOCKS, ATOM_BYTES, ATOM_SHAPE = 128, 4, 512, (2, 256)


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
    #: For each, whether it is instead (batches, rows of atoms, the bytes of such a row).
    interleaved: nv.Const[tuple[bool, bool]] = (False, False)

    def swapped(self) -> BlockScales:
        """For the product's transpose."""
        kind, block_m, block_n = self.scaling
        return BlockScales(self.b, self.a, Scaling(kind, block_n, block_m), self.interleaved[::-1])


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
    atoms_a, atoms_b = (
        _as_atoms(scales, name, kind, rows, blocks, plain, len(shape))
        for scales, name, rows, plain in zip(
            (of_a, of_b), names, (m, n), ((m, blocks), (blocks, n)), strict=True
        )
    )
    # Their last two axes never broadcast, or a shape could stand for two sizes of block.
    if not atoms_a:
        _require_shape(of_a, names[0], kind, [(m, blocks)[-len(a.shape) :]], a.shape)
    block_n = 1
    if not atoms_b:
        of_n = [(blocks, nv.ceil_div(n, block))[: len(b.shape)] for block in kind.blocks_n]
        block_n = kind.blocks_n[_require_shape(of_b, names[1], kind, of_n, b.shape)]
        of_b = of_b if len(b.shape) == 1 else arrays.transposed(of_b)
    of_a, of_b = (
        arrays.broadcast(atoms or scales, (*batch, *(atoms.shape[-2:] if atoms else sides)), name)
        for atoms, scales, sides, name in (
            (atoms_a, of_a, (m, blocks), names[0]),
            (atoms_b, of_b, (nv.ceil_div(n, block_n), blocks), names[1]),
        )
    )
    return BlockScales(of_a, of_b, Scaling(kind, 1, block_n), (bool(atoms_a), bool(atoms_b)))


def _as_atoms(
    scales: nv.ArrayView, name: str, kind: Format, rows: int, blocks: int, plain: Shape, rank: int
) -> nv.ArrayView | None:
    """Interleaved scales, with each row of atoms as one axis; None for any others."""
    is_plain = scales.shape[-2:] == plain and len(scales.shape) <= rank
    if kind is FP8_128 or is_plain or len(scales.shape) < 4 or scales.shape[-2:] != ATOM_SHAPE:
        return None
    *outer, down, along, _, _ = scales.shape
    atoms = nv.ceil_div(rows, ATOM_ROWS), nv.ceil_div(blocks, ATOM_BLOCKS)
    is_dense = scales.strides[-2:] == (ATOM_SHAPE[1], 1) and (
        along == 1 or scales.strides[-3] == ATOM_BYTES
    )
    if (down, along) != atoms or not (is_dense or 0 in scales.shape):
        raise nv.ArgumentError(
            f"{name} has shape {scales.shape} and strides {scales.strides}, as the interleaved "
            f"scales of {rows} rows of {blocks} blocks",
            f"Give it the shape {(*atoms, *ATOM_SHAPE)} after any batches, and make it contiguous.",
        )
    return scales.as_strided((*outer, down, along * ATOM_BYTES), (*scales.strides[:-3], 1))


def _format(a: nv.ArrayView, b: nv.ArrayView, of_a: nv.ArrayView, of_b: nv.ArrayView) -> Format:
    for kind in FORMATS:
        if {a.dtype, b.dtype} <= {*kind.elements} and of_a.dtype == of_b.dtype == kind.scales:
            break
    else:
        known = (f"{each.scales} for {each.name}" for each in FORMATS)
        raise nv.ArgumentError(
            f"a is {type_name(a.dtype)} and b is {type_name(b.dtype)}, with scales of "
            f"{of_a.dtype} and {of_b.dtype}",
            f"Give both scales one type: {'; '.join(known)}.",
        )
    arch = arrays.architecture_of(a)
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
        atoms = " Reshape interleaved scales to (rows / 128, blocks / 4, 2, 256), rounded up."
        raise nv.ArgumentError(
            f"{name} has shape {scales.shape}, for an operand of shape {operand} in {kind.name}",
            f"Give it the shape {' or '.join(map(str, dict.fromkeys(allowed)))} after any batches."
            + atoms * (kind is not FP8_128),
        )
    return allowed.index(own)
