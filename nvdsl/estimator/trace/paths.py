"""The second trace: each warp's path through the blocks that will be replayed."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from nvdsl.estimator.caches import SECTOR_BYTES, Stream
from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.effects import (
    arrivals_of,
    bytes_expected,
    initial_count,
    is_atomic,
    signalled,
)
from nvdsl.estimator.sass.flow import BasicBlock, Step
from nvdsl.estimator.sass.operands import LANES, Value, first_lane, from_lanes
from nvdsl.estimator.trace import accesses
from nvdsl.estimator.trace.groups import Group, fingerprint
from nvdsl.estimator.trace.inputs import Inputs
from nvdsl.estimator.trace.meter import MAX_VISITS, too_long

#: A loop writes out so many visits in all the paths together, or periods enough to show its pace.
_WRITTEN_VISITS, _WRITTEN_PERIODS = 1 << 18, 8

#: What one warp's instruction did: see `Paths._details` for each kind's.
Detail = tuple[Any, ...]


class Visit(NamedTuple):
    """One warp's pass through a basic block. An effect that no lane had is not listed."""

    block: BasicBlock
    details: tuple[tuple[Step, Detail], ...]
    #: In place of that, some earlier visits that come so many times more, and are not written out.
    period: tuple[int, ...] = ()
    times: int = 0


def is_cached_in_l1(step: Step) -> bool:
    assert step.effect
    return not (step.effect.writes or step.instruction.has("BYPASS", "STRONG"))


