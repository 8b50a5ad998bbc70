"""Python's operator methods for run-time values. operators.py has what they compute.

Each is written out as a `def`, since Pyright does not see operators that a function generates.
"""

from __future__ import annotations

import operator as op
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

if TYPE_CHECKING:
    from nvdsl.language.core.signatures import Number

Operation = Callable[..., Any]


class Operators:
    # Makes NumPy's scalars leave an operation to the reflected methods.
    __array_ufunc__ = None

    def _unary(self, operation: Operation) -> Any:
        raise NotImplementedError

    def _binary(self, operation: Operation, other: Any) -> Any:
        raise NotImplementedError

    def _reflected(self, operation: Operation, other: Any) -> Any:
        raise NotImplementedError

    def _in_place(self, operation: Operation, other: Any) -> Any:
        raise NotImplementedError

    # fmt: off
    def __add__(self, b: Self | Number, /) -> Self: return self._binary(op.add, b)
    def __sub__(self, b: Self | Number, /) -> Self: return self._binary(op.sub, b)
    def __mul__(self, b: Self | Number, /) -> Self: return self._binary(op.mul, b)
    def __truediv__(self, b: Self | Number, /) -> Self: return self._binary(op.truediv, b)
    def __floordiv__(self, b: Self | Number, /) -> Self: return self._binary(op.floordiv, b)
    def __mod__(self, b: Self | Number, /) -> Self: return self._binary(op.mod, b)
    def __pow__(self, b: Self | Number, /) -> Self: return self._binary(op.pow, b)
    def __lshift__(self, b: Self | Number, /) -> Self: return self._binary(op.lshift, b)
    def __rshift__(self, b: Self | Number, /) -> Self: return self._binary(op.rshift, b)
    def __and__(self, b: Self | Number, /) -> Self: return self._binary(op.and_, b)
    def __or__(self, b: Self | Number, /) -> Self: return self._binary(op.or_, b)
    def __xor__(self, b: Self | Number, /) -> Self: return self._binary(op.xor, b)

    def __radd__(self, b: Self | Number, /) -> Self: return self._reflected(op.add, b)
    def __rsub__(self, b: Self | Number, /) -> Self: return self._reflected(op.sub, b)
    def __rmul__(self, b: Self | Number, /) -> Self: return self._reflected(op.mul, b)
    def __rtruediv__(self, b: Self | Number, /) -> Self: return self._reflected(op.truediv, b)
    def __rfloordiv__(self, b: Self | Number, /) -> Self: return self._reflected(op.floordiv, b)
    def __rmod__(self, b: Self | Number, /) -> Self: return self._reflected(op.mod, b)
    def __rpow__(self, b: Self | Number, /) -> Self: return self._reflected(op.pow, b)
    def __rlshift__(self, b: Self | Number, /) -> Self: return self._reflected(op.lshift, b)
    def __rrshift__(self, b: Self | Number, /) -> Self: return self._reflected(op.rshift, b)
    def __rand__(self, b: Self | Number, /) -> Self: return self._reflected(op.and_, b)
    def __ror__(self, b: Self | Number, /) -> Self: return self._reflected(op.or_, b)
    def __rxor__(self, b: Self | Number, /) -> Self: return self._reflected(op.xor, b)

    def __iadd__(self, b: Self | Number, /) -> Self: return self._in_place(op.add, b)
    def __isub__(self, b: Self | Number, /) -> Self: return self._in_place(op.sub, b)
    def __imul__(self, b: Self | Number, /) -> Self: return self._in_place(op.mul, b)
    def __itruediv__(self, b: Self | Number, /) -> Self: return self._in_place(op.truediv, b)
    def __ifloordiv__(self, b: Self | Number, /) -> Self: return self._in_place(op.floordiv, b)
    def __imod__(self, b: Self | Number, /) -> Self: return self._in_place(op.mod, b)
    def __ipow__(self, b: Self | Number, /) -> Self: return self._in_place(op.pow, b)
    def __ilshift__(self, b: Self | Number, /) -> Self: return self._in_place(op.lshift, b)
    def __irshift__(self, b: Self | Number, /) -> Self: return self._in_place(op.rshift, b)
    def __iand__(self, b: Self | Number, /) -> Self: return self._in_place(op.and_, b)
    def __ior__(self, b: Self | Number, /) -> Self: return self._in_place(op.or_, b)
    def __ixor__(self, b: Self | Number, /) -> Self: return self._in_place(op.xor, b)

    def __lt__(self, b: Self | Number, /) -> Self: return self._binary(op.lt, b)
    def __le__(self, b: Self | Number, /) -> Self: return self._binary(op.le, b)
    def __gt__(self, b: Self | Number, /) -> Self: return self._binary(op.gt, b)
    def __ge__(self, b: Self | Number, /) -> Self: return self._binary(op.ge, b)
    def __eq__(self, b: object, /) -> Self: return self._binary(op.eq, b)  # type: ignore[override]
    def __ne__(self, b: object, /) -> Self: return self._binary(op.ne, b)  # type: ignore[override]

    def __neg__(self) -> Self: return self._unary(op.neg)
    def __pos__(self) -> Self: return self._unary(op.pos)
    def __abs__(self) -> Self: return self._unary(op.abs)
    def __invert__(self) -> Self: return self._unary(op.invert)
    # fmt: on

    def __divmod__(self, b: Self | Number, /) -> tuple[Self, Self]:
        return self // b, self % b

    def __rdivmod__(self, b: Number, /) -> tuple[Self, Self]:
        return op.floordiv(b, self), op.mod(b, self)
