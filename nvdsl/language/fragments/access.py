"""Loads and stores of a fragment of any layout, as a tile of a tensor."""

from __future__ import annotations

from typing import Any

from nvdsl.arch import MAX_THREADS
from nvdsl.language.copy import matrices
from nvdsl.language.core import types, values
from nvdsl.language.core.bounds import within
from nvdsl.language.core.conditions import when
from nvdsl.language.core.conversion import convert, unhoisted
from nvdsl.language.core.indices import thread_rank
from nvdsl.language.core.values import Value
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.runs import Window, for_each_run, registers


def reordered(value: Value, layout: FragmentLayout) -> Any:
    """The value in a layout whose threads hold the same elements, perhaps in another order."""
    if value._layout == layout:
        return value
    return values.permute(value, value._layout.registers_at(layout.offsets), layout)


def read(window: Window, fill: Value, mask: Value | None = None) -> Any:
    """A fragment like `fill`, which keeps its elements past the edges and outside the mask."""
    layout, is_inside = fill._layout, window.is_inside
    if is_inside is True and mask is None and (copy := matrices.select(window, layout, False)):
        return reordered(copy.load(), layout)
    axis, most = window.contiguous_axis()
    width, runs = layout.vectorized(axis, most)
    fill, mask = reordered(fill, runs), None if mask is None else reordered(mask, runs)

    def load_all(is_inside: bool) -> Any:
        def load(first: Any) -> Any:
            wanted = None if mask is None else registers(mask, first, width)
            run = window.run(runs.position(first), axis, width, is_inside, wanted)
            return run.visit(lambda row, _: row.load(), registers(fill, first, width))

        return for_each_run(runs.length, width, load, fill)

    return reordered(_by_edges(is_inside, mask, load_all, fill), layout)


def write(window: Window, value: Value, mask: Value | None = None) -> None:
    """Of the threads that hold copies of an element, one writes it."""
    layout, is_inside = value._layout, window.is_inside
    if is_inside is True and mask is None and (copy := matrices.select(window, layout, True)):
        copy.store(reordered(value, copy.layout))
        return
    axis, most = window.contiguous_axis()
    width, runs = layout.vectorized(axis, most)
    value, mask = reordered(value, runs), None if mask is None else reordered(mask, runs)
    thread = _unhoisted_rank() if window.tensor._shared_layout else None

    def store_all(is_inside: bool) -> None:
        def store(first: Any) -> None:
            wanted = None if mask is None else registers(mask, first, width)
            run = window.run(runs.position(first, thread), axis, width, is_inside, wanted)
            run.visit(lambda row, i: row.store(registers(value, first + i, len(row))))

        for_each_run(runs.length, width, store)

    when(layout.is_owner(), lambda: _by_edges(is_inside, mask, store_all))


def _unhoisted_rank() -> Any:
    """A swizzle gives each run an address of its own. Out of a loop, each would hold a register."""
    rank = convert(unhoisted(convert(thread_rank, types.u32)) % MAX_THREADS, types.i64)
    return within(rank, 0, MAX_THREADS - 1)


def _by_edges(is_inside: Any, mask: Any, move_all: Any, like: Any = None) -> Any:
    """A tile that is all inside skips each run's tests, unless a mask needs them anyway."""
    if mask is not None:
        return move_all(is_inside is True)
    return when(is_inside, lambda: move_all(True), lambda: move_all(False), like)
