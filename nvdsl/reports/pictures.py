"""Pictures of the layouts that tensor cores use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nvdsl.errors import ArgumentError
from nvdsl.ir.trace import WARP
from nvdsl.language.fragments.layouts import SCOPE_THREADS, FragmentLayout
from nvdsl.layout.shared import SharedLayout
from nvdsl.reports.markup import html, svg, tag
from nvdsl.runtime.spans import VECTOR_BYTES

_BANK_ROW_BYTES = 128
_CELL_HEIGHT, _MARGIN = 20, 26
_MOST_SIDE = 256


class Picture:
    """A grid of labelled cells. It prints as text, and a notebook shows it in colour."""

    def __init__(
        self, title: str, cells: Sequence[Sequence[str]], hues: Sequence[Sequence[int]]
    ) -> None:
        #: What it shows, as text.
        self.title = title
        #: The labels, row by row.
        self.cells = cells
        self._hues = hues
        self._width = max(len(cell) for row in cells for cell in row)

    def __repr__(self) -> str:
        rows = (" ".join(cell.rjust(self._width) for cell in row) for row in self.cells)
        return "\n".join([self.title, *(f"{i:3} | {row}" for i, row in enumerate(rows))])

    def _repr_svg_(self) -> str:
        width = 7 * self._width + 14
        shapes = [tag("rect", width="100%", height="100%", fill="white")]
        shapes.append(tag("text", self.title, x=4, y=15))
        for i, (row, hues) in enumerate(zip(self.cells, self._hues, strict=True)):
            y = _MARGIN + i * _CELL_HEIGHT
            shapes.append(tag("text", str(i), x=_MARGIN - 5, y=y + 14, text_anchor="end"))
            for j, (cell, hue) in enumerate(zip(row, hues, strict=True)):
                x, fill = _MARGIN + j * width, f"hsl({hue * 45 % 360},70%,84%)"
                shapes.append(tag("rect", x=x, y=y, width=width - 1, height=19, fill=fill))
                shapes.append(tag("text", cell, x=x + width // 2, y=y + 14, text_anchor="middle"))
        whole = max(_MARGIN + width * len(self.cells[0]), 6 * len(self.title)) + 4
        return html(svg(whole, _MARGIN + _CELL_HEIGHT * len(self.cells) + 4, *shapes))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as SVG.

        Args:
            path: The file.
        """
        Path(path).write_text(self._repr_svg_() + "\n", "utf-8")


def draw_swizzle(swizzle: int | None = 128) -> Picture:
    """Draws where a swizzle puts the 16-byte chunks of a tile's rows, to avoid bank conflicts.

    Args:
        swizzle: Its width in bytes: 128, 64, 32, 16 or None.

    Returns:
        An `nv.Picture`, of which a line spans the 32 banks of shared memory.
    """
    if swizzle not in (128, 64, 32, 16, None):
        raise ArgumentError(f"the swizzle is {swizzle!r}", "Choose 128, 64, 32, 16 or None.")
    span = swizzle or _BANK_ROW_BYTES
    held = {
        SharedLayout((), 1, swizzle or 0).swizzle(offset): (
            offset // span,
            offset % span // VECTOR_BYTES,
        )
        for offset in range(0, 8 * span, VECTOR_BYTES)
    }
    lines = [
        [held[start + at] for at in range(0, _BANK_ROW_BYTES, VECTOR_BYTES)]
        for start in range(0, 8 * span, _BANK_ROW_BYTES)
    ]
    return Picture(
        f"Swizzle {swizzle}: the row:chunk in each 16 bytes, with the 32 banks across",
        [[f"{row}:{chunk}" for row, chunk in line] for line in lines],
        [[chunk for _, chunk in line] for line in lines],
    )


def draw_fragment(shape: tuple[int, int] = (64, 16), scope: str = "warpgroup") -> Picture:
    """Draws which thread and register hold each element of the result of wgmma or mma.sync.

    Args:
        shape: The accumulator's rows and columns.
        scope: "warpgroup" or "warp": the threads that hold it.

    Returns:
        An `nv.Picture`.

    Limits:
        Rows are a multiple of 64, or of 16 for a warp, and columns of 8. Each side is at most 256.
    """
    if scope not in SCOPE_THREADS:
        raise ArgumentError(f"the scope is {scope!r}", 'Choose "warpgroup" or "warp".')
    m_tile = SCOPE_THREADS[scope] // 2
    rows, columns = shape if isinstance(shape, tuple | list) and len(shape) == 2 else (0, 0)
    if rows not in range(m_tile, _MOST_SIDE + 1, m_tile) or columns not in range(
        8, _MOST_SIDE + 1, 8
    ):
        raise ArgumentError(
            f"the shape is {shape!r}",
            f"Give a multiple of {m_tile} rows and of 8 columns, each at most {_MOST_SIDE}.",
        )
    layout = FragmentLayout.accumulator(rows, columns, SCOPE_THREADS[scope] // WARP)
    held = {
        tuple(place): (thread, register)
        for thread, places in enumerate(layout.coordinates.tolist())
        for register, place in enumerate(places)
    }
    lines = [[held[row, column] for column in range(columns)] for row in range(rows)]
    return Picture(
        f"The thread:register of each element of {layout}",
        [[f"{thread}:{register}" for thread, register in line] for line in lines],
        [[thread // WARP * 2 + thread % 2 for thread, _ in line] for line in lines],
    )
