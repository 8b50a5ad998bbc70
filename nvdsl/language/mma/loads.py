"""Reading a product's operands into registers ahead of the product."""

from __future__ import annotations

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.fragments import access
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.runs import Window
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.mma import table
from nvdsl.language.mma.accumulators import Product
from nvdsl.language.mma.operands import tiled
from nvdsl.layout.registers import RegisterLayout


def load_operands(a: Tensor, b: Tensor) -> tuple[Fragment, Fragment]:
    """Reads the tiles of a warp's `a @ b` into the fragments that `mma.sync` takes: `ldmatrix`.

    A loop can then read the next step's operands while the tensor cores work on this step's.

    Args:
        a: The left tile, of (M, K). M is a multiple of 16, or of 8 for f64.
        b: The right tile, of (K, N). N is a multiple of 8, and K of 32 bytes.

    Returns:
        Two fragments of `scope="warp"`, for `acc += x @ y`.

    Limits:
        The whole warp calls it. The sides are known at compile time, and the types are those of
        `nv.Accumulator`.

    GPUs:
        sm_80 and later.
    """
    product = Product(require_tensor(a, "the left operand"), require_tensor(b, "the right operand"))
    left, right = product.a, product.b
    assert isinstance(left, Tensor) and isinstance(right, Tensor)
    rows = (row for row in table.available("warp") if row.takes(left.dtype, right.dtype, None))
    total = next((row.sums[0] for row in rows), types.f32)
    row = table.choose("warp", left.dtype, right.dtype, total, left.shape[1])
    if product.shape[0] % row.m or product.shape[1] % row.n[0]:
        raise CompileError(
            f"a warp's product cannot be {product.shape[0]}x{product.shape[1]}",
            f"Make the rows a multiple of {row.m}, and the columns a multiple of {row.n[0]}.",
        )
    assert row.a.registers and row.b.registers
    return _load(left, row.a.registers), _load(right, row.b.registers)


def _load(tile: Tensor, atom: RegisterLayout) -> Fragment:
    zeros = values.broadcast(values.constant(0, tile.dtype), tiled(atom, tile.shape))
    return access.read(Window(tile, (0, 0), tile.shape, fits=True), zeros)
