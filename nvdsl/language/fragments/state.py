"""What one trace keeps about its fragments."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nvdsl.ir.trace import current
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.threads.mbarriers import MBarriers


@dataclass
class FragmentState:
    #: Each layout that has been loaded (False) or stored (True).
    accesses: set[tuple[FragmentLayout, bool]] = field(default_factory=set)
    overlapping_arguments: Storage = field(default_factory=Storage)
    warpgroup_barriers: MBarriers | None = None
    #: For changes of layout, by the threads in a group and the bytes for each group.
    scratch: dict[tuple[int, int], Memory] = field(default_factory=dict)
    #: The identities of the fragments that went into a branch's or a loop's merge, and came out.
    crossed: list[Any] = field(default_factory=list)
    merged: list[Any] = field(default_factory=list)


def fragment_state() -> FragmentState:
    trace = current()
    trace.fragments = trace.fragments or FragmentState()
    return trace.fragments
