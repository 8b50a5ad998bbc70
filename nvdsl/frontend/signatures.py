"""A function's signature, whatever its annotations name."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from typing_extensions import Format


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """From Python 3.14, an annotation may name what only a type checker imports."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
