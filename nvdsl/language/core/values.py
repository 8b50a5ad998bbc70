"""Run-time values: scalars, and the vectors and fragments that hold several to a thread."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeGuard, overload

import numpy as np
from typing_extensions import Self

from nvdsl.errors import CompileError, with_article
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, emit, vector
from nvdsl.ir.trace import Scope, Trace, current
from nvdsl.language.core import affine, types
from nvdsl.language.core.in_place import note_update
from nvdsl.language.core.kinds import is_library
from nvdsl.language.core.overloading import Operation, Operators
from nvdsl.language.core.types import DType

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from nvdsl.language.core.signatures import Number, V

    class _AsNumber(int, float, metaclass=DType):  # type: ignore[misc]
        """Lets a scalar pass for a number, and its class for a dtype: see `types.py`."""

        @overload
        def __new__(cls, value: Number, /) -> Self: ...  # type: ignore[overload-overlap]
        @overload
        def __new__(cls, value: V, /) -> V: ...  # type: ignore[misc]
        def __new__(cls, value: Any, /) -> Any: ...
else:
    _AsNumber = object

PythonNumber = bool | int | float


class Layout(Protocol):
    """How the several numbers of a value are arranged."""

    @property
    def length(self) -> int:
        """How many of them one thread holds."""

    @property
    def value_class(self) -> type[Value]: ...

    def broadcast_with(self, other: Layout) -> Layout: ...


def check_in_scope(scope: Scope) -> Trace:
    trace = current()
    if scope.trace is trace:
        return trace
    if scope.trace is None and list(scope.outwards())[-1].trace is trace:
        error = CompileError(
            "this uses a value that was made inside a run-time branch or loop, after its end",
            "Assign it to a variable that is also set before the branch or loop. A function given "
            "to a fragment's map must return it.",
        )
        error.related += (
            [("the value was made under this line", scope.place)] if scope.place else []
        )
        raise error
    raise CompileError(
        "this uses a run-time value of another kernel or host program", "Pass it as an argument."
    )


class Value(Operators):
    """A number, or several, that exists only when the kernel runs."""

    dtype: DType
    """The `nv.DType` of each number."""
    _layout: Any = None
    #: A Python float: an f64 that takes the type of the sized float it meets, as in NumPy 2.
    _weak = False
    #: For a Python float computed from narrow data: the same value in f32, to avoid f64.
    _single: Value | None = None
    #: For in_place.py: the op count at its last use, and the value that `+=` was applied to.
    _used_at = -1
    _original: Value | None = None
    _expr: affine.AffineExpr | None = None
    _mlir: Any
    _scope: Scope

    def _unary(self, operation: Operation) -> Any:
        from nvdsl.language.core.operators import unary

        return unary(operation, self)

    def _binary(self, operation: Operation, other: Any) -> Any:
        from nvdsl.language.core.operators import binary

        return binary(operation, self, other) if is_number(other) else NotImplemented

    def _reflected(self, operation: Operation, other: Any) -> Any:
        from nvdsl.language.core.operators import binary

        return binary(operation, other, self) if is_number(other) else NotImplemented

    def _in_place(self, operation: Operation, other: Any) -> Any:
        result = operation(self, other)
        if self._layout and isinstance(result, Value) and result is not self:
            note_update(self, result)
        return result

    def astype(self, dtype: DTypeLike) -> Self:
        """Converts to another type, as NumPy's `astype` does. It is the same as `dtype(value)`.

        Args:
            dtype: One of nvdsl's types, or of NumPy's.

        Limits:
            A float loses its fraction in an integer type, and saturates there; NaN gives 0. An
            integer wraps, and a float that overflows is infinite or NaN: see `nv.saturate`.

        GPUs:
            All. To or from `nv.f8e4m3` and `nv.f8e5m2`, sm_89 or later.
        """
        return types.as_dtype(dtype)(self)

    def __bool__(self) -> bool:
        raise CompileError(
            "Python needs the truth of this value now, but it is known only at run time",
            "If this line is in a helper, put @nv.func on it. Functions such as sorted() and a "
            "list comprehension's `if` take only compile-time values.",
        )

    def __index__(self) -> int:
        raise CompileError(
            "this needs a compile-time integer, and got a run-time value",
            "Mark the parameter nv.Const[int], or loop with nv.unroll(range(n)). For an array "
            "with run-time indices use nv.local(...). In a helper, `range` needs @nv.func.",
        )

    def __float__(self) -> float:
        raise CompileError(
            "this needs a compile-time number, and got a run-time value",
            "Use nvdsl's own function or type, such as nv.sqrt or nv.f32, or put @nv.func on "
            "the helper.",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # An array of objects would compute by other rules than an array of numbers.
        raise CompileError(
            "a NumPy array cannot hold run-time values",
            "If a NumPy function asked for one, use nvdsl's function or the value's own method. "
            "For a list, use Python's sum, min or max, or make a vector with nv.vector([...]).",
        )

    def __hash__(self) -> NoReturn:
        raise CompileError(
            "a run-time value cannot be a key of a dict or a member of a set",
            "Compare it with each case, or index an array with it.",
        )

    def __format__(self, spec: str) -> str:
        raise CompileError(
            "a run-time value has no text while the kernel is being compiled",
            "Give it to print() directly or in an f-string, in a kernel or an @nv.func.",
        )

    def __str__(self) -> str:
        return self.__format__("")

    def __repr__(self) -> str:
        return f"<run-time {describe(self)}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    # Only a fragment has several layouts, and can be assigned to.

    def _broadcast_to(self, layout: Any) -> Any:
        return self._layout.broadcast_with(layout)

    def _before_use(self) -> None:
        pass

    def _entering_merge(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _note_merged(self) -> None:
        pass


class Scalar(Value, _AsNumber):  # type: ignore[misc]
    """One number in each thread, which is known only at run time.

    Thread indices, shapes, numeric arguments, elements such as `x[i]`, and whatever is computed
    from them are scalars. One has all of Python's arithmetic, bitwise and comparison operators, and
    `int`, `float`, `bool`, `round`, `abs` and `math`'s functions take it.

    Limits:
        Integers wrap, and `//` and `%` floor as Python's do, where C's truncate. An integer
        division by 0 is undefined on a GPU, and `illegal` on the simulator. A scalar cannot be a
        key of a dict or a side of a tile. A helper that branches on one needs `@nv.func`.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To the user's `isinstance` and `match`, in code that is not rewritten, it is a number."""
        frame = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("abc", "functools") and frame.f_back:
            frame = frame.f_back
        if is_library(frame.f_globals.get("__name__")):
            return type(self)
        return types.python_type(self.dtype)


