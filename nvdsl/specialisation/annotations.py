"""What a parameter's annotation asks of its argument."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, Any, TypeVar

from typing_extensions import Format, get_annotations

from nvdsl.language.copy.tma import TensorMap
from nvdsl.language.core import types
from nvdsl.language.memory.tensors import Tensor

T = TypeVar("T")

COMPILE_TIME = "known at compile time"

#: Marks a parameter or a field as known at compile time, like a template parameter, or Triton's
#: `tl.constexpr`. Write `stages: nv.Const[int]`. Each new value compiles the kernel anew.
Const = Annotated[T, COMPILE_TIME]

_BY_NAME: dict[str, Any] = {
    "Const": COMPILE_TIME,
    "Tensor": Tensor,
    "TensorMap": TensorMap,
    "int": types.i64,
    "bool": types.bool_,
    "float": float,
    **{dtype.__name__: dtype for dtype in types._BY_NUMPY.values()},
}


def parse_annotation(annotation: Any, namespace: dict[str, Any]) -> Any:
    """COMPILE_TIME, a type of number, `float`, `Tensor`, `TensorMap`, or None for any other."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        with contextlib.suppress(Exception):
            annotation = eval(annotation, namespace)
    if type(getattr(annotation, "__origin__", annotation)).__name__ == "TypeAliasType":
        # A `type` statement's value is evaluated only now, and may name what is not defined.
        with contextlib.suppress(NameError):
            return parse_annotation(annotation.__value__, namespace)
    if isinstance(annotation, str):
        # A postponed annotation may name what only an enclosing function could see.
        return _BY_NAME.get(annotation.partition("[")[0].rpartition(".")[2])
    if COMPILE_TIME in getattr(annotation, "__metadata__", ()):
        return COMPILE_TIME
    if annotation is int or annotation is bool:
        return _BY_NAME[annotation.__name__]
    return annotation if any(annotation is known for known in _BY_NAME.values()) else None


def parse_field_annotations(kind: type) -> dict[str, Any]:
    """The same for the fields of a dataclass or a named tuple."""
    return {
        name: parse_annotation(
            annotation, getattr(sys.modules.get(base.__module__), "__dict__", {})
        )
        for base in reversed(kind.__mro__)
        for name, annotation in get_annotations(base, format=Format.FORWARDREF).items()
    }
