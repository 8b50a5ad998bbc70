"""Queries of the range analysis, at the trace's current insertion point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nvdsl.ir.trace import Scope, current
from nvdsl.language.core import affine, types
from nvdsl.language.core.affine import AffineExpr, Symbol, exactly
from nvdsl.language.core.indices import index_bounds
from nvdsl.language.core.range_analysis import Bounds, as_symbol, minus
from nvdsl.language.core.values import Scalar, expr_of, is_literal, raw, wrap

#: No axis is longer, so sums of a few sizes do not wrap.
MAX_SIZE = 1 << 56


@dataclass(frozen=True, eq=False)
class Region:
    """An arm of a branch, or a loop's body. Facts from its condition hold only there."""

    condition: AffineExpr
    holds: bool


def regions() -> tuple[Region, ...]:
    """The regions around the insertion point, outermost first."""
    trace = current()

    def region_of(scope: Scope) -> Region:
        if scope not in trace.regions:
            test, holds = scope.condition or (True, True)
            trace.regions[scope] = Region(expr_of(test), holds)
        return trace.regions[scope]

    return tuple(map(region_of, list(trace.scope.outwards())[-2::-1]))


def known() -> Bounds:
    """What is known where the trace now is."""
    trace = current()
    by_region = trace.bounds
    if not by_region:
        by_region[None] = Bounds(index_bounds(trace.target) if trace.target else {})
    bounds = by_region[None]
    for region in regions():
        if region not in by_region:
            by_region[region] = bounds.given(region.condition, region.holds)
        bounds = by_region[region]
    return bounds


def learn(condition: Any) -> None:
    """Makes a condition a fact from here to the end of the branch or loop body."""
    bounds, innermost = known(), (None, *regions())[-1]
    current().bounds[innermost] = bounds.given(expr_of(condition), True)


def _exact(bounds: Bounds, value: Any) -> AffineExpr:
    return exactly(value) if isinstance(value, int) else bounds.exact(expr_of(value), value.dtype)


def at_least(left: Any, right: Any, by: int = 0) -> bool:
    """Whether `left >= right + by` is shown here. Each is a run-time integer or a Python int."""
    if isinstance(left, int) and isinstance(right, int):
        return left >= right + by
    bounds = known()
    return bounds.least(minus(_exact(bounds, left), _exact(bounds, right))) >= by


def equals(left: Any, right: Any) -> bool:
    return at_least(left, right) and at_least(right, left)


def counts_from_start(index: Any, size: Any) -> bool:
    """Whether an index is shown to be negative only on an empty axis, as `min(i, size - 1)` is."""
    bounds = known()

    def holds(expr: AffineExpr, depth: int) -> bool:
        exact = bounds.exact(expr, index.dtype)
        if bounds.least(exact) >= 0 or bounds.least(minus(exact, _exact(bounds, size))) >= -1:
            return True
        symbol = as_symbol(expr)
        if symbol is None or symbol.operation != "min" or not depth:
            return False
        return all(holds(operand, depth - 1) for operand in symbol.operands)

    return holds(expr_of(index), 3)


def within(value: Any, least: int, most: int) -> Any:
    """An integer that the library knows to lie in an interval."""
    if not isinstance(value, Scalar):
        return value
    symbol = Symbol(expr_of(value).multiple, bounds=(least, most))
    return wrap(raw(value), value.dtype, expr=affine.of(symbol))


def record_select(result: Any, condition: Any, if_true: Any, if_false: Any) -> None:
    """Records that `result`, which comes out of a branch, is what one of its arms left."""
    arms = if_true, if_false
    if not isinstance(result, Scalar) or result.dtype.is_float or any(result is a for a in arms):
        return
    if all(
        types.fits(arm, result.dtype)
        if is_literal(arm)
        else isinstance(arm, Scalar) and arm.dtype is result.dtype
        for arm in arms
    ):
        result._expr = affine.select(*map(expr_of, (condition, *arms)))
