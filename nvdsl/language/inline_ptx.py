"""PTX written by hand: the way out for what the language does not say."""

from __future__ import annotations

import re
from typing import Any, overload

from numpy.typing import DTypeLike

from nvdsl.errors import CompileError
from nvdsl.ir.builder import REGISTER_LETTERS, assembly
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import sized
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, raw, wrap
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target

_LETTERS: dict[DType, str] = {types.bool_: "b", types.f32: "f", types.f64: "d"}


def _letter(dtype: DType) -> str:
    if dtype.bits == 8:
        raise CompileError(f"PTX has no registers of {dtype}", "Convert to a 16-bit type.")
    return _LETTERS.get(dtype) or REGISTER_LETTERS[dtype.bits]


def _input(operand: Any) -> tuple[str, Any]:
    if isinstance(operand, Tensor):
        memory, offset = operand._memory, operand._byte_offset([0] * operand.ndim)
        memory.storage.mark("written")
        if memory.space in ("shared", "remote"):
            return "r", raw(memory.shared_address(offset))
        return "l", memory.pointer(offset) if memory.space == "local" else memory.global_pointer(
            offset
        )
    if isinstance(operand, int) and types.fits(operand, types.i64):
        return "n", raw(values.constant(operand, types.i64))
    value = sized(operand)
    if value._layout:
        raise CompileError(
            f"an operand is {values.describe(value)}",
            "Pass its elements as *v, or pack it with nv.bitcast."
            if isinstance(value, values.Vector)
            else "Apply the PTX to each element, with f.map(lambda v: nv.ptx(...)).",
        )
    return _letter(value.dtype), raw(value)


@overload
def ptx(text: str, *operands: Any, pure: bool = False) -> None: ...
@overload
def ptx(
    text: str, *operands: Any, returns: tuple[DTypeLike, ...] | list[DTypeLike], pure: bool = False
) -> tuple[Scalar, ...]: ...
@overload
def ptx(text: str, *operands: Any, returns: DTypeLike, pure: bool = False) -> Scalar: ...
def ptx(text: str, *operands: Any, returns: Any = (), pure: bool = False) -> Any:
    """Inline PTX, as in CUDA's `asm volatile(...)`.

    Args:
        text: ASCII that is known at compile time. `$0`, `$1`, ... are the results, and then the
            operands.
        *operands: A scalar is a register of its type, and a Python float one of f32. A Python int
            is an immediate. A tensor is its address: 32 bits in shared memory, and otherwise 64.
        returns: The type of the result, or a tuple of types.
        pure: If true, the compiler may move, merge and remove the code. Otherwise it stays in order
            with memory accesses.

    Returns:
        A scalar, a tuple of them, or None, as `returns` says.

    Limits:
        No operand or result has 8 bits, or is a vector or a fragment. The simulator stops at an
        instruction that it does not model, as `unsupported`.

    GPUs:
        Those that have the instructions.

    Example::

        x[0] = nv.ptx("bfe.u32 $0, $1, 8, 8;", x[0], returns=nv.u32, pure=True)
    """
    device_target("nv.ptx")
    several = isinstance(returns, tuple | list)
    dtypes = [types.as_dtype(dtype) for dtype in (returns if several else [returns])]
    inputs = [_input(operand) for operand in operands]
    count = len(dtypes) + len(inputs)
    if not isinstance(text, str) or not text.isascii() or "\0" in text:
        raise CompileError(
            "the PTX must be a string of ASCII characters", "Correct the first argument."
        )
    for number in re.findall(r"\$(\d+)", text):
        if int(number) >= count:
            raise CompileError(
                f"the PTX names ${number}, but has only {count} results and operands",
                "Results are numbered first, from $0.",
            )
    # The early-clobber mark lets the text write a result before it has read every operand.
    constraints = [f"=&{_letter(dtype)}" for dtype in dtypes] + [letter for letter, _ in inputs]
    escaped = re.sub(r"\$(?!\d)", "$$", text)
    registers = list(map(types.register_type, dtypes))
    outputs = assembly(escaped, ",".join(constraints), [m for _, m in inputs], registers, pure=pure)
    results = tuple(map(wrap, outputs, dtypes))
    return (results or None) if several else results[0]
