"""What nvdsl knows about a tensor-core instruction: one row of `table.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nvdsl.arch import Feature
from nvdsl.language.core import types
from nvdsl.language.core.types import DType
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.completion import Completion
from nvdsl.language.mma.scale_layout import InterleavedScales
from nvdsl.layout.registers import RegisterLayout

#: PTX's names for the types that tensor cores multiply, and for those that they sum in.
INPUT_NAMES: dict[DType, str] = {
    types.f16: "f16",
    types.bf16: "bf16",
    types.f32: "tf32",
    types.f64: "f64",
    types.f8e4m3: "e4m3",
    types.f8e5m2: "e5m2",
    types.f6e2m3: "e2m3",
    types.f6e3m2: "e3m2",
    types.f4e2m1: "e2m1",
    types.f4e2m1x2: "e2m1",
    types.i8: "s8",
    types.u8: "u8",
}
SUM_NAMES: dict[DType, str] = {
    types.f16: "f16",
    types.f32: "f32",
    types.f64: "f64",
    types.i32: "s32",
}
SCALE_NAMES: dict[DType, str] = {types.f8e8m0: "ue8m0", types.f8e4m3: "ue4m3"}
#: How many numbers along K share a scale of each type.
SCALE_BLOCKS: dict[DType, int] = {types.f8e8m0: 32, types.f8e4m3: 16}

#: An operand's block scales, as (M or N) by blocks.
Scales = Tensor | Fragment | InterleavedScales


def numbers_in(dtype: DType) -> int:
    return 2 if dtype is types.f4e2m1x2 else 1


class Operand(NamedTuple):
    """Where an instruction can take an operand from."""

    #: One instruction's fragment; None if it cannot be in registers.
    registers: RegisterLayout | None = None
    #: Whether it can be a tile in shared memory, given by a matrix descriptor.
    shared: bool = False
    tensor_memory: bool = False


@dataclass(frozen=True)
class Instruction:
    """D = A·B + D, where A is m by k, and B is k by n."""

    name: str
    feature: Feature
    #: The threads that issue it together, and that hold D. One "thread" leaves D in tensor memory.
    scope: str
    m: int
    n: Sequence[int]
    #: In elements, of which a byte of two fp4 is one.
    k: int
    #: A and B may each have any of these types.
    inputs: tuple[DType, ...]
    sums: tuple[DType, ...]
    a: Operand
    b: Operand
    #: The fragment of D for the smallest n.
    d: RegisterLayout
    completion: Completion
    #: Traces a whole product. A sum that `is_zero` need not be read. One in registers is returned.
    #: The scales of A and B, if it takes any, are further arguments.
    issue: Callable[..., Any]
    #: The type of its block scales.
    scales: DType | None = None
    #: The qualifier `.kind`, of the instructions that take fp6, fp4 or block scales.
    kind: str = ""

    @property
    def scale_block(self) -> int:
        assert self.scales
        return SCALE_BLOCKS[self.scales]

    @property
    def scale_vector(self) -> int:
        """How many scales one instruction takes for each row."""
        return self.k * numbers_in(self.inputs[0]) // self.scale_block

    def takes(self, a: DType, b: DType, scales: DType | None) -> bool:
        return a in self.inputs and b in self.inputs and scales is self.scales
