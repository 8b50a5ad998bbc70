"""A trace's calls of `breakpoint()`, each with the variables of the functions that lead to it.

A branch or a loop drops a variable that no later code reads, or that only some paths set. It is
noted there instead, so that a breakpoint can show it and no merge has to change.
"""

from __future__ import annotations

import builtins
import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from nvdsl.device import Stop
from nvdsl.errors import Place
from nvdsl.frontend.captured_state.holders import UNSET
from nvdsl.frontend.debugger import arrays, markers
from nvdsl.frontend.debugger.arrays import Array
from nvdsl.frontend.debugger.variables import Notes, Reader
from nvdsl.frontend.rewrite.syntax import FRAME
from nvdsl.ir.trace import current, is_own_file, tracing
from nvdsl.language.core.values import is_fragment, is_number

_hooked = threading.RLock()


class _Version(NamedTuple):
    """A variable's value on one path."""

    #: The note that says when each thread took that path.
    time: int
    read: Reader
    is_per_thread: bool


@dataclass
class _Dropped:
    """The dropped variables of one call of a rewritten function."""

    #: The note at its start. In a loop, what is older belongs to an earlier call.
    entry: int
    versions: dict[str, list[_Version]] = field(default_factory=dict)

    def read(self, name: str, stop: Stop) -> Any:
        versions = self.versions[name]
        numbers = [self.entry, *(each.time for each in versions)]
        latest = np.argmax([stop.note(number).times for number in numbers], axis=0)
        masks = (stop.threads & (latest == position) for position in range(1, len(numbers)))
        found = [(each, mask) for each, mask in zip(versions, masks, strict=True) if mask.any()]
        values, masks_found = [each.read(stop, at) for each, at in found], [at for _, at in found]
        if len(found) == 1 and (masks_found[0] == stop.threads).all():
            return values[0]
        if found and all(each.is_per_thread for each, _ in found):
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                return _interleaved(values, masks_found, stop)
        if len(found) < 2:
            return values[0] if values else UNSET
        names = (f"{mask.sum()} threads from {mask.argmax()}" for mask in masks_found)
        return dict(zip(names, values, strict=True))


def _interleaved(values: list[Any], masks: list[Array], stop: Stop) -> Array:
    """One array of the numbers or vectors from different paths. It raises if none fits."""
    axes = arrays.thread_axes(stop)
    (length,) = {np.shape(value)[len(axes) :] for value in values}
    data = np.zeros((*axes, *length), np.result_type(*map(np.asarray, values)))
    missing = np.ones(data.shape, np.bool_)
    for value, mask in zip(values, masks, strict=True):
        at = mask.reshape(axes)
        data[at] = np.broadcast_to(value, data.shape)[at]
        missing[at] = np.broadcast_to(np.ma.getmaskarray(value), data.shape)[at]
    return arrays.shown(data, missing)


class Call(NamedTuple):
    """One of the user's functions, as it stands at a breakpoint."""

    code: CodeType
    line: int
    globals: dict[str, Any]
    readers: dict[str, Reader]
    dropped: _Dropped | None

    def variables(self, stop: Stop) -> dict[str, Any]:
        found = {name: read(stop, stop.threads) for name, read in self.readers.items()}
        if self.dropped:
            others = [name for name in self.dropped.versions if name not in found]
            found |= {name: self.dropped.read(name, stop) for name in others}
        return {name: value for name, value in found.items() if value is not UNSET}


class Breakpoint(NamedTuple):
    #: The innermost is first.
    calls: list[Call]
    #: Those of `breakpoint()` itself, as a tuple and a dict.
    arguments: Reader

    @property
    def place(self) -> Place:
        return Place(self.calls[0].code.co_filename, self.calls[0].line)


@dataclass
class Breakpoints:
    sites: list[Breakpoint] = field(default_factory=list)
    #: By the `Frame` of each call.
    dropped: dict[object, _Dropped] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)
    #: The notes whose values do not depend on the thread.
    uniform: set[int] = field(default_factory=set)

    @contextlib.contextmanager
    def notes(self) -> Iterator[Notes]:
        """Their ops do not count against the trace's limit."""
        trace = current()
        count, trace.operations = trace.operations, 0
        yield Notes(self.numbers, self.uniform)
        trace.operations = count

    def add(self, *args: Any, **kwargs: Any) -> None:
        with self.notes() as notes:
            calls = [self._call(frame, notes) for frame in _users_frames()]
            arguments = notes.reader((args, kwargs))
            markers.stop(len(self.sites))
        self.sites.append(Breakpoint(calls, arguments))

    def _call(self, frame: FrameType, notes: Notes) -> Call:
        variables = dict(frame.f_locals)
        readers = {name: notes.reader(v) for name, v in variables.items() if name.isidentifier()}
        is_own = FRAME not in frame.f_code.co_freevars
        dropped = self.dropped.get(variables.get(FRAME)) if is_own else None
        return Call(frame.f_code, frame.f_lineno, frame.f_globals, readers, dropped)


def _users_frames() -> Iterator[FrameType]:
    return (frame for frame in current().frames() if not is_own_file(frame.f_code.co_filename))


@contextlib.contextmanager
def recorded(function: Any) -> Iterator[list[Breakpoint]]:
    """Around a kernel's body. The hook also gets the calls of code that is not rewritten."""
    trace = current()
    if id(builtins.breakpoint) not in trace.python_state.captured.objects:
        yield []
        return
    trace.python_state.breakpoints = own = Breakpoints()

    def hook(*args: Any, **kwargs: Any) -> Any:
        return (own.add if tracing() is trace else outer)(*args, **kwargs)

    with _hooked:
        outer, sys.breakpointhook = sys.breakpointhook, hook
        try:
            yield own.sites
        finally:
            sys.breakpointhook = outer
    own.uniform.update(markers.uniform_notes(function))


def note_entry(frame: object) -> None:
    """At the start of a rewritten function."""
    if (trace := tracing()) and (own := trace.python_state.breakpoints):
        with own.notes() as notes:
            own.dropped[frame] = _Dropped(notes.time())


def note_dropped(variables: Mapping[str, Any]) -> None:
    """Keeps variables of the running function, which a merge is about to unset."""
    own = current().python_state.breakpoints
    kept = {name: v for name, v in variables.items() if v is not UNSET and name.isidentifier()}
    if not (own and kept):
        return
    frames = (each.f_locals.get(FRAME) for each in _users_frames())
    versions = next(own.dropped[each] for each in frames if each in own.dropped).versions
    with own.notes() as notes:
        time = notes.time()
        for name, value in kept.items():
            is_per_thread = is_number(value) and not is_fragment(value)
            versions.setdefault(name, []).append(_Version(time, notes.reader(value), is_per_thread))
