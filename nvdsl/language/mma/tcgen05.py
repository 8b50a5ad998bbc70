"""tcgen05.mma: a product that one thread issues, into tensor memory (PTX manual, "tcgen05.mma")."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import logical_not
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, constant, raw
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.completion import Completion
from nvdsl.language.mma.descriptors import Field, SharedOperand
from nvdsl.language.mma.instruction import Instruction
from nvdsl.language.tmem.allocation import COLUMN_BITS, allocation
from nvdsl.language.tmem.issuer import one_thread

if TYPE_CHECKING:
    from nvdsl.language.tmem.tensors import TensorMemory

# The manual's "Instruction descriptor".
D_TYPE, A_TYPE, B_TYPE = Field(4, 2), Field(7, 3), Field(10, 3)
TRANSPOSE_A, TRANSPOSE_B = Field(15, 1), Field(16, 1)
N, M = Field(17, 6, 3), Field(24, 5, 4)
_SUM_CODES: dict[DType, int] = {types.f32: 1, types.i32: 2}
#: Each input type's kind, and its code within that.
_INPUTS: dict[DType, tuple[str, int]] = {
    types.f16: ("F16", 0),
    types.bf16: ("F16", 1),
    types.f32: ("TF32", 2),
    types.f8e4m3: ("F8F6F4", 0),
    types.f8e5m2: ("F8F6F4", 1),
    types.u8: ("I8", 0),
    types.i8: ("I8", 1),
}


class Commits(Completion):
    """tcgen05's: a commit arrives at an mbarrier once the products are done.

    The hardware does the waiting, so a slot is released at once, and `Slot.release` commits.
    """


COMMITS = Commits()


class Operands:
    """A and B of one product into `d`. All three are one block's share of a pair's."""

    def __init__(
        self, row: Instruction, d: TensorMemory, a: Tensor | TensorMemory, b: Tensor
    ) -> None:
        for side, operand in ("left", a), ("right", b):
            if isinstance(operand, Fragment):
                raise CompileError(
                    f"tcgen05.mma reads no registers, and the {side} operand is {operand._layout}",
                    "Store it in a swizzled tile of shared memory or, if it is the left one, in "
                    "tensor memory.",
                )
        blocks = 1 + allocation().is_pair
        self.m, self.n = d.shape[0] * blocks, d.shape[1]
        if (a.shape[0], b.shape[1] * blocks) != d.shape:
            raise CompileError(
                f"a product of {a.shape[0]}x{b.shape[1]} is added to {d!r}",
                "In a pair, each block has its own rows of A and of the sum, and half of B's "
                "columns."
                if blocks > 1
                else "Slice the tiles, or the accumulator's columns.",
            )
        self._row, self._k = row, a.shape[1]
        self._a = SharedOperand(a, "left", row.k, "tcgen05") if isinstance(a, Tensor) else a
        self._b = SharedOperand(b.T, "right", row.k, "tcgen05")
        self.a_k_major = not isinstance(self._a, SharedOperand) or self._a.k_major
        self.b_k_major = self._b.k_major
        self.tiles = [operand for operand in (a, b) if isinstance(operand, Tensor)]
        # Tables 39 and 52.
        is_wide = (b.dtype.bits == 8 and not self.b_k_major) or (blocks > 1 and b.dtype.is_integer)
        allowed = [n for n in row.n if n % ((16 if is_wide else 8) * blocks) == 0]
        if self.n not in allowed:
            nearest = min(allowed, key=lambda each: abs(each - self.n))
            raise CompileError(
                f"tcgen05.mma has no shape with {self.n} columns for these operands",
                f"Use {nearest}, or add to slices of the accumulator, as in acc[:, :256] += a @ b.",
            )

    def steps(self) -> Iterator[tuple[Any, Any]]:
        """A and B of each instruction along K, as nvvm's ops take them."""
        for k in range(0, self._k, self._row.k):
            if isinstance(self._a, SharedOperand):
                a = raw(self._a.descriptor(0, k))
            else:
                a = self._a._pointer(k * self._a.dtype.bits // COLUMN_BITS)
            yield a, raw(self._b.descriptor(0, k))


def accumulates(overwrite: bool | Scalar, step: int) -> Any:
    """The operand `enable-input-d` of a product's instruction."""
    return raw(convert(True if step else logical_not(overwrite), types.bool_))


def issue(
    row: Instruction, d: TensorMemory, a: Tensor | TensorMemory, b: Tensor, overwrite: bool | Scalar
) -> None:
    operands = Operands(row, d, a, b)
    (kind, a_code), (_, b_code) = _INPUTS[a.dtype], _INPUTS[b.dtype]
    fields = {
        D_TYPE: _SUM_CODES[d.dtype],
        A_TYPE: a_code,
        B_TYPE: b_code,
        TRANSPOSE_A: int(not operands.a_k_major),
        TRANSPOSE_B: int(not operands.b_k_major),
        N: operands.n,
        M: operands.m,
    }
    descriptor = raw(constant(sum(f.encode(value) for f, value in fields.items()), types.u32))
    start = nvvm.Tcgen05MMAKind[kind], allocation().group, d._pointer()
    steps = list(operands.steps())
    with one_thread("a product into tensor memory", *operands.tiles):
        for step, (left, right) in enumerate(steps):
            nvvm.tcgen05_mma(*start, left, right, descriptor, accumulates(overwrite, step))
