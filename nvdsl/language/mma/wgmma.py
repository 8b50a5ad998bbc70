"""wgmma: a warpgroup's asynchronous matrix product, from shared memory or registers.

nvgpu's warpgroup ops fix the tile's layout and wait after every product, so descriptors are
computed here, and the fence, commit and wait are placed here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, nvvm, pack_struct, poison, unpack_struct
from nvdsl.ir.trace import Scope, current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import convert, static_integer
from nvdsl.language.core.values import multiple_of, raw
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.allocation import SWIZZLE_ROWS
from nvdsl.language.memory.tensors import Tensor, is_same
from nvdsl.language.mma import operands
from nvdsl.language.mma.operands import INPUT_TYPES, STEP_BYTES, SUM_NAMES, numbered
from nvdsl.language.target import device_target

ROWS = 64
MAX_COLUMNS = 256
MAX_PENDING = 7

_DESCRIPTOR_MODES = {128: 1, 64: 2, 32: 3, 16: 0}
_ADDRESS_MASK = 0x3FFFF


@dataclass
class History:
    """What the trace has seen of wgmma, from which a pipeline knows when a slot is free."""

    #: Each commit (True) and each full wait (False), with the scope that it stands in.
    events: list[tuple[Scope, bool]] = field(default_factory=list)
    after_full_wait: list[Callable[[], None]] = field(default_factory=list)


def history() -> History:
    trace = current()
    trace.wgmma_history = trace.wgmma_history or History()
    return trace.wgmma_history


class _SharedOperand:
    """A tile as (M or N) by K, and the descriptors of its parts."""

    def __init__(self, tile: Tensor, side: str) -> None:
        swizzle, size = tile._swizzle, tile.dtype.itemsize
        if tile._memory.space != "shared" or swizzle is None or swizzle.axis is None:
            raise CompileError(
                f"wgmma reads a swizzled tile in shared memory, and the {side} side is {tile!r}"
                + (" with no swizzle" if tile._memory.space == "shared" else ""),
                "Make it with nv.shared(shape, dtype, swizzle=128), or from a tensor map's .tile.",
            )
        self.transposed = swizzle.axis == 0
        if self.transposed and size != 2:
            raise CompileError(
                f"wgmma reads {tile.dtype} only with the inner side contiguous, "
                f"and the {side} side is stored the other way",
                "Store it transposed, and multiply by its .T.",
            )
        width, extent = swizzle.span // size, tile.shape[swizzle.axis]
        if self.transposed:
            within = isinstance(swizzle.start, int) and swizzle.start % width + extent <= width
            unit = 16 // size if within else width
        else:
            unit = min(width, STEP_BYTES // size)
        if (
            not is_same(tile.strides[1 - swizzle.axis], width)
            or multiple_of(swizzle.start) % unit
            or multiple_of(tile._offset) % (SWIZZLE_ROWS * swizzle.span)
        ):
            raise CompileError(
                f"wgmma needs the {side} side to start on a multiple of {SWIZZLE_ROWS} stored rows "
                f"and of {unit} stored columns, and to skip no rows",
                "Slice it so; nv.assume_multiple states what the compiler cannot see.",
            )
        # The strides from one panel to the next, and from one group of eight rows to the next.
        leading, stride = swizzle.panel_bytes, SWIZZLE_ROWS * swizzle.span
        if self.transposed and swizzle.span == 16:
            leading, stride = stride, leading
        elif not self.transposed and swizzle.span > 16:
            leading = 16
        self._high = _DESCRIPTOR_MODES[swizzle.span] << 30 | stride >> 4
        self._tile, self._leading = tile, leading >> 4 << 16
        self._first = tile._logical_offset([0, 0])
        # The buffer's own part is apart, so that a loop over stages has only an addition left.
        base = (tile._memory.shared_address(0) & _ADDRESS_MASK) >> 4 | self._leading
        self._low = base + convert(convert(self._first, types.i32) >> 4, types.u32)

    def descriptor(self, row: int, k: int) -> Any:
        # The address field cannot overflow, so a step is one 32-bit addition.
        step = self._tile._logical_offset([row, k]) - self._first
        expr = values.expr_of(step)
        low = self._low + (convert(step >> 4, types.u32) if expr.terms else expr.constant >> 4)
        return raw(convert(low, types.u64) | self._high << 32)


def _pin(registers: list[Any], letter: str) -> list[Any]:
    """Ties registers to this point, so that no code that touches them moves across it."""
    count = len(registers)
    constraints = ",".join([f"={letter}"] * count + list(map(str, range(count))))
    return assembly("", constraints, registers, [register.type for register in registers])


def pinned(total: Fragment) -> Fragment:
    registers = _pin(operands.sum_registers(total), operands.sum_letter(total.dtype))
    return operands.from_sum_registers(registers, total)


def multiply_add(total: Fragment, a: Tensor | Fragment, b: Tensor, overwrite: bool) -> Fragment:
    """Issues and commits `total += a @ b`. With `overwrite`, the sum so far is taken as zero."""
    device_target("wgmma", "wgmma")
    step = operands.step_length(total.dtype, a, b, refused=(types.f64,))
    rows, columns = total.shape
    if columns > MAX_COLUMNS or (total.dtype is types.i32 and columns > 24 and columns % 16):
        raise CompileError(
            f"wgmma has no shape with {columns} columns of {total.dtype}",
            f"Use at most {MAX_COLUMNS}, and for integers 8, 16, 24 or a multiple of 16.",
        )
    right = _SharedOperand(b.T, "right")
    corners = [(band, k) for k in range(0, a.shape[1], step) for band in range(0, rows, ROWS)]
    if isinstance(a, Fragment):
        scalars, transposed = values.elements(a), False
        words = _pin([w for corner in corners for w in operands.words_of(a, scalars, *corner)], "r")
        lefts = [words[4 * i : 4 * i + 4] for i in range(len(corners))]
    else:
        left = _SharedOperand(a, "left")
        lefts, transposed = [[left.descriptor(*corner)] for corner in corners], left.transposed
    rights = {k: right.descriptor(0, k) for _, k in corners[:: rows // ROWS]}
    registers = operands.sum_registers(total)
    if overwrite:
        registers = [poison(registers[0].type)] * len(registers)
    else:
        registers = _pin(registers, operands.sum_letter(total.dtype))
    each = len(registers) * ROWS // rows
    chain = _Chain if isinstance(a, Tensor) and total.dtype is not types.f16 else _AssemblyChain
    kinds = SUM_NAMES[total.dtype], INPUT_TYPES[a.dtype][0], INPUT_TYPES[b.dtype][0]
    shape, flips = (ROWS, columns, step), (transposed, right.transposed)
    bands = [
        chain(registers[at : at + each], shape, kinds, flips)
        for at in range(0, len(registers), each)
    ]
    nvvm.wgmma_fence_aligned()
    for (band, k), operand in zip(corners, lefts, strict=True):
        bands[band // ROWS].issue(operand, rights[k], keeps_sum=k > 0 or not overwrite)
    nvvm.wgmma_commit_group_sync_aligned()
    history().events.append((current().scope, True))
    return operands.from_sum_registers([r for band in bands for r in band.registers()], total)


class _Chain:
    """The instructions that add to one band of 64 rows."""

    def __init__(
        self,
        registers: list[Any],
        shape: tuple[int, int, int],
        kinds: tuple[str, str, str],
        flips: tuple[bool, bool],
    ) -> None:
        self._shape, self._kinds, self._flips = shape, kinds, flips
        self._types = [register.type for register in registers]
        self._sum = self._start(registers)

    def _start(self, registers: list[Any]) -> Any:
        return pack_struct(registers)

    def issue(self, left: list[Any], right: Any, keeps_sum: bool) -> None:
        total, a, b = (nvvm.WGMMATypes[kind] for kind in self._kinds)
        unscaled = nvvm.WGMMAScaleIn.one
        self._sum = nvvm.wgmma_mma_async(
            self._sum.type,
            self._sum,
            left[0],
            right,
            ir.Attribute.parse("#nvvm.shape<m = {}, n = {}, k = {}>".format(*self._shape)),
            a,
            b,
            total,
            nvvm.WGMMAScaleOut.one if keeps_sum else nvvm.WGMMAScaleOut.zero,
            unscaled,
            unscaled,
            nvvm.MMALayout.col if self._flips[0] else nvvm.MMALayout.row,
            nvvm.MMALayout.row if self._flips[1] else nvvm.MMALayout.col,
        )

    def registers(self) -> list[Any]:
        return unpack_struct(self._sum, self._types)


class _AssemblyChain(_Chain):
    """The same as inline PTX, since nvvm's op takes neither A in registers nor packed f16 sums."""

    def _start(self, registers: list[Any]) -> Any:
        return registers

    def issue(self, left: list[Any], right: Any, keeps_sum: bool) -> None:
        count, (total, a, _) = len(self._sum), self._kinds
        in_registers = len(left) > 1
        immediates = [int(keeps_sum)] + ([] if total == "s32" else [1, 1])
        immediates += map(int, self._flips[in_registers:]) if a in ("f16", "bf16") else []
        text = "wgmma.mma_async.sync.aligned.m{}n{}k{}.{}.{}.{} ".format(*self._shape, *self._kinds)
        sources = numbered(2 * count, 4) if in_registers else f"${2 * count}"
        text += ", ".join(
            [numbered(0, count), sources, f"${2 * count + len(left)}", *map(str, immediates)]
        )
        constraints = ["=f" if total == "f32" else "=r"] * count + list(map(str, range(count)))
        constraints += ["r"] * 4 if in_registers else ["l"]
        inputs = [*self._sum, *left, right]
        self._sum = assembly(text + ";", ",".join([*constraints, "l"]), inputs, self._types)

    def registers(self) -> list[Any]:
        return list(self._sum)


def wait_products(pending: int = 0) -> None:
    """Waits for all but the newest `pending` of this warpgroup's `acc += a @ b`.

    Each warp waits for its own part, so the tiles that those read may be refilled once every warp
    has passed a barrier or released the slot. To read a sum, use `acc.wait()`.
    """
    device_target("wgmma", "wgmma")
    nvvm.wgmma_wait_group_sync_aligned(static_integer(pending, "pending", 0, MAX_PENDING))
    if pending == 0:
        history().events.append((current().scope, False))
        for release in history().after_full_wait:
            release()
