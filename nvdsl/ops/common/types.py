"""The types that the ops' annotations share."""

from __future__ import annotations

from typing import TypeAlias, TypeVar

import numpy as np

import nvdsl as nv

Array: TypeAlias = nv.ArrayLike
#: An op returns the kind of array that it was given.
ArrayT = TypeVar("ArrayT", bound=Array)
Number: TypeAlias = float | np.integer | np.floating
Shape: TypeAlias = tuple[int, ...]
#: In a kernel, an integer that may be known at compile time.
Index: TypeAlias = nv.Scalar | int
