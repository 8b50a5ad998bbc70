"""`nv.scaled`: an operand whose every 16 or 32 numbers along K share a scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.language.core import types
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import integer, static_integer
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.core.signatures import Integer
from nvdsl.language.core.values import multiple_of
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.indexing import Axis, expand, select
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Product
from nvdsl.language.mma.instruction import SCALE_BLOCKS, Scales, numbers_in
from nvdsl.language.mma.scale_layout import InterleavedScales
from nvdsl.language.tmem.tensors import TensorMemory

if TYPE_CHECKING:
    Matrix = Tensor | Fragment | TensorMemory


class Scaled(PytreeNode):
    """A matrix with its block scales, from `nv.scaled`, as an operand of a product.

    `acc += a @ b.T` multiplies two, of (M, K) and (N, K), whose scales have one type. A slice such
    as `a[i : i + 64, k : k + 64]` takes its scales with it.

    Limits:
        A slice has no step, and cuts through no block.

    GPUs:
        sm_100 and later, on an `a` or `f` target.
    """

    _not_a_number = _not_printable = "Multiply it: acc += nv.scaled(a, sa) @ nv.scaled(b, sb).T."

    def __init__(self, matrix: Any, scales: Scales, is_transposed: bool = False) -> None:
        #: Whichever way this is turned, both have K as their last axis.
        self._matrix, self._scales = matrix, scales
        self._is_transposed = is_transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrix's shape. For packed fp4, K counts bytes."""
        shape: tuple[int, ...] = self._matrix.shape
        return shape[::-1] if self._is_transposed else shape

    @property
    def T(self) -> Scaled:
        """The transpose, which a product takes as its right operand."""
        return Scaled(self._matrix, self._scales, not self._is_transposed)

    def __repr__(self) -> str:
        return "a scaled matrix of {}x{} {}".format(*self.shape, self._matrix.dtype)

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._is_transposed, (self._matrix, self._scales)

    @classmethod
    def _tree_unflatten(cls, is_transposed: Any, children: Sequence[Any]) -> Self:
        return cls(children[0], children[1], is_transposed)

    def __getitem__(self, subscript: Any) -> Scaled:
        parts = expand(subscript, 2, "scaled matrix")
        if not all(isinstance(part, slice) and part.step is None for part in parts):
            raise CompileError(f"{self!r} takes only slices with no step", "Write x[i : i + 64].")
        parts = parts[::-1] if self._is_transposed else parts
        matrix = _static(self._matrix[tuple(parts)])
        row, k = (
            select(part, Axis(side, side, axis, ""))
            for axis, (part, side) in enumerate(zip(parts, self._matrix.shape, strict=True))
        )
        each = SCALE_BLOCKS[self._scales.dtype] // numbers_in(matrix.dtype)
        if multiple_of(k.start) % each or matrix.shape[1] % each:
            raise CompileError(
                f"{each} elements of {self!r} share a scale, and this slice may cut through them",
                f"Start and end it on multiples of {each}; nv.assume_multiple states what the "
                "compiler cannot see.",
            )
        block, (rows, blocks) = k.start // each, (matrix.shape[0], matrix.shape[1] // each)
        if isinstance(self._scales, InterleavedScales):
            return Scaled(matrix, self._scales.moved(row.start, block), self._is_transposed)
        scales = _static(self._scales[row.start : row.start + rows, block : block + blocks])
        return Scaled(matrix, scales, self._is_transposed)

    def __matmul__(self, other: Scaled) -> Product:
        if not isinstance(other, Scaled):
            self.__rmatmul__(other)
        if self._is_transposed or not other._is_transposed:
            raise CompileError(
                f"the {'left' if self._is_transposed else 'right'} operand's blocks do not lie "
                "along K, the axis that is summed over",
                "Give nv.scaled matrices of (M, K) and (N, K), and write a @ b.T.",
            )
        if self._scales.dtype is not other._scales.dtype:
            raise CompileError(
                f"the left operand has scales of {self._scales.dtype}, and the right one of "
                f"{other._scales.dtype}",
                "Give both one type.",
            )
        if isinstance(other._matrix, TensorMemory):
            raise CompileError(
                f"the right operand is {other._matrix!r}", "Put it in a tile of shared memory."
            )
        return Product(self._matrix, other._matrix.T, (self._scales, other._scales))

    def __rmatmul__(self, other: Any) -> NoReturn:
        raise CompileError(
            f"this multiplies {self!r} and {sketch(other)}, which has no scales",
            "Give both to nv.scaled. Scales of 1 leave a matrix as it is.",
        )


