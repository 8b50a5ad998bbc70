"""What nvdsl knows about a tensor-core instruction: one row of `table.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nvdsl.arch import Feature
from nvdsl.language.core import types
from nvdsl.language.core.types import DType
from nvdsl.language.mma.completion import Completion
from nvdsl.layout.registers import RegisterLayout

#: PTX's names for the types that tensor cores multiply, and for those that they sum in.
INPUT_NAMES: dict[DType, str] = {
    types.f16: "f16",
    types.bf16: "bf16",
    types.f32: "tf32",
    types.f64: "f64",
    types.f8e4m3: "e4m3",
    types.f8e5m2: "e5m2",
    types.i8: "s8",
    types.u8: "u8",
}
SUM_NAMES: dict[DType, str] = {
    types.f16: "f16",
    types.f32: "f32",
    types.f64: "f64",
    types.i32: "s32",
}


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
    issue: Callable[[Instruction, Any, Any, Any, Any], Any]

    def takes(self, a: DType, b: DType) -> bool:
        return a in self.inputs and b in self.inputs
