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
    """How many bits are set: CUDA's `__popc()`.

    Args:
        x: An integer, or a vector or a fragment of them. The result has its type.
    """
    return apply("llvm.intr.ctpop", *_integers("popcount", x))


def leading_zeros(x: V | Integer) -> V:
    """How many zeros stand above the highest set bit: CUDA's `__clz()`.

    Args:
        x: An integer, or a vector or a fragment of them. The result has its type, and for 0 is that
            type's width. A Python int and an index have 64 bits.
    """
    return apply(
        "llvm.intr.ctlz", *_integers("leading_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def trailing_zeros(x: V | Integer) -> V:
    """How many zeros stand below the lowest set bit: CUDA's `__ffs()`, less 1.

    Args:
        x: An integer, or a vector or a fragment of them. The result has its type, and for 0 is that
            type's width.
    """
    return apply(
        "llvm.intr.cttz", *_integers("trailing_zeros", x), is_zero_poison=ir.BoolAttr.get(False)
    )


def reverse_bits(x: V | Integer) -> V:
    """The bits in reverse order: CUDA's `__brev()`.

    Args:
        x: An integer, or a vector or a fragment of them. The result has its type. A Python int and
            an index have 64 bits.
    """
    return apply("llvm.intr.bitreverse", *_integers("reverse_bits", x))


def funnel_shift(high: V | Integer, low: V | Integer, count: V | Integer) -> V:
    """Shifts two joined integers left, and gives the upper half: CUDA's `__funnelshift_l()`.

    CUDA's takes the low half first. With one value as both halves, it is a rotation.

    Args:
        high: The upper half: an integer, or a vector or a fragment of them.
        low: The lower half. The two meet in one type, which is the result's.
        count: By how many bits, modulo that type's width.
    """
    halves = _integers("funnel_shift", high, low)
    if common_dtype([count])[0].is_float:
        raise CompileError("the count of a shift is a float", "Convert it with int(...).")
    return apply("llvm.intr.fshl", *unify([*halves, count], halves[0].dtype))


def multiply_high(a: V | Integer, b: V | Integer) -> V:
    """The upper half of a double-width product: CUDA's `__mulhi()` and `__umulhi()`.

    Args:
        a: An integer, or a vector or a fragment of them.
        b: Another. The two meet in one type, which gives the width and the sign.
    """
    x, y = _integers("multiply_high", a, b)
    name = "arith.mulsi_extended" if x.dtype.is_signed else "arith.mului_extended"
    return wrap(create(name, [raw(x), raw(y)], [raw(x).type] * 2).results[1], x.dtype, x._layout)


def permute_bytes(low: Integer, high: Integer, selector: Integer) -> Scalar:
    """Makes a u32 of four out of eight bytes: PTX's `prmt`, CUDA's `__byte_perm()`.

    Args:
        low: Bytes 0 to 3: a scalar, which is converted to u32.
        high: Bytes 4 to 7.
        selector: Its four low nibbles choose the result's bytes, the lowest first. A nibble of 8 or
            more gives the sign of byte `nibble - 8`, in all eight bits.
    """
    device_target("nv.permute_bytes")
    operands = [raw_integer(x, "an operand", u32) for x in (low, high, selector)]
    return wrap(intrinsic("llvm.nvvm.prmt", operands, register_type(u32)), u32)
