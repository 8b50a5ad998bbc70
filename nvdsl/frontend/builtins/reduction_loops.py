"""The loops that Python's reductions become. They are helpers, traced like a user's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.frontend.functions import func
from nvdsl.language.core.arithmetic import require
from nvdsl.language.core.conversion import for_sum
from nvdsl.language.core.ranges import Range

Function = Callable[..., Any]


@func
def total(loop: Any, term: Function, start: Any = 0) -> Any:
    start = for_sum(start)
    for item in loop:
        start = start + for_sum(term(item))
    return start


@func
def search(loop: Any, term: Function, deciding: bool) -> Any:
    for item in loop:
        if bool(term(item)) == deciding:
            return deciding
    return not deciding


@func
def extreme(
    loop: Range, term: Function, choose: Function, key: Any = None, default: Any = ...
) -> Any:
    if default is not ... and loop.length == 0:
        return default
    require(loop.length > 0, f"{choose.__name__}() got nothing to choose from")
    best = term(loop.nth(0))
    for position in range(1, loop.length):
        best = choose(best, term(loop.nth(position)), key=key)
    return best


@func
def better(old: tuple[Any, Any], new: tuple[Any, Any], is_max: bool) -> Any:
    """Chooses between two pairs of a key and an element. A tie keeps the older."""
    return new if (new[0] > old[0] if is_max else new[0] < old[0]) else old
