"""`with nv.region("name"):`, which names a part of a kernel for timelines.

It emits nothing unless the kernel is compiled to record. `runtime/region_records.py` has the format
of the records. They are predicated stores with no branch, so ptxas keeps wgmmas in flight.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nvdsl.device import NamedRegion
from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, named_type, only_if
from nvdsl.ir.trace import current, user_place
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.effects import unobservable
from nvdsl.language.core.indices import grid_dim, launched_block_idx, thread_rank
from nvdsl.language.core.types import i64, u32
from nvdsl.language.core.values import describe, raw, wrap
from nvdsl.language.memory.allocation import variable
from nvdsl.language.target import device_target
from nvdsl.runtime.region_records import (
    HEADER_ROWS,
    NUMBER_BITS,
    PARAMETERS,
    RECORD_BYTES,
    SATURATED,
)

_STORE = """{{
.reg .pred kept;
.reg .b32 limit;
.reg .b64 place;
cvt.u32.u64 limit, $4;
setp.lt.u32 kept, $0, limit;
mad.wide.u32 place, $0, {size}, $3;
@kept st.global.v2.u64 [place], {{$1, $2}};
}}"""


@dataclass(eq=False)
class _Entry:
    """A region whose `with` block is being traced."""

    named: NamedRegion
    outer: tuple[NamedRegion, ...]
    #: If it records: the clock at its start, and a variable that says whether it has ended.
    start: Any = None
    has_ended: Any = None


@dataclass
class RegionState:
    recorder: _Recorder | None
    #: Those that have not ended, outermost first.
    entries: list[_Entry] = field(default_factory=list)


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """Names the code in a `with` block, for an estimate's timeline and for `nv.record_regions`.

    It emits no instruction unless the kernel is being recorded, and waits for nothing. Regions
    nest, and may hold or lie in any branch or loop.

    Args:
        name: Text that is known at compile time, and is not blank.
    """
    trace, target = current(), device_target("nv.region")
    if not isinstance(name, str) or not name.strip():
        raise CompileError(
            f"a region's name is {repr(name) if isinstance(name, str) else describe(name)}",
            'Give text that is known at compile time, as in nv.region("softmax").',
        )
    if not trace.region_state:
        with trace.prologue():
            recorder = _Recorder(target.threads) if target.records_regions else None
        trace.region_state = RegionState(recorder)
    state, scope = trace.region_state, trace.scope
    entry = _Entry(NamedRegion(str(name), user_place()), trace.open_regions)
    if state.recorder:
        state.recorder.begin(entry)
    state.entries.append(entry)
    trace.open_regions += (entry.named,)
    try:
        yield
    finally:
        trace.open_regions, has_ended_early = entry.outer, entry not in state.entries
        state.entries = [each for each in state.entries if each is not entry]
        # An exception that leaves a run-time branch ends the trace.
        if state.recorder and trace.scope is scope:
            # The threads that jumped passed over the early end.
            jumped = only_if(raw(entry.has_ended[()] == 0)) if has_ended_early else None
            with jumped or contextlib.nullcontext():
                state.recorder.end(entry)


def end_region() -> None:
    """Ends the innermost region ahead of its `with` block: see `frontend/rewrite/regions.py`."""
    trace = current()
    state = trace.region_state
    assert state
    entry = state.entries.pop()
    trace.open_regions = entry.outer
    if state.recorder:
        state.recorder.end(entry)


def _clock() -> Any:
    return wrap(assembly("mov.u64 $0, %clock64;", "=l", [], [named_type("i64")])[0], i64)


class _Recorder:
    """Each thread has a column of the buffer, so lanes that have diverged need not agree."""

    def __init__(self, threads: int) -> None:
        #: The number by which records name each region.
        self.numbers: dict[NamedRegion, int] = {}
        self._threads = threads
        self._address, self._limit, self._block = (
            current().entry.add_argument(named_type("i64"), ir.Location.name(f"regions.{name}"))
            for name in PARAMETERS
        )
        self._cursor = variable(0, u32)
        self._cursor[()] = self._slot_in_row(HEADER_ROWS)
        self._store(self._slot_in_row(0), _clock(), convert(0, i64))

    def begin(self, entry: _Entry) -> None:
        self.numbers.setdefault(entry.named, len(self.numbers))
        with unobservable():
            entry.has_ended, entry.start = variable(0, u32), _clock()

    def end(self, entry: _Entry) -> None:
        number = self.numbers[entry.named]
        with unobservable():
            slot = self._cursor[()]
            self._store(slot, entry.start, _clock() - entry.start << NUMBER_BITS | number)
            self._cursor[()] = where(slot < SATURATED, slot + self._threads, slot)
            entry.has_ended[()] = 1

    def finish(self) -> None:
        self._store(self._slot_in_row(1), _clock(), convert(self._cursor[()], i64))

    def _slot_in_row(self, row: int) -> Any:
        """In other blocks it is past any buffer's end."""
        x, y, z = launched_block_idx
        block = x + grid_dim.x * (y + grid_dim.y * z)
        slot = where(block == wrap(self._block, i64), row * self._threads + thread_rank, SATURATED)
        return convert(slot, u32)

    def _store(self, slot: Any, first: Any, second: Any) -> None:
        operands = [raw(slot), raw(first), raw(second), self._address, self._limit]
        assembly(_STORE.format(size=RECORD_BYTES), "r,l,l,l,l", operands, [])


def finish_regions() -> tuple[NamedRegion, ...]:
    """At the kernel's end. Gives `Image.recorded_regions`."""
    state = current().region_state
    if not (state and state.recorder):
        return ()
    state.recorder.finish()
    return tuple(state.recorder.numbers)
