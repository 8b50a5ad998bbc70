"""Range analysis: the least and greatest value of an integer, under the branches that lead to it.

Each symbol has an interval, and each condition adds an inequality among symbols. Sized integers
wrap, so an expression is exact only where it is proved to fit its type.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from nvdsl.language.core import affine
from nvdsl.language.core.affine import AffineExpr, Symbol, exactly
from nvdsl.language.core.types import DType, bool_, i64, integer_range

Interval = tuple[int, int]

#: An integer's history is followed only so many operations back.
_MAX_DEPTH = 40
#: A condition is taken apart only so deep, since an unrolled `break` makes a long chain of them.
_MAX_CLAUSES = 8
#: Only the newest facts are tried, so that a long unrolled loop does not take quadratic time.
_MAX_FACTS = 32
_OPPOSITES = {
    operator.lt: operator.ge,
    operator.le: operator.gt,
    operator.eq: operator.ne,
    operator.ge: operator.lt,
    operator.gt: operator.le,
    operator.ne: operator.eq,
}
_ONE = exactly(1)


def as_symbol(expr: AffineExpr) -> Symbol | None:
    """The symbol that an expression consists of."""
    if len(expr.terms) != 1 or expr.constant:
        return None
    ((symbol, factor),) = expr.terms
    return symbol if factor == 1 else None


def _stride(expr: AffineExpr) -> int:
    """The greatest known divisor of an expression's terms, without its constant."""
    return math.gcd(*(factor * symbol.multiple for symbol, factor in expr.terms))


def _corners(operation: Callable[[int, int], int], left: Interval, right: Interval) -> Interval:
    results = [operation(a, b) for a in left for b in right]
    return min(results), max(results)


