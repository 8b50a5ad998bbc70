"""Captured objects that no guard can check: the few that are allowed, and the errors."""

from __future__ import annotations

import io
import sys
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.arrays import from_outside
from nvdsl.language.core import kinds
from nvdsl.language.core.values import describe


def has_only_attributes(value: Any) -> bool:
    """Whether an object of an unknown kind is read only by attribute, as a GPU's properties are."""
    kind = type(value)
    hooks = ("__getitem__", "__iter__", "__call__", "__getattr__", "__float__", "__bool__")
    is_known = kinds.is_constant(value) or kinds.is_plain(kind)
    return not (is_known or any(kinds.defines(kind, name) for name in hooks))


def is_log(value: Any) -> bool:
    """Like a logger, a file that is only written to has no effect on the kernel."""
    is_standard = value is sys.stdout or value is sys.stderr
    return is_standard or (isinstance(value, io.IOBase) and (value.closed or not value.readable()))


def hides_names(name: str, place: Place) -> CompileError:
    return CompileError(
        f"`{name}` hides which variables this code uses",
        "Name them in the code, or keep them in a dict.",
        place,
    )


def refusal(value: Any, label: str, place: Place) -> CompileError:
    if kinds.is_array(value):
        return from_outside(label, place)
    remedy = (
        "Read what is needed before the launch, and pass it as an argument, or keep it in a "
        "dict, a dataclass or a plain object."
    )
    if "." in label:
        remedy += " If it is not meant here, give helpers the values they need, not its owner."
    cause = f"is or holds {describe(value)}, which could change unseen between launches"
    return CompileError(f"`{label}` {cause}", remedy, place)
