"""Conversions of the floats that fit in a byte, which LLVM does not have: they travel as bits.

They give ml_dtypes' results. `cvt` takes two at a time (PTX manual, "cvt"), as inline PTX.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.builder import arith, assembly, emit, named_type
from nvdsl.ir.trace import current
from nvdsl.language.core import trap_marks, types, values
from nvdsl.language.core.types import DType, f4e2m1, f8e8m0, f32, u8, u32
from nvdsl.language.core.values import Value, VectorLayout, constant, mlir_type, raw, wrap
from nvdsl.language.target import device_target

# The least magnitude that rounds past fp8's largest value, and what ml_dtypes gives there.
_OVERFLOWS: dict[DType, tuple[float, int]] = {
    types.f8e4m3: (float(np.nextafter(np.float32(464), np.float32(465))), 0x7F),
    types.f8e5m2: (61440.0, 0x7C),
}
_MANTISSA, _BIAS, _INFINITY = 23, 127, 0x7F800000
_E8M0_NAN = 0xFF
_PAIR = VectorLayout(2)


def widened(value: Value) -> Any:
    """The same numbers in a type that LLVM has."""
    dtype = value.dtype
    if not _has_cvt(dtype, f"converting {dtype}"):
        bits = _as(value, u8).astype(u32)
        return _from_e8m0(bits) if dtype is f8e8m0 else _decoded(bits, dtype)
    wide = types.bf16 if dtype is f8e8m0 else types.f16
    opcode = f"cvt.rn.{wide}x2.{_ptx_name(dtype)}x2"
    text = f"{opcode} $0, $1;"
    if dtype is f4e2m1:
        text = f"{{ .reg .b8 pair; cvt.u8.u16 pair, $1; {opcode} $0, pair; }}"
    words = []
    for low, high in _pairs(_as(value, u8)):
        if dtype is f4e2m1:
            source = raw((low | high << 4).astype(types.u16))
        else:
            pair = raw(values.from_elements([low, high], _PAIR))
            source = emit("llvm.bitcast", [pair], named_type("i16"))
        words += assembly(text, "=r,h", [source], [named_type("i32")], pure=True)
    return _joined([_halves(word, wide) for word in words], value._layout)


def narrowed(value: Value, dtype: DType, saturate: bool) -> Any:
    """From f32, to the nearest value. fp4 and fp6 have no infinity, so they always saturate."""
    if dtype is f8e8m0:
        # `cvt` rounds to this type only upwards or towards zero.
        bits = _to_e8m0(value, saturate).astype(u8)
        return _as(bits if saturate else _marked(bits, value, dtype), dtype)
    if not _has_cvt(dtype, f"converting to {dtype}"):
        return _as(_encoded(value, dtype).astype(u8), dtype)
    # The first source goes in the high half.
    opcode = f"cvt.rn.satfinite.{_ptx_name(dtype)}x2.f32"
    text = f"{opcode} $0, $2, $1;"
    if dtype is f4e2m1:
        text = f"{{ .reg .b8 pair; {opcode} pair, $2, $1; cvt.u16.u8 $0, pair; }}"
    words = [
        assembly(text, "=h,f,f", list(map(raw, pair)), [named_type("i16")], pure=True)[0]
        for pair in _pairs(value)
    ]
    if dtype is f4e2m1:
        packed = [wrap(word, types.u16).astype(u8) for word in words]
        bits = _joined([(byte & 15, byte >> 4) for byte in packed], value._layout)
    else:
        bits = _joined([_halves(word, u8) for word in words], value._layout)
    if dtype in _OVERFLOWS and not saturate:
        overflow, overflowed_bits = _OVERFLOWS[dtype]
        bits = _select(abs(value) >= overflow, bits & 0x80 | overflowed_bits, bits)
        bits = _marked(bits, value, dtype)
    return _as(bits, dtype)


def _marked(bits: Any, source: Value, dtype: DType) -> Any:
    """Tells NVDSL_SIM_TRAP of a conversion that may overflow."""
    return trap_marks.mark("cvt", bits, source, ptx_type=_ptx_name(dtype))


def _has_cvt(dtype: DType, what: str) -> bool:
    if dtype is types.f4e2m1x2:
        raise CompileError(
            f"{dtype} is a byte that holds two numbers, and this takes it for one",
            "nv.unpack_fp4 gives the numbers, and nv.pack_fp4 packs them. nv.bitcast and "
            "tensor.view give the byte as a u8.",
        )
    if dtype in types.FP8:
        device_target(what, "fp8")
        return True
    target = current().target
    return target is not None and target.arch.has("fp4")


def _ptx_name(dtype: DType) -> str:
    return "ue8m0" if dtype is f8e8m0 else dtype.__name__[2:]


def _as(value: Value, dtype: DType) -> Any:
    """The same bits, as a type of the same size."""
    mlir, kind = raw(value), mlir_type(dtype, value._layout)
    same = mlir if mlir.type == kind else emit("arith.bitcast", [mlir], kind)
    return wrap(same, dtype, value._layout)


def _select(condition: Value, if_true: Any, if_false: Value) -> Any:
    if not isinstance(if_true, Value):
        if_true = values.broadcast(constant(if_true, if_false.dtype), if_false._layout)
    chosen = arith.select(raw(condition), raw(if_true), raw(if_false))
    return wrap(chosen, if_false.dtype, if_false._layout)


def _pairs(value: Value) -> list[list[Any]]:
    scalars = values.elements(value)
    scalars += scalars[-1:] * (len(scalars) % 2)
    return [scalars[start : start + 2] for start in range(0, len(scalars), 2)]


def _halves(word: Any, dtype: DType) -> list[Any]:
    return values.elements(
        wrap(emit("llvm.bitcast", [word], mlir_type(dtype, _PAIR)), dtype, _PAIR)
    )


def _joined(pairs: Sequence[Sequence[Any]], layout: Any) -> Any:
    scalars = [scalar for pair in pairs for scalar in pair]
    return values.from_elements(scalars[: layout.length if layout else 1], layout)


def _decoded(bits: Any, dtype: DType) -> Any:
    """fp4 or fp6, put in the low bits of f32's exponent, so that subnormals stay subnormal."""
    limits = types.limits(dtype)
    sign = limits.bits - 1
    magnitude = (bits & (1 << sign) - 1) << _MANTISSA - limits.nmant
    return _as(bits >> sign << 31 | magnitude, f32) * 2.0 ** (_BIAS - 1 + limits.minexp)


