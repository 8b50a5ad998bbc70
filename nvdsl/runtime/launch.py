"""What every launch shares: its shape, and the hardware's limits on that."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from nvdsl.arch import MAX_BLOCK, MAX_CLUSTER_BLOCKS, MAX_GRID, MAX_THREADS
from nvdsl.device import Device, Dim3, LaunchShape
from nvdsl.errors import ArgumentError
from nvdsl.runtime.devices import describe
from nvdsl.runtime.views import ArrayView

T = TypeVar("T")

MAX_CACHE_ENTRIES = 4096


def cache_put(table: dict[Any, Any], key: object, value: T) -> T:
    """Adds to a cache, emptying it when full. A plain dict is thread-safe and quick to read."""
    if len(table) >= MAX_CACHE_ENTRIES:
        table.clear()
    table[key] = value
    return value


def dim3(value: Any, what: str, least: int, limits: Dim3) -> Dim3:
    try:
        sides = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    except TypeError:
        sides = ()
    if not 1 <= len(sides) <= 3 or min(sides) < least:
        raise ArgumentError(
            f"the {what} is {value!r}",
            f"Give an integer of at least {least}, or a tuple of up to three of them.",
        )
    x, y, z = (*sides, 1, 1)[:3]
    for axis, side, limit in zip("xyz", (x, y, z), limits, strict=True):
        if side > limit:
            raise ArgumentError(
                f"the {what} is {side} along {axis}, and the limit is {limit}",
                f"Use a smaller {what}, and let each thread do more.",
            )
    return x, y, z


def grid_shape(value: Any, cluster: Dim3) -> Dim3:
    grid = dim3(value, "grid", 0, MAX_GRID)
    if any(side % part for side, part in zip(grid, cluster, strict=True)):
        raise ArgumentError(
            f"the grid {grid} is not a whole number of clusters of {cluster}",
            "Round each side of the grid up to a multiple of the cluster's.",
        )
    return grid


def block_shape(value: Any) -> Dim3:
    block = dim3(value, "block", 1, MAX_BLOCK)
    if math.prod(block) > MAX_THREADS:
        raise ArgumentError(
            f"the block {block} has {math.prod(block)} threads, and the limit is {MAX_THREADS}",
            "Use a smaller block, and more blocks.",
        )
    return block


def cluster_shape(value: Any) -> Dim3:
    if value is None:
        return 1, 1, 1
    cluster = dim3(value, "cluster", 1, MAX_GRID)
    if math.prod(cluster) > MAX_CLUSTER_BLOCKS:
        raise ArgumentError(
            f"the cluster {cluster} has {math.prod(cluster)} blocks, "
            f"and the limit is {MAX_CLUSTER_BLOCKS}",
            "Use a smaller cluster.",
        )
    return cluster


class Geometry:
    """A validated launch shape. Those of plain integers are interned, to hash by identity."""

    def __init__(self, grid: Any, block: Any, cluster: Any = None, shared_bytes: Any = 0) -> None:
        clusters = cluster_shape(cluster)
        self.shape = LaunchShape(
            grid_shape(grid, clusters),
            block_shape(block),
            clusters,
            shared_byte_count(shared_bytes),
        )
        #: Its part of a cache key: all but the grid's size. A string caches its hash.
        self.kind = sys.intern(repr((0 in self.shape.grid, self.shape[1:])))


_known_geometry = functools.lru_cache(maxsize=MAX_CACHE_ENTRIES)(Geometry)


def geometry_of(grid: Any, block: Any, cluster: Any, shared_bytes: Any) -> Geometry:
    plain = are_ints(grid) and are_ints(block) and (cluster is None or are_ints(cluster))
    make = _known_geometry if plain and type(shared_bytes) is int else Geometry
    return make(grid, block, cluster, shared_bytes)


def are_ints(sides: Any) -> bool:
    """Only such sides may be looked up in a cache, where 4.0 would pass for 4."""
    if type(sides) is not tuple:
        return type(sides) is int
    for side in sides:  # noqa: SIM110 (a generator takes four times as long)
        if type(side) is not int:
            return False
    return True


def grid_and_block(subscript: Any) -> tuple[Any, Any]:
    if not isinstance(subscript, tuple) or len(subscript) != 2:
        raise ArgumentError(
            f"a launch takes [grid, block], not [{subscript!r}]",
            "Write kernel[grid, block](...), or use kernel.configure(...) for a cluster or stream.",
        )
    return subscript


def shared_byte_count(value: Any) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ArgumentError(f"shared_bytes is {value!r}", "Give a number of bytes.")
    return operator.index(value)


def common_device(views: Sequence[ArrayView], names: Sequence[str]) -> Device | None:
    """The device that the arguments are on; None if they are all on the host."""
    device, first = None, ""
    for view, name in zip(views, names, strict=True):
        if view.device is None or view.device is device:
            continue
        if device is not None:
            raise ArgumentError(
                f"{first} is on {describe(device)}, but {name} is on {describe(view.device)}",
                "Move them to one device.",
            )
        device, first = view.device, name
    return device
