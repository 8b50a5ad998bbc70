"""Making `torch.compile` break its graph at a launch, and run all beneath as plain Python.

`torch.compiler.disable` would do that, but it needs PyTorch at import, and adds a fifth to a
launch. So the marks that Dynamo looks for go on nvdsl's own functions, just before Dynamo loads.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_DYNAMO = "torch._dynamo"
#: The rest is reached only through these, or is arithmetic that Dynamo may trace.
_ENTRY_MODULES = (
    "nvdsl.runner.",
    "nvdsl.aot.exporting",
    "nvdsl.frontend.",
    "nvdsl.host_program.",
    "nvdsl.jit.",
    "nvdsl.specialisation.",
    "nvdsl.language.copy.tma",
    "nvdsl.runtime.",
    "nvdsl.tuning.",
)
_waiting: weakref.WeakSet[Any] = weakref.WeakSet()
_waiting_code: list[CodeType] = []
#: Whether Dynamo is tracing the caller. Until Dynamo loads, it is `bool`, which says no.
is_tracing: Callable[[], bool] = bool


def hidden_from_dynamo(function: F) -> F:
    """For a function that is made after nvdsl's import."""
    if _DYNAMO in sys.modules:
        _hide(function)
    else:
        _waiting.add(function)
    return function


def traced_whole(function: F) -> F:
    """Dynamo traces it as part of its caller. If that fails, all of it runs as plain Python."""
    if _DYNAMO in sys.modules:
        _skip(function.__code__)
    else:
        _waiting_code.append(function.__code__)
    return function


def constant_result(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would load Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _hide(function: Any) -> None:
    function._torchdynamo_disable = True
    _skip(function.__code__)


def _skip(outer: CodeType) -> None:
    # These are private, and a change in them must not keep Dynamo from loading.
    with contextlib.suppress(AttributeError, TypeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for code in _with_inner_code(outer):
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _functions_of(owner: Any, module: str) -> Iterator[FunctionType]:
    for member in list(vars(owner).values()):
        function = member.fget if isinstance(member, property) else member
        if inspect.isclass(member) and member.__module__ == module:
            yield from _functions_of(member, module)
        elif inspect.isfunction(function) and function.__globals__.get("__name__") == module:
            yield function


def _hide_all() -> None:
    global is_tracing
    is_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
    for name, module in list(sys.modules.items()):
        for function in _functions_of(module, name) if name.startswith(_ENTRY_MODULES) else ():
            _hide(function)
    for function in list(_waiting):
        _hide(function)
    for code in _waiting_code:
        _skip(code)


class _ImportWatch:
    """A finder that finds nothing."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == _DYNAMO:
            _hide_all()


def hide_when_dynamo_loads() -> None:
    if _DYNAMO in sys.modules:
        _hide_all()
    else:
        sys.meta_path.insert(0, _ImportWatch)
