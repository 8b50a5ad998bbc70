"""Cutting a fragment into the registers of single instructions, and joining them again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nvdsl.ir.builder import emit
from nvdsl.ir.tensor_cores import elements, from_elements
from nvdsl.language.core import values
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import wrap
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.layout.digits import along
from nvdsl.layout.registers import RegisterLayout


def tiled(atom: RegisterLayout, shape: Sequence[int]) -> FragmentLayout:
    """One instruction's layout, repeated in further registers: along rows, and then down."""
    repeats = [along(axis, 2, shape[axis] // atom.shape[axis], atom.shape[axis]) for axis in (1, 0)]
    return FragmentLayout(tuple(shape), (*atom.register, *repeats), atom.lane, atom.warp)


def from_words(vector: Any, dtype: DType, layout: FragmentLayout) -> Fragment:
    """From an MLIR vector, whose elements may be packed into 32-bit registers."""
    kind = values.mlir_type(dtype, layout)
    return wrap(
        vector if vector.type == kind else emit("llvm.bitcast", [vector], kind), dtype, layout
    )


def split(vector: Any, shape: Sequence[int]) -> list[Any]:
    """An MLIR vector as several of `shape`."""
    if list(shape) == vector.type.shape:
        return [vector]
    scalars, size = elements(vector), math.prod(shape)
    return [from_elements(scalars[at : at + size], shape) for at in range(0, len(scalars), size)]


def joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1 and parts[0].type.rank == 1:
        return parts[0]
    return from_elements([scalar for part in parts for scalar in elements(part)])
