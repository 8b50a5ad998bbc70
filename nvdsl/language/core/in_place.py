"""`v += 1` on a vector or a fragment gives the name a new value, where NumPy changes the array.

That differs only under another name, as for a helper's caller. So a line is refused if nothing uses
its results, while the values that it was meant to change are used again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from nvdsl.errors import CompileError
from nvdsl.ir.trace import current, user_place


class Update(NamedTuple):
    #: What the first of a chain of updates was made to.
    original: Any
    result: Any
    #: The trace's count of operations afterwards.
    time: int


def note_update(old: Any, new: Any) -> None:
    trace = current()
    new._original = old if old._original is None else old._original
    if not trace.in_place_updates:
        trace.finishers.append(_refuse_lost_updates)
    update = Update(new._original, new, trace.operations)
    trace.in_place_updates.setdefault(user_place(), []).append(update)


def _refuse_lost_updates() -> None:
    for place, updates in current().in_place_updates.items():
        is_unused = all(update.result._used_at < update.time for update in updates)
        if is_unused and any(update.original._used_at >= update.time for update in updates):
            raise CompileError(
                f"this would change {updates[0].original._layout} in place, but it gives only "
                "this name a new value, which nothing uses",
                "Return the new value, or assign it to where the old one is kept.",
                place,
            )
