"""A printed matrix's text, which is NumPy's, from the elements that a kernel has sent."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.runtime.element_types import PACKED_FP4, element_type

#: The simulator's text for an undefined value, and NumPy's for a masked one.
UNDEFINED = "--"
#: Stands for an element that never arrived.
LOST = "??"


def shown_indices(shape: Sequence[int], options: Mapping[str, Any]) -> list[list[int]]:
    """For each axis, the indices that NumPy shows: all, or in a summary those at its ends."""
    edge, is_summary = options["edgeitems"], math.prod(shape) > options["threshold"]
    return [
        [*range(edge), *range(side - edge, side)]
        if is_summary and side > 2 * edge
        else list(range(side))
        for side in shape
    ]


@dataclass
class Description:
    """All that is known of a matrix but its elements."""

    shape: Sequence[int]
    dtype: str
    #: For `np.printoptions`. They include the two that decide which elements are sent.
    options: dict[str, Any]
    is_repr: bool = False
    #: A format for each element.
    spec: str = ""
    indices: list[list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.indices = shown_indices(self.shape, self.options)

    @property
    def count(self) -> int:
        return math.prod(map(len, self.indices))

    def text(self, elements: Mapping[int, str]) -> str:
        """`elements` has printf's text for each row-major position."""
        positions = np.ravel_multi_index(np.ix_(*self.indices), [max(n, 1) for n in self.shape])
        texts = [elements.get(position, LOST) for position in np.ravel(positions).tolist()]
        known = self._numbers([text for text in texts if text not in (UNDEFINED, LOST)])
        array, options = self._zeros(known.dtype), {**np.get_printoptions(), **self.options}
        if array.shape != tuple(self.shape):
            options["threshold"] = 0
        if self.spec or len(known) < len(texts):
            with np.printoptions(**options):
                cells = iter(self._cells(texts, known))
            # NumPy asks for the elements that it shows in row-major order.
            options["formatter"] = {"all": lambda _: next(cells)}
        else:
            sides = zip(self.indices, self.shape, array.shape, strict=True)
            places = [[i if i < len(at) // 2 else i - n + m for i in at] for at, n, m in sides]
            array[np.ix_(*places)] = known.reshape(list(map(len, places)))
        with np.printoptions(**options):
            return repr(array) if self.is_repr else str(array)

    def _zeros(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """One row stands for all that a summary leaves out, except where the shape is shown."""
        sides = zip(self.shape, self.indices, strict=True)
        return np.zeros([n if self.is_repr else min(n, len(at) + 1) for n, at in sides], dtype)

    def _numbers(self, texts: list[str]) -> NDArray[Any]:
        dtype = element_type(self.dtype, "a printed matrix")
        if dtype == PACKED_FP4:
            return np.array(list(map(int, texts)), np.uint8).view(dtype)
        return np.array(list(map(int if dtype.kind in "biu" else float, texts)), dtype)

    def _cells(self, texts: list[str], known: NDArray[Any]) -> list[str]:
        """Each element's text, with a placeholder as wide as the numbers where there is none."""
        if self.spec:
            numbers = [format(number, self.spec) for number in known.tolist()]
        else:
            everything: dict[str, Any] = {"threshold": sys.maxsize, "max_line_width": sys.maxsize}
            numbers = np.array2string(known, separator="\0", **everything)[1:-1].split("\0")
        has_gaps = len(known) < len(texts)
        width, rest = max(map(len, itertools.chain(numbers, [LOST]))) * has_gaps, iter(numbers)
        return [(text if text in (UNDEFINED, LOST) else next(rest)).rjust(width) for text in texts]
