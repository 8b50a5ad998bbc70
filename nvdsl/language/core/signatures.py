"""The types in which the language's public functions are declared.

To a type checker a `Scalar` is also an `int` and a `float`, so `range(n)` takes one, and so does a
variable that starts as `0.0`.
"""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from nvdsl.language.core.values import Scalar, Value

#: A Python number, a NumPy scalar or a `Scalar`.
Number: TypeAlias = Scalar | float | np.number[Any] | np.bool_
Integer: TypeAlias = Scalar | int | np.integer[Any]

#: `f(x: V | Number) -> V` gives a vector or a fragment if any operand is one, and else a scalar.
V = TypeVar("V", bound=Value, default=Scalar)
#: The same, for what also takes a tuple of them.
Tree = TypeVar("Tree", bound=Value | tuple[Any, ...], default=Scalar)


class Unary(Protocol):
    def __call__(self, x: V | Number, /) -> V: ...


class Binary(Protocol):
    def __call__(self, a: V | Number, b: V | Number, /) -> V: ...


class Ternary(Protocol):
    def __call__(self, a: V | Number, b: V | Number, c: V | Number, /) -> V: ...
