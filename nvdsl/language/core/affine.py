"""Affine expressions: an integer as a sum of multiples of symbols, plus a constant.

That is enough to see that `a : a + 4` has length 4, that an address falls on 16 bytes, and
which threads take a branch.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from nvdsl.ir.trace import current

_MAX_TERMS = 12
#: Sized integers wrap, so only divisibility by a power of two is ever certain.
MAX_MULTIPLE = 1 << 20


_numbers = itertools.count()


class Symbol:
    """A run-time integer. `operation(*operands)` is its value, if the trace saw it computed.

    An operation that is a name, such as "select", has a meaning only to the range analysis.
    """

    __slots__ = ("bounds", "multiple", "number", "operands", "operation", "tag")

    def __init__(
        self,
        multiple: int = 1,
        operation: Callable[..., Any] | str | None = None,
        operands: tuple[AffineExpr, ...] = (),
        tag: Any = None,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        #: Orders symbols by age.
        self.number = next(_numbers)
        self.multiple = multiple
        self.operation = operation
        self.operands = operands
        #: The operands' type, or for a conversion the source's and the result's.
        self.tag = tag
        #: The least and the greatest value, if they are narrower than the type's.
        self.bounds = bounds


class AffineExpr(NamedTuple):
    terms: frozenset[tuple[Symbol, int]]
    constant: int

    @property
    def multiple(self) -> int:
        """A power of two that divides the value."""
        parts = (symbol.multiple * factor for symbol, factor in self.terms)
        return math.gcd(MAX_MULTIPLE, self.constant, *parts)

    def evaluate(self, known: Mapping[Symbol, Any]) -> Any:
        """The value, given the values of some symbols; None if those do not decide it."""
        total = self.constant
        for symbol, factor in self.terms:
            value = known.get(symbol)
            if value is None and callable(symbol.operation):
                operands = [operand.evaluate(known) for operand in symbol.operands]
                if all(operand is not None for operand in operands):
                    value = symbol.operation(*operands)
            if value is None:
                return None
            total = total + factor * value
        return total


def exactly(value: int) -> AffineExpr:
    return AffineExpr(frozenset(), int(value))


def of(symbol: Symbol) -> AffineExpr:
    return AffineExpr(frozenset([(symbol, 1)]), 0)


def opaque(multiple: int = 1) -> AffineExpr:
    return of(Symbol(multiple))


def add(left: AffineExpr, right: AffineExpr) -> AffineExpr:
    terms = dict(left.terms)
    for symbol, factor in right.terms:
        terms[symbol] = terms.get(symbol, 0) + factor
    total = AffineExpr(frozenset(t for t in terms.items() if t[1]), left.constant + right.constant)
    return total if len(terms) <= _MAX_TERMS else opaque(total.multiple)


def scale(expr: AffineExpr, factor: int) -> AffineExpr:
    if not factor:
        return exactly(0)
    return AffineExpr(frozenset((u, f * factor) for u, f in expr.terms), expr.constant * factor)


def subtract(left: AffineExpr, right: AffineExpr) -> AffineExpr:
    return add(left, scale(right, -1))


def applied(
    operation: Callable[..., Any] | str, tag: Hashable, multiple: int, *operands: AffineExpr
) -> AffineExpr:
    """The same operation on the same operands gives the same symbol."""
    known, key = current().expressions, (operation, tag, operands)
    if key not in known:
        known[key] = of(Symbol(multiple, operation, operands, tag))
    return known[key]


def select(condition: AffineExpr, if_true: AffineExpr, if_false: AffineExpr) -> AffineExpr:
    multiple = min(if_true.multiple, if_false.multiple)
    return applied("select", None, multiple, condition, if_true, if_false)


def extreme(side: str, left: AffineExpr, right: AffineExpr) -> AffineExpr:
    """`side` is "min" or "max"."""
    return applied(side, None, min(left.multiple, right.multiple), left, right)


def with_multiple(expr: AffineExpr, multiple: int) -> AffineExpr:
    return of(Symbol(max(multiple, expr.multiple), "same", (expr,)))


def elected(lane: AffineExpr) -> AffineExpr:
    """True in one lane of each warp. The hardware chooses which."""
    return of(Symbol(1, "elect", (lane,)))


def counter(start: AffineExpr, stop: AffineExpr, step: AffineExpr) -> AffineExpr:
    """The variable of a loop over a range, inside the loop."""
    return of(Symbol(min(start.multiple, step.multiple), "counter", (start, stop, step)))


def binary(
    operation: Callable[..., Any], dtype: Any, left: AffineExpr, right: AffineExpr
) -> AffineExpr:
    constant = None if right.terms else right.constant
    multiple = 1
    if operation is operator.add:
        return add(left, right)
    if operation is operator.sub:
        return subtract(left, right)
    if operation is operator.mul:
        if constant is not None:
            return scale(left, constant)
        if not left.terms:
            return scale(right, left.constant)
        multiple = min(left.multiple * right.multiple, MAX_MULTIPLE)
    elif operation is operator.lshift and constant is not None and 0 <= constant < dtype.bits:
        return scale(left, 1 << constant)
    elif operation is operator.and_:
        multiple = max(left.multiple, right.multiple)
    elif operation in (operator.or_, operator.xor, operator.mod):
        multiple = min(left.multiple, right.multiple)
    elif operation is operator.floordiv and constant and constant > 0 and dtype.bits >= 32:
        multiple = left.multiple // constant if left.multiple % constant == 0 else 1
    return applied(operation, dtype, multiple, left, right)
