"""The general path's verdict on a constant, asked for once and kept as a token.

A token is a number that is never used for anything else, and so is quick to hash and compare.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

from nvdsl.language.core.pytrees import named_children
from nvdsl.runtime.launch import keep
from nvdsl.specialisation.specs import Constant

_new_tokens = itertools.count(1)
_tokens: dict[Hashable, int] = {}
_frozen_constants: dict[int, tuple[Hashable, Any]] = {}


def _token(meaning: Hashable) -> int:
    token: int = _tokens.get(meaning) or keep(_tokens, meaning, next(_new_tokens))
    return token


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_frozen, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return is_frozen and all(map(_is_frozen, named_children(value).values()))
    return not isinstance(value, list | dict | set | slice)


def constant_token(value: Any) -> Hashable:
    """It comes in a tuple, since a `Const` int stands for itself."""
    if known := _frozen_constants.get(id(value)):
        token: Hashable = known[0]
        return token
    token = (_token(Constant(value, "the argument")),)
    if _is_frozen(value):
        # Holding the value keeps its id from being used again.
        keep(_frozen_constants, id(value), (token, value))
    return token
