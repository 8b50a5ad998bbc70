"""Whether the globals, closures, attributes and helpers that a trace read are as they were."""

from __future__ import annotations

from typing import Any

from nvdsl.frontend.reach import NamesHolder, Reach
from nvdsl.language.moulds import same

_ABSENT = object()


class Guards:
    def __init__(self, reach: Reach) -> None:
        # Every launch checks these, so the commonest kind is kept flat.
        self._names: list[tuple[Any, str, Any]] = []
        self._others = []
        for holder in reach.holders:
            if isinstance(holder, NamesHolder):
                owner = holder.owner
                self._names += [(owner, name, owner.get(name, _ABSENT)) for name in holder.names]
            else:
                self._others.append((holder, holder.read()))

    def hold(self) -> bool:
        for namespace, name, value in self._names:
            now = namespace.get(name, _ABSENT)
            if now is not value and not same(now, value):
                return False
        return not self._others or all(holder.holds(contents) for holder, contents in self._others)
