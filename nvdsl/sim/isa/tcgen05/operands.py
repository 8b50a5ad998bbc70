"""What the tcgen05 instructions share in decoding: the CTA group, and operands of a whole warp."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nvdsl.sim.engine.decoder import Instruction
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.ptx.scalars import Array


def cta_group(ins: Instruction) -> int:
    """The number of blocks that the instruction works on: its own, or a pair."""
    size = int(ins.choice("cta_group::1", "cta_group::2")[-1])
    ins.kernel.features.add(f"tcgen05 cta_group::{size}")
    if f"tcgen05 cta_group::{3 - size}" in ins.kernel.features:
        raise ins.error("all the tcgen05 instructions of a kernel must have the same .cta_group")
    return size


def blocks_of(g: Group, ids: Array, size: int) -> Array:
    """For each thread, the blocks of its CTA group, the even one first."""
    batch = g.batch
    if batch.launch.cluster_size % size:
        cause = (
            f"`{batch.site.opcode}` needs a pair of blocks, and the cluster has"
            f" {batch.launch.cluster_size}"
        )
        raise batch.error("illegal", cause, "Launch clusters of an even size.", ids[0])
    return np.asarray(batch.block_of[ids][:, None] // size * size + np.arange(size))


def address(ins: Instruction, which: int) -> Reader:
    return ins.address(which, "tensor memory")


def of_warps(g: Group, values: Array, what: str) -> Array:
    """An operand that all lanes of a warp must agree on, once for each warp."""
    if len(values) == 1:
        return values.repeat(g.size // WARP)
    table = values.reshape(-1, WARP)
    if (differs := table != table[:, :1]).any():
        cause = f"the lanes of a warp give `{g.batch.site.opcode}` different {what}"
        remedy = "It is one operation of the whole warp: compute that from what all lanes share."
        raise g.batch.error("illegal", cause, remedy, g.ids[differs.argmax()])
    return table[:, 0]


def alike(*columns: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each distinct row of these columns, with its positions. Such work is done together."""
    count, found = max(map(len, columns)), defaultdict(list)
    lists = (each.tolist() * (count // len(each)) for each in columns)
    for position, key in enumerate(zip(*lists, strict=True)):
        found[key].append(position)
    return ((key, np.array(positions)) for key, positions in found.items())