def _encoded(value: Any, dtype: DType) -> Any:
    """The bits of fp4 or fp6. As from `cvt`, a NaN gives the largest value."""
    limits = types.limits(dtype)
    largest, least = float(limits.max), _BIAS + limits.minexp
    magnitude = _select((abs(value) < largest) ^ True, largest, abs(value))
    exponent = _as(magnitude, u32) >> _MANTISSA
    exponent = _select(exponent < least, least, exponent)
    # Adding a number whose last bit is worth one step of the type rounds to a count of steps.
    offset = exponent + (_MANTISSA - limits.nmant) << _MANTISSA
    rounded = wrap(arith.addf(raw(magnitude), raw(_as(offset, f32))), f32, value._layout)
    code = _as(rounded, u32) - offset + (exponent - least << limits.nmant)
    return _select(value == value, _as(value, u32) >> 31 << limits.bits - 1 | code, code)


def _from_e8m0(bits: Any) -> Any:
    """It is f32's exponent, except that the ends stand for 2**-127 and NaN."""
    is_end = (bits == 0) | (bits == _E8M0_NAN)
    return _as(bits << _MANTISSA | is_end.astype(u32) << _MANTISSA - 1, f32)


def _to_e8m0(value: Any, saturate: bool) -> Any:
    """Halves round up. Zero, negative numbers and infinity give NaN, unless they `saturate`."""
    if saturate:
        value = _select(value < 2.0**-_BIAS, 2.0**-_BIAS, value)
        value = _select(value > 2.0**_BIAS, 2.0**_BIAS, value)
    bits = _as(value, u32)
    # 2**-127 itself is half of f32's least normal number, and must not round up.
    half = (1 << _MANTISSA - 1) - (bits < 1 << _MANTISSA).astype(u32)
    return _select(bits - 1 >= _INFINITY, _E8M0_NAN, bits + half >> _MANTISSA)
