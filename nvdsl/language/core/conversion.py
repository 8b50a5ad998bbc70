"""Conversions between types: those that the user writes, and those that operations imply."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, assembly, emit, intrinsic, named_type
from nvdsl.ir.rewriting import defining_op
from nvdsl.ir.trace import current
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.narrow_floats import narrowed, widened
from nvdsl.language.core.types import DType, bool_, f32, f64, i64
from nvdsl.language.core.values import (
    Value,
    VectorLayout,
    constant,
    is_literal,
    mlir_type,
    raw,
    wrap,
)


def typed(value: Any) -> Any:
    """Any number as a run-time value."""
    if isinstance(value, Value):
        return value
    require_number(value)
    if isinstance(value, np.generic):
        dtype = types.as_dtype(value.dtype)
        if dtype in types.BYTE_FLOATS:
            return wrap(raw(constant(int(value.view(np.uint8)), types.u8)), dtype)
        return constant(value.item(), dtype)
    if isinstance(value, float):
        return python_float(value)
    return constant(value, types.literal_dtype(value))


def python_float(value: Any) -> Any:
    wide = convert(value, f64)
    return wrap(raw(wide), f64, wide._layout, weak=True)


def sized(value: Any, dtype: DType = f32) -> Any:
    """A run-time value of a definite width. A Python float has none, and takes `dtype`."""
    return convert(value, dtype) if values.is_python_float(value) else typed(value)


def require_number(value: Any) -> None:
    if not values.is_number(value):
        hint = getattr(value, "_not_a_number", "Pass a number.")
        raise CompileError(f"this needs a number, and got {values.describe(value)}", hint)


def convert(value: Any, dtype: DType) -> Any:
    """Converts as NumPy's `astype` does, except that a float too large for an integer saturates."""
    if is_literal(value):
        if dtype.is_integer and not math.isfinite(value):
            raise CompileError(f"{value} has no value as {dtype}", "Use a finite number.")
        return constant(value, dtype)
    if not isinstance(value, Value):
        value = typed(value)
    source, layout = value.dtype, value._layout
    if source is dtype:
        return wrap(raw(value), dtype, layout) if value._weak else value
    if value._single is not None and dtype.is_float:
        return convert(value._single, dtype)
    if source in types.BYTE_FLOATS:
        return convert(widened(value), dtype)
    if dtype in types.BYTE_FLOATS:
        return narrowed(convert(value, f32), dtype, saturate=False)
    result = mlir_type(dtype, layout)
    if dtype is bool_:
        operands = [raw(value), raw(values.broadcast(constant(0, source), layout))]
        if source.is_float:
            mlir = arith.cmpf(arith.CmpFPredicate.UNE, *operands)
        else:
            mlir = arith.cmpi(arith.CmpIPredicate.ne, *operands)
    elif source.is_float and dtype.is_float:
        if source.bits == dtype.bits:
            return convert(convert(value, f32), dtype)
        if source is types.bf16 and isinstance(layout, VectorLayout) and layout.length % 2 == 0:
            return convert(_from_bf16_pairs(value), dtype)
        mlir = emit(
            "arith.extf" if dtype.bits > source.bits else "arith.truncf", [raw(value)], result
        )
    elif source.is_float:
        # LLVM's plain conversion is undefined out of range; this one has the same answer anywhere.
        wide = convert(value, f32) if source.bits < 32 else value
        name = "llvm.fptosi.sat" if dtype.is_signed else "llvm.fptoui.sat"
        mlir = intrinsic(name, [raw(wide)], result)
    elif dtype.is_float:
        mlir = emit("arith.sitofp" if source.is_signed else "arith.uitofp", [raw(value)], result)
    else:
        return _resize_integer(value, dtype)
    return wrap(mlir, dtype, layout)


