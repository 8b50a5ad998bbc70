"""Operations on the bits of integers."""

from __future__ import annotations

from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, intrinsic
from nvdsl.language.core.arithmetic import apply
from nvdsl.language.core.conversion import common_dtype, raw_integer, unify
from nvdsl.language.core.types import register_type, u32
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.target import device_target


def _integers(name: str, *operands: Any) -> list[Any]:
    dtype, _ = common_dtype(operands)
    if not dtype.is_integer:
        raise CompileError(
            f"nv.{name} takes integers, and got {dtype}", "Read a float's bits with nv.bitcast."
        )
    return unify(operands, dtype)


def popcount(x: Any) -> Any:
    """How many bits are set."""
    return apply("llvm.intr.ctpop", *_integers("popcount", x))


def leading_zeros(x: Any) -> Any:
    """How many zeros stand above the highest set bit; the type's width for 0."""
    return apply(
        "llvm.intr.ctlz", *_integers("leading_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def trailing_zeros(x: Any) -> Any:
    """How many zeros stand below the lowest set bit; the type's width for 0."""
    return apply(
        "llvm.intr.cttz", *_integers("trailing_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def reverse_bits(x: Any) -> Any:
    return apply("llvm.intr.bitreverse", *_integers("reverse_bits", x))


def funnel_shift(high: Any, low: Any, count: Any) -> Any:
    """The upper half of `high:low` shifted left. With `high` as `low`, a rotation."""
    high, low = _integers("funnel_shift", high, low)
    return apply("llvm.intr.fshl", *unify([high, low, count], high.dtype))


def multiply_high(a: Any, b: Any) -> Any:
    """The upper half of the double-width product."""
    a, b = _integers("multiply_high", a, b)
    name = "arith.mulsi_extended" if a.dtype.is_signed else "arith.mului_extended"
    return wrap(create(name, [raw(a), raw(b)], [raw(a).type] * 2).results[1], a.dtype, a._layout)


def permute_bytes(low: Any, high: Any, selector: Any) -> Any:
    """A u32 of four of the eight bytes of `high:low`, one for each nibble of `selector`."""
    device_target("nv.permute_bytes")
    operands = [raw_integer(x, "an operand", u32) for x in (low, high, selector)]
    return wrap(intrinsic("llvm.nvvm.prmt", operands, register_type(u32)), u32)
