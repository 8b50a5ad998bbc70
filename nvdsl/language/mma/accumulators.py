"""`acc += a @ b`, by whichever instruction of `table.py` suits it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from numpy.typing import DTypeLike
from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir.trace import WARP, current, user_place
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import convert, for_store, sized, static_integer
from nvdsl.language.core.effects import impure_ops
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import (
    FragmentLayout,
    checked,
    scope_threads,
    static_shape,
)
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma import table
from nvdsl.language.mma.instruction import Instruction, Scales

if TYPE_CHECKING:
    from nvdsl.language.tmem.tensors import TensorMemory

#: The starts of the ops and the PTX that a product is made of. None of them changes a tile.
_PRODUCT_PARTS = (
    *("nvvm.wgmma", "wgmma.", "nvgpu.mma", "nvvm.mma", "mma.sync"),
    *("nvvm.tcgen05.mma", "nvvm.tcgen05.cp", "nvvm.tcgen05.fence", "nvvm.elect"),
    *("nvgpu.ldmatrix", "nvvm.ldmatrix", "nvvm.shfl"),
)


class Product:
    """`a @ b`, which has a value only once it is added to an accumulator."""

    _not_a_number = _not_printable = (
        "Add each product to an accumulator by itself: acc += a @ b. To scale, subtract, store or "
        "print one, give it an accumulator of its own, and work on what .wait() returns."
    )

    def __init__(
        self,
        a: Tensor | Fragment | TensorMemory,
        b: Tensor | Fragment,
        scales: Sequence[Scales] = (),
    ) -> None:
        """`scales` are those of both operands, or none."""
        if not isinstance(b, Tensor | Fragment) or a.ndim != 2 or b.ndim != 2:
            raise CompileError(
                f"this multiplies {sketch(a)} by {sketch(b)}",
                "Each operand is a tile in memory or a fragment, with two axes. Give both to "
                "nv.scaled, or neither.",
            )
        a = _typed(a, b)
        b = _typed(b, a)
        m, k, b_rows, n = (
            static_integer(side, "a side of a matrix product", 1) for side in (*a.shape, *b.shape)
        )
        if k != b_rows:
            raise CompileError(
                f"this multiplies {m}x{k} by {b_rows}x{n}",
                "Give the right operand as many rows as the left has columns; .T transposes.",
            )
        self.a, self.b, self.scales, self.shape = a, b, scales, (m, n)
        self._scope, self._place = current().scope, user_place()
        before = self._scope.insertion_point.block.operations
        self._last_op = before[-1] if len(before) else None
        self._is_added = False
        if current().tensor_memory:
            current().finishers.append(self._require_added)

    def _require_added(self) -> None:
        """`acc = a @ b` only renames, and would leave the old sum in tensor memory."""
        if not self._is_added:
            raise CompileError(
                "this product is never added to a sum, so it is not computed",
                "Write acc[...] = a @ b to replace a sum, or acc += a @ b.",
                self._place,
            )

    def __repr__(self) -> str:
        return "a matrix product"

    def instruction(self, scope: str, total: types.DType) -> Instruction:
        self._is_added = True
        scales = self.scales[0].dtype if self.scales else None
        return table.choose(scope, self.a.dtype, self.b.dtype, total, self.a.shape[1], scales)

    def __radd__(self, other: Any) -> NoReturn:
        raise CompileError(
            f"a matrix product is added to {sketch(other)}",
            "Start from nv.accumulator(shape, dtype), or from nv.accumulator(fragment).",
        )

    def _require_same_tiles(self) -> None:
        """The tiles are read only now, and must hold what they did where `@` was written."""
        values.check_in_scope(self._scope)
        if all(isinstance(operand, Fragment) for operand in (self.a, self.b, *self.scales)):
            return
        inner = list(takewhile(lambda s: s is not self._scope, current().scope.outwards()))
        since = [op for scope in inner for op in scope.insertion_point.block.operations]
        own = self._scope.insertion_point.block.operations
        newest_first = (own[-i - 1] for i in range(len(own)))
        since += takewhile(lambda op: self._last_op is None or op != self._last_op, newest_first)
        is_in_loop = any(scope.condition is None for scope in inner)
        if is_in_loop or any(map(_may_change_tiles, impure_ops(since))):
            error = CompileError(
                "a product reads its tiles where it is added, and a store, a copy, a barrier or a "
                "run-time loop may have changed them since this one was written",
                "Write the product in the statement that adds it: acc += a @ b.",
            )
            error.related.append(("the product was written here", self._place))
            raise error


# As Python's own errors name it.
Product.__name__ = "matrix product"


def _typed(operand: Any, other: Any) -> Any:
    """A fragment of Python floats takes the other operand's type."""
    if isinstance(operand, Tensor):
        return operand._tile(
            remedy="Guard it with `if`, or pad the tile with zeros first: read it with "
            "nv.load_fragment, or nv.copy it to shared memory."
        )
    if not isinstance(operand, Fragment):
        return operand
    is_other_typed = not (isinstance(other, Fragment) and other._weak)
    return convert(operand, other.dtype) if operand._weak and is_other_typed else sized(operand)


