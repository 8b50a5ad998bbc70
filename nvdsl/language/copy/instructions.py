"""The instructions that threads copy tiles with, beyond plain loads and stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from nvdsl.arch import Feature
from nvdsl.language.core.types import DType
from nvdsl.language.target import device_target
from nvdsl.layout.digits import Digit
from nvdsl.layout.registers import RegisterLayout

Home = Literal["global", "shared", "registers"]


class CopyInstruction(NamedTuple):
    name: str
    source: Home
    destination: Home
    #: None where every target has it.
    feature: Feature | None
    #: The sizes of element that it can move.
    bits: tuple[int, ...]
    #: How many bytes it moves for each thread, the most first.
    widths: tuple[int, ...]
    transposes: bool = False

    def layout(self, dtype: DType) -> RegisterLayout:
        """Of one matrix, 8 rows of 16 bytes, in a warp (PTX manual, "ldmatrix")."""
        each = 4 // dtype.itemsize
        lane = Digit(4, (0, each)), Digit(8, (1, 0))
        matrix = RegisterLayout((8, 4 * each), (Digit(each, (0, 1)),), lane)
        return matrix.transposed((1, 0)) if self.transposes else matrix


INSTRUCTIONS = (
    CopyInstruction("cp.async", "global", "shared", "cp.async", (8, 16, 32, 64), (16, 8, 4)),
    CopyInstruction("ldmatrix", "shared", "registers", None, (8, 16, 32), (16, 8, 4)),
    CopyInstruction("ldmatrix", "shared", "registers", None, (16,), (16, 8, 4), True),
    CopyInstruction("stmatrix", "registers", "shared", "stmatrix", (8, 16, 32), (16, 8, 4)),
    CopyInstruction("stmatrix", "registers", "shared", "stmatrix", (16,), (16, 8, 4), True),
)


def candidates(source: str, destination: str, dtype: DType) -> Iterator[CopyInstruction]:
    """Those that the kernel's target has, for a type between two places."""
    arch = device_target("a copy").arch
    for row in INSTRUCTIONS:
        suits = (row.source, row.destination) == (source, destination) and dtype.bits in row.bits
        if suits and (row.feature is None or arch.has(row.feature)):
            yield row
