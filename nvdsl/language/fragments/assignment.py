"""Slice assignment, which gives a variable a new fragment where NumPy changes the array.

The two differ only under another name for the same elements: an alias, a view, or what a run-time
branch or loop has merged. So each such name is refused from then on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.errors import CompileError, Place
from nvdsl.ir.trace import Scope, current, user_place
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import convert, for_store
from nvdsl.language.core.types import bool_
from nvdsl.language.core.values import is_fragment
from nvdsl.language.fragments import slicing
from nvdsl.language.fragments.state import fragment_state
from nvdsl.language.fragments.tiles import as_mask
from nvdsl.language.memory.indexing import parts_of


class _Write(NamedTuple):
    scope: Scope
    place: Place


@dataclass(eq=False)
class Identity:
    """What a fragment would share with others, were it a NumPy array."""

    #: A stand-in for its memory. A view's is NumPy's own view of its base's.
    elements: NDArray[np.bool_]
    #: Its base and all the views of that.
    family: list[Identity] = field(default_factory=list)
    #: The assignments that it has missed.
    missed: list[_Write] = field(default_factory=list)
    #: For a view that run-time integers chose, which may share any of its family's elements.
    is_anywhere: bool = False

    def __post_init__(self) -> None:
        self.family.append(self)

    def view(self, take: Callable[[Any], Any]) -> Identity:
        return Identity(take(self.elements), self.family, is_anywhere=self.is_anywhere)

    def overlaps(self, other: Identity) -> bool:
        anywhere = self.is_anywhere or other.is_anywhere
        shares = anywhere or np.shares_memory(self.elements, other.elements)
        return self.family is other.family and bool(shares)

    def assigned(self, subscript: Any) -> Identity:
        """Notes an assignment in all that it outdates, and gives the new fragment's identity."""
        state, changed = fragment_state(), self.view(lambda a: a[with_ellipsis(subscript)])
        stale = list(filter(changed.overlaps, self.family))
        for each in self.family:
            if each in state.merged:
                state.assigned_shapes.setdefault(each.elements.shape, user_place())
        _refuse_merged_aliases()
        # Which of those that went into a merge came out of it is known only at run time.
        for mine, theirs in (state.merged, state.crossed), (state.crossed, state.merged):
            shapes = {each.elements.shape for each in self.family if each in mine}
            for each in theirs:
                if each.elements.shape in shapes and each.family is not self.family:
                    stale += each.family
        for other in stale:
            other.missed.append(_Write(current().scope, user_place()))
        return self.view(lambda elements: elements)

    @contextlib.contextmanager
    def crossing(self) -> Iterator[None]:
        """What enters a merge may be starting a loop that is being traced again."""
        state, scope = fragment_state(), current().scope
        for other in (each for at, each in state.entering if at is scope and self.overlaps(each)):
            state.aliased_shapes |= {self.elements.shape, other.elements.shape}
        state.crossed.append(self)
        state.entering.append((scope, self))
        _refuse_merged_aliases()
        missed, here = self.missed, list(current().scope.outwards())
        self.missed = [write for write in missed if write.scope in here]
        yield
        self.missed = missed

    def note_merged(self) -> None:
        state = fragment_state()
        state.merged.append(self)
        state.entering.clear()

    def require_current(self) -> None:
        for write in self.missed:
            if not _are_exclusive(write.scope, current().scope):
                error = CompileError(
                    "this uses a fragment that may share elements with one that was assigned to, "
                    "and only that variable got the new elements",
                    "Take f.copy() before the assignment. A helper must return what it changes.",
                )
                error.related.append(("the assignment is here", write.place))
                raise error


def _refuse_merged_aliases() -> None:
    """Out of a merge, two names for one fragment are two fragments."""
    state = fragment_state()
    for shape in state.aliased_shapes & state.assigned_shapes.keys():
        raise CompileError(
            "this assigns to a fragment that another variable may hold too, after a run-time "
            "branch or loop",
            "Take f.copy() where the other variable gets it.",
            state.assigned_shapes[shape],
        )


def _are_exclusive(first: Scope, second: Scope) -> bool:
    """Whether they lie in the two arms of one branch."""
    arms, others = (
        {(s.parent, id(s.condition[0]), s.condition[1]) for s in scope.outwards() if s.condition}
        for scope in (first, second)
    )
    return any((parent, test, not holds) in others for parent, test, holds in arms)


class Variable:
    """Stands for a fragment in `name[...] = value`."""

    def __init__(self, fragment: Any, rebind: Callable[[Any], None]) -> None:
        self._fragment, self._rebind = fragment, rebind

    def __getitem__(self, subscript: Any) -> Any:
        return self._fragment[subscript]

    def __setitem__(self, subscript: Any, part: Any) -> None:
        old = self._fragment
        whole, part = convert(old, old.dtype), for_store(part, old.dtype)
        if is_fragment(subscript) and subscript.dtype is bool_ and part._layout is None:
            new, subscript = where(_leading_mask(subscript, old), part, whole), ...
        elif slicing.is_static(subscript):
            new = slicing.with_part(whole, subscript, part)
        else:
            raise CompileError(
                "the part of a fragment that is assigned to must be known at compile time",
                "Choose by position, as in f = nv.where(f.row_indices == i, g, f), or unroll the "
                "loop with nv.unroll.",
            )
        new._identity = old._identity.assigned(subscript)
        self._rebind(new)


def _leading_mask(mask: Any, fragment: Any) -> Any:
    """As an index, a mask lies along the first axes, and does not broadcast."""
    if mask.shape != fragment.shape[: mask.ndim]:
        raise CompileError(
            f"{mask._layout} is a mask for {fragment._layout}",
            "Give it the shape of the first axes, or write f = nv.where(mask, value, f).",
        )
    return as_mask(mask[(..., *[None] * (fragment.ndim - mask.ndim))], fragment._layout)


def with_ellipsis(subscript: Any) -> tuple[Any, ...]:
    """So that NumPy gives a view even of one element."""
    parts = parts_of(subscript)
    return parts if any(part is ... for part in parts) else (*parts, ...)
