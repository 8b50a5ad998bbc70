"""Testing a pattern of `match`. Structure is matched while tracing, and values at run time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.builtins import comparisons
from nvdsl.frontend.builtins.stand_ins import checked_getattr, counterparts
from nvdsl.frontend.captured_state.holders import UNSET
from nvdsl.language.core.conversion import truth
from nvdsl.language.core.values import describe

Pattern = tuple[Any, ...]

#: `int(n)` binds the subject itself.
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


class Matcher:
    """Each method has the name and the fields of a pattern's node in a syntax tree."""

    def __init__(self) -> None:
        self.bound: dict[str, Any] = {}

    def test(self, subject: Any, pattern: Pattern) -> Any:
        return getattr(self, pattern[0].lower().replace("match", "_"))(subject, *pattern[1:])

    def _each(self, subjects: Iterable[Any], patterns: Iterable[Pattern]) -> Any:
        holds: Any = True
        for subject, pattern in zip(subjects, patterns, strict=True):
            if subject is UNSET or (part := self.test(subject, pattern)) is False:
                return False
            holds = part if holds is True else holds & part
        return holds

    def _value(self, subject: Any, value: Any) -> Any:
        return truth(comparisons.equal(subject, value))

    def _singleton(self, subject: Any, value: Any) -> bool:
        _require_decidable(subject, type(value), f"case {value}")
        return subject is value

    def _as(self, subject: Any, pattern: Pattern | None, name: str | None) -> Any:
        if name:
            self.bound[name] = subject
        return self.test(subject, pattern) if pattern else True

    def _star(self, subject: Any, name: str | None) -> Any:
        return self._as(subject, None, name)

    def _or(self, subject: Any, patterns: Iterable[Pattern]) -> Any:
        holds: Any = False
        for pattern in patterns:
            alternative = Matcher()
            if (part := alternative.test(subject, pattern)) is False:
                continue
            if alternative.bound and holds is not False:
                raise CompileError(
                    "which side of this pattern's `|` binds its names is known only at run time",
                    "Write a `case` for each.",
                )
            self.bound |= alternative.bound
            if part is True:
                return True
            holds = part if holds is False else holds | part
        return holds

    def _sequence(self, subject: Any, patterns: list[Pattern]) -> Any:
        _require_decidable(subject, range, "a sequence pattern")
        match subject:
            case [*items]:
                stars = [at for at, pattern in enumerate(patterns) if pattern[0] == "MatchStar"]
                if stars and (extra := len(items) - len(patterns) + 1) >= 0:
                    items[stars[0] : stars[0] + extra] = [items[stars[0] : stars[0] + extra]]
                return len(items) == len(patterns) and self._each(items, patterns)
        return False

    def _mapping(self, subject: Any, keys: Any, patterns: list[Pattern], rest: str | None) -> Any:
        match subject:
            case {**others}:
                holds = self._each([others.pop(key, UNSET) for key in keys], patterns)
                self._as(others, None, rest)
                return holds
        return False

    def _class(self, subject: Any, kind: type, patterns: Any, names: Any, by_name: Any) -> Any:
        if not isinstance(subject, kind):
            _require_decidable(subject, kind, f"case {getattr(kind, '__name__', kind)}()")
            return False
        known = getattr(kind, "__match_args__", [None] * issubclass(kind, _SELF_MATCHING))
        if len(patterns) > len(known):
            raise TypeError(f"{kind.__name__}() takes {len(known)} positional sub-patterns")
        fields = (*known[: len(patterns)], *names)
        parts = (checked_getattr(subject, name, UNSET) if name else subject for name in fields)
        return self._each(parts, (*patterns, *by_name))


def _require_decidable(subject: Any, kind: type, pattern: str) -> None:
    if any(issubclass(counterpart, kind) for counterpart in counterparts(subject)):
        raise CompileError(
            f"`{pattern}` asks which Python object this is, and it is a run-time value "
            f"({describe(subject)})",
            "Match on values, such as `case 1`, or use `if`.",
        )
