"""Which bytes of a tensor a TMA copy moves, in each mode (PTX manual, "Tensor Access Modes").

A copy is a list of rows, each a run along the innermost axis. The mode decides only where on the
other axes each row is.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl.device import ELEMENT_BITS, TensorMapFields
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.memory import tensor_map
from nvdsl.sim.ptx.scalars import Array

FOUR_ROWS = ("tile::gather4", "tile::scatter4")
#: Each with the `CUtensorMapIm2ColWideMode` that its tensor map must have.
IM2COL_MODES = {"im2col": None, "im2col_no_offs": None, "im2col::w": 0, "im2col::w::128": 1}
MODES = ("tile", *FOUR_ROWS, *IM2COL_MODES)
#: `.im2col::w::128` takes four runs of 32 pixels, each with a halo of its own.
_RUNS, _RUN_PIXELS = 4, 32


class Request(NamedTuple):
    """The operands of some copies that share a tensor map."""

    mode: str
    #: A row for each copy.
    coordinates: Array
    #: The im2col offsets, or the halo and the offset along W, which all of the copies share.
    info: tuple[int, ...]


class Box:
    """A tensor map's box, as the 16-byte chunks of shared memory that it fills, in order."""

    def __init__(self, fields: TensorMapFields) -> None:
        self.fields = fields
        self.element = tensor_map.ELEMENT_TYPES[fields.data_type]
        self.bits = ELEMENT_BITS[fields.data_type]
        self.is_padded = fields.data_type in tensor_map.PADDED_TYPES
        per_chunk = CHUNK if self.is_padded else 8 * CHUNK // self.bits
        #: What a chunk takes in global memory.
        self.chunk_bytes = per_chunk * self.bits // 8
        #: A copy starts at a multiple of so many elements.
        self.alignment = 128 if self.is_padded else per_chunk
        # The innermost element stride is ignored, as the driver documents.
        self.columns = np.arange(0, fields.box[0], per_chunk)
        outer = zip(fields.box[:0:-1], fields.element_strides[:0:-1], strict=False)
        grids = np.meshgrid(*(np.arange(0, *each) for each in outer), indexing="ij")
        #: For each outer axis, each row's place in a tiled box.
        self.offsets = [each.ravel() for each in reversed(grids)]

    def fault_in(self, request: Request, stores: bool) -> str:
        """Why these copies cannot use this map, if they cannot."""
        fields, mode = self.fields, request.mode
        im2col = fields.im2col
        if (mode in IM2COL_MODES) != bool(im2col) or (
            im2col and im2col.wide_mode != IM2COL_MODES[mode]
        ):
            return f"it was not encoded for the mode `.{mode}`"
        if mode in FOUR_ROWS and fields.box[1] != 1:
            return f"`.{mode}` needs a box of one row, not {fields.box[1]}"
        if stores and fields.data_type == tensor_map.PADDED_U4:
            return "padded 4-bit elements can only be loaded"
        if stores and fields.swizzle == tensor_map.FLIP_8B:
            return "the swizzle with an 8-byte flip is only for loads"
        if not stores and self.is_padded and fields.swizzle == tensor_map.ATOM_64B:
            return "padded elements cannot be loaded with 64-byte swizzle atoms"
        if not im2col:
            return ""
        if stores and (min(im2col.lower) < 0 or max(im2col.upper) > 0):
            return "a store's bounding box must lie inside the tensor"
        starts = request.coordinates[:, 1 : 1 + len(im2col.lower)]
        ends = np.add(fields.sizes[1 : 1 + len(im2col.upper)], im2col.upper)
        # A wide copy may start to the left of the bounding box.
        if (starts >= ends).any() or (im2col.wide_mode is None and (starts < im2col.lower).any()):
            return "the first pixel is outside its bounding box"
        if im2col.wide_mode is None:
            return ""
        halo, offset = request.info
        if halo >= (32 if im2col.wide_mode else 512) or offset >= 32:
            return f"a halo of {halo} or an offset of {offset} is too large for `.{mode}`"
        return ""

    def locate(self, request: Request) -> tuple[Array, Array]:
        """By copy and chunk: its global address, and how many of its bytes are in the tensor."""
        fields, copies = self.fields, len(request.coordinates)
        starts, inside = np.full((copies, 1), fields.address), np.ones((copies, 1), bool)
        for index, size, stride in zip(
            self._rows(request), fields.sizes[1:], fields.strides, strict=True
        ):
            starts, inside = starts + index * stride, inside & (index >= 0) & (index < size)
        inner = request.coordinates[:, :1] + self.columns
        left = (fields.sizes[0] - inner) * self.bits // 8
        sizes = np.clip(left, 0, self.chunk_bytes) * (inner >= 0)
        addresses = starts[:, :, None] + (inner * self.bits // 8)[:, None]
        sizes = inside[:, :, None] * sizes[:, None]
        return addresses.reshape(copies, -1), sizes.reshape(copies, -1)

    def _rows(self, request: Request) -> list[Array]:
        """For each outer axis, the index of each copy's rows."""
        mode, coordinates, info = request
        if mode in FOUR_ROWS:
            return [coordinates[:, 1:]]
        firsts = list(coordinates.T[1:, :, None])
        if not (im2col := self.fields.im2col):
            return [first + each for first, each in zip(firsts, self.offsets, strict=True)]
        turns, offsets = np.arange(self.fields.box[1]), info or (0,) * len(im2col.lower)
        if im2col.wide_mode is not None:
            halo, offsets = info[0], info[1:]
            runs, pixels = (_RUNS, _RUN_PIXELS) if im2col.wide_mode else (1, self.fields.box[1])
            turns = (np.arange(runs)[:, None] * pixels + np.arange(pixels + halo)).ravel()
        # As an odometer: an axis that runs out of the bounding box starts again at the lower
        # corner, and turns the next. The last turns the image, N.
        for axis, (low, high, offset) in enumerate(zip(*im2col[:2], offsets, strict=True)):
            last, step = (
                self.fields.sizes[axis + 1] - 1 + high,
                self.fields.element_strides[axis + 1],
            )
            beyond = turns - ((last - firsts[axis]) // step + 1)
            laps, place = np.divmod(beyond, (last - low) // step + 1)
            index = np.where(beyond < 0, firsts[axis] + turns * step, low + place * step)
            firsts[axis], turns = index + offset, np.where(beyond < 0, 0, laps + 1)
        firsts[-1] = firsts[-1] + turns
        return firsts
