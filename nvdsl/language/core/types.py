"""The types of numbers, and the type that an operation on two of them gives."""

from __future__ import annotations

import copy
import functools
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np

from nvdsl.errors import ArgumentError, CompileError, with_article
from nvdsl.ir.bindings import ir
from nvdsl.ir.trace import tracing
from nvdsl.runtime.element_types import PACKED_FP4

_BY_NUMPY: dict[np.dtype[Any], DType] = {}


# The types are classes so that a type checker accepts them as annotations.
class DType(type):
    """The type of a number in a kernel, such as `nv.f32`.

    Calling one converts, as `Scalar.astype` does: `nv.f32(x)`. Outside a kernel that gives a NumPy
    scalar. As a parameter's annotation, it sets the argument's type. NumPy accepts one as a dtype,
    and `==` compares it with NumPy's types and their names.
    """

    _numpy: np.dtype[Any]
    #: NumPy's letter: b, i, u or f.
    _kind: str
    bits: int
    """The bits that one takes in a register. It is 8 for fp4 and fp6, and 1 for a bool."""
    itemsize: int
    """The bytes that one takes in memory."""

    def __new__(cls, name: str, bases: Any, members: Any, numpy: Any) -> DType:
        self = super().__new__(cls, name, bases, members)
        self._numpy = np.dtype(numpy)
        self._kind = self._numpy.kind if self._numpy.kind in "biu" else "f"
        self.itemsize = self._numpy.itemsize
        self.bits = 1 if self._kind == "b" else 8 * self.itemsize
        _BY_NUMPY[self._numpy] = self
        return self

    def __init__(cls, name: str, bases: Any, members: Any, numpy: Any) -> None:
        super().__init__(name, bases, members)

    def __call__(cls, value: V | Number) -> V:
        if tracing() is None:
            return host_scalar(value, cls, "the value")
        from nvdsl.language.core.conversion import convert

        # As in NumPy the result is a copy, which matters to what can be assigned to.
        return copy.copy(convert(value, cls))

    def __eq__(cls, other: object) -> bool:
        """As for NumPy's dtypes, `x.dtype == np.float32` and `x.dtype == "float32"` hold."""
        return cls is other or (not isinstance(other, DType | None) and cls._numpy == other)

    def __hash__(cls) -> int:
        return hash(cls._numpy)

    def __repr__(cls) -> str:
        return cls.__name__

    @property
    def dtype(cls) -> np.dtype[Any]:
        """The same type in NumPy."""
        return cls._numpy

    @property
    def is_float(cls) -> bool:
        """Whether it is a floating-point type."""
        return cls._kind == "f"

    @property
    def is_integer(cls) -> bool:
        """Whether it is a signed or an unsigned integer. `nv.bool_` is neither."""
        return cls._kind in "iu"

    @property
    def is_signed(cls) -> bool:
        """Whether it is a signed integer or a float."""
        return cls._kind in "if"


if TYPE_CHECKING:
    # To a type checker they are all one, so that any scalar can be passed for `x: nv.f32`.
    from nvdsl.language.core.signatures import Number, V
    from nvdsl.language.core.values import Scalar

    bool_: TypeAlias = Scalar
    i8: TypeAlias = Scalar
    i16: TypeAlias = Scalar
    i32: TypeAlias = Scalar
    i64: TypeAlias = Scalar
    u8: TypeAlias = Scalar
    u16: TypeAlias = Scalar
    u32: TypeAlias = Scalar
    u64: TypeAlias = Scalar
    f4e2m1: TypeAlias = Scalar
    f4e2m1x2: TypeAlias = Scalar
    f6e2m3: TypeAlias = Scalar
    f6e3m2: TypeAlias = Scalar
    f8e8m0: TypeAlias = Scalar
    f8e4m3: TypeAlias = Scalar
    f8e5m2: TypeAlias = Scalar
    f16: TypeAlias = Scalar
    bf16: TypeAlias = Scalar
    f32: TypeAlias = Scalar
    f64: TypeAlias = Scalar
