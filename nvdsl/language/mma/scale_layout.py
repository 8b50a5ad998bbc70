"""The interleaved layout of block scales: tcgen05.cp's, and so that of cuBLAS and of CUTLASS.

An atom has the scales of 128 rows by 4 blocks, as 32 lines of 16 bytes. Line i has the four scales
of each of the rows i, i + 32, i + 64 and i + 96. The atoms lie in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from nvdsl.errors import ArgumentError, CompileError, with_article
from nvdsl.language.core import values
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.types import DType
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.tensors import Tensor

ATOM_ROWS, ATOM_COLUMNS, LINES, LINE_BYTES = 128, 4, 32, 16
#: An atom as two axes, since a side of TMA's box is at most 256.
ATOM_SHAPE = (2, 256)

Index = TypeVar("Index")


def scale_index(row: Index, block: Index) -> tuple[Index, Index, Index, Index]:
    """Where a block's scale lies in the layout of `nv.interleave_scales`. It works on the host too.

    Args:
        row: The matrix's row: an integer, or a NumPy array or a fragment of them.
        block: The block's number along K, in the same forms.

    Returns:
        Four indices, as in `scales[nv.scale_index(i, j)] = s`.
    """
    r: Any = row
    c: Any = block
    byte = r % LINES * LINE_BYTES + r % ATOM_ROWS // LINES * ATOM_COLUMNS + c % ATOM_COLUMNS
    return r // ATOM_ROWS, c // ATOM_COLUMNS, byte // ATOM_SHAPE[1], byte % ATOM_SHAPE[1]


def interleave_scales(scales: NDArray[Any]) -> NDArray[Any]:
    """Lays out block scales on the host, as cuBLAS, CUTLASS and `torch._scaled_mm` take them.

    Every 128 rows by 4 blocks become an atom of 512 bytes.

    Args:
        scales: A NumPy array of (..., rows, blocks), of f8e8m0 or f8e4m3.

    Returns:
        A new array of (..., rows / 128, blocks / 4, 2, 256), rounded up and padded with zero bytes.
    """
    if not isinstance(scales, np.ndarray) or scales.ndim < 2 or scales.itemsize != 1:
        is_array = isinstance(scales, np.ndarray)
        given = f"{scales.shape} of {scales.dtype}" if is_array else type(scales).__name__
        raise ArgumentError(
            f"the scales are {given if is_array else with_article(given)}",
            "Pass a NumPy array of f8e8m0 or f8e4m3, whose last two axes are rows and blocks.",
        )
    *batch, rows, blocks = scales.shape
    atoms = -(-rows // ATOM_ROWS), -(-blocks // ATOM_COLUMNS)
    result = np.zeros((*batch, *atoms, *ATOM_SHAPE), scales.dtype)
    result[(..., *scale_index(*np.indices((rows, blocks), sparse=True)))] = scales
    return result


class InterleavedScales(PytreeNode):
    """The (rows, blocks) matrix in a tensor of atoms, from `origin` on."""

    def __init__(self, atoms: Tensor, origin: Sequence[Any] = (0, 0)) -> None:
        self.atoms, self.origin = atoms, tuple(origin)

    @classmethod
    def checked(cls, atoms: Tensor) -> Self:
        is_dense = atoms.ndim == 4 and all(
            map(is_same, (*atoms.shape[2:], *atoms.strides[2:]), (*ATOM_SHAPE, ATOM_SHAPE[1], 1))
        )
        if not is_dense or atoms._shared_layout or None in atoms._extents:
            raise CompileError(
                f"the scales are {atoms!r}" + " with a swizzle" * bool(atoms._shared_layout),
                "Give a matrix, or interleaved scales of (rows / 128, blocks / 4, 2, 256) with "
                "no swizzle, and sides that are known at compile time.",
            )
        if atoms._alignment([1, 1]) % LINE_BYTES:
            raise CompileError(
                f"the interleaved scales, {atoms!r}, are not known to start on {LINE_BYTES} bytes",
                "Pass an aligned array.",
            )
        return cls(atoms)

    @property
    def dtype(self) -> DType:
        return self.atoms.dtype

    @property
    def whole_shape(self) -> tuple[int, int]:
        return self.atoms.shape[0] * ATOM_ROWS, self.atoms.shape[1] * ATOM_COLUMNS

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return None, (self.atoms, self.origin)

    @classmethod
    def _tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        return cls(*children)

    def moved(self, row: Any, block: Any) -> InterleavedScales:
        return InterleavedScales(self.atoms, (self.origin[0] + row, self.origin[1] + block))

    def read(self, layout: FragmentLayout, first: Sequence[int]) -> Fragment:
        """In a layout whose threads hold runs of blocks, none of which leaves an atom."""
        run, loaded = layout.shape[1], []
        mine = layout.origin()[0]
        for down in layout.offsets[::run, 0].tolist():
            row, block = self.origin[0] + first[0] + down, self.origin[1] + first[1]
            # Apart where they cannot carry, so that most of an address is a constant.
            apart = math.gcd(values.multiple_of(row), ATOM_ROWS) > layout.coordinates[:, 0, 0].max()
            parts = [(row, block), (mine, 0)] if apart else [(row + mine, block)]
            at = [sum(each) for each in zip(*(scale_index(*part) for part in parts), strict=True)]
            position = self.atoms._position(at)
            loaded += values.elements(self.atoms._memory.read(position, run, run, None))
        return values.from_elements(loaded, layout)
