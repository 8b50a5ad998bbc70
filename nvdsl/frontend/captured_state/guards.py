"""Guards: at each launch, whether the captured state is still what the trace saw."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from nvdsl.frontend.captured_state.holders import (
    UNSET,
    AttributesHolder,
    CellHolder,
    FieldsHolder,
    Holder,
    NamesHolder,
)

_CHECK = """
def hold():
    try:
        if {}:
            return True
    except (AttributeError, KeyError, ValueError):  # A name was deleted, or a cell emptied.
        pass
    return {}()
"""


class Guards:
    def __init__(self, holders: Iterable[Holder]) -> None:
        self._contents = [(holder, holder.read()) for holder in holders]

    def _compare(self) -> bool:
        """The slow path, by equality: a name may be bound to a new but equal object."""
        return all(holder.holds(contents) for holder, contents in self._contents)

    @functools.cached_property
    def hold(self) -> Callable[[], bool]:
        """Every launch calls this: one generated expression of `is` tests, quicker than a loop."""
        objects: dict[str, Any] = {}

        def named(value: Any) -> str:
            objects[name := f"_{len(objects)}"] = value
            return name

        terms = []
        for holder, contents in self._contents:
            if isinstance(holder, FieldsHolder) and all(v is not UNSET for v in contents.values()):
                owner = named(holder.owner)
                terms += [f"{owner}.{key} is {named(value)}" for key, value in contents.items()]
            elif type(holder) is NamesHolder:
                table = named(holder.owner)
                absent = frozenset(key for key, value in contents.items() if value is UNSET)
                terms += [
                    f"{table}[{repr(key) if type(key) is str else named(key)}] is {named(value)}"
                    for key, value in contents.items()
                    if value is not UNSET
                ]
                if absent:
                    terms.append(f"{named(holder.owner.keys().isdisjoint)}({named(absent)})")
            elif type(holder) is AttributesHolder:
                # A function that had no attributes of the user's.
                count = len(contents.keys() - {"__defaults__", "__code__"})
                terms.append(f"len({named(vars(holder.owner))}) == {count}")
            elif isinstance(holder, CellHolder) and contents:
                terms.append(f"{named(holder.owner)}.cell_contents is {named(contents[None])}")
            else:
                terms.append(f"{named(holder.holds)}({named(contents)})")
        exec(_CHECK.format(" and ".join(terms) or True, named(self._compare)), objects)
        hold: Callable[[], bool] = objects["hold"]
        return hold
