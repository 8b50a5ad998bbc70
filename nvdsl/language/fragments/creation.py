"""The functions that make fragments."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import make_vector
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.values import Vector
from nvdsl.language.fragments import slicing, tiles
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import (
    FragmentLayout,
    ThreadScope,
    checked,
    default_layout,
    static_shape,
)
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.runtime.spans import VECTOR_BYTES


def fragment(
    shape: int | Sequence[int], dtype: Any, fill: Any = 0, *, scope: ThreadScope = "warpgroup"
) -> Fragment:
    """Makes a fragment with one value everywhere, as `wmma::fill_fragment` does.

    It takes the layout of those that it meets.

    Args:
        shape: 1 to 4 sides, known at compile time.
        dtype: The type of its elements.
        fill: A number, which is converted, or a fragment that broadcasts to `shape`.
        scope: The threads that hold it: `"warp"`, `"warpgroup"` or `"block"`.

    Limits:
        Those of `nv.Fragment`. The block has at least the scope's threads, in whole warps.
    """
    element = types.as_dtype(dtype)
    layout = default_layout(shape, scope, VECTOR_BYTES // element.itemsize).weakened()
    value = convert(fill, element)
    if value._layout is not None:
        return tiles.fitted(value, element, layout).copy()
    constant: Fragment = values.broadcast(value, layout)
    constant._remake = functools.partial(values.broadcast, value)
    return constant


def load_fragment(
    tensor: Tensor,
    origin: Any = None,
    shape: int | Sequence[int] | None = None,
    *,
    scope: ThreadScope = "warpgroup",
    like: Fragment | None = None,
    mask: Any = None,
    fill: Any = 0,
) -> Fragment:
    """Reads a tile into the registers of a scope's threads: `wmma::load_matrix_sync`.

    Accesses are up to 16 bytes wide, and `ldmatrix` in shared memory where the layout allows.

    Args:
        tensor: The tile, as in `x[m : m + 64, :32]`, or the tensor that holds it.
        origin: The position of the tile's first element, by default zeros. It may be a run-time
            one, and a negative one lies before the edge.
        shape: 1 to 4 sides, known at compile time. By default it is the slice's, or else `like`'s.
        scope: The threads that hold it: `"warp"`, `"warpgroup"` or `"block"`.
        like: A fragment. The result has its scope, in place of `scope`, and a layout that combines
            with it at no cost.
        mask: A bool or a fragment of them. Where it is false, nothing is read.
        fill: What is given there, and past the edges of global memory.

    Limits:
        All the scope's threads call it. In shared memory a tile with no mask must fit, or it is
        `out-of-bounds`. The limits of `nv.Fragment` apply.

    Example::

        tile = nv.load_fragment(x[:16, :64], scope="warp", fill=-np.inf)
        weights = nv.exp(tile - tile.max())
        (weights / weights.sum()).store(out)
    """
    tensor = require_tensor(tensor, "a fragment's place")
    if like is None and isinstance(mask, Fragment) and not mask._layout.is_weak:
        like = mask if mask.shape == _shape_for(tensor, shape, None) else None
    sides = _shape_for(tensor, shape, like)
    window = tiles.window_for(tensor, origin, sides, mask is not None)
    if like is None:
        axis, vector = window.contiguous_axis()
        return tiles.load(window, default_layout(sides, scope, vector, axis), mask, fill)
    return tiles.load(window, _layout_like(like, sides), mask, fill)


def _shape_for(tensor: Tensor, shape: Any, like: Fragment | None) -> tuple[int, ...]:
    if shape is not None:
        return static_shape(shape)
    if like is not None and require_fragment(like, "like").ndim >= tensor.ndim:
        sides = like.shape[like.ndim - tensor.ndim :]
        return static_shape([own or side for own, side in zip(tensor._extents, sides, strict=True)])
    if None in tensor._extents:
        raise CompileError(
            f"the shape of {tensor!r} is not known at compile time",
            "Slice it as in x[m : m + 64, n : n + 32], or give an origin and a shape.",
        )
    return static_shape(tensor._extents)


def _layout_like(like: Fragment, shape: tuple[int, ...]) -> FragmentLayout:
    layout = require_fragment(like, "like")._layout
    return checked(layout.expanded(max(layout.rank, len(shape))).reduced_to(shape))


def from_registers(registers: Vector | Iterable[Any], like: Fragment) -> Fragment:
    """Makes a fragment of the elements that each thread holds. It undoes `Fragment.registers`.

    Args:
        registers: A vector or a list, with a number for each of `like.registers`, in their order.
        like: The fragment whose shape and layout the result has. Its type may differ.

    Limits:
        Threads that hold copies of an element must give the same value for it.
    """
    layout = require_fragment(like, "like")._layout
    vector = registers if isinstance(registers, Vector) else make_vector(registers)
    if len(vector) != layout.length:
        raise CompileError(
            f"each thread holds {layout.length} elements of {layout}, and this gives {len(vector)}",
            "Give one for each of like.registers.",
        )
    made: Fragment = slicing.relabelled(vector, layout)
    return made


def concatenate(fragments: Iterable[Fragment], axis: int = 0) -> Fragment:
    """Joins fragments along one of their axes, as `np.concatenate` does.

    Args:
        fragments: One or more, of one scope, whose other sides are equal. They meet in one type.
        axis: Known at compile time.

    Limits:
        All the scope's threads call it.
    """
    joined: Fragment = slicing.concatenate(_fragments(fragments), axis)
    return joined


def stack(fragments: Iterable[Fragment], axis: int = 0) -> Fragment:
    """Joins fragments along a new axis, as `np.stack` does. With a reshape, it interleaves them.

    Args:
        fragments: One or more, of one shape and scope. They meet in one type.
        axis: The new axis, known at compile time.

    Limits:
        All the scope's threads call it.
    """
    parts = _fragments(fragments)
    at = slicing.axis_of(parts[0]._layout, axis, extra=1)
    return concatenate([part[(*[slice(None)] * at, None)] for part in parts], at)


def _fragments(given: Any) -> list[Fragment]:
    parts = [] if isinstance(given, Fragment) or not isinstance(given, Iterable) else list(given)
    if not parts:
        raise CompileError("there are no fragments to join", "Pass a list of one or more.")
    return [require_fragment(part, "each part") for part in parts]


def require_fragment(value: Any, what: str) -> Fragment:
    if not isinstance(value, Fragment):
        raise CompileError(
            f"{what} must be a fragment, and is {values.describe(value)}",
            "Read one with nv.load_fragment, or make one with nv.fragment.",
        )
    return value
