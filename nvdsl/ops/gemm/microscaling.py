"""The mx and nvfp4 formats on the host: operands and scales, brought to what tensor cores read."""

from __future__ import annotations

import math

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FP4, FP8, PACKED_FP4
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array, Index, Shape
from nvdsl.ops.gemm.block_scales import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, BlockScales

_THREADS = 256
#: What a block of threads takes: rows by numbers of an operand, and rows by blocks of scales.
_RECODED_TILE, _INTERLEAVED_TILE = (16, 256), (ATOM_ROWS, 32)


def prepared(
    like: Array, a: nv.ArrayView, b: nv.ArrayView, scales: BlockScales
) -> tuple[nv.ArrayView, nv.ArrayView, BlockScales]:
    """For K-major operands with one batch axis. What is ready already is not copied."""
    if {a.dtype, b.dtype} <= {*FP4}:
        dtypes = [PACKED_FP4] * 2
    else:
        # tcgen05 reads no bytes of fp6 or fp4. e4m3 holds all their values, and is as fast.
        takes_any = arrays.architecture_of(a).has("mma.block_scale")
        dtypes = [
            x.dtype if x.dtype in FP8 or (takes_any and x.dtype != PACKED_FP4) else FP8[0]
            for x in (a, b)
        ]
    a, b = (_recoded(like, x, dtype) for x, dtype in zip((a, b), dtypes, strict=True))
    k = a.shape[2] * (1 + (a.dtype == PACKED_FP4))
    return a, b, _interleaved(like, scales, nv.ceil_div(k, scales.scaling.format.block_k))


def _recoded(like: Array, operand: nv.ArrayView, dtype: np.dtype[np.generic]) -> nv.ArrayView:
    if operand.dtype == dtype:
        return operand
    batches, rows, k = *operand.shape[:2], operand.shape[2] * (1 + (operand.dtype == PACKED_FP4))
    columns = nv.ceil_div(k, 1 + (dtype == PACKED_FP4))
    result = arrays.scratch(like, (batches, rows, columns), dtype)
    if tiles := _tiles((batches, rows, k), _RECODED_TILE):
        recode[tiles, _THREADS](result, operand)
    return result


def _interleaved(like: Array, scales: BlockScales, blocks: int) -> BlockScales:
    both, copies = [], []
    for given, is_ready in zip((scales.a, scales.b), scales.interleaved, strict=True):
        view = arrays.shared_batch(given)
        if not is_ready:
            batches, rows, _ = view.shape
            atoms = nv.ceil_div(rows, ATOM_ROWS), nv.ceil_div(blocks, ATOM_BLOCKS)
            result = arrays.scratch(like, (batches, atoms[0], atoms[1] * ATOM_BYTES), view.dtype)
            copies.append((result, view))
            view = result
        elif blocks % ATOM_BLOCKS:
            # Past K the numbers are zeros, but a NaN among the padding would still spoil the sums.
            source, view = view, arrays.scratch(like, view.shape, view.dtype)
            clear_padding[math.prod(view.shape[:2]), _THREADS](view, source, blocks)
        both.append(view if arrays.tma_can_load(view) else arrays.packed(like, view))
    if tiles := max((_tiles(source.shape, _INTERLEAVED_TILE) for _, source in copies), default=0):
        interleave[tiles, _THREADS](tuple(copies))
    return BlockScales(both[0], both[1], scales.scaling, (True, True))


def _tiles(shape: Shape, tile: tuple[int, int]) -> int:
    return shape[0] * math.prod(map(nv.ceil_div, shape[1:], tile))


def _own_tile(rows: Index, columns: Index, tile: tuple[int, int]) -> tuple[nv.Scalar, ...]:
    """This block's batch, and its place among that batch's tiles."""
    rest, column = divmod(nv.u32(nv.block_idx.x), nv.u32(nv.ceil_div(columns, tile[1])))
    return *divmod(rest, nv.u32(nv.ceil_div(rows, tile[0]))), column


@nv.kernel
def recode(destination: nv.Tensor, source: nv.Tensor) -> None:
    """Packs fp4, or widens fp6 and fp4. An odd K gets a zero at its end."""
    (rows, numbers), each = _RECODED_TILE, 1 + (source.dtype == nv.f4e2m1x2)
    batch, i, j = _own_tile(source.shape[1], source.shape[2] * each, _RECODED_TILE)
    row, j = nv.i64(i) * rows, nv.i64(j)
    follow_previous_kernel()
    shape = rows, numbers // each
    tile = nv.load_fragment(source[batch], (row, j * shape[1]), shape, scope="block")
    tile = nv.unpack_fp4(tile) if each == 2 else tile
    tile = nv.pack_fp4(tile) if destination.dtype == nv.f4e2m1x2 else tile
    tile.store(destination[batch], (row, j * tile.shape[1]))


@nv.kernel
def clear_padding(destination: nv.Tensor, source: nv.Tensor, blocks: int) -> None:
    """Copies a row of atoms, with zeros for the scales from `blocks` on."""
    batch, row = divmod(nv.block_idx.x, source.shape[1])
    target, given = (x[batch, row].view(nv.u8) for x in (destination, source))
    follow_previous_kernel()
    for at in range(nv.thread_idx.x, len(given), _THREADS):
        block = at // ATOM_BYTES * ATOM_BLOCKS + at % ATOM_BLOCKS
        target[at] = given[at] if block < blocks else 0


@nv.kernel
def interleave(copies: tuple[tuple[nv.Tensor, nv.Tensor], ...]) -> None:
    """Lays each source out as `nv.interleave_scales` does."""
    rows, blocks = _INTERLEAVED_TILE
    follow_previous_kernel()
    for destination, source in copies:
        batch, i, j = _own_tile(source.shape[1], source.shape[2], _INTERLEAVED_TILE)
        if batch < source.shape[0]:
            origin = nv.i64(i) * rows, nv.i64(j) * blocks
            tile = nv.load_fragment(
                source[batch].view(nv.u8), origin, (rows, blocks), scope="block"
            )
            if source.dtype == nv.f8e4m3:
                # Tensor cores read no sign, so a negative scale becomes NaN and not a wrong sum.
                tile = nv.where(tile > 0x80, 0x7F, tile & 0x7F)
            atoms = tile.reshape(4, 32, -1, ATOM_BLOCKS).transpose(2, 1, 0, 3).reshape(-1)
            atoms.store(destination[batch, i].view(nv.u8), nv.i64(j) * atoms.size)
