"""TMA: a box of a tensor, to or from a tile of shared memory (PTX manual, "Tiled Mode")."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.sim.checks.ordering import SCOPES, Access
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import bulk, rounding
from nvdsl.sim.isa.access import expect_with_policy, state_space
from nvdsl.sim.isa.async_copy import fetch_prefixes
from nvdsl.sim.isa.atomic import REDUCTIONS, can_reduce
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.fence import TensorMapFences
from nvdsl.sim.memory import tensor_map
from nvdsl.sim.ptx.scalars import S32, Array, split

_TILE_ALIGNMENT = 128
#: Repeated to the element's width. The manual is silent; others measured this on Blackwell.
_FILL_NAN = 0x7FF7
#: `tensormap.replace` numbers the element types differently from the driver.
_DRIVER_TYPES = np.array([0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12])
_REPLACEABLE = {
    "global_address": "address",
    "rank": "last_axis",
    "box_dim": "box",
    "global_dim": "sizes",
    "global_stride": "strides",
    "element_stride": "element_strides",
    "elemtype": "data_type",
    "interleave_layout": "interleave",
    "swizzle_mode": "swizzle",
    "fill_mode": "oob_fill",
}


def swizzle(addresses: Array, swizzle_width: int) -> Array:
    """XORs bits 7 and up of a shared address into bits 4 and up (PTX manual, "Swizzling Modes")."""
    return addresses ^ (addresses >> 3 & swizzle_width - CHUNK) if swizzle_width else addresses


class Box:
    """A tensor map's box, as 16-byte chunks in the order of the tile."""

    def __init__(self, data: bytes) -> None:
        self.fields = fields = tensor_map.decode(data)
        self.element = tensor_map.ELEMENT_TYPES[fields.data_type]
        self.swizzle_width = tensor_map.SWIZZLE_WIDTHS[fields.swizzle]
        # The innermost element stride is ignored, as the driver documents.
        self.steps = (CHUNK // self.element.nbytes, *fields.element_strides[1:])
        self.axes = [np.arange(0, *each) for each in zip(fields.box, self.steps, strict=True)]
        self.chunks = math.prod(map(len, self.axes))

    def locate(self, coordinates: Array) -> tuple[Array, Array]:
        """For each box and chunk, its global address and how many bytes are in the tensor."""
        fields, nbytes = self.fields, self.element.nbytes
        inner = coordinates[:, :1] + self.axes[0]
        addresses = fields.address + inner * nbytes
        sizes = np.clip((fields.sizes[0] - inner) * nbytes, 0, CHUNK) * (inner >= 0)
        for axis, stride in enumerate(fields.strides, 1):
            index = (coordinates[:, axis, None] + self.axes[axis])[:, :, None]
            addresses = (index * stride + addresses[:, None]).reshape(len(coordinates), -1)
            inside = (index >= 0) & (index < fields.sizes[axis])
            sizes = (inside * sizes[:, None]).reshape(len(coordinates), -1)
        return addresses.ravel(), sizes.ravel()

    def tile(self, starts: Array) -> Array:
        return swizzle(
            (starts[:, None] + np.arange(self.chunks) * CHUNK).ravel(), self.swizzle_width
        )


@lru_cache(maxsize=256)
def _box(data: bytes) -> Box | str:
    return tensor_map.fault_in(tensor_map.decode(data)) or Box(data)


def _boxes(
    batch: Batch, maps: Array, coordinates: Array, ids: Array
) -> Iterator[tuple[Box, Array]]:
    """Each distinct tensor map, with the positions of the copies that use it."""
    users: dict[bytes, list[Array]] = {}
    for address in np.unique(maps):
        at = np.flatnonzero(maps == address)
        (part,) = batch.memory.check(
            "generic", maps[at[:1]], TENSOR_MAP_BYTES, ids[at[:1]], "reads", 64
        )
        if part.space in ("shared", "local"):
            cause = f"the tensor map is in {part.space} memory"
            remedy = "Pass it as a `grid_constant` parameter, or keep it in global memory."
            raise batch.error("illegal", cause, remedy, ids[at[0]])
        if part.space == "global" and batch.launch.checks_races:
            batch.unit(TensorMapFences).check(int(address), part, ids[at])
        data = part.segment.data[part.offsets[0] :][:TENSOR_MAP_BYTES].tobytes()
        users.setdefault(data, []).append(at)
    for data, positions in users.items():
        box, at, rank = _box(data), np.concatenate(positions), coordinates.shape[1]
        if isinstance(box, str) or len(box.axes) != rank:
            reason = box if isinstance(box, str) else f"it has {len(box.axes)} axes, not {rank}"
            cause = f"the tensor map is not valid: {reason}"
            raise batch.error("illegal", cause, "Pass the 128 bytes of an encoded map.", ids[at[0]])
        if box.fields.interleave:
            raise batch.error("unsupported", "interleaved tensor maps are not modelled", "", ids[0])
        if (odd := coordinates[at, 0] % box.steps[0]).any():
            first = at[odd.argmax()]
            cause = (
                f"the box starts at element {coordinates[first, 0]} of the innermost axis,"
                " which is not on a multiple of 16 bytes"
            )
            raise batch.error("misaligned", cause, f"Use a multiple of {box.steps[0]}.", ids[first])
        yield box, at


def _read_box(
    batch: Batch, box: Box, coordinates: Array, ids: Array, agents: Array
) -> tuple[Array, Array | None]:
    addresses, sizes = box.locate(coordinates)
    access = Access(agents=agents, async_proxy=True)
    values, marks = fetch_prefixes(batch, addresses, sizes, CHUNK, ids, access)
    elements = split(values, box.element.dtype)
    if box.element.name == "tf32":
        elements[:] = rounding.narrow(elements, box.element, "rn")
    if box.fields.oob_fill:
        split(values, np.uint16)[np.arange(0, CHUNK, 2) >= sizes[:, None]] = _FILL_NAN
    return values, marks


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(ins: Instruction) -> None:
    rank = int(ins.choice("1d", "2d", "3d", "4d", "5d")[0])
    stores, _ = state_space(ins) == "global", state_space(ins)
    ins.ignore("tile")
    reduces = ins.choice(*REDUCTIONS) if "reduce" in ins.opcode else ""
    if any(each.startswith("im2col") for each in ins.modifiers):
        raise Unsupported("im2col tensor maps are not modelled")
    tensor = ins.bracketed(int(not stores))
    if len(tensor.rest) != 1:
        raise ins.error("expected `[map, {coordinates}]`")
    maps, tile = ins.address(int(not stores), "generic"), ins.address(int(stores), "shared")
    read_coordinates = ins.read_table(tensor.rest[0], S32, rank)

    def load(g: Group) -> None:
        batch, plan = g.batch, plan_copies(g)
        starts, coordinates = (
            plan.spread(g.spread(tile(g))),
            read_coordinates(g)[plan.issuers].astype(int),
        )
        sizes = np.zeros(len(plan.ids), int)
        for box, at in _boxes(batch, g.spread(maps(g))[plan.issuers], coordinates, plan.ids):
            sizes[at] = nbytes = box.chunks * CHUNK
            batch.memory.check(
                "shared::cluster", starts[at], nbytes, plan.ids[at], "writes", _TILE_ALIGNMENT
            )
            ids, agents = plan.ids[at].repeat(box.chunks), plan.agents[at].repeat(box.chunks)
            values, marks = _read_box(batch, box, coordinates[at], ids, agents)
            targets = box.tile(starts[at])
            bulk.write(batch, "shared::cluster", targets, values, ids, agents, marks=marks)
        if len(sizes):
            plan.check_targets(starts)
            plan.complete(sizes)

    def store(g: Group) -> None:
        batch, starts, coordinates = g.batch, g.spread(tile(g)), read_coordinates(g).astype(int)
        if (negative := (coordinates < 0).any(axis=1)).any():
            cause = f"a TMA store cannot start at {tuple(coordinates[negative.argmax()].tolist())}"
            raise batch.error(
                "illegal", cause, "Its coordinates must not be negative.", g.ids[negative.argmax()]
            )
        for box, at in _boxes(batch, g.spread(maps(g)), coordinates, g.ids):
            batch.memory.check(
                "shared", starts[at], box.chunks * CHUNK, g.ids[at], "reads", _TILE_ALIGNMENT
            )
            if reduces and not can_reduce(reduces, box.element):
                cause = f"TMA cannot reduce .{box.element.name} elements with `.{reduces}`"
                raise batch.error("illegal", cause, "Map the tensor as integers.", g.ids[at[0]])
            reduce = bulk.Reduce(reduces, box.element) if reduces else None
            _write_box(batch, box, coordinates[at], starts[at], g.ids[at], reduce)

    if stores:
        expect_with_policy(ins, 2)
        bulk.in_bulk_group(ins, store)
    else:
        plan_copies = bulk.mbarrier_copies(ins, 2)
        ins.do(load)


def _write_box(
    batch: Batch,
    box: Box,
    coordinates: Array,
    starts: Array,
    ids: Array,
    reduce: bulk.Reduce | None,
) -> None:
    """TMA writes whole 16-byte chunks, so it overruns a row that ends inside one."""
    addresses, sizes = box.locate(coordinates)
    sources, ids = box.tile(starts), ids.repeat(box.chunks)
    agents = batch.clocks.async_agents("bulk write", ids)
    if len(at := np.flatnonzero(sizes == CHUNK)):
        values, marks = bulk.read_for_store(batch, sources[at], CHUNK, ids[at])
        bulk.write(batch, "global", addresses[at], values, ids[at], agents[at], reduce, marks)
    if len(at := np.flatnonzero(sizes % CHUNK)):
        nbytes, owner = box.element.nbytes, batch.launch.heap.at_or_below(box.fields.address)
        offsets = np.arange(0, CHUNK, nbytes)
        reached = offsets < sizes[at, None]
        if owner and not reduce:
            reached |= addresses[at, None] + offsets < owner.end
        rows, columns = np.nonzero(reached)
        at, offsets = at[rows], offsets[columns]
        values, marks = bulk.read_for_store(batch, sources[at] + offsets, nbytes, ids[at])
        targets, overrun = addresses[at] + offsets, (offsets >= sizes[at])[:, None]
        inside = None if marks is None else marks * ~overrun
        bulk.write(batch, "global", targets, values, ids[at], agents[at], reduce, inside)
        if owner and marks is not None:
            # The padding past a row is no result, but whatever reads it later gets garbage.
            rows, columns = np.nonzero(marks * overrun)
            owner.flags()[targets[rows] + columns - owner.origin] = 0


@instruction("tensormap.replace")
def _replace_field(ins: Instruction) -> None:
    ins.choice("tile")
    ins.choice("b1024")
    name, space = _REPLACEABLE[ins.choice(*_REPLACEABLE)], state_space(ins)
    offset, unit = tensor_map.FIELDS[name][0], np.dtype(tensor_map.FIELDS[name][1])
    by_axis = name in ("box", "sizes", "strides", "element_strides")
    ins.expect(2 + by_axis)
    if by_axis and ins.immediate(1) not in range(tensor_map.MAX_RANK):
        raise ins.error(f"a tensor map has no axis {ins.immediate(1)}")
    offset += ins.immediate(1) * unit.itemsize if by_axis else 0
    address, read = ins.address(0, space), ins.read(1 + by_axis, ins.type("b32", "b64"))

    def run(g: Group) -> None:
        values = _DRIVER_TYPES.take(read(g), mode="clip") if name == "data_type" else read(g)
        g.batch.memory.store(space, address(g) + offset, values.astype(unit), g.ids)

    ins.do(run)


@instruction("tensormap.cp_fenceproxy")
def _publish_map(ins: Instruction) -> None:
    ins.ignore("global", "shared::cta", "tensormap::generic", "release", *SCOPES)
    ins.expect(3)
    target, source = ins.address(0, "global"), ins.address(1, "shared")

    def run(g: Group) -> None:
        memory, offsets = g.batch.memory, (g.ids & 31) * (TENSOR_MAP_BYTES // 32)
        g.batch.clocks.sync_warps(g.lanes.warps)
        memory.store(
            "global",
            target(g) + offsets,
            memory.load("shared", source(g) + offsets, 4, g.ids),
            g.ids,
        )
        g.batch.clocks.sync_warps(g.lanes.warps)

    whole_warps(ins, run)
