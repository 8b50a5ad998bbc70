"""The methods that run although no code names them."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.reach import Reach
from nvdsl.frontend.uses import uses_in
from nvdsl.language import kinds
from nvdsl.language.printing import has_run_time_part

CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__copy__", "__deepcopy__")
TEXTS = ("__repr__", "__str__", "__format__")
#: Where a PyTorch module's `__getattr__` looks.
TORCH_TABLES = ("_parameters", "_buffers", "_modules")

_NEVER_RUN = ("__del__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def special_methods(kind: type) -> list[str]:
    """Those of the user's. What dataclasses write, apart from __init__, reads only the fields."""
    return [
        name
        for base in kind.__mro__
        if kinds.is_users_class(base)
        for name, member in vars(base).items()
        if name[:2] == "__" and name not in _NEVER_RUN and hasattr(type(member), "__get__")
        if not kinds.is_constant(member) and (name == "__init__" or not _is_generated(member))
    ]


def methods_of_instances(kind: type) -> list[str]:
    return [name for name in special_methods(kind) if name not in CONSTRUCTORS]


def is_model(kind: type, kernel: str) -> bool:
    """Whether calling an instance is likely to launch kernels, which a kernel itself never does."""
    members = (
        m for base in kind.__mro__ if kinds.is_users_class(base) for m in vars(base).values()
    )
    return is_torch_module(kind) or (
        kinds.defines(kind, "__call__")
        and any(hasattr(type(m), "compile") or _mentions(m, kernel) for m in members)
    )


def is_torch_module(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_torchs_own(kind: type, method: str) -> bool:
    owner = next((base for base in kind.__mro__ if method in vars(base)), None)
    return bool(owner and not kinds.is_users_class(owner) and callable(vars(owner)[method]))


def tells_numbers_apart(function: FunctionType) -> bool:
    """Whether it may ask `type(v) is int` or `v is True`. No stand-in can answer those itself."""
    uses, space = uses_in(function.__code__), function.__globals__
    if all(use.variable != "type" for use in uses.globals):
        return uses.tests_for_bool
    named: list[Any] = []
    for variable, path, _ in uses.globals:
        value: Any = space.get(variable, vars(builtins).get(variable))
        value = vars(np).get(path[0]) if value is np and path else value
        named += value if type(value) in (tuple, list, set, frozenset, dict) else [value]
    numbers = (each for each in named if isinstance(each, type))
    return uses.tests_for_bool or any(issubclass(n, int | float | np.generic) for n in numbers)


@contextlib.contextmanager
def refused_with_stand_ins(codes: set[CodeType]) -> Iterator[None]:
    """A call that is written out runs a checked copy. A property or a `key=` runs the original."""
    if not codes:
        yield
        return

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if (code := frame.f_code) not in codes:
            return
        reach = Reach(frame.f_locals.items(), ())
        held = (part for holder in reach.holders for part in holder.parts())
        if has_run_time_part([*reach.objects.values(), *held]):
            raise CompileError(
                f"`{code.co_qualname}` asks which Python object a number is, with type() or `is`, "
                "and is given a run-time value",
                "Put @nv.func on it, or test with isinstance() or ==.",
                Place(code.co_filename, code.co_firstlineno),
            )

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)


def _mentions(method: Any, name: str) -> bool:
    return isinstance(method, FunctionType) and name in method.__code__.co_names


def _is_generated(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and code.co_filename == "<string>"
