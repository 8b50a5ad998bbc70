"""`acc += a @ b`, on a warpgroup's wgmma or on a warp's mma.sync."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NoReturn, Self

from nvdsl.errors import CompileError
from nvdsl.ir.trace import current, user_place
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import convert, sized, static_integer
from nvdsl.language.core.effects import impure_ops
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout, default_layout
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma import mma_sync, wgmma
from nvdsl.language.mma.operands import in_accumulator_layout
from nvdsl.language.target import device_target

#: The starts of the ops and the PTX that a product is made of. None of them changes a tile.
_PRODUCT_PARTS = ("nvvm.wgmma", "nvvm.ldmatrix", "mma.", "wgmma.")


class Product:
    """`a @ b`, which has a value only once it is added to an accumulator."""

    _not_a_number = _not_printable = (
        "Add each product to an accumulator by itself: acc += a @ b. To scale, subtract, store or "
        "print one, give it an accumulator of its own, and work on what .wait() returns."
    )

    def __init__(self, a: Tensor | Fragment, b: Any) -> None:
        if not isinstance(b, Tensor) or len(a.shape) != 2 or b.ndim != 2:
            raise CompileError(
                f"this multiplies {sketch(a)} by {sketch(b)}",
                "The left side is a matrix or a fragment, and the right side a matrix in memory.",
            )
        b = b._tile()
        a = a._tile() if isinstance(a, Tensor) else convert(a, b.dtype) if a._weak else a
        m, k, b_rows, n = (
            static_integer(side, "a side of a matrix product", 1) for side in (*a.shape, *b.shape)
        )
        if k != b_rows:
            raise CompileError(
                f"this multiplies {m}x{k} by {b_rows}x{n}",
                "Make the inner sides agree; .T transposes.",
            )
        a = in_accumulator_layout(a) if isinstance(a, Fragment) else a
        self.a, self.b, self.shape = a, b, (m, n)
        self._scope, self._place = current().scope, user_place()
        before = self._scope.insertion_point.block.operations
        self._last_op = before[-1] if len(before) else None

    def __repr__(self) -> str:
        return "a matrix product"

    def __radd__(self, other: Any) -> NoReturn:
        raise CompileError(
            f"a matrix product is added to {sketch(other)}",
            "Start from nv.accumulator(shape, dtype), or from nv.accumulator(fragment).",
        )

    def _require_same_tiles(self) -> None:
        """The tiles are read only now, and must hold what they did where `@` was written."""
        values.check_in_scope(self._scope)
        inner = list(takewhile(lambda s: s is not self._scope, current().scope.outwards()))
        since = [op for scope in inner for op in scope.insertion_point.block.operations]
        own = self._scope.insertion_point.block.operations
        since += takewhile(lambda op: op != self._last_op, (own[-i - 1] for i in range(len(own))))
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


def _may_change_tiles(op: Any) -> bool:
    name = op.attributes["asm_string"].value if op.name == "llvm.inline_asm" else op.name
    return bool(name) and not name.startswith(_PRODUCT_PARTS)


class Accumulator(PytreeNode):
    """A sum of matrix products that may still be in flight. `wait()` gives its value."""

    _not_a_number = "Its products may be in flight. Read it with acc.wait()."
    _not_printable = "Print its elements with acc.wait().map(lambda value: print(value))."
    _is_mutable = True

    def __init__(self, sum_so_far: Fragment, is_zero: bool = False) -> None:
        self._sum = sum_so_far
        #: While the sum is still this, the first product overwrites it.
        self._zeros = sum_so_far if is_zero else None

    @property
    def shape(self) -> tuple[int, int]:
        return self._sum.shape

    @property
    def dtype(self) -> Any:
        return self._sum.dtype

    def __repr__(self) -> str:
        return f"an accumulator of {self.shape[0]}x{self.shape[1]} {self.dtype}"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return (self._sum._layout, self.dtype), [self._sum]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(parts[0])

    def __add__(self, product: Any) -> Accumulator:
        return Accumulator(self._plus(product))

    def __iadd__(self, product: Any) -> Self:
        """In place, as in NumPy: every name for this accumulator sees the product."""
        self._sum = self._plus(product)
        return self

    def _plus(self, product: Any) -> Fragment:
        if not isinstance(product, Product):
            self._refuse_reading()
        if product.shape != self.shape:
            raise CompileError(
                f"a product of {product.shape[0]}x{product.shape[1]} is added to {self!r}",
                "Slice the tiles, or change the accumulator's shape.",
            )
        layout: FragmentLayout = self._sum._layout
        if isinstance(product.a, Fragment) and product.a._layout.scope != layout.scope:
            raise CompileError(
                f"the left side is {product.a._layout}, but the accumulator is a {layout.scope}'s",
                "Give both the same scope.",
            )
        product._require_same_tiles()
        if layout.scope == "warp":
            return mma_sync.multiply_add(self._sum, product.a, product.b)
        return wgmma.multiply_add(self._sum, product.a, product.b, self._sum is self._zeros)

    def wait(self, pending: int = 0) -> Fragment:
        """Waits until all but the newest `pending` of this warpgroup's `+=` are done.

        This accumulator's own must be among those waited for.
        """
        if self._sum._layout.scope == "warp":
            return self._sum
        wgmma.wait_products(pending)
        return wgmma.pinned(self._sum)

    def _refuse_reading(self, *operands: Any) -> NoReturn:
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


def accumulator(shape: Any, dtype: Any = types.f32, *, scope: str = "warpgroup") -> Accumulator:
    """A matrix of zeros to add products to; or, given a fragment, one that starts from it.

    A "warpgroup" uses Hopper's wgmma, and a "warp" uses mma.sync on sm_80 and later.
    """
    is_zero = not isinstance(shape, Fragment)
    layout = default_layout(shape, scope, 1) if is_zero else shape._layout
    if layout.scope == "warp":
        device_target("mma.sync", "mma.sync")
    else:
        device_target("wgmma (a warpgroup's accumulator)", "wgmma")
    if 1 in layout.shape:
        raise CompileError(f"an accumulator cannot be {layout}", "Give it whole rows and columns.")
    start = (
        values.broadcast(values.constant(0, types.as_dtype(dtype)), layout)
        if is_zero
        else sized(shape)
    )
    return Accumulator(in_accumulator_layout(start), is_zero)
