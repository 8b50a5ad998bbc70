"""The methods that run although no code names them."""

from __future__ import annotations

import inspect
import sys
from types import FunctionType
from typing import Any

from nvdsl.language.core import kinds

CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__copy__", "__deepcopy__")
TEXTS = ("__repr__", "__str__", "__format__")
#: Where a PyTorch module's `__getattr__` looks.
TORCH_TABLES = ("_parameters", "_buffers", "_modules")

_NEVER_RUN = (
    "__del__",
    "__getstate__",
    "__setstate__",
    "__reduce__",
    "__reduce_ex__",
    "__annotate_func__",
)


def special_methods(kind: type) -> list[str]:
    """The user's dunder methods. A dataclass's generated ones, but __init__, only read fields."""
    return [
        name
        for base in kind.__mro__
        if kinds.is_users_class(base)
        for name, member in vars(base).items()
        if name[:2] == "__" and name not in _NEVER_RUN and hasattr(type(member), "__get__")
        if not kinds.is_constant(member) and (name == "__init__" or not is_generated(member))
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


def _mentions(method: Any, name: str) -> bool:
    return isinstance(method, FunctionType) and name in method.__code__.co_names


def is_generated(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    # The user's own methods have that file name too, under `python -c`.
    is_made = getattr(code, "co_qualname", "<").startswith(("__create_fn__", "<"))
    return code is not None and code.co_filename == "<string>" and is_made