def _resize_integer(value: Value, dtype: DType) -> Any:
    source, mlir = value.dtype, raw(value)
    if dtype.bits != source.bits:
        widen = "arith.extsi" if source.is_signed else "arith.extui"
        name = widen if dtype.bits > source.bits else "arith.trunci"
        mlir = emit(name, [mlir], mlir_type(dtype, value._layout))
    if value._layout:
        return wrap(mlir, dtype, value._layout)
    expr = values.expr_of(value)
    # The source may have wrapped, so its terms say nothing about the result but its multiple.
    converted = affine.applied(_unchanged, (source, dtype), expr.multiple, expr)
    return wrap(mlir, dtype, expr=converted)


def _unchanged(value: Any) -> Any:
    return value


def _from_bf16_pairs(value: Value) -> Any:
    """One instruction for each element, where LLVM's conversion first takes the pair apart."""
    words = values.elements(bitcast(value, types.u32))
    halves = [bitcast(half, f32) for word in words for half in (word << 16, word & 0xFFFF0000)]
    return values.from_elements(halves, value._layout)


def bitcast(value: Any, dtype: DTypeLike) -> Any:
    """The same bits as another type, as CUDA's `__float_as_uint()` gives.

    Args:
        value: A scalar, a vector or a fragment. A Python float counts as f32, unless `dtype` has 64
            bits.
        dtype: The new type. If its size differs, so does the length, with the first element in the
            low bits: a vector of two f16 makes one u32, and back.

    Limits:
        The bits make a whole number of `dtype`. A fragment keeps its type's size, and a bool stays
        a bool. To change a fragment's, use `Fragment.registers`.
    """
    target = types.as_dtype(dtype)
    value = sized(value, f64 if target.bits == 64 else f32)
    layout = value._layout
    bits = value.dtype.bits * (layout.length if layout else 1)
    if target.bits != value.dtype.bits:
        is_fragment = layout is not None and not isinstance(layout, VectorLayout)
        if bits % target.bits or is_fragment or bool_ in (target, value.dtype):
            raise CompileError(
                f"{values.describe(value)} has {bits} bits, which cannot be read as {target}",
                "Use a type of the same size.",
            )
        layout = VectorLayout(bits // target.bits) if bits > target.bits else None
    mlir, result = raw(value), mlir_type(target, layout)
    # `vector.bitcast` neither takes nor gives a scalar.
    name = "arith.bitcast" if layout == value._layout else "llvm.bitcast"
    return wrap(mlir if mlir.type == result else emit(name, [mlir], result), target, layout)


def unhoisted(word: Value) -> Any:
    """The same 32 bits, but LLVM cannot move what is computed from them out of a loop."""
    # No dialect has an optimisation barrier, and empty inline PTX is one.
    return wrap(assembly("", "=r,0", [raw(word)], [raw(word).type])[0], word.dtype)


def for_store(value: Any, dtype: DType) -> Any:
    """Converts a value that is stored. Losing a float's fraction must be written out."""
    if _is_float(value) and not dtype.is_float:
        raise CompileError(
            f"this stores a float in an array of {dtype}",
            f"Write the conversion out: nv.{dtype}(value) drops the fraction.",
        )
    return convert(value, dtype)


def for_fill(value: Any, dtype: DType) -> Any:
    """Converts what a load gives for the elements that it leaves out."""
    if _is_float(value) and not dtype.is_float:
        raise CompileError(
            f"the fill is a float, and the array is of {dtype}",
            "Give an integer. In place of an infinity, np.iinfo(dtype) has .min and .max.",
        )
    return convert(value, dtype)


def _is_float(value: Any) -> bool:
    require_number(value)
    return isinstance(value, float) or (not is_literal(value) and typed(value).dtype.is_float)


def for_sum(value: Any) -> Any:
    """A term in the type of every sum: 64 bits for integers, and at least 32 for floats."""
    if not isinstance(value, Value) or value.dtype.bits >= (32 if value.dtype.is_float else 64):
        return value
    return convert(value, f32 if value.dtype.is_float else i64)


def common_dtype(operands: Sequence[Any]) -> tuple[DType, bool]:
    """The type in which operands meet, and whether it is still a Python float's."""
    dtype: DType = bool_
    has_float = has_integer = False
    for operand in operands:
        require_number(operand)
        if values.is_python_float(operand):
            has_float = True
        elif is_literal(operand):
            has_integer |= not isinstance(operand, bool)
        else:
            dtype = types.promote(dtype, types.as_dtype(operand.dtype))
    if dtype in types.MICROSCALING and (has_float or has_integer):
        return f32, False
    if has_float and not dtype.is_float:
        return f64, True
    return i64 if has_integer and dtype is bool_ else dtype, False


def joined_dtype(*sides: tuple[DType, bool]) -> tuple[DType, bool]:
    """The type of a variable that holds any of these, each a type and whether it is Python's.

    A Python float counts as at least f32, so that `s = 0.0; s += x[i]` sums bf16 in f32.
    """
    known = [dtype for dtype, weak in sides if not weak]
    if len(known) < len(sides) and not any(dtype.is_float for dtype in known):
        return f64, True
    return functools.reduce(types.promote, [f32 if weak else d for d, weak in sides]), False


def unify(operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The operands as values of one type and one layout."""
    layout = values.common_layout(operands)
    return [values.broadcast(convert(operand, dtype), layout) for operand in operands]


def truth(value: Any) -> Any:
    """A Python bool where that is known now, else a run-time bool."""
    if not isinstance(value, Value):
        return bool(value)
    if value._layout:
        raise CompileError(
            f"the truth of {values.describe(value)} is ambiguous",
            "Use any(...) or all(...), or choose element by element with nv.where."
            if isinstance(value, values.Vector)
            else "Choose element by element with nv.where, or branch on each with .map(function).",
        )
    return convert(value, bool_)


def integer(value: Any, what: str, dtype: DType = i64) -> Any:
    """An index or a count: a Python int where it is known now, else a run-time `dtype`."""
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, values.Scalar) and not value.dtype.is_float:
        return convert(value, dtype)
    raise CompileError(
        f"{what} must be an integer, and is {values.describe(value)}",
        "Use // to divide integers, or convert with int(...)."
        if isinstance(value, float | np.floating | values.Scalar)
        else "Pass one integer.",
    )


def raw_integer(value: Any, what: str, dtype: DType = types.i32) -> Any:
    return raw(convert(integer(value, what, dtype), dtype))


def raw_index(value: Any) -> Any:
    """An integer as MLIR's `index` type."""
    index = named_type("index")
    if isinstance(value, Value):
        mlir = raw(convert(value, i64))
        source = defining_op(mlir)
        is_cast = source is not None and source.name == "arith.index_cast"
        return source.operands[0] if is_cast else emit("arith.index_cast", [mlir], index)
    make = functools.partial(
        emit, "arith.constant", [], index, value=ir.IntegerAttr.get(index, value)
    )
    return current().hoisted(current().index_constants, value, make)


def from_index(mlir: Any, expr: affine.AffineExpr | None = None) -> Any:
    return wrap(emit("arith.index_cast", [mlir], mlir_type(i64, None)), i64, expr=expr)


def static_integer(value: Any, what: str, least: int = 0, most: int | None = None) -> int:
    if isinstance(value, Value):
        raise CompileError(
            f"{what} must be known at compile time, and is a run-time value",
            "Use a literal, or a parameter marked nv.Const[int].",
        )
    number: int = integer(value, what)
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise CompileError(f"{what} is {number}", f"It must be {allowed}.")
    return number


def choice(value: Any, what: str, table: Any) -> Any:
    """Looks up an option that the user names."""
    if isinstance(value, Value | list | dict) or value not in table:
        raise CompileError(f"{what} is {value!r}", f"Use one of: {', '.join(map(repr, table))}.")
    return table[value] if isinstance(table, dict) else value
