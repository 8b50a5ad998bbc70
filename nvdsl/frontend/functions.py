"""Python functions that are traced: what kernels, host programs and `@nv.func` helpers share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

from typing_extensions import Self

from nvdsl.errors import ArgumentError, CompileError, Place, with_article
from nvdsl.frontend.captured_state.holders import CellHolder
from nvdsl.frontend.captured_state.uses import uses_in
from nvdsl.frontend.rewrite.rewriter import is_rewritten, rewritten
from nvdsl.frontend.rewrite.source import Source
from nvdsl.ir.trace import current, tracing
from nvdsl.language.core import kinds
from nvdsl.runtime.tensor_maps import MappedArray

F = TypeVar("F", bound=Callable[..., Any])


def by_name(decorated: Any) -> str | None:
    """The name under which pickle finds this very object in its module, if it does."""
    found: Any = sys.modules.get(decorated.__module__)
    for name in decorated.__qualname__.split("."):
        found = getattr(found, name, None)
    return decorated.__qualname__ if found is decorated else None


class Traceable:
    """A function, with the rewrite of its control flow made at first use."""

    __wrapped__: Any
    __name__: str
    _decorated_with: Callable[[], Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._decorated_with = functools.partial(cls, *args, **kwargs)
        return self

    def __reduce__(self) -> Any:
        """By name, as a function is. `nv.kernel(f)` under another name is made again from `f`."""
        return by_name(self) or (self._decorated_with, ())

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __init__(self, function: Any, decorator: str) -> None:
        if isinstance(function, Func | staticmethod):
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            raise ArgumentError(
                f"@nv.{decorator} is on {with_article(type(function).__name__)}",
                "Put it directly on a function, and give any options by keyword.",
            )
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._source = Source(function)
        self._rewritten: Any = None

    def _traceable(self) -> Callable[..., Any]:
        entered = current().python_state.entered
        if self not in entered:
            self._refuse_captured_arrays()
            entered.add(self)
        function: Any = self.__wrapped__
        if self._source.code is not function.__code__:
            self._source, self._rewritten = Source(function), None
        if self._rewritten is None:
            self._rewritten = (
                function if is_rewritten(function) else rewritten(function, self._source)
            )
        self._rewritten.__defaults__ = function.__defaults__
        self._rewritten.__kwdefaults__ = function.__kwdefaults__
        traceable: Callable[..., Any] = self._rewritten
        return traceable

    def _refuse_captured_arrays(self) -> None:
        function = self.__wrapped__
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        uses = uses_in(code)
        for name, _, line in uses.globals + uses.cells:
            cell = cells.get(name)
            value = (
                CellHolder(cell, name).read().get(None) if cell else function.__globals__.get(name)
            )
            is_map = isinstance(value, MappedArray) and not is_rewritten(function)
            if is_map or kinds.is_array(value):
                raise CompileError(
                    f"`{name}` is an array from outside {self.__name__}",
                    "Pass it as an argument; a few fixed values can be a tuple.",
                    Place(code.co_filename, line),
                )


class Func(Traceable):
    """A helper that is inlined where a kernel calls it. Elsewhere it is the plain function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._traceable() if tracing() else self.__wrapped__)(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def func(function: F) -> F:
    """Makes a helper for kernels, like a `__device__` function, which is always inlined.

    It may branch, loop and return on run-time values, which an undecorated function may not.
    Outside a kernel or a host program it is the plain function.

    Args:
        function: A `def` or a `lambda`.

    Limits:
        Its source must be in a file or a notebook cell. It gets arrays only as arguments.
    """
    return Func(function, "func")  # type: ignore[return-value]
