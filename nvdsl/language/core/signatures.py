"""The types in which the language's public functions are declared.

To a type checker a `Scalar` is also an `int` and a `float`, so `range(n)` takes one, and so does a
variable that starts as `0.0`.
"""

from __future__ import annotations

import inspect
from typing import Any, TypeAlias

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


def from_template(summary: str | None, shared: str | None, *sections: str) -> str:
    """A docstring for one of a family. `shared` is a docstring too, whose summary is replaced."""
    body = inspect.cleandoc(shared or "").partition("\n\n")[2]
    return "\n\n".join(map(inspect.cleandoc, (summary or "", "\n" + body, *sections)))
