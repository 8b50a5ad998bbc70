"""Finds the conditions that part threads which must stay together.

A test such as `thread_idx.x < n` is evaluated for every thread, with sample values for what is
known only at run time. So a report has a witness, and what comes from memory is taken as uniform.
"""

from __future__ import annotations

import functools
import math
import operator
import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.ir.trace import current
from nvdsl.language.core.affine import AffineExpr, Symbol
from nvdsl.language.core.indices import block_dim, thread_indices, threads_that_may_reach
from nvdsl.language.core.values import expr_of

_SAMPLES, _MAX_DEPTH = 32, 64
#: Block indices must often be 0, and sizes small, for a bound to cut through a block.
_VALUES = 0, 0, 0, 1, 1, 2, 3, 17, 45, 77, 1001
_NAMED: dict[str, Any] = {
    "select": np.where,
    "min": np.minimum,
    "max": np.maximum,
    "same": lambda value: value,
    "elect": lambda lane: lane == 0,
    "counter": lambda start, stop, step: start,
}


def reaching_threads() -> NDArray[np.bool_]:
    """Rows that say which of the block's threads get here, each for one case that can arise."""
    known: dict[Symbol, Any] = dict(thread_indices())
    reaching = np.ones((_SAMPLES, len(next(iter(known.values())))), np.bool_)
    draws = random.Random(0)

    def evaluate(expr: AffineExpr, depth: int) -> Any:
        # A set's order would change which symbol gets which samples.
        terms = sorted(expr.terms, key=lambda term: term[0].number)
        return np.asarray(sum(factor * value_of(s, depth) for s, factor in terms) + expr.constant)

    def value_of(symbol: Symbol, depth: int) -> Any:
        if symbol in known:
            return known[symbol]
        if symbol.operation is not None and depth < _MAX_DEPTH:
            value = _computed(symbol, [evaluate(each, depth + 1) for each in symbol.operands])
        else:
            value = np.array(draws.choices(_VALUES, k=_SAMPLES))[:, None] * symbol.multiple
            value = np.clip(value, *symbol.bounds) if symbol.bounds else value
        return known.setdefault(symbol, value)

    with np.errstate(all="ignore"):
        for scope in reversed(list(current().scope.outwards())):
            if scope.condition is not None:
                holds = (evaluate(expr_of(scope.condition[0]), 0) != 0) == scope.condition[1]
                # A condition that no sample meets says nothing.
                reaching = reaching & holds if (reaching & holds).any() else reaching
    return reaching[reaching.any(1)]


def _computed(symbol: Symbol, operands: list[Any]) -> Any:
    if isinstance(symbol.operation, str):
        return _NAMED[symbol.operation](*operands) // symbol.multiple * symbol.multiple
    assert symbol.operation is not None
    for dtype in symbol.tag if isinstance(symbol.tag, tuple) else (symbol.tag,):
        operands = [operand.astype(dtype._numpy) for operand in operands]
    return np.asarray(symbol.operation(*operands)).astype(np.int64)


def roles(rank: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """In the cluster's block of this rank: the threads that may get here, and those that must.

    Unlike `reaching_threads` it is a proof, but for taking lane 0 as the one that is elected.
    """
    known = {symbol: (value, True) for symbol, value in thread_indices(rank).items()}
    may = must = np.ones(math.prod(block_dim), np.bool_)

    def evaluate(expr: AffineExpr, depth: int) -> tuple[Any, Any]:
        """Each thread's value, and whether that is known."""
        total, is_known = np.asarray(expr.constant), np.asarray(True)
        for symbol, factor in expr.terms:
            value, has_value = value_of(symbol, depth)
            total, is_known = total + factor * value, is_known & has_value
        return total, is_known

    def value_of(symbol: Symbol, depth: int) -> tuple[Any, Any]:
        if symbol in known:
            return known[symbol]
        if symbol.operation in (None, "counter") or depth == _MAX_DEPTH:
            return 0, False
        operands, sure = zip(*(evaluate(each, depth + 1) for each in symbol.operands), strict=True)
        is_known = functools.reduce(operator.and_, sure)
        if symbol.operation == "select":
            is_same = sure[1] & sure[2] & (operands[1] == operands[2])
            is_known = is_same | sure[0] & np.where(operands[0], sure[1], sure[2])
        elif symbol.operation is operator.and_:
            is_known = is_known | sure[0] & (operands[0] == 0) | sure[1] & (operands[1] == 0)
        return known.setdefault(symbol, (_computed(symbol, list(operands)), is_known))

    with np.errstate(all="ignore"):
        for scope in current().scope.outwards():
            if scope.condition is not None:
                value, is_known = evaluate(expr_of(scope.condition[0]), 0)
                holds = (value != 0) == scope.condition[1]
                may, must = may & (holds | ~is_known), must & holds & is_known
    return may, must


def decided_count() -> int | None:
    """How many threads get here, if their indices alone decide that."""
    scope = current().scope
    reaching, decided = threads_that_may_reach(scope)
    # A loop whose bounds differ among threads may run no iteration in some.
    pending = [expr_of(each.counter) for each in scope.outwards() if each.counter is not None]
    sources: set[Symbol] = set()
    while pending:
        found = {symbol for symbol, _ in pending.pop().terms} - sources
        sources |= found
        pending += [operand for symbol in found for operand in symbol.operands]
    return int(reaching.sum()) if decided and sources.isdisjoint(thread_indices()) else None


def reaching_groups(threads: int) -> NDArray[np.bool_]:
    """A row for each group of threads in each case. The block's last group may lack some."""
    reaching = reaching_threads()
    count = reaching.shape[1]
    if count % threads and not threads_that_may_reach(current().scope)[1]:
        # A condition that is taken as uniform, such as a role from a shuffle, may keep it out.
        return reaching[:, : count - count % threads].reshape(-1, threads)
    return np.pad(reaching, ((0, 0), (0, -count % threads))).reshape(-1, threads)


def all_get_here(threads: int) -> bool:
    """Whether each group of so many threads gets here whole or not at all."""
    groups = reaching_groups(threads)
    return bool((groups.all(1) == groups.any(1)).all())
