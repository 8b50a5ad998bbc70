"""Between tensor memory and a warpgroup's registers: tcgen05.ld and tcgen05.st."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import emit, named_type, nvvm
from nvdsl.ir.tensor_cores import elements, from_elements
from nvdsl.ir.trace import WARP, WARPGROUP
from nvdsl.language.core import types
from nvdsl.language.core.conversion import choice, convert
from nvdsl.language.core.indices import warp_idx
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, raw
from nvdsl.language.fragments.barriers import require_all
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout, checked, scope_threads
from nvdsl.language.mma.operands import from_words
from nvdsl.language.tmem.allocation import COLUMN_BITS, LANES, as_pointer

#: The manual's "Data Movement Shape": the lanes, and the bits of each, that a warp moves at once.
Shape = Literal["32x32b", "16x256b", "16x128b"]
_LANE_STEP = 1 << 16
#: An instruction's registers are neighbours, and ptxas finds no room for longer runs.
_MOST_REGISTERS = 64


class Access(NamedTuple):
    """A tensor's rows and elements, moved in one of the shapes."""

    shape: Shape
    rows: int
    columns: int
    dtype: DType

    @property
    def _sides(self) -> tuple[int, int]:
        """The lanes and the 32-bit columns of the shape."""
        lanes, bits = map(int, self.shape[:-1].split("x"))
        return lanes, bits // COLUMN_BITS

    @property
    def _packed(self) -> int:
        return COLUMN_BITS // self.dtype.bits

    @property
    def fits(self) -> bool:
        lanes, width = self._sides
        return self.rows >= 4 * lanes and self.columns % (width * self._packed) == 0

    @property
    def layout(self) -> FragmentLayout:
        return FragmentLayout.tensor_memory(self.rows, self.columns, *self._sides, self._packed)

    def instructions(self, address: Scalar) -> Iterator[tuple[Any, int]]:
        """Each one's address and number of registers, in the order of the layout's registers."""
        scope_threads("warpgroup", "a load or store of tensor memory")
        require_all(WARPGROUP, "a load or store of tensor memory")
        (lanes, width), words = self._sides, self.columns // self._packed
        registers = lanes * width // WARP
        # A warp reaches its own quarter of the lanes alone.
        own = address + convert(warp_idx % 4, types.u32) * (WARP * _LANE_STEP)
        for lane in range(0, self.rows // 4, lanes):
            column = 0
            while column < words:
                most = min((words - column) // width, _MOST_REGISTERS // registers)
                repeats = 1 << most.bit_length() - 1
                yield as_pointer(own + (lane * _LANE_STEP + column)), repeats * registers
                column += repeats * width

    @property
    def attribute(self) -> Any:
        return nvvm.Tcgen05LdStShape[f"SHAPE_{self.shape.upper()}"]


def choose(shape: Shape | None, rows: int, columns: int, dtype: DType) -> Access:
    """By default a thread has a row, or of 64 rows, what it has of a warpgroup's accumulator."""
    if shape is None:
        shape = "32x32b" if rows == LANES else "16x256b" if dtype.bits == 32 else "16x128b"
    access = Access(choice(shape, "layout", get_args(Shape)), rows, columns, dtype)
    if not access.fits:
        lanes, width = access._sides
        raise CompileError(
            f"{rows}x{columns} {dtype} in tensor memory cannot be moved as {shape}",
            f"That takes {4 * lanes} rows or more, and a multiple of {width * access._packed} "
            "columns.",
        )
    checked(access.layout)
    return access


def matching(fragment: Any, rows: int, columns: int, dtype: DType) -> Access:
    """The shape that stores a fragment as it lies, if there is one."""
    layout = getattr(fragment, "_layout", None)
    if isinstance(layout, FragmentLayout) and not layout.is_weak:
        for access in (Access(shape, rows, columns, dtype) for shape in get_args(Shape)):
            if access.fits and (access.layout.lane, access.layout.warp) == (
                layout.lane,
                layout.warp,
            ):
                return access
    return choose(None, rows, columns, dtype)


def load(access: Access, address: Scalar) -> Fragment:
    word, words = named_type("i32"), []
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
    for pointer, count in access.instructions(address):
        kind = ir.VectorType.get([count], word) if count > 1 else word
        loaded = nvvm.tcgen05_ld(kind, access.attribute, pointer)
        words += elements(loaded) if count > 1 else [loaded]
    _finish(nvvm.Tcgen05WaitKind.LOAD)
    return from_words(from_elements(words), access.dtype, access.layout)


def store(access: Access, address: Scalar, fragment: Fragment, wait: bool) -> None:
    vector = raw(fragment)
    kind = ir.VectorType.get([access.layout.length // access._packed], named_type("i32"))
    words = elements(vector if vector.type == kind else emit("llvm.bitcast", [vector], kind))
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
    for pointer, count in access.instructions(address):
        part, words = words[:count], words[count:]
        nvvm.tcgen05_st(access.attribute, pointer, from_elements(part) if count > 1 else part[0])
    if wait:
        _finish(nvvm.Tcgen05WaitKind.STORE)


def _finish(kind: Any) -> None:
    """After this, any barrier hands the columns on (PTX manual, "Canonical synchronization")."""
    nvvm.tcgen05_wait(kind)
    nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)
