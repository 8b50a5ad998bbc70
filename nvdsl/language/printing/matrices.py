"""Sends the elements of a printed fragment or tensor to the host, which formats them.

`runtime/matrix_records.py` has the records. Nothing here waits for another warp, orders memory or
takes shared memory, so a print can neither deadlock nor hide a race between threads.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import for_range, intrinsic, memref, named_type, only_if
from nvdsl.ir.memrefs import base_address
from nvdsl.ir.trace import WARPGROUP, current
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import minimum, where
from nvdsl.language.core.bits import popcount, trailing_zeros
from nvdsl.language.core.conversion import bitcast, convert, from_index, raw_index, typed
from nvdsl.language.core.divergence import all_get_here
from nvdsl.language.core.indices import grid_dim, lane_idx, launched_block_idx, thread_rank
from nvdsl.language.core.types import DType, i64, u32
from nvdsl.language.core.values import Value, raw, wrap
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Accumulator
from nvdsl.language.printing.calls import printf
from nvdsl.language.printing.number_text import parse_spec
from nvdsl.language.threads.warps import match_any, shuffle
from nvdsl.language.tmem.tensors import TensorMemory
from nvdsl.runtime import matrix_records as records
from nvdsl.runtime.element_types import type_name
from nvdsl.runtime.matrix_text import shown_indices

Matrix = Fragment | Tensor | Accumulator | TensorMemory

#: The elements in one record.
_RUN = 8
#: Tensor memory is read so many columns at a time, to need few registers.
_COLUMNS = 32


class Sent(NamedTuple):
    """What names a matrix in a line of text."""

    number: Any
    #: The rank of the first of the threads that sent it.
    thread: Any
    #: How many threads hold it, if it is a fragment. As a string it stays a compile-time value.
    holders: str = ""


def send(matrix: Matrix, spec: str, is_repr: bool) -> Sent:
    """Sends the elements as they are now."""
    parse_spec(spec, matrix.dtype)
    options = _print_options()
    description: dict[str, Any] = {"dtype": type_name(matrix.dtype.dtype), "options": options}
    description |= {key: value for key, value in (("spec", spec), ("is_repr", is_repr)) if value}
    if isinstance(matrix, Tensor):
        return _send_tensor(matrix, description)
    return _send_from_registers(matrix, description)


@contextlib.contextmanager
def line_of(matrices: Sequence[Sent]) -> Iterator[list[Any]]:
    """Runs in one of the threads that have the same matrices. Gives `records.LINE`'s arguments."""
    if current().target is None:
        yield [0, 0]
        return
    threads = min(int(matrix.holders or 1) for matrix in matrices)
    if threads > 1 and all_get_here(threads):
        is_first = thread_rank % threads == 0
    else:
        peers = _peers([part for matrix in matrices for part in (matrix.number, matrix.thread)])
        is_first = convert(trailing_zeros(peers), i64) == lane_idx
    with only_if(raw(typed(is_first))):
        yield [_block(), thread_rank]


def _print_options() -> dict[str, Any]:
    """The two that decide what is sent, and any that the traced code has itself set."""
    now, before = np.get_printoptions(), current().print_options
    options: dict[str, Any] = {key: value for key, value in now.items() if value != before[key]}
    if options.get("formatter") or options.get("override_repr"):
        raise CompileError(
            "a formatter cannot be set inside a kernel",
            'Put np.printoptions around the launch, or give a format, as in f"{tile:6.2f}".',
        )
    threshold = math.floor(min(now["threshold"], 2**62))
    return options | {"threshold": threshold, "edgeitems": max(int(now["edgeitems"]), 1)}


def _block() -> Any:
    if current().target is None:
        return 0
    x, y, z = launched_block_idx
    return x + grid_dim.x * (y + grid_dim.y * z)


def _next_number() -> Any:
    trace = current()
    with trace.prologue():
        counter = memref.alloca(ir.MemRefType.get([], named_type("i64")), [], [])
        memref.store(raw(typed(trace.printed_matrices << records.VISIT_BITS)), counter, [])
    trace.printed_matrices += 1
    number = wrap(memref.load(counter, []), i64)
    memref.store(raw(number + 1), counter, [])
    return number


def _peers(keys: Sequence[Any]) -> Any:
    """The lanes that are here with the same keys. One that is late makes a group of its own."""
    here = wrap(intrinsic("llvm.nvvm.activemask", [], named_type("i32")), u32)
    alike = [match_any(key, mask=here) for key in keys if isinstance(key, values.Scalar)]
    return functools.reduce(operator.and_, alike, here)


def _describe(sent: Sent, description: dict[str, Any], source: Any, shape: Sequence[Any]) -> None:
    fixed = json.dumps(description, default=np.generic.item).replace("%", "%%")
    printf(
        f"{records.MATRIX} is {fixed} from %lld shape{' %lld' * len(shape)}\n",
        [sent.number, _block(), sent.thread, *(convert(x, i64) for x in (source, *shape))],
    )


def _send_run(sent: Sent, dtype: DType, run: Sequence[tuple[Any, Any]]) -> None:
    """Of (position, element) pairs. The digits are enough to give the same number back."""
    if dtype is types.f4e2m1x2:
        dtype, run = types.u8, [(at, bitcast(element, types.u8)) for at, element in run]
    if dtype.is_float:
        wide, conversion = types.f64, "%.17g" if dtype is types.f64 else "%.9g"
    else:
        wide, conversion = i64, "%llu" if dtype is types.u64 else "%lld"
    pairs = [part for at, element in run for part in (convert(at, i64), convert(element, wide))]
    template = f"{records.MATRIX} has{f' %lld={conversion}' * len(run)}\n"
    printf(template, [sent.number, _block(), sent.thread, *pairs])


