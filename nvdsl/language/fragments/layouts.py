"""A fragment's layout, and the one that a new fragment gets."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nvdsl.errors import CompileError, PerformanceWarning
from nvdsl.ir.trace import WARP, WARPGROUP, user_place
from nvdsl.language.core.conversion import choice, static_integer
from nvdsl.language.core.indices import lane_idx, thread_rank
from nvdsl.language.core.values import Value
from nvdsl.language.target import device_target
from nvdsl.layout.digits import Digit, apply
from nvdsl.layout.registers import RegisterLayout

#: The threads that work on one tile together.
ThreadScope = Literal["warp", "warpgroup", "block"]

SCOPE_THREADS = {"warpgroup": WARPGROUP, "warp": WARP}
MAX_REGISTERS = 512
#: A fragment is refused past this if its threads hold copies, since its sides do not divide.
_MAX_REPLICATED = 128
_MAX_AXES = 4
_ROUND_UP = (
    "Round its sides up to powers of two, so that it divides among its threads. What lies past an "
    "array's edge is not touched, and a mask leaves out more."
)


@dataclass(frozen=True)
class FragmentLayout(RegisterLayout):
    #: Chosen for no reason, as a constant's is, so that it gives way to any other.
    is_weak: bool = field(default=False, compare=False)

    @property
    def scope(self) -> str:
        return next((name for name, n in SCOPE_THREADS.items() if n == self.threads), "block")

    @property
    def value_class(self) -> type[Value]:
        from nvdsl.language.fragments.fragment import Fragment

        return Fragment

    @property
    def is_accumulator(self) -> bool:
        if not fits_accumulator(self.shape, self.threads) or 1 in self.shape:
            return False
        return self == self.accumulator(self.shape[0], self.shape[1], self.warps)

    def origin(self) -> tuple[Any, ...]:
        """The coordinates of this thread's first element."""
        return self.origin_of(lane_idx, thread_rank // WARP if self.warps > 1 else 0)

    def position(self, register: Any, thread: Any = None) -> tuple[Any, ...]:
        """The coordinates of one of a thread's registers; by default, of this thread's."""
        origin = self.origin() if thread is None else self.origin_of(thread % WARP, thread // WARP)
        offset = apply(self.register, register, self.rank)
        return tuple(a + b for a, b in zip(origin, offset, strict=True))

    def is_owner(self) -> Any:
        return self.owns(thread_rank)

    def owns(self, thread: Any) -> Any:
        """Of the threads that hold copies of an element, true for the first."""
        copies = [Digit(size, (int(not any(step)),)) for size, step in self.lane + self.warp]
        return apply(copies, thread, 1)[0] == 0

    def broadcast_with(self, other: Any) -> FragmentLayout:
        """The layout in which two operands meet: that of one, where one has the whole shape."""
        if not isinstance(other, FragmentLayout):
            raise self._misfit(other, "Read it with nv.load_fragment instead.")
        if other == self:
            return other if self.is_weak else self
        if other.threads != self.threads:
            raise self._misfit(other, "Give both the same scope.")
        try:
            shape = np.broadcast_shapes(self.shape, other.shape)
        except ValueError:
            remedy = "Each side of two fragments must be equal, or 1 in one of them."
            raise self._misfit(other, remedy) from None
        left, right = self.expanded(len(shape)), other.expanded(len(shape))
        if whole := [layout for layout in (left, right) if layout.shape == shape]:
            return min(whole, key=lambda layout: layout.is_weak)
        row = max(left, right, key=lambda layout: layout.shape[-1])
        vector = row.vectorized(row.rank - 1, 16)[0]
        return checked(left.outer(right) or self.blocked(shape, self.warps, vector))

    def _misfit(self, other: Any, remedy: str) -> CompileError:
        return CompileError(f"{self} and {other} cannot be combined element by element", remedy)

    def weakened(self) -> FragmentLayout:
        return dataclasses.replace(self, is_weak=True)

    def __str__(self) -> str:
        sides = "x".join(map(str, self.shape)) + "-element" * (self.rank == 1)
        return f"a {self.scope}'s {sides} fragment"


def scope_threads(scope: str, what: str = "a fragment") -> int:
    block = device_target(what).threads
    threads: int = choice(scope, "scope", SCOPE_THREADS | {"block": block})
    if block < threads:
        raise CompileError(
            f"a {scope} has {threads} threads, and the block has {block}",
            f"Launch with a multiple of {threads} threads."
            + ' One warp takes scope="warp", and the whole block scope="block".' * (block >= WARP),
        )
    if threads % WARP:
        raise CompileError(
            f"{what} needs whole warps, and the block has {block} threads",
            f"Launch with a multiple of {WARP} threads.",
        )
    return threads


def static_shape(shape: Any) -> tuple[int, ...]:
    sides = shape if isinstance(shape, tuple | list) else (shape,)
    if not 1 <= len(sides) <= _MAX_AXES:
        raise CompileError(f"a fragment's shape is {shape!r}", f"Give 1 to {_MAX_AXES} sides.")
    return tuple(static_integer(side, "a fragment's side", 1, 2**20) for side in sides)


def fits_accumulator(shape: Sequence[int], threads: int) -> bool:
    """A side of 1 fits too, as the sums of an accumulator's rows or columns have it."""
    units = threads // 2, 8
    return len(shape) == 2 and all(n == 1 or n % u == 0 for n, u in zip(shape, units, strict=True))


def default_layout(shape: Any, scope: str, vector: int, axis: int = -1) -> FragmentLayout:
    """An accumulator's if a warp or a warpgroup can have it, else one for coalesced accesses."""
    threads, sides = scope_threads(scope), static_shape(shape)
    if scope == "block" or not fits_accumulator(sides, threads):
        return _noting_waste(checked(coalesced_layout(sides, threads, vector, axis)))
    whole = max(sides[0], threads // 2), max(sides[1], 8)
    return checked(FragmentLayout.accumulator(*whole, threads // WARP).reduced_to(sides))


def coalesced_layout(shape: Sequence[int], threads: int, vector: int, axis: int) -> FragmentLayout:
    """The longest runs along `axis`, up to `vector`, that leave no thread idle needlessly."""
    order = sorted(range(len(shape)), key=lambda each: each == axis % len(shape))
    widths = (vector >> halvings for halvings in range(vector.bit_length()))
    sides = [shape[each] for each in order]
    layouts = (FragmentLayout.blocked(sides, threads // WARP, width) for width in widths)
    layout = min(layouts, key=lambda layout: layout.length)
    return layout.transposed([order.index(each) for each in range(len(shape))])


def checked(layout: FragmentLayout) -> FragmentLayout:
    is_uneven = layout.is_replicated and not fits_accumulator(layout.shape, layout.threads)
    if layout.length <= (_MAX_REPLICATED if is_uneven else MAX_REGISTERS):
        return layout
    raise CompileError(
        f"{layout} has {layout.length} elements for each thread, which has 255 registers",
        _ROUND_UP if is_uneven else "Take the tile in parts, or split it among more threads.",
    )


def _noting_waste(layout: FragmentLayout) -> FragmentLayout:
    even = -(-math.prod(layout.shape) // layout.threads)
    if layout.length >= max(4 * even, 16):
        text = f"{layout} has {layout.length} elements for each thread, where {even} would do."
        place = user_place()
        warnings.warn_explicit(f"{text} {_ROUND_UP}", PerformanceWarning, place.file, place.line)
    return layout
