"""Streams and events.

Work runs as late as the rules allow: only when something waits for it. A caller that leaves out
a wait therefore sees stale data every time, and not just on an unlucky day.
"""

import contextlib
import ctypes
import itertools
import sys
import threading
import time
import types
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

import nvdsl as nv
from tests.driver.model.state import Context, Refusal, call, put, require

GLOBAL_MODE, RELAXED_MODE = (
    int(getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{name}"))
    for name in ("GLOBAL", "RELAXED")
)
LIBC = ctypes.CDLL(None)
#: Any other report of the simulator's, such as a race, becomes LAUNCH_FAILED.
FAULT_CODES = {
    "out-of-bounds": "ILLEGAL_ADDRESS",
    "misaligned": "MISALIGNED_ADDRESS",
    "assert": "ASSERT",
    "illegal": "ILLEGAL_INSTRUCTION",
    "deadlock": "LAUNCH_TIMEOUT",
}


@dataclass(eq=False)
class Work:
    context: Context
    action: object
    after: list
    #: By the host's clock: the stand-in knows nothing of a GPU's speed.
    finished_at: float | None = None


@dataclass(eq=False)
class Graph:
    number: int
    mode: int
    handle: int = 0
    #: Each action, with the allocations that it touches.
    actions: list = field(default_factory=list)
    user_objects: list = field(default_factory=list)
    last_replay: Work | None = None
    wrecked: bool = False


@dataclass(eq=False)
class Stream:
    context: Context
    #: Whether it and the default stream wait for each other.
    blocking: bool
    last: Work | None = None
    capture: Graph | None = None


@dataclass(eq=False)
class Event:
    context: Context
    timed: bool
    mark: Work | Graph | None = None


def wreck(graphs, rule, code="STREAM_CAPTURE_UNSUPPORTED"):
    for graph in graphs:
        graph.wrecked = True
    require(not graphs, rule, code)


def forbid_during_capture(driver):
    """For the calls that the driver's manual calls potentially unsafe."""
    if driver.capture_modes.get(threading.get_ident(), GLOBAL_MODE) != RELAXED_MODE:
        graphs = [s.capture for context in driver.contexts for s in context.streams if s.capture]
        wreck([g for g in graphs if g.mode != RELAXED_MODE], "not while a graph is captured")


def find_stream(driver, context, handle):
    """Within `context`. Its first stream is the default one, which handles 0 and 1 name."""
    if not context.streams:
        context.streams.append(Stream(context, blocking=True))
    return context.streams[0] if handle in (0, 1) else driver.find(Stream, handle, context)


def enqueue(stream, action, after=None, touching=()):
    if stream.capture:
        require(not stream.capture.wrecked, "the capture has failed", "STREAM_CAPTURE_INVALIDATED")
        stream.capture.actions.append((action, touching))
        return
    for allocation in touching:
        require(allocation.in_graph or not allocation.is_freed, "the memory has been freed")
    default, partners = stream.context.streams[0], [stream]
    if stream is default:
        partners = [other for other in stream.context.streams if other.blocking]
        graphs = [other.capture for other in partners if other.capture]
        wreck(graphs, "the default stream would wait for a capture", "STREAM_CAPTURE_IMPLICIT")
    elif stream.blocking:
        partners.append(default)
    stream.last = Work(stream.context, action, [after, *(other.last for other in partners)])
    for allocation in touching:
        made_on, making = allocation.making
        in_order = made_on is stream or follows(stream.last, making)
        require(in_order, "the work does not wait for the allocation of its memory")
        allocation.users[stream] = stream.last


def follows(work, earlier):
    """Whether `earlier` is sure to be over when `work` starts. What is finished was waited for."""
    if earlier is None or earlier.finished_at:
        return True
    pending, seen = [work], set()
    while pending and earlier not in seen:
        if (each := pending.pop()) and each not in seen:
            seen.add(each)
            pending += each.after
    return earlier in seen


@contextlib.contextmanager
def _printing_as_c_does(context):
    """A real driver knows nothing of `sys.stdout`, and leaves its text in C's buffer.

    Its own buffer is a ring, in which the newest text overwrites the oldest.
    """
    texts = []
    try:
        with contextlib.redirect_stdout(types.SimpleNamespace(write=texts.append)):
            yield
    finally:
        context.has_printed |= bool(texts)
        sizes = itertools.accumulate(len(text.encode()) for text in reversed(texts))
        kept = sum(size <= context.printf_bytes for size in sizes)
        LIBC.printf(b"%s", "".join(texts[len(texts) - kept :]).encode())


def _perform(driver, context, action):
    counts = driver.settings.counts_instructions
    profile = driver.simulator.profile() if counts else contextlib.nullcontext(())
    with _printing_as_c_does(context), profile as launches:
        action()
        driver.simulator.synchronize()
    for launch in launches:
        driver.instructions += sum(line.warp_instructions for line in launch.lines.values())


def complete(driver, goal):
    pending = [goal]
    while pending:
        work = pending.pop()
        if work is None or work.finished_at:
            continue
        if work.after:
            pending += [work, *work.after]
            work.after = []
            continue
        try:
            if not work.context.spoiled:
                _perform(driver, work.context, work.action)
        except nv.Error as error:
            print(f"stand-in driver: {error}", file=sys.stderr)
            driver.faults.append(error)
            work.context.spoiled = FAULT_CODES.get(getattr(error, "kind", ""), "LAUNCH_FAILED")
        counts = driver.settings.counts_instructions
        work.finished_at = driver.instructions / 1e6 if counts else time.perf_counter()
        work.action = None
    if goal and goal.context.spoiled:
        raise Refusal(goal.context.spoiled)


def drain(driver, context):
    # The newest stream goes first, which upsets a caller that counts on the order of issue.
    for stream in reversed(context.streams):
        complete(driver, stream.last)


def nothing():
    pass


@call()
def cuCtxSynchronize(driver, context):
    wreck([s.capture for s in context.streams if s.capture], "not while a graph is captured")
    drain(driver, context)


@call()
def cuStreamCreate(driver, context, out, flags):
    require(flags in (0, 1), "unknown flags")
    find_stream(driver, context, 0)
    context.streams.append(Stream(context, blocking=not flags))
    put(out, driver.new_handle(context.streams[-1]))


@call(needs="init")
def cuStreamDestroy(driver, handle):
    driver.find(Stream, handle)
    del driver.objects[handle]


@call(needs="any context")
def cuStreamGetCtx(driver, current, handle, out):
    context = driver.find(Stream, handle).context if handle > 1 else current
    require(context, "no context is current", "INVALID_CONTEXT")
    put(out, context.handle)


@call()
def cuStreamSynchronize(driver, context, handle):
    stream = find_stream(driver, context, handle)
    wreck([stream.capture] if stream.capture else [], "the stream is being captured")
    forbid_during_capture(driver)
    enqueue(stream, nothing)
    complete(driver, stream.last)


@call()
def cuStreamWaitEvent(driver, context, handle, event, flags):
    require(flags == 0, "unknown flags")
    stream, mark = find_stream(driver, context, handle), driver.find(Event, event).mark
    if isinstance(mark, Graph):
        is_open = any(other.capture is mark for other in context.streams)
        require(is_open, "the event was recorded in a capture that has ended")
        graphs = [mark] * (stream is context.streams[0])
        wreck(graphs, "the default stream cannot join a capture", "STREAM_CAPTURE_IMPLICIT")
        stream.capture = mark
    else:
        graphs = [stream.capture] if stream.capture and mark else []
        wreck(graphs, "the event lies outside the capture", "STREAM_CAPTURE_ISOLATION")
        enqueue(stream, nothing, mark)


@call()
def cuEventCreate(driver, context, out, flags):
    timed = not flags & int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    put(out, driver.new_handle(Event(context, timed)))


@call(needs="init")
def cuEventDestroy(driver, handle):
    driver.find(Event, handle)
    del driver.objects[handle]


@call()
def cuEventRecord(driver, context, event, handle):
    event, stream = driver.find(Event, event, context), find_stream(driver, context, handle)
    enqueue(stream, nothing)
    event.mark = stream.capture or stream.last


@call()
def cuEventQuery(driver, context, event):
    forbid_during_capture(driver)
    mark = driver.find(Event, event).mark
    require(not isinstance(mark, Graph), "the event was captured", "CAPTURED_EVENT")
    if mark and not mark.finished_at:
        raise Refusal("NOT_READY")


@call()
def cuEventSynchronize(driver, context, event):
    forbid_during_capture(driver)
    mark = driver.find(Event, event).mark
    require(not isinstance(mark, Graph), "the event was captured", "CAPTURED_EVENT")
    complete(driver, mark)


@call()
def cuEventElapsedTime(driver, context, out, *handles):
    start, end = events = [driver.find(Event, handle) for handle in handles]
    for event in events:
        usable = event.timed and isinstance(event.mark, Work)
        require(usable, "the event has no time", "INVALID_HANDLE")
        require(event.mark.finished_at, "the event has not happened yet", "NOT_READY")
    put(out, 1000 * (end.mark.finished_at - start.mark.finished_at), ctypes.c_float)
