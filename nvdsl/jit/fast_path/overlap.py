"""The part of a cache key that says which arrays overlap, and how far apart those start."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from nvdsl.runtime.spans import overlapping

#: With more arrays than this, sorting their ranges is quicker than comparing each pair.
_MAX_PAIRWISE = 8


def bounds(byte_bounds: Sequence[tuple[int, int]]) -> list[Any]:
    """What the key needs of the layouts: for each pair, the distances between which they meet."""
    if len(byte_bounds) > _MAX_PAIRWISE:
        return [byte_bounds]
    pairs = itertools.combinations(byte_bounds, 2)
    return [end for a, b in pairs for end in (b[0] - a[1], b[1] - a[0])]


def key_source(addresses: Sequence[str]) -> tuple[list[str], str]:
    """The variables that take the `bounds`, and an expression for the key. Apart, it is false."""
    if len(addresses) > _MAX_PAIRWISE:
        return ["byte_bounds"], f"sorted_key(byte_bounds, {', '.join(addresses)})"
    variables, tests, distances = list[str](), [], []
    for a, b in itertools.combinations(addresses, 2):
        variables += f"{a}_{b}_low", f"{a}_{b}_high"
        tests.append(f"{a}_{b}_low < {a} - {b} < {a}_{b}_high")
        distances.append(f"{a} - {b} if {tests[-1]} else None, ")
    return variables, f"({''.join(distances)}) if {' or '.join(tests) or False} else None"


def sorted_key(byte_bounds: Sequence[tuple[int, int]], *addresses: int) -> Hashable:
    ranges = [(at + low, at + high) for at, (low, high) in zip(addresses, byte_bounds, strict=True)]
    groups = overlapping(ranges)
    return tuple((i, j, addresses[j] - addresses[i]) for i, *rest in groups for j in rest)
