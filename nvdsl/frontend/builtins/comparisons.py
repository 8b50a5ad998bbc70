"""What Python's comparisons mean for run-time values, and for tuples and lists of them."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.builtins import reductions
from nvdsl.frontend.captured_state.implicit_calls import is_generated
from nvdsl.frontend.control_flow.aliases import identity_is_unknown
from nvdsl.frontend.control_flow.snapshots import Snapshot, python_state
from nvdsl.ir.trace import current, tracing
from nvdsl.language.core import arithmetic, ranges
from nvdsl.language.core.values import Value, is_number
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.printing import printf

Function = Callable[..., Any]


def _are_run_time_sequences(left: Any, right: Any) -> bool:
    return (
        isinstance(left, tuple | list)
        and type(left) is type(right)
        and printf.has_run_time_part([left, right])
    )


def _as_compared(method: str, left: Any, right: Any) -> tuple[Any, Any]:
    """A dataclass's generated comparison is that of its fields as tuples."""
    kind = type(left)
    if kind is type(right) and dataclasses.is_dataclass(kind):
        owner = next(base for base in kind.__mro__ if method in vars(base))
        if is_generated(vars(owner)[method]) and dataclasses.is_dataclass(owner):
            names = [each.name for each in dataclasses.fields(owner) if each.compare]
            return tuple(getattr(left, n) for n in names), tuple(getattr(right, n) for n in names)
    return left, right


def equal(left: Any, right: Any) -> Any:
    left, right = _as_compared("__eq__", left, right)
    if _are_run_time_sequences(left, right):
        return len(left) == len(right) and reductions.any_or_all(map(equal, left, right), False)
    return left == right


def _unequal(left: Any, right: Any) -> Any:
    if not any("__ne__" in vars(base) for base in type(left).__mro__[:-1]):
        left, right = _as_compared("__eq__", left, right)
    return (
        arithmetic.logical_not(equal(left, right))
        if isinstance(left, tuple | list)
        else left != right
    )


def _ordered(order: Function, left: Any, right: Any) -> Any:
    left, right = _as_compared(f"__{order.__name__}__", left, right)
    if not _are_run_time_sequences(left, right):
        return order(left, right)
    # The first elements that differ decide, and otherwise the lengths do.
    result = order(len(left), len(right))
    for first, second in reversed(list(zip(left, right, strict=False))):
        is_equal = equal(first, second)
        if is_equal is not True:
            result = arithmetic.where(is_equal, result, _ordered(order, first, second))
    return result


def _contains(item: Any, items: Any) -> Any:
    loop = ranges.of_run_time_length(items)
    if loop is not None and loop.item is not ranges.counter_itself:
        return reductions.contains(loop, functools.partial(equal, item))
    if loop is not None or (isinstance(items, range) and isinstance(item, Value)):
        start, stop, step = items.start, items.stop, items.step
        between = arithmetic.where(
            step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start)
        )
        return between & ((item - start) % step == 0)
    if printf.has_run_time_part([item, items]) or isinstance(items, Value | Tensor):
        return reductions.any_or_all((equal(item, candidate) for candidate in items), True)
    return item in items


def _may_be_one_argument(left: Any, right: Any) -> bool:
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)):
        return False
    if left.dtype is not right.dtype or left.ndim != right.ndim:
        return False
    if current().target is None:
        return left._memory.may_overlap(right._memory)
    return all(x._whole and x._memory.storage.is_marked("overlapping") for x in (left, right))


def is_(left: Any, right: Any) -> bool:
    if (
        left is not right
        and any(isinstance(x, Value) for x in (left, right))
        and is_number(left)
        and is_number(right)
    ):
        raise CompileError("`is` cannot compare run-time numbers", "Use ==.")
    if tracing():
        python_state().aliases.require_known(left, right)
        if left is not right and _may_be_one_argument(left, right):
            raise CompileError(
                "`is` cannot tell whether arrays that overlap were passed as one object",
                "Compare them before the launch, and pass the answer.",
            )
    return left is right


def is_not(left: Any, right: Any) -> bool:
    return not is_(left, right)


#: By the name of the operator's node in a syntax tree.
_BY_NODE: dict[str, Function] = {
    "Eq": equal,
    "NotEq": _unequal,
    "Lt": functools.partial(_ordered, operator.lt),
    "LtE": functools.partial(_ordered, operator.le),
    "Gt": functools.partial(_ordered, operator.gt),
    "GtE": functools.partial(_ordered, operator.ge),
    "Is": is_,
    "IsNot": is_not,
    "In": _contains,
    "NotIn": lambda item, items: arithmetic.logical_not(_contains(item, items)),
}


def compare(name: str, left: Any, right: Any, snapshot: Callable[[], Snapshot]) -> Any:
    for alias in python_state().aliases.by_identity():
        if name[:2] != "Is" and (alias.holder.owner is left or alias.holder.owner is right):
            raise identity_is_unknown(alias.holder.owner)
    if name in ("In", "NotIn") and isinstance(right, Iterator):
        found = reductions.short_circuit((equal(left, item) for item in right), True, snapshot)
        return found if name == "In" else arithmetic.logical_not(found)
    return _BY_NODE[name](left, right)
