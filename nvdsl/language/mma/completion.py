"""How a product completes: when its sum may be read, and when its tiles may be refilled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, nvvm
from nvdsl.ir.tensor_cores import words
from nvdsl.ir.trace import Scope, current
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.mma.operands import from_words
from nvdsl.language.target import device_target

MAX_PENDING = 7


class Release(NamedTuple):
    """The ways in which a pipeline's slot can be handed back."""

    now: Callable[[], None]
    #: Makes this the held slot, in place of one that is released. None in a ring of one stage.
    hold: Callable[[], None] | None
    #: Releases the held slot, if there is one.
    held: Callable[[], None]


class Event(NamedTuple):
    scope: Scope
    completion: Completion
    #: Whether all products were waited for. If not, one was issued.
    is_wait: bool = False


@dataclass
class InFlight:
    """What a trace has seen of asynchronous products."""

    events: list[Event] = field(default_factory=list)
    #: Each `Release.held` that a wait for all products must call.
    held: list[Callable[[], None]] = field(default_factory=list)


def _in_flight() -> InFlight:
    trace = current()
    trace.products = trace.products or InFlight()
    return trace.products


class Completion:
    """That of an instruction which is done when the next one starts, such as mma.sync."""

    def wait(self, total: Fragment, pending: int) -> Fragment:
        """The sum, once all but the newest `pending` products are done."""
        return total.copy()

    def peek(self, total: Fragment) -> Fragment:
        """The whole sum, with no change to when slots are released."""
        return total

    def release(self, slot: Release, events: list[Event]) -> None:
        """Hands back a slot, whose tiles were in use during `events`."""
        slot.now()


class CommitGroups(Completion):
    """wgmma's: groups that complete in order (PTX manual, "wgmma.wait_group")."""

    def commit(self) -> None:
        nvvm.wgmma_commit_group_sync_aligned()
        _in_flight().events.append(Event(current().scope, self))

    def wait(self, total: Fragment, pending: int) -> Fragment:
        wait_products(pending)
        return from_words(pin(words(raw(total))), total.dtype, total._layout)

    def peek(self, total: Fragment) -> Fragment:
        nvvm.wgmma_wait_group_sync_aligned(0)
        return from_words(pin(words(raw(total))), total.dtype, total._layout)

    def release(self, slot: Release, events: list[Event]) -> None:
        """One step later, so that the tensor cores do not run dry: this step's groups go on."""
        scope = current().scope
        if events[-1] == Event(scope, self, is_wait=True):
            slot.now()
            return
        # A group under a branch or in a loop may not have been issued, and does not count.
        newest = min(events.count(Event(scope, self)), MAX_PENDING)
        if not newest or slot.hold is None:
            wait_products(0)
            slot.now()
            return
        wait_products(newest)
        slot.hold()
        if slot.held not in _in_flight().held:
            _in_flight().held.append(slot.held)


SYNCHRONOUS, COMMIT_GROUPS = Completion(), CommitGroups()


@contextlib.contextmanager
def released_after_products(slot: Release) -> Iterator[None]:
    """Releases a slot as the instruction that reads it, if any, says."""
    events = _in_flight().events
    first = len(events)
    yield
    issued = (event.completion for event in events[first:] if not event.is_wait)
    next(issued, SYNCHRONOUS).release(slot, events[first:])


def pin(registers: Any) -> Any:
    """Keeps LLVM from moving code that touches a vector of registers across a fence or a wait.

    Those name no registers, and no op can tie any to them, so this is empty inline PTX.
    """
    constraints = "=f,0" if isinstance(registers.type.element_type, ir.F32Type) else "=r,0"
    return assembly("", constraints, [registers], [registers.type])[0]


def wait_products(pending: int = 0) -> None:
    """Waits for this warpgroup's `acc += a @ b`, without reading a sum: `wgmma.wait_group`.

    Each warp waits for its own part, so the tiles may be refilled once every warp has passed a
    barrier or released the slot.

    Args:
        pending: How many of the newest `+=` may stay in flight: 0 to 7, known at compile time.

    Limits:
        The whole warpgroup calls it. Products into tensor memory are waited for with
        `MBarrier.arrive_after_products`.

    GPUs:
        All. Except on sm_90a it is no instruction, since `mma.sync` has read its tiles once it is
        issued.
    """
    pending = static_integer(pending, "pending", 0, MAX_PENDING)
    if not device_target("nv.wait_products").arch.has("wgmma"):
        # mma.sync has read its tiles by the time it is issued.
        return
    nvvm.wgmma_wait_group_sync_aligned(pending)
    if pending == 0:
        _in_flight().events.append(Event(current().scope, COMMIT_GROUPS, is_wait=True))
        for release in _in_flight().held:
            release()
