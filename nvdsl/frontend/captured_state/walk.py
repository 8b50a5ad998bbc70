"""Captured state: all that a kernel's code can use of what exists before it is traced.

The walk reads the bytecode (uses.py), follows the paths that it spells out (paths.py), and lets
what lies at a path's end escape (escapes.py). Every table that it reads on the way gets a holder,
which guards.py checks at each launch.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from nvdsl.errors import Place
from nvdsl.frontend.captured_state import escapes, implicit_calls, paths
from nvdsl.frontend.captured_state.holders import (
    AttributesHolder,
    Contents,
    GeneratorHolder,
    Holder,
    NamesHolder,
)
from nvdsl.frontend.captured_state.implicit_calls import is_torch_module
from nvdsl.frontend.captured_state.worklist import Blame, Worklist
from nvdsl.frontend.signatures import signature_of
from nvdsl.language.core import kinds


class Argument(NamedTuple):
    """A compile-time argument, or a compile-time member of one."""

    value: Any
    #: Its parameter's position, if it is the whole argument.
    position: int | None = None
    #: Whether `value` is the class of an argument that the trace makes again.
    is_class: bool = False


class CapturedState(Worklist):
    def __init__(
        self, function: Any = None, arguments: Iterable[Argument] = (), read: Iterable[Any] = ()
    ) -> None:
        super().__init__(function, read)
        #: What each holder held when it was found.
        self.holders: dict[Holder, Contents] = {}
        #: Roots found while tracing, for `again` to replay: a method and its arguments.
        self._discovered: list[tuple[Any, ...]] = []
        self._arguments = list(arguments)
        if function is not None:
            self._start(function, self._arguments)
            self._walk()

    @property
    def introspects(self) -> bool:
        """Whether code that is not rewritten asks what an object is."""
        undecorated = self.functions.keys() - self.decorated
        return bool(self.models) or any(map(self.functions.get, undecorated))

    def guarded(self) -> list[Holder]:
        """What a launch checks: not random state, nor new attributes unless code tests for them."""
        ignored = (
            (GeneratorHolder,) if self.handles_missing else (GeneratorHolder, AttributesHolder)
        )
        return [holder for holder in self.holders if not isinstance(holder, ignored)]

    def again(self) -> CapturedState:
        """Repeats the walk, for when the trace has changed captured state."""
        captured = CapturedState(self.entry, self._arguments, self.arrays.read)
        for step, *arguments in self._discovered:
            step(captured, *arguments)
        return captured

    def watch(self, logger: logging.Logger) -> None:
        """Adds a logger that the traced code got from `logging.getLogger`."""
        self._discovered.append((CapturedState.watch, logger))
        self.use(logger, (), logger.name, None)
        self._walk()

    def call(self, model: Any, place: Place) -> None:
        self._discovered.append((CapturedState.call, model, place))
        label = self.models.get(id(model), "")
        # PyTorch's own code may call any layer inside.
        for name, part in model.named_modules() if is_torch_module(type(model)) else [("", model)]:
            names: list[tuple[str, Blame]] = [("__call__", place), ("forward", place)]
            escapes.look_up(self, part, names, f"{label}.{name}".rstrip("."), place)
        self._walk()

    def update(self) -> None:
        if self.later:
            later, self.later = self.later, []
            for look in later:
                look()
            self._walk()

    def _start(self, function: FunctionType, arguments: Iterable[Argument]) -> None:
        place = Place(function.__code__.co_filename, function.__code__.co_firstlineno)
        self.use(function, (), function.__name__, place)
        for value, position, is_class in arguments:
            if kinds.is_constant(value):
                continue
            if is_class:
                self.objects[id(value)] = value
                methods = implicit_calls.methods_of_instances(value)
                escapes.expose(self, value, value.__name__, place, methods)
            elif position is None:
                self.use(value, (), "an argument", place)
            else:
                name = list(signature_of(function).parameters)[position]
                paths.pass_argument(self, function, name, value, name, place)

    def _walk(self) -> None:
        while self.pending or any(e.names_done < len(self.names) for e in self.escaped):
            while self.pending:
                value, path, label, blame = self.pending.popleft()
                if path:
                    paths.step(self, value, path, label, blame)
                else:
                    escapes.escape(self, value, label, blame)
            for escaped in self.escaped:
                names, escaped.names_done = self.names[escaped.names_done :], len(self.names)
                look_up = escapes.take_as_paths if escaped.is_foreign else escapes.look_up
                look_up(self, escaped.value, names, escaped.label, escaped.blame)
        for holder in self.namespaces.holders.values():
            if isinstance(holder, NamesHolder) or holder not in self.holders:
                self.holders[holder] = holder.read() | self.holders.get(holder, {})
