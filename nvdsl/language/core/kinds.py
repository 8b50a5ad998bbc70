"""The kinds of Python object whose state nvdsl can see in full. docs/language.md lists them.

A kind is a constant, a wrapper of other objects, a container, or a plain class. No other is safe to
use in a run-time branch or loop, or to capture.
"""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import functools
import gc
import numbers
import operator
import os
import re
import struct
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

ATOMS = frozenset({int, float, bool, str, bytes, type(None), range, type(...), object})
CONTAINERS = (list, dict, set, collections.deque, bytearray)

_CONSTANTS = (
    *(numbers.Number, np.number, np.bool_, np.character, np.dtype, np.finfo, np.iinfo, np.ufunc),
    *(enum.Enum, os.PathLike, datetime.date, datetime.timedelta, re.Pattern, struct.Struct),
    *(operator.itemgetter, operator.attrgetter, types.UnionType, types.NotImplementedType),
    *(types.GenericAlias, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.CodeType),
)
#: By name, so that nothing is imported for their sake.
_MORE_CONSTANTS = re.compile(
    r"torch\.(dtype|device|[fi]info)|logging\.(Root)?Logger|(typing|ml_dtypes|dataclasses)\..*"
    r"|.*\.(_ArrayFunctionDispatcher|_tuplegetter|_PlaceholderType|cython_function_or_method)"
)
#: A library's classes that add no hidden state to a class of the user's.
_OPEN_BASES = {
    *(object, tuple, frozenset, int, float, str, bytes, *CONTAINERS, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter),
}
_MORE_OPEN_BASES = re.compile(
    r"(abc|typing|enum|numbers|collections\.abc|torch\.nn\.modules)\..*"
    r"|argparse\.(Namespace|_AttributeHolder)|contextlib\.(AbstractContextManager|ContextDecorator)"
    r"|unittest\.case\.TestCase"
)
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
    slice,
)
_LIBRARIES = {"nvdsl", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "cupy", "pytest", "_pytest"}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

Cache = type(functools.cache(abs))


def _cached(function: F) -> F:
    return functools.lru_cache(maxsize=1024)(function)  # type: ignore[return-value]