def _may_change_tiles(op: Any) -> bool:
    name = op.attributes["asm_string"].value if op.name == "llvm.inline_asm" else op.name
    return bool(name) and not name.startswith(_PRODUCT_PARTS)


class Accumulator(PytreeNode):
    """A sum of tensor-core products in registers, from `nv.accumulator`.

    `acc += a @ b` issues `wgmma` or `mma.sync`, in place, and `acc + a @ b` gives a new
    accumulator. The products may still be in flight, so the sum is read with `Accumulator.wait`. An
    operand is a tile in memory or a fragment of the same scope, and `.T` transposes it.

    - f16 sums in f32 or f16, and so does fp8.
    - bf16 sums in f32, and so does f32, as tf32.
    - i8 and u8 sum in i32, which wraps.
    - f64 sums in f64, for a warp.

    Limits:
        - All the threads of its scope add each product. K is a multiple of 32 bytes.
        - For wgmma, a tile is a swizzled one in shared memory, and only the left operand may be a
          fragment. Types that are not 16 bits wide are K-major, as in `a @ b.T`.
        - Threads that wrote a tile call `nv.fence_async_proxy` and pass a barrier first. The
          simulator reports a missing fence, or a tile that is refilled too early, as a `race`.

    GPUs:
        sm_80 and later. fp8 needs sm_89 or later, and fp6, fp4 and block scales sm_120 or sm_121.
    """

    _not_a_number = "Its products may be in flight. Read it with acc.wait()."
    _is_mutable = True

    def __init__(self, sum_so_far: Fragment, is_zero: bool = False) -> None:
        self._sum = sum_so_far
        #: While the sum is still this, the first product overwrites it.
        self._zeros = sum_so_far if is_zero else None

    @property
    def shape(self) -> tuple[int, int]:
        """The sum's rows and columns."""
        m, n = self._sum.shape
        return m, n

    @property
    def dtype(self) -> types.DType:
        """The `nv.DType` of the sum."""
        return self._sum.dtype

    def __repr__(self) -> str:
        return f"an accumulator of {self.shape[0]}x{self.shape[1]} {self.dtype}"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return (self._sum._layout, self.dtype), [self._sum]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(parts[0])

    def __add__(self, product: Product) -> Accumulator:
        return Accumulator(self._plus(product))

    def __iadd__(self, product: Product) -> Self:
        # In place, as in NumPy: every name for this accumulator sees the product.
        self._sum = self._plus(product)
        return self

    def _plus(self, product: Product) -> Fragment:
        if not isinstance(product, Product):
            self._refuse_reading()
        if product.shape != self.shape:
            raise CompileError(
                f"a product of {product.shape[0]}x{product.shape[1]} is added to {self!r}",
                "Slice the tiles, or change the accumulator's shape.",
            )
        a, b, scope = product.a, product.b, self._sum._layout.scope
        row = product.instruction(scope, self.dtype)
        for side, scales in zip(("left", "right"), product.scales, strict=False):
            if isinstance(scales, Fragment) and scales._layout.scope != scope:
                raise CompileError(
                    f"the {side} scales are {scales._layout}, but the accumulator is a {scope}'s",
                    "Give both the same scope.",
                )
        for side, operand, homes in ("left", a, row.a), ("right", b, row.b):
            if not (isinstance(operand, Tensor | Fragment) or homes.tensor_memory):
                raise CompileError(
                    f"{row.name} cannot read {operand!r}",
                    "Add the product to tensor memory, or read the operand with .load().",
                )
            if isinstance(operand, Fragment) and operand._layout.scope != scope:
                raise CompileError(
                    f"the {side} operand is {operand._layout}, but the accumulator is a {scope}'s",
                    "Give both the same scope.",
                )
            if isinstance(operand, Fragment) and homes.registers is None:
                raise CompileError(
                    f"{row.name} reads its {side} operand from shared memory, and this is "
                    f"{operand._layout}",
                    "Store it in a tile from nv.shared(shape, dtype, swizzle=128), call "
                    "nv.fence_async_proxy() and a barrier, and multiply by the tile. Or compute "
                    'the transpose, f.T @ a.T, or use scope="warp".',
                )
        product._require_same_tiles()
        return row.issue(row, self._sum, a, b, self._sum is self._zeros, *product.scales)

    def wait(self, pending: int = 0) -> Fragment:
        """Waits for the products, and gives their sum: `wgmma.wait_group`.

        With `mma.sync` it costs nothing. More products can be added afterwards.

        Args:
            pending: How many of this warpgroup's newest `+=` may stay in flight: 0 to 7, known at
                compile time.

        Returns:
            An `nv.Fragment` of the accumulator's scope.

        Limits:
            All the scope's threads call it. This accumulator's own products must be among those
            waited for, or the simulator reports a `race`.
        """
        row = table.available(self._sum._layout.scope)[0]
        return row.completion.wait(self._sum, pending)

    def _so_far(self) -> Fragment:
        """The sum, for a print. Unlike `wait`, it hands no pipeline's slot back."""
        return table.available(self._sum._layout.scope)[0].completion.peek(self._sum)

    def _refuse_reading(self, *operands: Any) -> NoReturn:
        """:meta private:"""
        if any(isinstance(operand, Product) for operand in operands):
            raise CompileError(
                "an accumulator takes a product only as acc += a @ b or acc + a @ b",
                Product._not_a_number,
            )
        raise CompileError(
            "an accumulator in flight cannot be read", "Use acc.wait() in its place."
        )

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse_reading
    __getitem__ = __matmul__ = store = astype = sum = max = min = map = _refuse_reading