def _position(indices: Sequence[Any], shape: Sequence[Any]) -> Any:
    position = 0
    for index, side in zip(indices, shape, strict=True):
        position = position * side + index
    return position


def _send_tensor(tensor: Tensor, description: dict[str, Any]) -> Sent:
    """The lanes of a warp that have the same view share the work, and each warp sends a copy.

    Warps cannot share it: they may get here at different times, and rightly see different elements.
    """
    shape = [convert(side, i64) if isinstance(side, Value) else side for side in tensor.shape]
    number = _next_number()
    if current().target is None:
        sent, source, rank, lanes = Sent(number, 0), 0, 0, 1
    elif tensor._memory.space == "local":
        sent, source, rank, lanes = Sent(number, thread_rank), thread_rank, 0, 1
    else:
        offset = tensor._byte_offset([0] * tensor.ndim)
        source = wrap(base_address(tensor._memory.mlir), i64) + offset
        peers = _peers([source, *shape, *tensor.strides])
        first = convert(trailing_zeros(peers), i64)
        sent = Sent(shuffle(number, first, mask=peers), thread_rank - lane_idx + first)
        below = convert((1 << lane_idx) - 1, u32)
        rank, lanes = (convert(popcount(mask), i64) for mask in (peers & below, peers))
    with only_if(raw(typed(rank == 0))):
        _describe(sent, description, source, shape)
    if 0 in (side for side in shape if isinstance(side, int)):
        return sent

    options = description["options"]
    edge, is_summary = options["edgeitems"], math.prod(shape) > options["threshold"]
    counts = [_choose(is_summary, _least(side, 2 * edge), side) for side in shape]

    def index(axis: int, shown: Any) -> Any:
        return shown + _choose(shown < edge, 0, shape[axis] - counts[axis])

    width = min(counts[-1], _RUN) if isinstance(counts[-1], int) else _RUN
    runs = [*counts[:-1], (counts[-1] + width - 1) // width]
    with for_range(*map(raw_index, (rank, math.prod(runs), lanes))) as counter:
        rest, digits = from_index(counter), list[Any]()
        for count in reversed(runs):
            rest, digits = rest // count, [rest % count, *digits]
        row, run = [index(axis, digit) for axis, digit in enumerate(digits[:-1])], []
        for shown in (digits[-1] * width + step for step in range(width)):
            indices = [*row, index(-1, minimum(shown, counts[-1] - 1))]
            position = where(shown < counts[-1], _position(indices, shape), -1)
            run.append((position, tensor._read(indices)))
        _send_run(sent, tensor.dtype, run)
    return sent


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, Value):
        return where(condition, if_true, if_false)
    return if_true if condition else if_false


def _least(side: Any, most: int) -> Any:
    return _choose(side < most, side, most)


def _send_from_registers(
    matrix: Fragment | Accumulator | TensorMemory, description: dict[str, Any]
) -> Sent:
    """Each element's owner sends it."""
    shown = shown_indices(matrix.shape, description["options"])
    if isinstance(matrix, TensorMemory):
        threads, parts = WARPGROUP, _loaded_parts(matrix, shown)
    else:
        fragment = matrix._so_far() if isinstance(matrix, Accumulator) else matrix
        threads, parts = fragment._layout.threads, iter([(fragment, (0,) * fragment.ndim)])
    if not all_get_here(threads):
        what = matrix._layout if isinstance(matrix, Fragment) else repr(matrix)
        raise CompileError(
            f"printing {what} takes all of its {threads} threads, and only some may get here",
            "Let all of them run the print: it shows the matrix once.",
        )
    sent = Sent(_next_number(), thread_rank - thread_rank % threads, str(threads))
    with only_if(raw(typed(thread_rank % threads == 0))):
        source = matrix._column if isinstance(matrix, TensorMemory) else sent.thread
        _describe(sent, description, source, matrix.shape)
    for fragment, corner in parts:
        _send_registers(sent, fragment, corner, matrix.shape, shown)
    return sent


def _loaded_parts(
    tensor: TensorMemory, shown: list[list[int]]
) -> Iterator[tuple[Fragment, tuple[int, ...]]]:
    """Each fragment that has elements to show, and where it starts."""
    for stage in [(each,) for each in shown[0]] if tensor.ndim == 3 else [()]:
        for column in sorted({each - each % _COLUMNS for each in shown[-1]}):
            part = tensor[(*stage, slice(None), slice(column, column + _COLUMNS))].load()
            yield part[None] if stage else part, (*stage, 0, column)


def _send_registers(
    sent: Sent,
    fragment: Fragment,
    corner: Sequence[int],
    shape: Sequence[int],
    shown: list[list[int]],
) -> None:
    layout, elements = fragment._layout, values.elements(fragment)
    coordinates = np.moveaxis(layout.coordinates + corner, -1, 0)
    is_shown = np.all([np.isin(*pair) for pair in zip(coordinates, shown, strict=True)], axis=0)
    registers = np.flatnonzero(is_shown.any(axis=0)).tolist()
    origin, is_owner = layout.origin(), layout.is_owner()

    def position(register: int) -> Any:
        offsets = (layout.offsets[register] + corner).tolist()
        indices = [a + b for a, b in zip(origin, offsets, strict=True)]
        found = _position(indices, shape)
        for index, side, kept in zip(indices, shape, shown, strict=True):
            if (edge := len(kept) // 2) and len(kept) < side:
                found = _choose((index < edge) | (index >= side - edge), found, -1)
        return found

    for first in range(0, len(registers), _RUN):
        run = [(position(each), elements[each]) for each in registers[first : first + _RUN]]
        has_any = functools.reduce(operator.or_, (at >= 0 for at, _ in run))
        with only_if(raw(typed(is_owner & has_any))):
            _send_run(sent, fragment.dtype, run)