@_cached
def is_library(module: str | None) -> bool:
    """Whether a module's own code and state are taken to be constant."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names:
        # The user may have a wave.py too.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(os.path.dirname(os.__file__))
    return package in _LIBRARIES and not (module or "").startswith("nvdsl.ops")


def is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and (
        "@frame" in value.__code__.co_freevars or not is_library(value.__globals__.get("__name__"))
    )


def is_own(kind: type) -> bool:
    # The `__module__` of Cython's function type may be a descriptor.
    return str(kind.__module__).startswith("nvdsl.") and is_library(kind.__module__)


def _is_native(kind: type) -> bool:
    is_pythons = kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE
    return not is_pythons or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


@_cached
def is_users_class(kind: type) -> bool:
    if _is_native(kind) or is_own(kind):
        return False
    # A class that the standard library makes for the user may claim to be its own.
    is_made = kind.__module__ in ("types", "abc")
    return not is_library(kind.__module__) or (
        is_made and not hasattr(sys.modules[kind.__module__], kind.__name__)
    )


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_array(value: Any) -> bool:
    # From NumPy 2.6, a scalar has `__dlpack__` too.
    exports = hasattr(type(value), "__dlpack__") and not isinstance(value, np.generic)
    return exports or hasattr(type(value), "copy_from")


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in ATOMS:
        return True
    if isinstance(value, type):
        return not is_users_class(value)
    return _is_constant_class(kind)


def is_value(value: Any) -> bool:
    """Whether its `repr` tells all about it, as with a number, a shape or a dtype."""
    if isinstance(value, tuple):
        return all(map(is_value, value))
    kind = type(value)
    is_number = isinstance(value, np.number | np.bool_ | np.dtype)
    return kind in ATOMS or is_number or _name(kind) in ("torch.dtype", "torch.device")


@_cached
def _is_constant_class(kind: type) -> bool:
    if is_own(kind):
        is_function = hasattr(kind, "__get__")
        has_state = hasattr(kind, "copy_from") or getattr(kind, "_is_mutable", False)
        return not (is_function or has_state)
    return not is_users_class(kind) and bool(
        issubclass(kind, _CONSTANTS) or _MORE_CONSTANTS.fullmatch(_name(kind))
    )


@_cached
def is_plain(kind: type) -> bool:
    """Whether an instance has no state but its attributes and, if it is a container, its items."""
    if is_own(kind):
        return getattr(kind, "_is_mutable", False)
    return all(
        base in _OPEN_BASES
        or is_users_class(base)
        or _MORE_OPEN_BASES.fullmatch(_name(base))
        or tuple in base.__bases__
        for base in kind.__mro__
    )


@_cached
def is_record(kind: type) -> bool:
    """Whether an instance can be made again from its attributes alone."""
    if is_own(kind):
        return dataclasses.is_dataclass(kind)
    return kind is not object and all(
        is_users_class(base)
        or base in (object, types.SimpleNamespace)
        or base.__module__ in ("abc", "typing")
        for base in kind.__mro__
    )


def defines(kind: type, name: str) -> bool:
    """Unlike `hasattr`, it runs no descriptor."""
    return any(name in vars(base) for base in kind.__mro__)


def is_plain_attribute(value: Any, name: str) -> bool:
    """Whether it is the instance's own or the user's class's, and no library's code takes part."""
    kind: Any = type(value)
    if not isinstance(kind.__getattribute__, types.WrapperDescriptorType):
        return False
    if owner := next((base for base in kind.__mro__ if name in vars(base)), None):
        return is_users_class(owner)
    return bool(kind.__dictoffset__) and name in vars(value)


def compares_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__ and not is_own(kind)


@_cached
def slots_of(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if not _is_native(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )


def attributes_of(instance: Any) -> dict[str, Any]:
    """An instance's own attributes, read without running its class's code."""
    found: dict[str, Any] = {}
    for name in (*slots_of(type(instance)), "__dict__"):
        try:
            value = object.__getattribute__(instance, name)
        except AttributeError:
            continue
        found.update(value if name == "__dict__" else {name: value})
    return found


def wrapped_by(value: Any) -> Iterable[Any] | None:
    """What an object that has no state of its own refers to. None if it is no such thing."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return value
    if kind is types.FunctionType:
        return None if is_users_function(value) else _called_by(value)
    if kind is types.MethodType:
        return (value.__func__, *_receiver(value))
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        return _receiver(value)
    if kind in (functools.partial, functools.partialmethod):
        return value.func, *value.args, value.keywords or None, vars(value) or None
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset, value.fdel
    if kind is functools.cached_property:
        return (value.func,)
    if kind is functools.singledispatchmethod:
        return (value.dispatcher,)
    if issubclass(kind, _VIEWS):
        return gc.get_referents(value)
    return None


def decorated_by(value: Any) -> Any:
    """The function under one of nvdsl's decorators, or None."""
    return vars(value).get("__wrapped__") if callable(value) and is_own(type(value)) else None


def _receiver(method: Any) -> tuple[Any, ...]:
    """A bound method's instance, unless a library exports it as a function, as `random.random`."""
    owner = method.__self__
    if isinstance(owner, types.ModuleType):
        return ()
    module = type(owner).__module__
    is_offered = (
        is_library(module) and getattr(sys.modules.get(module), method.__name__, 0) is method
    )
    return () if is_offered else (owner,)


def _called_by(function: types.FunctionType) -> list[Any]:
    """The user's code behind a library's function, as with contextmanager and singledispatch."""
    marks = vars(function)
    if "__wrapped__" in marks:
        return [marks["__wrapped__"], marks.get("registry")]
    held = (part for cell in function.__closure__ or () for part in gc.get_referents(cell))
    return [part for part in held if is_users_function(part) or decorated_by(part)]


def table_of(cache: Any) -> dict[Any, Any]:
    """The dict inside a `functools.lru_cache`. If it is bounded, the values are opaque links."""
    held = reversed(gc.get_referents(cache))
    return next(part for part in held if type(part) is dict and part is not vars(cache))


def cached_by(cache: Any) -> list[Any]:
    """The results that `functools.lru_cache` holds and, if it is bounded, their keys."""
    held = [part for part in gc.get_referents(cache) if part is not vars(cache)]
    table = table_of(cache)
    if cache.cache_info().maxsize is None:
        held = list(table.values())
    return [
        part
        for part in held
        if part is not table and not (isinstance(part, type) or decorated_by(part))
    ]