def _static(matrix: Any) -> Any:
    matrix = matrix._tile() if isinstance(matrix, Tensor) else matrix
    for side in matrix.shape:
        static_integer(side, "a side of a scaled matrix or of its scales", 1)
    return matrix


def _checked_origin(origin: Any, needed: Sequence[int], shape: Sequence[int]) -> list[Any]:
    if not isinstance(origin, tuple | list) or len(origin) != 2:
        raise CompileError(f"the origin is {sketch(origin)}", "Give a row and a block.")
    starts = [integer(start, "the origin") for start in origin]
    for start, count, side, name in zip(starts, needed, shape, ("rows", "blocks"), strict=True):
        cause = f"{OUT_OF_BOUNDS} in the scales: {count} of {side} {name} from {{}}"
        check((start >= 0) & (start <= side - count), cause, "Correct the origin.", start)
    return starts


def scaled(
    matrix: Matrix, scales: Tensor | Fragment, origin: tuple[Integer, Integer] | None = None
) -> Scaled:
    """Pairs a matrix with its scales, for the mx formats and nvfp4: PTX's `.block_scale` products.

    Args:
        matrix: A tile, a fragment or tensor memory of (rows, K), with sides known at compile time.
            It holds fp8, fp6 or fp4; for `nv.f4e2m1x2`, it is (rows, K / 2).
        scales: Of `nv.f8e8m0`, one for every 32 numbers of a row. Or, for packed fp4, of
            `nv.f8e4m3`, one for every 16 and not negative. They are a (rows, blocks) tile or
            fragment, or a tile with no swizzle that is laid out as by `nv.interleave_scales`.
        origin: For interleaved scales, which cannot be sliced by rows: the row and the block of the
            matrix's first scale.

    Limits:
        Sums are f32. For a product into tensor memory, the numbers are fp8 or packed fp4, and the
        scales are interleaved, in shared memory, and start on a multiple of 128 rows and of 4
        blocks.

    GPUs:
        sm_100 and later, on an `a` or `f` target. The sum is an `nv.TensorMemory` on sm_100, sm_103
        and sm_110, and an `nv.Accumulator` on sm_120 and sm_121.

    Example::

        acc = nv.accumulator((16, 8), scope="warp")
        acc += nv.scaled(a, scales_a) @ nv.scaled(b, scales_b).T
        acc.wait().store(out)
    """
    if not isinstance(matrix, Tensor | Fragment | TensorMemory) or matrix.ndim != 2:
        raise CompileError(
            f"this scales {sketch(matrix)}", "Give a tile or a fragment of two axes."
        )
    if not isinstance(scales, Tensor | Fragment) or scales.dtype not in SCALE_BLOCKS:
        raise CompileError(
            f"the scales are {sketch(scales)}",
            f"Give a tile or a fragment of {types.f8e8m0}, or for nvfp4 of {types.f8e4m3}.",
        )
    matrix, scales, block = _static(matrix), _static(scales), SCALE_BLOCKS[scales.dtype]
    rows, k = matrix.shape[0], matrix.shape[1] * numbers_in(matrix.dtype)
    needed = rows, -(-k // block)
    kept: Scales = scales
    if isinstance(scales, Tensor) and scales.ndim != 2:
        kept = InterleavedScales.checked(scales)
        shape = kept.whole_shape
        if origin is not None:
            kept = kept.moved(*_checked_origin(origin, needed, shape))
        fits = shape[0] >= needed[0] and shape[1] >= needed[1]
    elif origin is not None:
        raise CompileError("only interleaved scales take an origin", "Slice the matrix of scales.")
    else:
        shape, fits = scales.shape, scales.shape == needed
    if not fits:
        raise CompileError(
            f"{rows} rows of {k} numbers take {needed[0]}x{needed[1]} scales of {scales.dtype}, "
            f"and these are {'x'.join(map(str, shape))}",
            f"Give each row a scale for every {block} numbers. K is the last axis of both, so the "
            "right operand is nv.scaled(b, scales).T.",
        )
    return Scaled(matrix, kept)
