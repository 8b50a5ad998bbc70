"""The general path's verdict on a layout or a constant, asked for once and kept as a token.

A token is a number that is never used for anything else, and so is quick to hash and compare.
"""

from __future__ import annotations

import dataclasses
import itertools
import struct
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

from nvdsl.frontend.arguments import view_spec
from nvdsl.frontend.direct import array_parameters
from nvdsl.frontend.specs import Constant, members_of
from nvdsl.runtime.arrays import require_view
from nvdsl.runtime.launch import Memo, is_plain_tensor
from nvdsl.runtime.spans import VECTOR_BYTES, overlapping
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT, MappedArray


class Unusual(Exception):
    """The call has an argument that only the general path takes."""


FACTS = 6

_POINTERS = struct.Struct("2q")
_new_tokens = itertools.count(1)
_tokens, _layouts, _frozen_constants = Memo(), Memo(), Memo()


def _token(meaning: Hashable) -> int:
    token: int = _tokens.get(meaning) or _tokens.keep(meaning, next(_new_tokens))
    return token


def describe(call: tuple[Any, ...], arrays: Sequence[Any]) -> tuple[Any, bytes, list[Any]]:
    """The key of a call's shortcut, its packed arrays, and where each one is.

    `call` ends with `FACTS` things about each array, of which the first is its address.
    """
    start = len(call) - FACTS * len(arrays)
    key, packed, ranges, views = [call[:start]], b"", [], []
    for array in arrays:
        address = call[start]
        form = call[start + 1 : start + FACTS], address % VECTOR_BYTES, not address
        token, extents, low, high, view = _layouts.get(form) or _layouts.keep(form, _layout(array))
        if extents:
            packed += _POINTERS.pack(address, address) + extents
        else:
            packed += b"".join(array_parameters(view.device, array))
        key.append(token)
        ranges.append((address + low, address + high))
        views.append(view)
        start += FACTS
    end = 0
    for low, high in sorted(ranges):
        if low < end:
            return (*key, *map(tuple, overlapping(ranges))), packed, views
        end = high
    return tuple(key), packed, views


def _layout(array: Any) -> tuple[int, bytes, int, int, Any]:
    """What does not depend on an array's address. A tensor map has no packed sizes and strides."""
    box = array._layout if isinstance(array, MappedArray) else None
    view = array._source if box else require_view(array)
    if view.device is None or view.low == view.high:
        raise Unusual
    can_be_stored = box and view.shape[-1] * view.dtype.itemsize % TMA_ALIGNMENT == 0
    spec = view_spec(view, view.address, overlaps=False)
    token = _token((spec, view.device, view.writable, box, can_be_stored))
    extents = b"" if box else b"".join(array_parameters(view.device, view))[_POINTERS.size :]
    # This outlives the array, and must not keep its memory.
    stream = view.current_stream if is_plain_tensor(array) else None
    whereabouts = SimpleNamespace(device=view.device, current_stream=stream)
    return token, extents, view.low - view.address, view.high - view.address, whereabouts


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_frozen, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return is_frozen and all(map(_is_frozen, members_of(value).values()))
    return not isinstance(value, list | dict | set | slice)


def constant_token(value: Any) -> Hashable:
    """It comes in a tuple, since a `Const` int stands for itself."""
    if known := _frozen_constants.get(id(value)):
        token: Hashable = known[0]
        return token
    token = (_token(Constant(value, "the argument")),)
    if _is_frozen(value):
        # Holding the value keeps its id from being used again.
        _frozen_constants.keep(id(value), (token, value))
    return token
