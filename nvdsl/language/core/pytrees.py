"""Taking a Python object apart into its children and building it again, as JAX's pytrees do.

Kernel arguments, and variables that cross a run-time branch or loop, both go through here.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from nvdsl.errors import with_article
from nvdsl.language.core import kinds, values
from nvdsl.language.core.types import DType


class PytreeNode:
    """One of the language's own objects that is made of run-time values."""

    _is_mutable = False

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        """What is static, and the children, which may be run-time values."""
        raise NotImplementedError

    @classmethod
    def _tree_unflatten(cls, static: Any, children: Sequence[Any], /) -> Self:
        raise NotImplementedError


class Node(NamedTuple):
    """One level of a pytree, without its children."""

    kind: type
    #: A dict's keys, an instance's attribute names, or a `PytreeNode`'s static data.
    static: Any

    def unflatten(self, children: list[Any]) -> Any:
        kind = self.kind
        if issubclass(kind, PytreeNode):
            return kind._tree_unflatten(self.static, children)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, children)
        if kind is list:
            return children
        if kind is dict:
            return {key: child for (key, _), child in zip(self.static, children, strict=True)}
        # __init__ and __post_init__ ran for the original, and must not run again.
        base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
        instance = base.__new__(kind)
        for name, child in zip(self.static, children, strict=True):
            object.__setattr__(instance, name, child)
        return instance


def is_node(value: Any) -> bool:
    """Whether `flatten_node` sees all of an object's state. Any other object is a leaf."""
    if isinstance(value, tuple):
        return not getattr(value, "__dict__", ())
    kind = type(value)
    return kind in (list, dict) or isinstance(value, PytreeNode) or kinds.is_record(kind)


def flatten_node(value: Any) -> tuple[Node, Sequence[Any]]:
    kind = type(value)
    if isinstance(value, PytreeNode):
        static, children = value._tree_flatten()
        return Node(kind, static), children
    if kind is list or isinstance(value, tuple):
        return Node(kind, None), value
    named = named_children(value)
    # 1 and True are equal keys, but not the same.
    keys = tuple((key, type(key)) for key in named) if kind is dict else tuple(named)
    return Node(kind, keys), list(named.values())


def named_children(value: Any) -> dict[Any, Any]:
    """Those of a tuple, a dict or an instance, by position, key or field."""
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return value if type(value) is dict else kinds.attributes_of(value)


def same(left: Any, right: Any) -> bool:
    """Whether two compile-time things are interchangeable. 1, 1.0 and True are not."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    # Equal ranges may have different ends.
    if isinstance(left, float | np.generic | range):
        return repr(left) == repr(right)
    return isinstance(left, int | str | bytes | slice | np.dtype) and bool(left == right)


def sketch(value: Any) -> str:
    """Says what a thing is, in enough detail to show why it does not match another."""
    if isinstance(value, PytreeNode | str | bool | DType):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"{with_article(type(value).__name__)} ({', '.join(map(sketch, value[:8]))})"
    return values.describe(value)