class Bounds:
    """What is known at one place in a function.

    `given` has the intervals of its inputs. One bound may combine up to `chain` facts.
    """

    def __init__(self, given: Mapping[Symbol, Interval], chain: int = 1) -> None:
        self._given, self._chain = given, chain
        #: For the result of a select: its condition, and its value if that is true and if false.
        self._choices: dict[Symbol, tuple[AffineExpr, AffineExpr, AffineExpr]] = {}
        #: Symbols and wrapped sums, as the sums that they equal with no wrapping.
        self._exact: dict[Any, AffineExpr] = {}
        self._intervals: dict[Symbol, Interval] = {}
        #: Facts: expressions that are known to be >= 0.
        self._facts: list[AffineExpr] = []
        self._assumed: set[tuple[Symbol, bool]] = set()
        self._depth = 0

    def given(self, condition: AffineExpr, holds: bool) -> Bounds:
        """What is known in one arm of a branch."""
        arm = copy.copy(self)
        arm._exact, arm._intervals = dict(self._exact), dict(self._intervals)
        arm._facts, arm._assumed = list(self._facts), set(self._assumed)
        arm._assume(condition, holds)
        return arm

    def truth(self, condition: AffineExpr) -> bool | None:
        low, high = self._without_facts(self.exact(condition, bool_))
        return None if low < high else bool(low)

    def exact(self, expr: AffineExpr, dtype: DType) -> AffineExpr:
        """The value of an expression of `dtype`, as a sum that does not wrap."""
        total = exactly(expr.constant)
        for symbol, factor in expr.terms:
            total = _sum(total, self._symbol(symbol, dtype), factor)
        return self._wrapped(total, dtype)

    def least(self, exact: AffineExpr, used: int = 0) -> int:
        least, factors = self._without_facts(exact)[0], dict(exact.terms)
        for fact in self._facts[-_MAX_FACTS:] if factors and used < self._chain else ():
            for symbol, factor in fact.terms:
                # Subtracting this multiple of the fact cancels the symbol (Fourier-Motzkin).
                if symbol in factors and (times := factors[symbol] // factor) > 0:
                    least = max(least, self.least(_sum(exact, fact, -times), used + 1))
        return least

    def interval(self, exact: AffineExpr) -> Interval:
        return self.least(exact), -self.least(affine.scale(exact, -1))

    def _without_facts(self, exact: AffineExpr) -> Interval:
        """The interval without the help of facts."""
        low = high = exact.constant
        for symbol, factor in exact.terms:
            ends = self._intervals[symbol]
            low += factor * ends[factor < 0]
            high += factor * ends[factor > 0]
        return low, high

    def _wrapped(self, total: AffineExpr, dtype: DType) -> AffineExpr:
        least, most = integer_range(dtype)
        for interval in self._without_facts, self.interval:
            low, high = interval(total)
            if least <= low and high <= most:
                return total
        if (total, dtype) not in self._exact:
            self._exact[total, dtype] = self._variable((least, most))
        return self._exact[total, dtype]

    def _variable(self, interval: Interval, multiple: int = 1) -> AffineExpr:
        low, high = interval
        if low == high:
            return exactly(low)
        symbol = Symbol(multiple)
        self._intervals[symbol] = low + -low % multiple, high - high % multiple
        return affine.of(symbol)

    def _symbol(self, symbol: Symbol, dtype: DType) -> AffineExpr:
        if symbol not in self._exact:
            found: AffineExpr | Interval | None = self._given.get(symbol, symbol.bounds)
            if found is None and symbol.operation and self._depth < _MAX_DEPTH:
                self._depth += 1
                found = self._result(symbol, dtype)
                self._depth -= 1
            if not isinstance(found, AffineExpr):
                least, most = limits = integer_range(dtype)
                fits = found is not None and least <= found[0] and found[1] <= most
                found = self._variable(found if found and fits else limits, symbol.multiple)
            self._exact[symbol] = found
        return self._exact[symbol]

    def _result(self, symbol: Symbol, dtype: DType) -> AffineExpr | Interval | None:
        operation, operands, tag = symbol.operation, symbol.operands, symbol.tag
        if isinstance(tag, tuple):
            return self._wrapped(self.exact(operands[0], tag[0]), dtype)
        if operation == "same":
            return self.exact(operands[0], dtype)
        if operation == "select":
            return self._select(symbol, dtype)
        if operation == "elect":
            return 0, 1
        if operation == "counter":
            return self._counter(symbol.multiple, *(self.exact(o, i64) for o in operands))
        left, right = (self.exact(operand, tag or dtype) for operand in operands)
        if operation in ("min", "max"):
            return self._extreme(1 if operation == "min" else -1, left, right)
        if operation in _OPPOSITES:
            return self._comparison(operation, minus(left, right))
        return self._arithmetic(operation, left, right, dtype)

    def _select(self, symbol: Symbol, dtype: DType) -> AffineExpr:
        condition, *arms = symbol.operands
        if (holds := self.truth(condition)) is not None:
            return self.exact(arms[not holds], dtype)
        first, second = (self.exact(arm, dtype) for arm in arms)
        ends = (
            *self.given(condition, True).interval(first),
            *self.given(condition, False).interval(second),
        )
        result = self._variable((min(ends), max(ends)), symbol.multiple)
        self._choices |= {chosen: (condition, first, second) for chosen, _ in result.terms}
        return result

    def _counter(
        self, multiple: int, start: AffineExpr, stop: AffineExpr, step: AffineExpr
    ) -> AffineExpr | None:
        # A step is never 0.
        smallest, largest = self.interval(step)
        if smallest < 0 < largest:
            return None
        sign = 1 if smallest >= 0 else -1
        if not (start.terms or stop.terms or step.terms) and step.constant:
            iterations = range(start.constant, stop.constant, step.constant)
            stop = exactly(iterations[-1] + sign) if iterations else stop
        counter = self._variable(integer_range(i64), multiple)
        self._add_fact(affine.scale(minus(counter, start), sign))
        self._add_fact(minus(affine.scale(minus(stop, counter), sign), _ONE))
        return counter

    def _extreme(self, sign: int, left: AffineExpr, right: AffineExpr) -> AffineExpr:
        """`sign` is 1 for the minimum, and -1 for the maximum."""
        low, high = self.interval(affine.scale(minus(right, left), sign))
        if low >= 0 or high <= 0:
            return left if low >= 0 else right
        result = self._variable(
            _corners(min if sign > 0 else max, *map(self.interval, (left, right)))
        )
        self._facts += [affine.scale(minus(s, result), sign) for s in (left, right) if s.terms]
        return result

    def _comparison(self, operation: Any, difference: AffineExpr) -> Interval:
        low, high = self.interval(difference)
        results = {int(operation(d, 0)) for d in (low, high, min(max(0, low), high))}
        return min(results), max(results)

    def _arithmetic(
        self, operation: Any, left: AffineExpr, right: AffineExpr, dtype: DType
    ) -> AffineExpr | Interval | None:
        a, b = self.interval(left), self.interval(right)
        if operation is operator.mul:
            if left.terms and right.terms:
                return _corners(operation, a, b)
            varying, fixed = (left, right) if left.terms else (right, left)
            return self._wrapped(affine.scale(varying, fixed.constant), dtype)
        if operation is operator.and_:
            if dtype is bool_:
                return _corners(operation, a, b)
            return min(((0, high) for low, high in (a, b) if low >= 0), default=None)
        if b[0] < 0:
            return None
        # A divisor is never 0.
        divisor = max(b[0], 1), max(b[1], 1)
        if operation is operator.floordiv:
            return _corners(operation, a, divisor)
        if operation is operator.mod:
            if not right.terms and _stride(left) % divisor[0] == 0:
                return exactly(left.constant % divisor[0])
            remainder = self._variable((0, min(a[1] if a[0] >= 0 else b[1], divisor[1] - 1)))
            # The division may be in an arm that is not taken, so it must not imply `right > 0`.
            if right.terms and b[0] > 0:
                self._facts.append(minus(minus(right, remainder), _ONE))
            return remainder
        if operation in (operator.lshift, operator.rshift):
            return _corners(operation, a, b) if b[1] < dtype.bits else None
        if operation in (operator.or_, operator.xor) and a[0] >= 0:
            if dtype is bool_:
                return _corners(operation, a, b)
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        return None

    def _assume(self, condition: AffineExpr, holds: bool, levels: int = _MAX_CLAUSES) -> None:
        symbol = as_symbol(condition)
        if symbol is None or (symbol, holds) in self._assumed or not levels:
            return
        self._assumed.add((symbol, holds))
        operation, operands = symbol.operation, symbol.operands
        self._depth += 1
        if operation in _OPPOSITES:
            difference = minus(*(self.exact(operand, symbol.tag) for operand in operands))
            self._assume_comparison(operation if holds else _OPPOSITES[operation], difference)
        elif operation is (operator.and_ if holds else operator.or_):
            for operand in operands:
                self._assume(operand, holds, levels - 1)
        elif operation is operator.xor and operands[1] == _ONE:
            self._assume(operands[0], not holds, levels - 1)
        elif operation == "select":
            # This is how `and`, `or` and an early `return` come out.
            test, if_true, if_false = operands
            for taken, arm, other in (True, if_true, if_false), (False, if_false, if_true):
                if (exactly(not taken) if other == test else other) == exactly(not holds):
                    self._assume(test, taken, levels - 1)
                    self._assume(arm, holds, levels - 1)
        self._depth -= 1
        self._exact[symbol] = exactly(holds)

    def _assume_comparison(self, operation: Any, difference: AffineExpr) -> None:
        if operation is operator.ne:
            low, high = self.interval(difference)
            operation = operator.gt if low == 0 else operator.lt if high == 0 else None
        for sign in 1, -1:
            if operation and not operation(-sign, 0):
                self._add_fact(minus(affine.scale(difference, sign), exactly(not operation(0, 0))))

    def _add_fact(self, fact: AffineExpr) -> None:
        stride = _stride(fact) or 1
        fact = fact._replace(constant=fact.constant - fact.constant % stride)
        slack = self._without_facts(fact)[1]
        # A fact that cannot hold is in code that never runs.
        for symbol, factor in fact.terms if slack >= 0 else ():
            low, high = self._intervals[symbol]
            width = slack // abs(factor)
            width -= width % symbol.multiple
            self._intervals[symbol] = (
                (max(low, high - width), high) if factor > 0 else (low, min(high, low + width))
            )
        if len(fact.terms) > 1:
            self._facts.append(fact)
        for symbol, factor in fact.terms:
            if symbol in self._choices and self._depth < _MAX_DEPTH:
                self._rule_out_an_arm(_sum(fact, affine.of(symbol), -factor), symbol, factor)

    def _rule_out_an_arm(self, rest: AffineExpr, symbol: Symbol, factor: int) -> None:
        """From `0 <= i < (n if c else 0)` follow `c` and `i < n`."""
        condition, *arms = self._choices[symbol]
        facts = [_sum(rest, arm, factor) for arm in arms]
        possible = [self._without_facts(fact)[1] >= 0 for fact in facts]
        if possible[0] != possible[1]:
            self._depth += 1
            self._assume(condition, possible[0])
            self._add_fact(facts[possible[1]])
            self._depth -= 1


def _sum(left: AffineExpr, right: AffineExpr, times: int) -> AffineExpr:
    """`left + times * right`, however many terms that has."""
    terms = dict(left.terms)
    for symbol, factor in right.terms:
        terms[symbol] = terms.get(symbol, 0) + factor * times
    kept = frozenset(term for term in terms.items() if term[1])
    return AffineExpr(kept, left.constant + right.constant * times)


def minus(left: AffineExpr, right: AffineExpr) -> AffineExpr:
    return _sum(left, right, -1)
