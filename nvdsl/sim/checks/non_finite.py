"""NVDSL_SIM_TRAP: stops at the first NaN or infinity that an instruction makes.

A NaN is made where no operand is one, and an infinity where all are finite. So what a kernel loads,
or names as a constant, passes. So does what comes from undefined values.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import Array, Scalar, split

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}


def _first_made(
    batch: Batch, result: Array, operands: Sequence[Array], is_defined: Array | bool
) -> tuple[int, ...] | None:
    """Its position. Each operand broadcasts to the result."""
    traps, made = batch.launch.traps, np.zeros(result.shape, bool)
    if "nan" in traps:
        made |= np.isnan(result) & ~reduce(np.logical_or, map(np.isnan, operands))
    if "inf" in traps:
        made |= np.isinf(result) & reduce(np.logical_and, map(np.isfinite, operands))
    made &= is_defined
    return tuple(map(int, np.argwhere(made)[0])) if made.any() else None


def _stop(batch: Batch, cause: str, lane: int) -> NoReturn:
    remedy = (
        "NVDSL_SIM_TRAP stops at the first such value. `breakpoint()` above it shows the locals."
    )
    raise batch.error("non-finite", cause, remedy, lane)


def _call(name: str, operands: Sequence[object]) -> str:
    if len(operands) == 2 and (sign := _SIGNS.get(name.partition(".")[0])):
        return f" {sign} ".join(map(str, operands))
    return f"{name}({', '.join(map(str, operands))})"


def defined_lanes(g: Group, registers: Sequence[int | None]) -> Array:
    found = np.ones(g.size, bool)
    for register in g.frame.marks.keys() & registers:
        found &= ~g.batch.undefined.get(g, register).any(axis=1)
    return found


def elements(values: Array, type_: Scalar) -> Array:
    """A row for each lane, with both halves of a packed pair."""
    return split(values, (type_.half or type_).dtype)


def check_elements(
    batch: Batch,
    name: str,
    ids: Array,
    result: Array,
    operands: Sequence[Array],
    is_defined: Array | bool = True,
) -> None:
    """`result` has a row for each of `ids`, or one for all."""
    result, *operands = np.broadcast_arrays(result, *operands, ids[:, None])[:-1]
    if at := _first_made(batch, result, operands, np.reshape(is_defined, (-1, 1))):
        formula = _call(name, [each[at] for each in operands])
        _stop(batch, f"{formula} gives {result[at]!s} in {result.dtype.name}", ids[at[0]])


def check_atomic_sums(batch: Batch, ids: Array, type_: Scalar, seen: Array, added: Array) -> None:
    """`seen` is what each addition found in memory."""
    if batch.launch.traps and type_.kind == "float":
        before, added = elements(seen, type_), elements(added, type_)
        check_elements(batch, "add", ids, before + added, [before, added])


def check_products(
    batch: Batch,
    d: Array,
    a: Array,
    b: Array,
    c: Array | None,
    ids: Array,
    is_defined: Array | bool,
) -> None:
    """D = A·Bᵀ + C, with A and B K-major. Leading axes are batches. `ids` has D's lanes."""
    if np.isfinite(d).all():
        return
    c = np.zeros_like(d) if c is None else c
    # The largest size in a row is a NaN, or an infinity, if any element is.
    rows, columns = np.abs(a).max(axis=-1)[..., None], np.abs(b).max(axis=-1)[..., None, :]
    if at := _first_made(batch, d, [rows, columns, c], is_defined):
        *matrix, row, column = at
        left, right = (
            np.broadcast_to(each, (*d.shape[:-2], *each.shape[-2:]))[(*matrix, line)]
            for each, line in ((a, row), (b, column))
        )
        formula = f"dot({left}, {right}) + {c[at]!s}".replace("\n", "")
        cause = f"the tensor cores' {formula} gives {d[at]!s} in {d.dtype.name}"
        _stop(batch, cause, np.broadcast_to(ids, d.shape)[at])
