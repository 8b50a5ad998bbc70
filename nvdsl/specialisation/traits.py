"""What a kernel was specialised for, in words."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nvdsl.ir.target import Target
from nvdsl.specialisation.specs import Constant, MapSpec, NumberSpec, Spec

_SHORT = reprlib.Repr()
_SHORT.maxother = 120


def traits(
    structure: Iterable[Any], names: Sequence[str], specs: Sequence[Spec], target: Target
) -> Iterator[str]:
    yield from _constants(structure)
    for name, spec in zip(names, specs, strict=True):
        yield from (f"{name} {words}" for words in _of_argument(spec))
    for noun, sides in ("blocks", target.block), ("clusters", target.cluster):
        if (size := " x ".join(map(str, sides)).removesuffix(" x 1").removesuffix(" x 1")) != "1":
            yield f"{noun} of {size}"


def _constants(structure: Iterable[Any]) -> Iterator[str]:
    for part in structure:
        if isinstance(part, Constant):
            name = getattr(part.value, "__name__", None) if callable(part.value) else None
            yield f"{part.name}={name or _SHORT.repr(part.value)}"
        elif part is not None:
            yield from _constants(part.members)


def _of_argument(spec: Spec) -> Iterator[str]:
    if isinstance(spec, NumberSpec):
        yield f"is {spec.dtype}"
        return
    array = spec.array
    yield f"is {array.rank}-D {array.element}"
    if isinstance(spec, MapSpec):
        yield f"has the box {spec.layout.box}"
        yield f"has the swizzle {spec.layout.swizzle}"
    if not array.unit_stride:
        yield "is strided"
    if not (array.aligned and array.rows_aligned):
        yield "is not aligned to 16 bytes"
    if array.overlaps:
        yield "overlaps another argument"