def accumulator(
    shape: tuple[int, int] | Fragment,
    dtype: DTypeLike | None = None,
    *,
    scope: Literal["warp", "warpgroup"] | None = None,
) -> Accumulator:
    """Makes a sum for `acc += a @ b`: the accumulator registers of `wgmma` or `mma.sync`.

    Args:
        shape: Its rows and columns, known at compile time; it starts as zeros. Or the fragment that
            it starts from.
        dtype: f32, f16, i32 or f64, as `nv.Accumulator` lists. By default it is f32, or the
            fragment's.
        scope: `"warpgroup"` or `"warp"`. By default it is a warpgroup, or the fragment's. A
            warpgroup uses wgmma on sm_90a, and all else uses `mma.sync`.

    Limits:
        Rows are a multiple of 64 for a warpgroup, and of 16 for a warp. Columns are a multiple of
        8. For wgmma they are at most 256, and past 24 a multiple of 16 for integers.

    GPUs:
        sm_80 and later.

    Example::

        acc = nv.accumulator((64, 128))
        acc += a[:64] @ b.T  # a and b: nv.shared((128, 64), nv.f16, swizzle=128)
        acc.wait().store(out)
    """
    if isinstance(shape, Fragment):
        start = sized(shape) if dtype is None else for_store(shape, types.as_dtype(dtype))
        if scope is not None and scope != start._layout.scope:
            raise CompileError(
                f"an accumulator of scope={scope!r} starts from {start._layout}",
                "Give both the same scope.",
            )
        layout = _layout(start.shape, start.dtype, start._layout.scope)
        return Accumulator(convert_layout(start, layout).copy())
    zero = values.constant(0, types.as_dtype(types.f32 if dtype is None else dtype))
    layout = _layout(static_shape(shape), zero.dtype, "warpgroup" if scope is None else scope)
    return Accumulator(values.broadcast(zero, layout), is_zero=True)


def _layout(shape: tuple[int, ...], dtype: types.DType, scope: str) -> FragmentLayout:
    if scope not in ("warp", "warpgroup"):
        raise CompileError(
            f"an accumulator's scope is {scope!r}",
            'Give it, or the fragment that it starts from, scope="warp" or scope="warpgroup".',
        )
    threads = scope_threads(scope, "an accumulator")
    table.require_sums(scope, dtype)
    rows = max(row.m for row in table.available(scope))
    if len(shape) != 2 or shape[0] % rows or shape[1] % 8:
        raise CompileError(
            f"a {scope}'s accumulator cannot be {'x'.join(map(str, shape))}",
            f"Make the rows a multiple of {rows}, and the columns a multiple of 8.",
        )
    return checked(FragmentLayout.accumulator(shape[0], shape[1], threads // WARP))