else:

    class bool_(metaclass=DType, numpy=np.bool_):
        """True or false. It is a predicate in registers, and one byte in memory."""

    class i8(metaclass=DType, numpy=np.int8):
        """A signed integer of 8 bits, `int8_t`. It wraps."""

    class i16(metaclass=DType, numpy=np.int16):
        """A signed integer of 16 bits, `int16_t`. It wraps."""

    class i32(metaclass=DType, numpy=np.int32):
        """A signed integer of 32 bits, CUDA's `int`. It wraps."""

    class i64(metaclass=DType, numpy=np.int64):
        """A signed integer of 64 bits, which indices, shapes and Python's ints are. It wraps."""

    class u8(metaclass=DType, numpy=np.uint8):
        """An unsigned integer of 8 bits, `uint8_t`. It wraps."""

    class u16(metaclass=DType, numpy=np.uint16):
        """An unsigned integer of 16 bits, `uint16_t`. It wraps."""

    class u32(metaclass=DType, numpy=np.uint32):
        """An unsigned integer of 32 bits, CUDA's `unsigned`. It wraps."""

    class u64(metaclass=DType, numpy=np.uint64):
        """An unsigned integer of 64 bits, `uint64_t`. It wraps.

        Limits:
            An operation on it and a signed run-time integer is refused: convert one side.
        """

    class f4e2m1(metaclass=DType, numpy=ml_dtypes.float4_e2m1fn):
        """fp4, one to a byte, whose values are 0 and ±0.5 to ±6. It is ml_dtypes' `float4_e2m1fn`.

        Limits:
            Conversion rounds to nearest even and saturates, and NaN gives 6. Beside a number of
            another type it counts as f32.
        """

    class f4e2m1x2(metaclass=DType, numpy=PACKED_FP4):
        """Two fp4 in a byte, the first in the low four bits. It is PyTorch's `float4_e2m1fn_x2`.

        Limits:
            Shapes and indices count bytes. It has no arithmetic: see `nv.pack_fp4` and
            `nv.unpack_fp4`.
        """

    class f6e2m3(metaclass=DType, numpy=ml_dtypes.float6_e2m3fn):
        """fp6, one to a byte, whose values are 0 and ±0.125 to ±7.5. It is `float6_e2m3fn`.

        Limits:
            Conversion rounds to nearest even and saturates, and NaN gives 7.5. Beside a number of
            another type it counts as f32.
        """

    class f6e3m2(metaclass=DType, numpy=ml_dtypes.float6_e3m2fn):
        """fp6, one to a byte, whose values are 0 and ±0.0625 to ±28. It is `float6_e3m2fn`.

        Limits:
            Conversion rounds to nearest even and saturates, and NaN gives 28. Beside a number of
            another type it counts as f32.
        """

    class f8e8m0(metaclass=DType, numpy=ml_dtypes.float8_e8m0fnu):
        """A block scale, which is a power of two from 2**-127 to 2**127, or NaN. It is `ue8m0`.

        Limits:
            Conversion rounds halves up. Zero, a negative number and overflow give NaN, unless by
            `nv.saturate`. The integer 0, as a fill, gives the least value. Beside a number of
            another type it counts as f32.
        """

    class f8e4m3(metaclass=DType, numpy=ml_dtypes.float8_e4m3fn):
        """fp8 up to ±448, with no infinity. It is CUDA's `__nv_fp8_e4m3`, and `float8_e4m3fn`.

        Limits:
            Overflow gives NaN, so convert with `nv.saturate`.

        GPUs:
            sm_89 and later. Any GPU loads, stores and copies it.
        """

    class f8e5m2(metaclass=DType, numpy=ml_dtypes.float8_e5m2):
        """fp8 up to ±57,344. It is CUDA's `__nv_fp8_e5m2`, and `float8_e5m2`.

        Limits:
            Overflow gives an infinity, so convert with `nv.saturate`.

        GPUs:
            sm_89 and later. Any GPU loads, stores and copies it.
        """

    class f16(metaclass=DType, numpy=np.float16):
        """Half precision, up to ±65,504. It is CUDA's `__half`."""

    class bf16(metaclass=DType, numpy=ml_dtypes.bfloat16):
        """bfloat16, with f32's range and 8 significant bits. It is CUDA's `__nv_bfloat16`.

        GPUs:
            All. Before sm_80 it is computed in f32.
        """

    class f32(metaclass=DType, numpy=np.float32):
        """Single precision, CUDA's `float`. Tensor cores read it as tf32."""

    class f64(metaclass=DType, numpy=np.float64):
        """Double precision, CUDA's `double`. It is up to 64 times slower than f32."""


FP8: tuple[DType, ...] = (f8e4m3, f8e5m2)
#: Too coarse to compute in: beside any other number they count as f32.
MICROSCALING: tuple[DType, ...] = (f4e2m1, f6e2m3, f6e3m2, f8e8m0)
BYTE_FLOATS: tuple[DType, ...] = (*FP8, *MICROSCALING, f4e2m1x2)
UNSIGNED: dict[int, DType] = {8: u8, 16: u16, 32: u32, 64: u64}
_FLOAT_TYPES = {"f16": "F16Type", "bf16": "BF16Type", "f32": "F32Type", "f64": "F64Type"}