MAX_VECTOR_LENGTH = 256


@dataclass(frozen=True)
class VectorLayout:
    length: int

    @property
    def value_class(self) -> type[Value]:
        return Vector

    def broadcast_with(self, other: Layout) -> Layout:
        if other == self:
            return self
        raise CompileError(
            f"{self} and {other} cannot be combined element by element", "Give both one length."
        )

    def __str__(self) -> str:
        return f"a vector of {self.length}"


class Vector(Value):
    """A few numbers in each thread's own registers, like CUDA's `float4` but of any length.

    It comes from `Tensor.load`, `nv.vector` or `nv.arange`. A scalar's operators and the maths
    functions act on each element, beside a scalar or a vector of the same length. It has `len`,
    `v[2]`, `v[:4]` and iteration.

    Limits:
        An index is known at compile time, and an element cannot be assigned. `nv.local` allows
        both. A load or a store moves at most 256 elements.
    """

    @property
    def shape(self) -> tuple[int]:
        """Its length, in a tuple."""
        return (len(self),)

    def __len__(self) -> int:
        return int(self._layout.length)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(elements(self))

    @overload
    def __getitem__(self, index: int) -> Scalar: ...
    @overload
    def __getitem__(self, index: slice) -> Vector: ...
    def __getitem__(self, index: int | slice) -> Scalar | Vector:
        bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
        if any(isinstance(bound, Value) for bound in bounds):
            raise CompileError(
                "a vector's index must be known at compile time, since it names a register",
                "Loop with nv.unroll(range(n)), or keep the numbers in an array from nv.local.",
            )
        if isinstance(index, int | np.integer) and not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {self._layout}")
        positions = range(len(self))[index]
        if isinstance(positions, int):
            element = wrap(vector.extract(raw(self), [], [positions]), self.dtype, weak=self._weak)
            element._single = None if self._single is None else elements(self._single)[positions]
            return element
        if not positions:
            raise CompileError(
                f"the slice of {self._layout} is empty", "Keep at least one element."
            )
        return permute(self, positions, VectorLayout(len(positions)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise CompileError(
            "a vector cannot be changed in place",
            "Build a new one with nv.vector([...]), or use an array from nv.local(...).",
        )

    def sum(self) -> Scalar:
        """The sum of its elements, which has 64 bits for integers, and at least 32 for floats."""
        from nvdsl.language.core.conversion import for_sum

        return reduce_pairwise(operator.add, elements(for_sum(self)))

    def min(self) -> Scalar:
        """Its least element, or NaN if it has one."""
        from nvdsl.language.core.arithmetic import minimum

        return reduce_pairwise(minimum, elements(self))

    def max(self) -> Scalar:
        """Its greatest element, or NaN if it has one."""
        from nvdsl.language.core.arithmetic import maximum

        return reduce_pairwise(maximum, elements(self))


def reduce_pairwise(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Reduces as a tree, which has the shortest chain of dependent instructions."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(reduce_pairwise(combine, items[:half]), reduce_pairwise(combine, items[half:]))


def is_number(value: Any) -> bool:
    if isinstance(value, np.generic):
        return value.dtype in types._BY_NUMPY
    return isinstance(value, Value | int | float)


def is_fragment(value: Any) -> TypeGuard[Any]:
    return isinstance(value, Value) and not isinstance(value._layout, VectorLayout | None)


def fragment_among(*subscripts: Any) -> Any:
    """The first fragment in some subscripts or operands; None if there is none."""
    parts = (p for each in subscripts for p in (each if isinstance(each, tuple) else (each,)))
    return next(filter(is_fragment, parts), None)


def is_literal(value: Any) -> bool:
    # NumPy's float64 is a Python float by inheritance, but it has a type of its own.
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def is_python_float(value: Any) -> bool:
    return (
        value._weak if isinstance(value, Value) else is_literal(value) and isinstance(value, float)
    )


def describe(value: Any) -> str:
    if isinstance(value, Value):
        kind = "float" if value._weak else str(value.dtype)
        return f"{value._layout} of {kind}" if value._layout else kind
    return "None" if value is None else with_article(type(value).__name__)


def wrap(
    mlir: Any,
    dtype: DType,
    layout: Any = None,
    *,
    weak: bool = False,
    expr: affine.AffineExpr | None = None,
) -> Any:
    value: Value = object.__new__(layout.value_class if layout else Scalar)
    value._mlir, value._scope = mlir, current().scope
    value.dtype, value._layout, value._weak, value._expr = dtype, layout, weak, expr
    return value


def raw(value: Value) -> Any:
    """The MLIR value, after checking that it can be seen from here."""
    trace = check_in_scope(value._scope)
    if value._layout:
        value._before_use()
        value._used_at = trace.operations
    return value._mlir


def mlir_type(dtype: DType, layout: Any) -> Any:
    return types.register_type(dtype, layout.length if layout else None)


def expr_of(value: Any) -> affine.AffineExpr:
    if not isinstance(value, Value):
        return affine.exactly(value)
    if value._expr is None:
        value._expr = affine.opaque()
    return value._expr


def multiple_of(value: Any) -> int:
    return expr_of(value).multiple


def constant(number: PythonNumber, dtype: DType) -> Scalar:
    """A literal as a value of `dtype`."""
    if dtype in types.BYTE_FLOATS:
        bits = int(types.byte_float(number, dtype).view(np.uint8))
        return wrap(raw(constant(bits, types.u8)), dtype)
    if dtype.is_integer and not types.fits(int(number), dtype):
        raise CompileError(
            f"{number} does not fit {dtype}", "Convert the other operand to a wider type first."
        )

    def make() -> Any:
        register = types.register_type(dtype)
        if dtype.is_float:
            value = ir.FloatAttr.get(register, float(number))
            return wrap(emit("arith.constant", [], register, value=value), dtype)
        whole = int(bool(number)) if dtype is types.bool_ else int(number)
        signed = whole - (1 << dtype.bits) if whole >> dtype.bits - 1 > 0 else whole
        mlir = emit("arith.constant", [], register, value=ir.IntegerAttr.get(register, signed))
        return wrap(mlir, dtype, expr=affine.exactly(whole))

    # The text tells 0.0 from -0.0, and makes NaN equal to itself.
    trace = current()
    return trace.hoisted(trace.constants, (dtype, repr(number)), make)


def constants(numbers: Sequence[int], dtype: DType, layout: Any) -> Any:
    """Integers for each of a thread's registers."""
    kind = mlir_type(dtype, layout)
    table = ir.DenseElementsAttr.get(np.array(numbers, dtype._numpy), type=kind)
    return wrap(emit("arith.constant", [], kind, value=table), dtype, layout)


def elements(value: Value) -> list[Any]:
    """The scalars that one thread holds."""
    if value._layout is None:
        return [value]
    parts = [types.register_type(value.dtype)] * value._layout.length
    results = create("vector.to_elements", [raw(value)], parts).results
    return [wrap(mlir, value.dtype, weak=value._weak) for mlir in results]


def from_elements(scalars: Sequence[Value], layout: Any) -> Any:
    if layout is None:
        return scalars[0]
    dtype = scalars[0].dtype
    mlir = emit("vector.from_elements", list(map(raw, scalars)), mlir_type(dtype, layout))
    return wrap(mlir, dtype, layout, weak=scalars[0]._weak)


def permute(value: Value, positions: Sequence[int], layout: Any) -> Any:
    mlir = vector.shuffle(raw(value), raw(value), list(positions))
    result = wrap(mlir, value.dtype, layout, weak=value._weak)
    if value._single is not None:
        result._single = permute(value._single, positions, layout)
    return result


def merge(old: Value, new: Value, is_new: Sequence[bool]) -> Any:
    """Each register from one of two values that are alike."""
    positions = [i + len(is_new) * taken for i, taken in enumerate(is_new)]
    return wrap(vector.shuffle(raw(old), raw(new), positions), old.dtype, old._layout)


def broadcast(value: Value, layout: Any) -> Any:
    if value._layout == layout:
        return value
    if value._layout is None:
        mlir = emit("vector.broadcast", [raw(value)], mlir_type(value.dtype, layout))
        return wrap(mlir, value.dtype, layout, weak=value._weak)
    return value._broadcast_to(layout)


def common_layout(operands: Sequence[Any]) -> Any:
    layout = None
    for operand in operands:
        other = operand._layout if isinstance(operand, Value) else None
        if other is not None and other is not layout:
            layout = other if layout is None else layout.broadcast_with(other)
    return layout


def map_elements(function: Callable[..., Value], *operands: Value) -> Any:
    """Applies a function of scalars to each element of operands that have one layout."""
    results = [function(*scalars) for scalars in zip(*map(elements, operands), strict=True)]
    return from_elements(results, operands[0]._layout)
