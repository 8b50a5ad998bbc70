"""An array with elements that have no value to show."""

from __future__ import annotations

from typing import Any

import numpy as np


class Masked(np.ma.MaskedArray):  # type: ignore[type-arg, unused-ignore]
    """NumPy's own text repeats the mask in full, and widens each float to 17 digits."""

    def __str__(self) -> str:
        return self._text(" ", "")

    def __repr__(self) -> str:
        return f"masked({self._text(', ', 'masked(')}, dtype={self.dtype})"

    def _text(self, separator: str, prefix: str) -> str:
        data, mask = np.ma.getdata(self).ravel(), np.ma.getmaskarray(self).ravel().view(np.bool_)
        texts: list[str] = []

        def laid_out(width: int) -> str:
            def element(at: Any) -> str:
                texts.append("--" if mask[at] else str(data[at]))
                return texts[-1].rjust(width)

            positions = np.arange(self.size).reshape(self.shape)
            return np.array2string(
                positions, separator=separator, prefix=prefix, formatter={"int": element}
            )

        # A matrix's columns line up, by the widest of the elements that NumPy shows.
        text = laid_out(0)
        return laid_out(max(map(len, texts), default=0)) if self.ndim > 1 else text
