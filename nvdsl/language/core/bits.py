"""Operations on the bits of integers."""

from __future__ import annotations

from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, intrinsic
from nvdsl.language.core.arithmetic import apply
from nvdsl.language.core.conversion import common_dtype, raw_integer, unify
from nvdsl.language.core.signatures import Integer, V
from nvdsl.language.core.types import register_type, u32
from nvdsl.language.core.values import Scalar, raw, wrap
from nvdsl.language.target import device_target


def _integers(name: str, *operands: Any) -> list[Any]:
    dtype, _ = common_dtype(operands)
    if not dtype.is_integer:
        raise CompileError(
            f"nv.{name} takes integers, and got {dtype}", "Read a float's bits with nv.bitcast."
        )
    return unify(operands, dtype)


def popcount(x: V | Integer) -> V:
    """How many bits are set."""
    return apply("llvm.intr.ctpop", *_integers("popcount", x))


def leading_zeros(x: V | Integer) -> V:
    """How many zeros stand above the highest set bit; the type's width for 0."""
    return apply(
        "llvm.intr.ctlz", *_integers("leading_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def trailing_zeros(x: V | Integer) -> V:
    """How many zeros stand below the lowest set bit; the type's width for 0."""
    return apply(
        "llvm.intr.cttz", *_integers("trailing_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def reverse_bits(x: V | Integer) -> V:
    return apply("llvm.intr.bitreverse", *_integers("reverse_bits", x))


def funnel_shift(high: V | Integer, low: V | Integer, count: V | Integer) -> V:
    """The upper half of `high:low` shifted left. With `high` as `low`, a rotation."""
    halves = _integers("funnel_shift", high, low)
    return apply("llvm.intr.fshl", *unify([*halves, count], halves[0].dtype))


def multiply_high(a: V | Integer, b: V | Integer) -> V:
    """The upper half of the double-width product."""
    x, y = _integers("multiply_high", a, b)
    name = "arith.mulsi_extended" if x.dtype.is_signed else "arith.mului_extended"
    return wrap(create(name, [raw(x), raw(y)], [raw(x).type] * 2).results[1], x.dtype, x._layout)


def permute_bytes(low: Integer, high: Integer, selector: Integer) -> Scalar:
    """A u32 of four of the eight bytes of `high:low`, one for each nibble of `selector`."""
    device_target("nv.permute_bytes")
    operands = [raw_integer(x, "an operand", u32) for x in (low, high, selector)]
    return wrap(intrinsic("llvm.nvvm.prmt", operands, register_type(u32)), u32)
