"""Which calls share a choice. These texts are part of the stored results' format."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nvdsl.language.core.types import DType
from nvdsl.runtime.arrays import view_of
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import group_members

_PLAIN = (type(None), bool, np.bool_, str, np.dtype, DType, enum.Enum, range)


def _view(value: Any) -> ArrayView | None:
    return value._source if isinstance(value, MappedArray) else view_of(value, "an argument")


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, type):
        return None
    return group_members(tuple(value) if isinstance(value, list) else value)


def arrays_in(values: Iterable[Any]) -> Iterator[ArrayView]:
    for value in values:
        if (members := _members(value)) is not None:
            yield from arrays_in(members.values())
        elif not isinstance(value, type) and (view := _view(value)):
            yield view


def key_text(value: Any, exactly: bool) -> str:
    """The same text in every process. Unless `exactly`, sizes round up to a power of two."""
    if isinstance(value, _PLAIN):
        return str(value)
    if isinstance(value, int | np.integer):
        return str(value if exactly else _size_class(int(value)))
    if isinstance(value, float | np.floating):
        return str(value) if exactly else "float"
    if (members := _members(value)) is not None:
        is_named = isinstance(value, dict) or not isinstance(value, tuple | list)
        parts = (f"{key}=" * is_named + key_text(each, exactly) for key, each in members.items())
        return f"({', '.join(parts)})"
    if not isinstance(value, type) and (view := _view(value)):
        sides = (
            f"{key_text(side, exactly)}{'' if stride == 1 or side == 1 else ':'}"
            for side, stride in zip(view.shape, view.strides, strict=True)
        )
        box = f" in {value.box}" if isinstance(value, MappedArray) else ""
        return f"{'' if view.device else 'host '}{view.dtype}[{', '.join(sides)}]{box}"
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _size_class(size: int) -> int:
    return size and (1 << (abs(size) - 1).bit_length()) * (1 if size > 0 else -1)
