"""What one trace keeps about its fragments."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nvdsl.errors import Place
from nvdsl.ir.trace import Scope, current
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.threads.mbarriers import MBarriers


class Access(NamedTuple):
    """A load or a store of a fragment."""

    layout: FragmentLayout
    is_store: bool
    #: The view's contiguous axis, which tells a transpose. None for a gather or a scatter, which
    #: may give any element to any thread.
    axis: int | None


@dataclass
class FragmentState:
    accesses: set[Access] = field(default_factory=set)
    overlapping_arguments: Storage = field(default_factory=Storage)
    warpgroup_barriers: MBarriers | None = None
    #: For changes of layout, by the threads in a group and the bytes for each group.
    scratch: dict[tuple[int, int], Memory] = field(default_factory=dict)
    #: The identities of the fragments that went into a branch's or a loop's merge, and came out.
    crossed: list[Any] = field(default_factory=list)
    merged: list[Any] = field(default_factory=list)
    #: Those that have gone into the merge that is being made, each with its path's scope.
    entering: list[tuple[Scope, Any]] = field(default_factory=list)
    #: The shapes that two variables have taken into one merge, as names for the same elements.
    aliased_shapes: set[tuple[int, ...]] = field(default_factory=set)
    #: By shape, an assignment to what came out of a merge.
    assigned_shapes: dict[tuple[int, ...], Place] = field(default_factory=dict)


def fragment_state() -> FragmentState:
    trace = current()
    trace.fragments = trace.fragments or FragmentState()
    return trace.fragments
