"""`sum`, `min`, `max`, `any` and `all` over run-time values, or over a run-time number of them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nvdsl.frontend.control_flow.branches import Branch
from nvdsl.frontend.control_flow.generators import refuse_pending_cleanup
from nvdsl.frontend.control_flow.snapshots import Snapshot
from nvdsl.language.core import arithmetic, ranges
from nvdsl.language.core.conversion import for_sum, truth
from nvdsl.language.core.values import is_number
from nvdsl.language.printing import printf

Function = Callable[..., Any]

BY_NAME: dict[str, Function] = {f.__name__: f for f in (sum, min, max, any, all)}
#: What stands in for an element that a generator's `if` leaves out.
NEUTRAL = {"sum": 0, "any": False, "all": True}
_LEFT_OUT = object()


def is_reduction(function: Any) -> bool:
    return any(function is known for known in BY_NAME.values())


def _loops() -> Any:
    # The helpers need the rewriter, which needs this module.
    return importlib.import_module("nvdsl.frontend.builtins.reduction_loops")


def reduce(
    snapshot: Callable[[], Snapshot], function: Function, *arguments: Any, **options: Any
) -> Any:
    if function in (min, max) and len(arguments) > 1:
        arguments = (arguments,)
    if arguments and (loop := ranges.of_run_time_length(arguments[0])) is not None:
        return _in_a_loop(function, loop, lambda item: item, *arguments[1:], **options)
    if len(arguments) == 1 and function in (min, max):
        return _extreme(function, list(arguments[0]), **options)
    if len(arguments) == 1 and function in (any, all) and not options:
        if isinstance(arguments[0], Iterator):
            return short_circuit(arguments[0], function is any, snapshot)
        return any_or_all(arguments[0], function is any)
    if arguments and function is sum:
        starts = {name: for_sum(start) for name, start in options.items()}
        return function(map(for_sum, arguments[0]), *map(for_sum, arguments[1:]), **starts)
    return function(*arguments, **options)


def reduce_generated(
    call: Function, function: Any, items: Any, generate: Function, *rest: Any, **options: Any
) -> Any:
    """`function(term for item in items, *rest)`; `generate(items, neutral)` gives the terms."""
    if not (is_reduction(function) and (function is not sum or _starts_at_a_number(rest, options))):
        terms = generate(items, _LEFT_OUT)
        return call((term for term in terms if term is not _LEFT_OUT), *rest, **options)
    neutral = NEUTRAL.get(function.__name__)
    if (loop := ranges.of_run_time_length(items)) is not None:
        # A partial, unlike a closure of ours, lets the loop see what the user's code changes.
        return _in_a_loop(
            function, loop, functools.partial(_term, generate, neutral), *rest, **options
        )
    return call(generate(items, neutral), *rest, **options)


def _starts_at_a_number(rest: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return all(map(is_number, [*rest, *options.values()]))


def _term(generate: Function, neutral: Any, item: Any) -> Any:
    return next(generate([item], neutral))


def _in_a_loop(
    function: Function, loop: ranges.Range, term: Function, *rest: Any, **options: Any
) -> Any:
    if function is sum:
        return _loops().total(loop, term, *rest, **options)
    if function in (any, all):
        return _loops().search(loop, term, function is any, *rest, **options)
    return _loops().extreme(loop, term, function, *rest, **options)


def contains(loop: ranges.Range, matches: Function) -> Any:
    return _in_a_loop(any, loop, matches)


def _extreme(function: Function, items: list[Any], key: Any = None, **options: Any) -> Any:
    if not items:
        return function(items, key=key, **options)
    if key is None and all(map(is_number, items)):
        return functools.reduce(arithmetic.AS_IN_PYTHON[function], items)
    keyed = [(key(item) if key else item, item) for item in items]
    ranks = [rank for rank, _ in keyed]
    if not (printf.has_run_time_part(ranks) or any(map(dataclasses.is_dataclass, ranks))):
        return function(keyed, key=operator.itemgetter(0))[1]
    better = functools.partial(_loops().better, is_max=function is max)
    return functools.reduce(better, keyed)[1]


def any_or_all(items: Iterable[Any], deciding: bool) -> Any:
    """`any` if `deciding`, else `all`, with no branches, for items that are already computed."""
    result: Any = not deciding
    for item in items:
        holds = truth(item)
        if holds is deciding:
            return deciding
        result = result | holds if deciding else result & holds
    return result


def short_circuit(items: Iterator[Any], deciding: bool, snapshot: Callable[[], Snapshot]) -> Any:
    """Each element is computed under a branch on the one before, as in `a or b or c`."""
    result: Any = not deciding
    branches = []
    for item in items:
        holds = truth(item)
        if holds is deciding:
            result = deciding
            break
        if not isinstance(holds, bool):
            refuse_pending_cleanup(items)
            branch = Branch(holds if deciding else arithmetic.logical_not(holds), None, snapshot)
            branch.then()
            branch.results.append(deciding)
            branch.otherwise()
            branches.append(branch)
    for branch in reversed(branches):
        branch.results.append(result)
        result = branch.end()
    return result
