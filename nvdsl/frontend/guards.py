"""Whether the globals, closures, attributes and helpers that a trace read are as they were."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.frontend.reach import CellHolder, FunctionHolder, NamesHolder, Reach

_CHECK = """
def hold():
    try:
        if {}:
            return True
    except (KeyError, ValueError):  # A name was deleted, or a cell emptied.
        pass
    return {}()
"""


class Guards:
    def __init__(self, reach: Reach) -> None:
        self._contents = [(holder, holder.read()) for holder in reach.holders]
        #: Every launch calls this.
        self.hold: Callable[[], bool] = self._hold_at_first

    def _hold_at_first(self) -> bool:
        self.hold = self._written_out()
        return self.hold()

    def _compare(self) -> bool:
        """The whole answer: a name may be bound to a new object that is just like the old one."""
        return all(holder.holds(contents) for holder, contents in self._contents)

    def _written_out(self) -> Callable[[], bool]:
        """One expression that says whether all is the very same, at a third of a loop's cost."""
        objects: dict[str, Any] = {}

        def named(value: Any) -> str:
            objects[name := f"_{len(objects)}"] = value
            return name

        terms = []
        for holder, contents in self._contents:
            if isinstance(holder, NamesHolder):
                table = named(holder.owner)
                terms += [f"{table}[{key!r}] is {named(value)}" for key, value in contents.items()]
                if absent := frozenset(holder.names - contents.keys()):
                    terms.append(f"{named(holder.owner.keys().isdisjoint)}({named(absent)})")
            elif isinstance(holder, CellHolder) and contents:
                terms.append(f"{named(holder.owner)}.cell_contents is {named(contents[None])}")
            elif isinstance(holder, FunctionHolder):
                function = named(holder.owner)
                terms += [f"{function}.__{key}__ is {named(v)}" for key, v in contents.items()]
            else:
                terms.append(f"{named(holder.holds)}({named(contents)})")
        exec(_CHECK.format(" and ".join(terms) or True, named(self._compare)), objects)
        hold: Callable[[], bool] = objects["hold"]
        return hold
