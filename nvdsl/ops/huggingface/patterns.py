"""Reads a pattern of attention from one of Transformers' mask functions.

The function is called once, on symbolic indices, so the host learns the pattern with no mask of
queries by keys. The symbols have only the operators that causal masks, windows and packed batches
use, and any other is a refusal. Unlike reading the function's closure, Dynamo can trace this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

import nvdsl as nv


class Pattern(NamedTuple):
    causal: bool
    #: As `attention` takes it.
    window: int | None
    #: In a packed batch, the number of each token's sequence: (batch, length).
    sequence_ids: torch.Tensor | None


def refusal(what: str, remedy: str = 'Use attn_implementation="eager".') -> nv.ArgumentError:
    return nv.ArgumentError(f'attn_implementation="nvdsl" cannot honour {what}', remedy)


def pattern_of(mask_function: Callable[..., Any]) -> Pattern:
    try:
        with _Lookups():
            seen = mask_function(*(_Index(axis) for axis in ("batch", "head", "query", "key")))
        _require(isinstance(seen, _Band) and seen.ahead in (0, seen.behind))
        # Only within a packed sequence are positions sure to go up by one.
        _require(not seen.by_positions or seen.sequence_ids is not None)
    except (TypeError, AttributeError):
        raise refusal("a chunked mask, a mask overlay or any other custom pattern") from None
    window = None if seen.behind is None else seen.behind + 1
    return Pattern(seen.ahead == 0, window, seen.sequence_ids)


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError


def _least(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


class _Band:
    """A condition: the key is at most so far behind the query or ahead, and in its sequence."""

    device = None

    def __init__(
        self,
        behind: int | None = None,
        ahead: int | None = None,
        by_positions: bool = False,
        sequence_ids: torch.Tensor | None = None,
    ) -> None:
        self.behind, self.ahead = behind, ahead
        self.by_positions, self.sequence_ids = by_positions, sequence_ids

    def __and__(self, other: _Band) -> _Band:
        _require(self.sequence_ids is None or other.sequence_ids is None)
        return _Band(
            _least(self.behind, other.behind),
            _least(self.ahead, other.ahead),
            self.by_positions or other.by_positions,
            other.sequence_ids if self.sequence_ids is None else self.sequence_ids,
        )

    def __bool__(self) -> NoReturn:
        raise TypeError

    def to(self, _: Any) -> _Band:
        return self


class _Index:
    """An index along `axis`, or its entry in a `table` of (batch, length), less a constant."""

    def __init__(self, axis: str, table: torch.Tensor | None = None, less: int = 0) -> None:
        self.axis, self.table, self.less = axis, table, less

    def new_ones(self, *_: Any, **__: Any) -> _Band:
        return _Band()

    def __sub__(self, other: Any) -> _Index:
        if isinstance(other, int):
            return _Index(self.axis, self.table, self.less + other)
        _require(self._is_paired("query", other, "key") and not other.less)
        return _Index("offset", self.table)

    def __abs__(self) -> _Index:
        _require(self.axis == "offset" and not self.less)
        return _Index("distance", self.table)

    def __le__(self, other: Any) -> _Band:
        if isinstance(other, int):
            _require(self.axis == "distance" and not self.less and other >= 0)
            return _Band(other, other, self.table is not None)
        _require(self._is_paired("key", other, "query") and not other.less)
        return _Band(None, 0, self.table is not None)

    def __gt__(self, other: _Index) -> _Band:
        # Some models make a mask with a window of 0, which no layer uses.
        _require(self._is_paired("key", other, "query") and other.less >= 0)
        return _Band(other.less - 1, None, self.table is not None)

    def __ge__(self, other: Any) -> _Band:
        _require(self.axis == "query" and not self.less and isinstance(other, int) and other == 0)
        return _Band(by_positions=self.table is not None)

    def __eq__(self, other: Any) -> Any:
        _require(self._is_paired("query", other, "key") and not other.less)
        _require(self.table is not None)
        return _Band(sequence_ids=self.table)

    def _is_paired(self, axis: str, other: _Index, other_axis: str) -> bool:
        is_alike = self.table is other.table and not self.less
        return is_alike and (self.axis, other.axis) == (axis, other_axis)


class _Lookups(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lets a tensor be indexed by the batch and the query, or by the batch and the key."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(function is torch.Tensor.__getitem__ and isinstance(args[1], tuple))
        table, indices = args
        _require([each.axis for each in indices] in (["batch", "query"], ["batch", "key"]))
        _require(all(each.table is None and not each.less for each in indices))
        return _Index(indices[1].axis, table)