def as_dtype(dtype: Any) -> DType:
    """Accepts NumPy's and Python's types beside our own."""
    if isinstance(dtype, DType):
        return dtype
    try:
        if dtype is not None:
            return _BY_NUMPY[np.dtype(dtype)]
    except (TypeError, KeyError, ValueError):
        pass
    raise CompileError(f"{dtype!r} is not a type that kernels have", "Use one such as nv.f32.")


def register_type(dtype: DType, length: int | None = None) -> Any:
    """The MLIR type of a value. A float that fits in a byte travels as its bits."""
    name = _FLOAT_TYPES.get(dtype.__name__)
    element = getattr(ir, name).get() if name else ir.IntegerType.get_signless(dtype.bits)
    return element if length is None else ir.VectorType.get([length], element)


def storage_dtype(dtype: DType) -> DType:
    return u8 if dtype is bool_ else dtype


def python_type(dtype: DType) -> type:
    return float if dtype.is_float else int if dtype.is_integer else bool


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    least = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return least, least + (1 << dtype.bits) - 1


def fits(value: int, dtype: DType) -> bool:
    least, most = integer_range(dtype)
    return least <= value <= most


def host_scalar(value: Any, dtype: DType, name: str) -> Any:
    """Converts outside a kernel, to a NumPy scalar."""
    if not isinstance(value, int | float | np.generic) or isinstance(value, np.complexfloating):
        raise ArgumentError(
            f"{name} is {with_article(type(value).__name__)}, not a number",
            f"Pass {with_article(str(dtype))}.",
        )
    if isinstance(value, np.void):
        if value.dtype == dtype._numpy:
            return value
        raise ArgumentError(f"{name} is no single number, and {dtype} is", "Use nv.unpack_fp4.")
    is_finite = isinstance(value, int) or np.isfinite(value)
    too_large = isinstance(value, int) and abs(value) > sys.float_info.max
    if too_large or (dtype.is_integer and not (is_finite and fits(int(value), dtype))):
        raise ArgumentError(f"{name} is {value}, which does not fit {dtype}", "Use a wider type.")
    if dtype in BYTE_FLOATS:
        return byte_float(value, dtype)
    # A float past the type's range becomes an infinity, as it does in a kernel.
    with np.errstate(over="ignore"):
        return dtype._numpy.type(int(value) if dtype.is_integer else value)


def byte_float(number: Any, dtype: DType) -> Any:
    """A NumPy scalar. The integer 0, which pads tiles, has every bit clear, as in `np.zeros`.

    For f8e8m0, which has no zero, that is its least value. A NaN would spoil a padded product.
    """
    if dtype in (f8e8m0, f4e2m1x2) and isinstance(number, int) and number == 0:
        return np.zeros((), dtype._numpy)[()]
    if dtype is f4e2m1x2:
        raise CompileError(f"{dtype} holds two numbers, and got {number}", "Use nv.pack_fp4.")
    with np.errstate(over="ignore"):
        return np.array(number, dtype._numpy)[()]


def literal_dtype(value: bool | int | float) -> DType:
    """The type that a literal takes when nothing beside it has one."""
    if isinstance(value, bool):
        return bool_
    if isinstance(value, float):
        return f64
    return u64 if value >= 1 << 63 else i64


@functools.cache
def promote(left: DType, right: DType) -> DType:
    """The type of an operation on two run-time values."""
    if left is right or right is bool_:
        return left
    if left is bool_:
        return right
    if left in MICROSCALING or right in MICROSCALING:
        return f64 if f64 in (left, right) else f32
    wider = left if left.bits >= right.bits else right
    if left.is_float and right.is_float:
        return f32 if left.bits == right.bits else wider
    if left.is_float or right.is_float:
        return f64 if f64 in (left, right) else f32
    if u64 in (left, right) and left.is_signed != right.is_signed:
        raise CompileError(
            f"no integer type holds both {left} and {right}",
            "Convert one side, with nv.u64(...) or nv.i64(...).",
        )
    return _BY_NUMPY[np.promote_types(left._numpy, right._numpy)]


def limits(dtype: DType) -> Any:
    describe: Any = ml_dtypes.finfo if dtype.is_float else np.iinfo
    return describe(dtype._numpy)
