"""TMA: a box of a tensor, to or from a tile of shared memory (PTX manual, "Tensor copy")."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.sim.checks.ordering import SCOPES, Access
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import bulk, rounding
from nvdsl.sim.isa.access import expect_with_policy, state_space
from nvdsl.sim.isa.async_copy import fetch_prefixes
from nvdsl.sim.isa.atomic import REDUCTIONS, can_reduce
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.fence import TensorMapFences
from nvdsl.sim.isa.tma_boxes import FOUR_ROWS, IM2COL_MODES, MODES, Box, Request
from nvdsl.sim.memory import tensor_map
from nvdsl.sim.ptx.scalars import B16, S32, Array, join, split

_TILE_ALIGNMENT = 128
#: The bytes after a chunk's sub-byte elements are arbitrary on a GPU, so here they are not zeros.
_PADDING = 0xA5
#: Repeated to the element's width. The manual is silent; others measured this on Blackwell.
_FILL_NAN = 0x7FF7
#: `tensormap.replace` numbers the element types differently from the driver.
_DRIVER_TYPES = np.array([0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12, 13, 14, 15])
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
    "swizzle_atomicity": "atomicity",
    "fill_mode": "oob_fill",
}


def swizzle(addresses: Array, swizzle_width: int, atom: int = CHUNK) -> Array:
    """XORs a shared address's line of 128 bytes into its atom (PTX manual, "Swizzling Modes")."""
    if not swizzle_width:
        return addresses
    return np.asarray(addresses ^ ((addresses >> 7) * atom & swizzle_width - atom))


def _tile(box: Box, starts: Array, chunks: int) -> Array:
    """The shared address of each chunk of the tiles at `starts`."""
    in_order = (starts[:, None] + np.arange(chunks) * CHUNK).ravel()
    return swizzle(in_order, *tensor_map.SWIZZLES[box.fields.swizzle])


@lru_cache(maxsize=256)
def _box(data: bytes) -> Box | str:
    fields = tensor_map.decode(data)
    return tensor_map.fault_in(fields) or Box(fields)


def _boxes(batch: Batch, maps: Array, rank: int, ids: Array) -> Iterator[tuple[Box, Array]]:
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
        box, at = _box(data), np.concatenate(positions)
        if isinstance(box, str) or len(box.fields.sizes) != rank:
            reason = (
                box if isinstance(box, str) else f"it has {len(box.fields.sizes)} axes, not {rank}"
            )
            cause = f"the tensor map is not valid: {reason}"
            raise batch.error("illegal", cause, "Pass the 128 bytes of an encoded map.", ids[at[0]])
        if box.fields.interleave:
            raise batch.error("unsupported", "interleaved tensor maps are not modelled", "", ids[0])
        yield box, at


def _check(batch: Batch, box: Box, request: Request, to: str, ids: Array) -> None:
    coordinates, stores = request.coordinates, to == "global"
    if stores and (negative := (coordinates < 0).any(axis=1)).any():
        cause = f"a TMA store cannot start at {tuple(coordinates[negative.argmax()].tolist())}"
        remedy = "Its coordinates must not be negative."
        raise batch.error("illegal", cause, remedy, ids[negative.argmax()])
    if reason := box.fault_in(request, stores):
        cause = f"this copy cannot use its tensor map: {reason}"
        raise batch.error("illegal", cause, "Change the map or the copy.", ids[0])
    if (odd := coordinates[:, 0] % box.alignment).any():
        cause = (
            f"the box starts at element {coordinates[odd.argmax(), 0]} of the innermost axis,"
            f" which is not on a multiple of {box.alignment * box.bits // 8} bytes"
        )
        remedy = f"Use a multiple of {box.alignment}."
        raise batch.error("misaligned", cause, remedy, ids[odd.argmax()])
    is_geforce = batch.launch.kernel.program.gpu.info.compute_capability[0] == 12
    has_wide_atoms = tensor_map.SWIZZLES[box.fields.swizzle][1] > CHUNK
    if is_geforce and to == "shared::cluster" and (box.bits < 8 or has_wide_atoms):
        cause = "sm_120 cannot load sub-byte types, or wider swizzle atoms, to `.shared::cluster`"
        raise batch.error("illegal", cause, "Load to `.shared::cta`, or map bytes.", ids[0])