class Paths:
    """A `Recorder`. `together` marks the blocks that share an SM, and so an L1."""

    def __init__(self, inputs: Inputs, together: Array) -> None:
        self.is_recording = True
        self.progress: Array = np.zeros(len(inputs.numbers))
        #: For each block's warps in turn, the positions of their visits in `visits`.
        self.paths = [array("i") for _ in range(len(inputs.numbers) * inputs.warps)]
        self.visits: dict[Visit, int] = {}
        self.l1 = Stream()
        #: The accesses whose addresses are not known.
        self.scattered: set[Step] = set()
        self._inputs, self._together = inputs, together
        self._observed: list[tuple[Step, Value, tuple[Value, ...]]] = []
        self._known: dict[Hashable, tuple[int, list[tuple[array[int], int]]]] = {}
        self._wavefronts: dict[Hashable, Array] = {}

    def observe(self, g: Group, step: Step) -> None:
        assert step.effect
        effect, values = step.effect, tuple[Value, ...]()
        if effect.kind == "global":
            values = self._global(g, step)
        elif effect.kind == "shared":
            values = (self._shared(g, step, "address"),)
        elif effect.kind == "tma":
            box = accesses.box_of(g, effect)
            self.scattered |= {step} if box is None else set()
            ends = (effect.operands.get(name) for name in ("barrier", "receivers"))
            values = (*(box[1:] if box else (-1, 0, 0)), *(x.read(g) if x else 0 for x in ends))
        elif effect.kind != "local":
            values = tuple(
                each.read(g) if g.hidden(each.registers) is False else -1
                for each in effect.operands.values()
            )
        self._observed.append((step, g.active, values))

    def _global(self, g: Group, step: Step) -> tuple[Value, ...]:
        """The wavefronts, the sectors and lines of global memory, and the atomics in a row."""
        assert step.effect
        if (found := accesses.global_lanes(g, step.effect)) is None:
            self.scattered.add(step)
            lanes = (g.active & (LANES >= 0)).sum(axis=2, keepdims=True)
            return lanes, lanes, lanes, 1
        address, active = found
        sectors = accesses.distinct(address // SECTOR_BYTES, active)
        lines = accesses.distinct(address // accesses.LINE_BYTES, active)
        passes = np.maximum(lines, max(step.effect.nbytes // 8, 1))
        if step.instruction.opcode == "LDGSTS":
            passes = np.maximum(passes, self._shared(g, step, "destination"))
        elif step.instruction.opcode in ("LD", "ST", "ATOM") and not np.any(active):
            passes = self._shared(g, step, "address")
        in_a_row: Value = 1
        if is_atomic(step.instruction):
            lanes = (active & (LANES >= 0)).sum(axis=2, keepdims=True)
            in_a_row = lanes // np.maximum(accesses.distinct(address, active), 1)
        if self.is_recording and is_cached_in_l1(step):
            together = self._together[g.blocks].reshape(-1, 1, 1)
            if request := accesses.request_of(g, step, together):
                self.l1.add(request)
        return passes, sectors, lines, in_a_row

    def _shared(self, g: Group, step: Step, operand: str) -> Array:
        assert step.effect
        source = step.effect.operands[operand]
        address = source.read(g) & 0xFFFFFF
        if g.hidden(source.registers) is not False:
            address = LANES * step.effect.nbytes
        address = (
            address
            - from_lanes(address, 0) // accesses.LINE_BYTES * accesses.LINE_BYTES
            + (1 << 24)
        )
        key = step, fingerprint(address), fingerprint(g.active)
        if key not in self._wavefronts:
            merges = not is_atomic(step.instruction) or step.instruction.has("POPC")
            self._wavefronts[key] = accesses.wavefronts(address, g.active, step.effect, merges)
        return self._wavefronts[key]

    def leave(self, g: Group, block: BasicBlock) -> Hashable:
        observed, self._observed = self._observed, []
        prints = (fingerprint(each) for _, active, values in observed for each in (active, *values))
        key = block, g.key, tuple(step for step, _, _ in observed), hash(tuple(prints))
        if key not in self._known:
            # Idle lanes hold junk, so visits with different keys may be the same.
            visits = self._visits(g, block, observed)
            self._known[key] = hash(tuple(visit for _, visit in visits)), visits
        number, visits = self._known[key]
        if self.is_recording:
            for path, visit in visits:
                path.append(visit)
        return number

    def _visits(
        self, g: Group, block: BasicBlock, observed: list[tuple[Step, Value, tuple[Value, ...]]]
    ) -> list[tuple[array[int], int]]:
        columns = [self._details(g, *each) for each in observed]
        rows = (g.blocks[:, None] * self._inputs.warps + g.warps).ravel().tolist()
        found = []
        for at in np.flatnonzero(g.warps_of(g.mask)).tolist():
            pairs = zip(observed, columns, strict=True)
            details = tuple((step, it) for (step, _, _), x in pairs if (it := x[at]) is not None)
            visit = self.visits.setdefault(Visit(block, details), len(self.visits))
            found.append((self.paths[rows[at]], visit))
        return found

    def _details(
        self, g: Group, step: Step, active: Value, values: tuple[Value, ...]
    ) -> list[Detail | None]:
        """For each warp, its first lane's values; for an mbarrier, an update for each address."""
        assert step.effect
        some = g.warps_of(active).ravel().tolist()
        if step.effect.kind == "mbarrier" and not step.instruction.has("PHASECHK"):
            lanes, addresses, counts = (g.spread(x).reshape(-1, 32) for x in (active, *values))
            size = self._inputs.cluster
            return [
                _updates(step, addresses[at][lanes[at]], counts[at][lanes[at]], size)
                if runs
                else None
                for at, runs in enumerate(some)
            ]
        lane = first_lane(active)
        columns = [g.spread(from_lanes(each, lane), 1).ravel().tolist() for each in values]
        return [tuple(x[at] for x in columns) if runs else None for at, runs in enumerate(some)]

    def mark(self) -> tuple[list[int], int]:
        return [len(path) for path in self.paths], len(self.l1)

    def repeat(
        self, before: tuple[list[int], int], start: tuple[list[int], int], times: int
    ) -> None:
        periods = [path[at:] for path, at in zip(self.paths, start[0], strict=True)]
        visits, written = list(self.visits), times
        details = (x for at in set().union(*periods) for x, _ in visits[at].details)
        # Warps that meet at barriers must all leave out the same periods.
        if all(periods) or not any(x.effect and "barrier" in x.effect.kind for x in details):
            written = min(times, max(_WRITTEN_VISITS // sum(map(len, periods)), _WRITTEN_PERIODS))
        if sum(map(len, self.paths)) + sum(map(len, periods)) * written > MAX_VISITS:
            raise too_long(self._inputs, visits[max(periods, key=len)[-1]].block)
        for path, period in zip(self.paths, periods, strict=True):
            path.extend(period * written)
            if period and written < times:
                rest = Visit(visits[period[-1]].block, (), tuple(period), times - written)
                path.append(self.visits.setdefault(rest, len(self.visits)))
        self.l1.repeat(before[1], start[1], times)


def _updates(step: Step, addresses: Array, values: Array, blocks: int) -> Detail:
    """Each address, with its arrivals and its bytes; or with its count, if it is initialised."""
    assert step.effect
    i, pairs = step.instruction, list(zip(addresses.tolist(), values.tolist(), strict=True))
    lanes = Counter(pairs[: step.effect.lanes]).items()
    if i.has("EXCH"):
        return tuple((address, initial_count(value), 0) for (address, value), _ in lanes)
    return tuple(
        (at, arrivals_of(i, x) * n, bytes_expected(i, x) * n)
        for (address, x), n in lanes
        for at, is_named in signalled(i, address, x, blocks)
        if is_named
    )
