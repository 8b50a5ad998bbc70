"""What a warp's access costs: its sectors, its wavefronts, or its TMA box."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nvdsl.device import ELEMENT_BITS
from nvdsl.estimator.caches import SECTOR_BYTES, Request
from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.effects import Effect
from nvdsl.estimator.sass.flow import Step
from nvdsl.estimator.sass.operands import LANES, Value, first_lane, from_lanes, signed
from nvdsl.estimator.trace.groups import Group

LINE_BYTES = 128
_BANKS = 32


class Box(NamedTuple):
    """Each warp's TMA copy."""

    address: Value
    #: What it puts in shared memory, and what of that lies within the array, in whole sectors.
    nbytes: Value
    moved: Value
    #: It asks for each line of each row apart.
    requests: Value


def global_lanes(g: Group, effect: Effect) -> tuple[Value, Value] | None:
    """The addresses, and the lanes that go to global memory. None if they are not known."""
    source = effect.operands["address"]
    if g.hidden(source.registers) is not False:
        return None
    address = source.read(g)
    active = g.active & g.inputs.is_in("global", address)
    return address, active & effect.operands["reads"].read(
        g
    ) if "reads" in effect.operands else active


def box_of(g: Group, effect: Effect) -> Box | None:
    """None if its tensor map is not known."""
    lane = first_lane(g.active)
    operands = {name: from_lanes(each.read(g), lane) for name, each in effect.operands.items()}
    if "map" not in operands:
        nbytes = operands["nbytes"]
        return Box(operands.get("address", 0), nbytes, nbytes, -(-nbytes // LINE_BYTES))
    some = g.warps_of(g.active)[:, :, None]
    fields = g.inputs.tensor_map(int(g.spread(operands["map"], 1)[some][0]))
    # A wide im2col copy's size depends on its halo.
    if fields is None or (fields.im2col and fields.im2col.wide_mode is not None):
        return None
    bits, axes = ELEMENT_BITS[fields.data_type], range(len(fields.sizes))
    corner = [signed(operands.get(f"corner{axis}", 0)) for axis in axes]
    address = fields.address + corner[0] * bits // 8
    address = sum(
        (x * stride for x, stride in zip(corner[1:], fields.strides, strict=True)), address
    )
    inside = [
        np.maximum(np.minimum(start + side, size) - np.maximum(start, 0), 0)
        for start, side, size in zip(corner, fields.box, fields.sizes, strict=False)
    ]
    columns, *sides = (
        -(-x // step) for x, step in zip(fields.box, fields.element_strides, strict=False)
    )
    rows, rows_inside = math.prod(sides), math.prod(map(np.minimum, inside[1:], sides))
    if fields.im2col or (len(axes) == 2 and "corner4" in operands):
        # The first pixel, or a gather's first row, stands for the others.
        rows = rows_inside = fields.box[1] if fields.im2col else 4
    moved = rows_inside * -(-inside[0] * bits // (8 * SECTOR_BYTES)) * SECTOR_BYTES
    row_bytes = columns * bits // 8
    return Box(address, rows * row_bytes, moved, rows * -(-row_bytes // LINE_BYTES))


def request_of(g: Group, step: Step, blocks: Value = True) -> Request | None:
    """What some of a group's blocks ask of a cache, if that is known."""
    assert step.effect
    if step.effect.kind == "tma":
        box = box_of(g, step.effect)
        some = g.warps_of(g.active & blocks)
        if box is None or not some.any() or not np.any(box.address):
            return None
        addresses, moved = (g.spread(each, 1)[some][:, 0] for each in (box.address, box.moved))
        keys, first = np.unique(addresses, return_index=True)
        return Request(step.site, len(addresses), keys, moved[first], int(addresses[0]))
    if (found := global_lanes(g, step.effect)) is None:
        return None
    address, active = np.broadcast_arrays(np.array(found[0], ndmin=3), found[1] & blocks)
    addresses = address.ravel() if found[1] is True and blocks is True else address[active]
    if not len(addresses):
        return None
    sectors = addresses & -SECTOR_BYTES
    # Neighbours often share a sector, and are quicker to drop than to sort.
    sectors = np.sort(sectors[np.concatenate(([True], sectors[1:] != sectors[:-1]))])
    keys = sectors[np.concatenate(([True], sectors[1:] != sectors[:-1]))]
    executions = np.count_nonzero(g.warps_of(found[1] & blocks))
    return Request(step.site, int(executions), keys, SECTOR_BYTES, int(addresses[0]))


def distinct(values: Value, active: Value) -> Array:
    """For each warp, how many different values its active lanes have."""
    ordered = np.sort(np.where(active & (LANES >= 0), values, -1), axis=2)
    changes = (ordered[:, :, 1:] != ordered[:, :, :-1]).sum(axis=2, keepdims=True)
    return np.asarray(changes + (ordered[:, :, :1] >= 0))


def wavefronts(address: Value, active: Value, effect: Effect, merges: bool) -> Array:
    """For each warp, its passes through the banks. Lanes with one address share if `merges`."""
    width = max(effect.nbytes, 4)
    units = np.where(active & (effect.lanes > LANES), address // width, -1)
    shape, units = units.shape[:2], units.reshape(-1, 32)
    banks = _BANKS * 4 // width
    # A wide access goes by half or quarter warps, and by twice as many lanes if they pair up.
    together = np.full(len(units), banks)
    if merges and width > 4 and effect.lanes == 32 and not effect.writes:
        partners = (units[:, LANES[0, 0] ^ distance] for distance in (1, 2))
        paired = [((units == other) | (units < 0) | (other < 0)).all(axis=1) for other in partners]
        together[paired[0] | paired[1]] *= 2
    phases = np.arange(len(units))[:, None] * 4 + LANES[0] // together[:, None]
    keys = (phases << 32 | units)[units >= 0]
    keys = np.unique(keys) if merges else keys
    load = np.bincount((keys >> 32) * banks + keys % banks, minlength=len(units) * 4 * banks)
    return np.asarray(load.reshape(-1, 4, banks).max(axis=2).sum(axis=1).reshape(*shape, 1))