#: Takes the group, and the position in it of each copy's issuer. Gives the copies in sets that
#: have one shape: their positions, their box, and what `Box.locate` finds.
Locator = Callable[[Group, Array], Iterator[tuple[Array, Box, Array, Array]]]


def _locator(ins: Instruction, to: str, mode: str) -> Locator:
    """Decodes the tensor map, the coordinates and the im2col operand."""
    rank, operand = int(ins.choice("1d", "2d", "3d", "4d", "5d")[0]), int(to != "global")
    tensor = ins.bracketed(operand)
    if len(tensor.rest) != 1:
        raise ins.error("expected `[map, {coordinates}]`")
    maps = ins.address(operand, "generic")
    read_coordinates = ins.read_table(tensor.rest[0], S32, 5 if mode in FOUR_ROWS else rank)
    read_info = None
    if to != "global" and mode in IM2COL_MODES:
        read_info = ins.read_table(3, B16, rank - 2 if mode == "im2col" else 2)

    def locate(g: Group, issuers: Array) -> Iterator[tuple[Array, Box, Array, Array]]:
        ids, coordinates = g.ids[issuers], read_coordinates(g)[issuers].astype(int)
        for box, users in _boxes(g.batch, g.spread(maps(g))[issuers], rank, ids):
            sets = [((), users)]
            if read_info:
                infos, index = np.unique(read_info(g)[issuers[users]], axis=0, return_inverse=True)
                sets = [(tuple(each), users[index == at]) for at, each in enumerate(infos.tolist())]
            for info, at in sets:
                request = Request(mode, coordinates[at], info)
                _check(g.batch, box, request, to, ids[at])
                yield at, box, *box.locate(request)

    return locate


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor_copy(ins: Instruction) -> None:
    to, _, mode = state_space(ins), state_space(ins), ins.option(*MODES, default="tile")
    reduces = ins.choice(*REDUCTIONS) if "reduce" in ins.opcode else ""
    locate, tile = _locator(ins, to, mode), ins.address(int(to == "global"), "shared")

    def load(g: Group) -> None:
        batch, plan = g.batch, plan_copies(g)
        starts, nbytes = plan.spread(g.spread(tile(g))), np.zeros(len(plan.ids), int)
        for at, box, addresses, sizes in locate(g, plan.issuers):
            chunks = sizes.shape[1]
            # The mbarrier counts the bytes of global memory, and so no padding.
            nbytes[at] = chunks * box.chunk_bytes
            batch.memory.check(
                to, starts[at], chunks * CHUNK, plan.ids[at], "writes", _TILE_ALIGNMENT
            )
            ids, agents = plan.ids[at].repeat(chunks), plan.agents[at].repeat(chunks)
            read = _read_padded if box.is_padded else _read_chunks
            values, marks = read(batch, box, addresses.ravel(), sizes.ravel(), ids, agents)
            targets = _tile(box, starts[at], chunks)
            if box.fields.swizzle == tensor_map.FLIP_8B:
                odd = targets >> 7 & 1 == 1
                for table in split(values, np.uint8), *([] if marks is None else [marks]):
                    table[odd] = np.roll(table[odd], CHUNK // 2, axis=1)
            bulk.write(batch, "shared::cluster", targets, values, ids, agents, marks=marks)
        if len(nbytes):
            plan.check_targets(starts)
            plan.complete(nbytes)

    def store(g: Group) -> None:
        batch, starts = g.batch, g.spread(tile(g))
        for at, box, addresses, sizes in locate(g, np.arange(g.size)):
            chunks, ids = sizes.shape[1], g.ids[at]
            batch.memory.check("shared", starts[at], chunks * CHUNK, ids, "reads", _TILE_ALIGNMENT)
            if reduces and (box.bits < 8 or not can_reduce(reduces, box.element)):
                elements = "sub-byte" if box.bits < 8 else f".{box.element.name}"
                cause = f"TMA cannot reduce {elements} elements with `.{reduces}`"
                raise batch.error("illegal", cause, "Map the tensor as integers.", ids[0])
            where = _tile(box, starts[at], chunks), addresses.ravel(), sizes.ravel()
            if box.is_padded:
                _write_packed(batch, *where, ids.repeat(chunks))
            else:
                reduce = bulk.Reduce(reduces, box.element) if reduces else None
                _write_chunks(batch, box, *where, ids.repeat(chunks), reduce)

    if to == "global":
        expect_with_policy(ins, 2)
        bulk.in_bulk_group(ins, store)
    else:
        plan_copies = bulk.mbarrier_copies(ins, 2, skipped=int(mode in IM2COL_MODES))
        ins.do(load)


def _read_chunks(
    batch: Batch, box: Box, addresses: Array, sizes: Array, ids: Array, agents: Array
) -> tuple[Array, Array | None]:
    access = Access(agents=agents, async_proxy=True)
    values, marks = fetch_prefixes(batch, addresses, sizes, CHUNK, ids, access)
    elements = split(values, box.element.dtype)
    if box.element.name == "tf32":
        elements[:] = rounding.narrow(elements, box.element, "rn")
    if box.fields.oob_fill:
        split(values, np.uint16)[np.arange(0, CHUNK, 2) >= sizes[:, None]] = _FILL_NAN
    return values, marks


def _read_padded(
    batch: Batch, box: Box, addresses: Array, sizes: Array, ids: Array, agents: Array
) -> tuple[Array, Array | None]:
    """Each chunk gets 16 packed elements, which are all inside the tensor or all outside."""
    unit = math.gcd(box.chunk_bytes, CHUNK)
    count, pieces = box.chunk_bytes // unit, np.arange(0, box.chunk_bytes, unit)
    addresses, sizes = (addresses[:, None] + pieces).ravel(), np.minimum(sizes, unit).repeat(count)
    access = Access(agents=agents.repeat(count), async_proxy=True)
    values, marks = fetch_prefixes(batch, addresses, sizes, unit, ids.repeat(count), access)

    def padded(table: Array, value: int) -> Array:
        widths = (0, 0), (0, CHUNK - box.chunk_bytes)
        return np.pad(table.reshape(len(ids), -1), widths, constant_values=value)

    return join(padded(values.view(np.uint8), _PADDING)), marks if marks is None else padded(
        marks, 0
    )


def _write_packed(batch: Batch, sources: Array, addresses: Array, sizes: Array, ids: Array) -> None:
    """`.b6p2x16`: the low 6 bits of each of a chunk's bytes, packed into three words."""
    if not len(at := np.flatnonzero(sizes)):
        return
    values, marks = bulk.read_for_store(batch, sources[at], CHUNK, ids[at])
    if marks is not None:
        batch.undefined.report(marks * (marks & 0x3F != 0))
    bits = np.unpackbits(split(values, np.uint8)[:, :, None], axis=2, count=6, bitorder="little")
    words = np.packbits(bits, bitorder="little").view(np.uint32)
    targets, ids = (addresses[at, None] + np.arange(0, 12, 4)).ravel(), ids[at].repeat(3)
    bulk.write(batch, "global", targets, words, ids, batch.clocks.async_agents("bulk write", ids))


def _write_chunks(
    batch: Batch,
    box: Box,
    sources: Array,
    addresses: Array,
    sizes: Array,
    ids: Array,
    reduce: bulk.Reduce | None,
) -> None:
    """TMA writes whole 16-byte chunks, so it overruns a row that ends inside one."""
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
