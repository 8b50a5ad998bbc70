"""Constants in a cache key. Each is interned as a number, which is quick to hash and compare."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

from nvdsl.language.core.pytrees import named_children
from nvdsl.runtime.launch import cache_put
from nvdsl.specialisation.specs import Constant

_unused_numbers = itertools.count(1)
_numbers: dict[Constant, int] = {}
#: By id, the key of each immutable constant, with the object to keep that id from being reused.
_frozen: dict[int, tuple[Hashable, Any]] = {}


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_frozen, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return is_frozen and all(map(_is_frozen, named_children(value).values()))
    return not isinstance(value, list | dict | set | slice)


def constant_key(value: Any) -> Hashable:
    """The same for constants that share a trace. It is a tuple, as an int is its own key."""
    if known := _frozen.get(id(value)):
        return known[0]
    constant = Constant(value, "the argument")
    key = (_numbers.get(constant) or cache_put(_numbers, constant, next(_unused_numbers)),)
    if _is_frozen(value):
        cache_put(_frozen, id(value), (key, value))
    return key
