"""Conditions in library code, each of which is a Python bool or a run-time one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from nvdsl.ir.builder import either, only_if
from nvdsl.language.core.values import raw, wrap


def when(
    condition: Any,
    then: Callable[[], Any],
    otherwise: Callable[[], Any] | None = None,
    like: Any = None,
) -> Any:
    """A branch whose arms give a value like `like`, if any. The second gives `like` by default."""
    if_false = otherwise or (lambda: like)
    if isinstance(condition, bool):
        return then() if condition else if_false()
    if otherwise is None and like is None:
        with only_if(raw(condition)):
            then()
        return None

    def arm(body: Callable[[], Any]) -> list[Any]:
        result = body()
        return [] if like is None else [raw(result)]

    kinds = [] if like is None else [raw(like).type]
    results = either(raw(condition), lambda: arm(then), lambda: arm(if_false), kinds)
    return wrap(results[0], like.dtype, like._layout) if results else None


def all_of(conditions: Iterable[Any]) -> Any:
    undecided = [condition for condition in conditions if condition is not True]
    if any(condition is False for condition in undecided):
        return False
    return functools.reduce(operator.and_, undecided) if undecided else True
