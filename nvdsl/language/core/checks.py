"""Checks of what would raise in Python, and is undefined on a GPU.

In a host program, and under `check_bounds`, a check is an assert. Otherwise it is a call that only
the kernel's checked build keeps: see `specialisation/checked_builds.py`.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from nvdsl.errors import KernelError, Place
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create
from nvdsl.ir.trace import current, user_place
from nvdsl.language.core import bounds, types, values
from nvdsl.language.core.affine import AffineExpr
from nvdsl.language.core.conversion import convert, typed
from nvdsl.language.core.values import expr_of, raw

#: Starts the cause of a failed bounds check, by which a launch tells it from a user's assert.
OUT_OF_BOUNDS = "index out of bounds"
#: Takes whether the check holds, its number, and two integers for its message.
CHECK_FUNCTION = "nvdsl$check"


class Check(NamedTuple):
    condition: AffineExpr
    #: Outermost first.
    regions: tuple[bounds.Region, ...]
    cause: str
    remedy: str
    place: Place
    #: Of the numbers that `cause` shows.
    dtypes: tuple[Any, ...]
    buffer: str | None

    def error(self, *numbers: int) -> KernelError:
        cause = self.cause
        for number, dtype in zip(numbers, self.dtypes, strict=False):
            cause = cause.replace("{}", str(number % 2**64 if dtype is types.u64 else number), 1)
        if cause.startswith(OUT_OF_BOUNDS):
            return KernelError("out-of-bounds", cause, self.remedy, self.place, buffer=self.buffer)
        return KernelError("illegal", cause, self.remedy, self.place)


class Emitted(NamedTuple):
    """A check in the trace."""

    operation: Any
    holds: Any
    arguments: tuple[Any, ...]
    buffer: str | None


def is_check(operation: Any) -> bool:
    is_call = operation.name == "llvm.call"
    return bool(is_call and operation.attributes["callee"].value == CHECK_FUNCTION)


def check(
    condition: Any, cause: str, remedy: str = "", *numbers: Any, buffer: str | None = None
) -> Emitted | None:
    """Makes it an error for `condition` to be false, in any element.

    Each `{}` in `cause` shows one of up to two `numbers`. An assert cannot show them, so they
    belong after a colon, where its message ends.
    """
    if condition is True:
        return None
    trace, holds = current(), functools.reduce(operator.and_, values.elements(typed(condition)))
    if bounds.known().truth(expr_of(holds)):
        return None
    if trace.target is None or trace.target.check_bounds:
        message = cause.partition("{}")[0].rsplit(": ", 1)[0] if numbers else cause
        operation = create("cf.assert", [raw(holds)], msg=ir.StringAttr.get(message))
    else:
        table, path = trace.checks, bounds.regions()
        dtypes = tuple(getattr(number, "dtype", None) for number in numbers)
        shown = [raw(convert(number, types.i64)) for number in (len(table), *numbers, 0, 0)[:3]]
        table.append(Check(expr_of(holds), path, cause, remedy, user_place(), dtypes, buffer))
        # By name, since importing the builders of `llvm` takes longer than a small compile.
        operation = create(
            "llvm.call",
            [raw(holds), *shown],
            callee=ir.FlatSymbolRefAttr.get(CHECK_FUNCTION),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([4, 0]),
            op_bundle_sizes=ir.DenseI32ArrayAttr.get([]),
        )
    return Emitted(operation, holds, (cause, remedy, *numbers), buffer)
