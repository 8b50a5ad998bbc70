"""Writing out, as straight-line Python, the launch of one form of call.

The form is the arguments' types, and which of them go by keyword. A loop over the arguments, with
a call for each, would take twice as long.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from nvdsl.errors import Error
from nvdsl.frontend.annotations import COMPILE_TIME
from nvdsl.frontend.arguments import ALWAYS_CONSTANT, Parameters, group_members, meanings_in
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.frontend.functions import Func
from nvdsl.frontend.rehearsal import rehearsing
from nvdsl.frontend.shortcuts.tokens import Unusual, constant_token, describe
from nvdsl.language import tracing
from nvdsl.language.types import as_dtype
from nvdsl.language.values import is_number
from nvdsl.runtime.arrays import DeviceArray, require_view
from nvdsl.runtime.launch import Geometry, Memo, is_plain_tensor, setting
from nvdsl.runtime.streams import launch_stream
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.views import ArrayView

# Each lists `tokens.FACTS` things about an array. PyTorch's change in place, so all is asked anew.
_VIEW_FACTS = "{0}.address, {1}, {0}.shape, {0}.strides, {0}.device, {0}.writable"
_TENSOR_FACTS = "{0}.data_ptr(), {0}.dtype, {0}.shape, {0}.stride(), {0}.get_device(), {0}.is_neg()"
_SETTINGS = ["geometry.kind", "setting(b'NVDSL_CHECK_BOUNDS')", "setting(b'NVDSL_DEVICE')"]

_FUNCTIONS = """
def take_apart(geometry, args, kwargs):
{reading}
    return ({call}), ({arrays}), ({numbers})

def launch(geometry, stream, /, *args, **kwargs):
    try:
{reading_in_try}
        call = {call}
        shortcut, packed, {whereabouts} = recent.get(call) or remember(call, {arrays})
        if tracing() or rehearsing() is not None or not shortcut.guards.hold(): raise Unusual
        block = shortcut.free_blocks.pop() if shortcut.free_blocks else shortcut.new_block()
        shortcut.pack_into(block.memory, 0, packed, {numbers})
    except Exception:
        block = None
    if block is None:
        __tracebackhide__ = True
        return otherwise(geometry, stream, *args, **kwargs)
    try:
        if stream is None and {one_stream}:
            handle = (ask and ask()) or 0
        else:
            handle = launch_stream(stream, shortcut.device, ({views}))
        queue = shortcut.queues.get((geometry, handle)) or shortcut.prepare(geometry, handle)
        queue(block.address)
    except Error as error:
        raise for_the_caller(error) from error.__cause__
    shortcut.free_blocks.append(block)
"""
_NAMESPACE: dict[str, Any] = {
    **{used.__name__: used for used in (Error, Unusual, constant_token, for_the_caller)},
    **{used.__name__: used for used in (group_members, launch_stream, require_view)},
    "rehearsing": rehearsing,
    "setting": setting,
    "tracing": tracing._current.get,
}


class _Code(str):
    """An expression, where a value could also stand."""


class Launcher:
    """For calls of the form that `args` and `kwargs` have."""

    #: What `describe` needs of a call, its arrays, and its numbers. Raises Unusual at another form.
    take_apart: Callable[[Geometry, Sequence[Any], dict[str, Any]], Any]
    launch: Callable[..., None]

    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        #: By the key that `describe` gives.
        self.shortcuts = Memo()
        #: By all that there is to know of a call but its numbers, grid and stream.
        self.recent = Memo()
        self._namespace: dict[str, Any] = dict(
            _NAMESPACE, recent=self.recent, remember=self._remember
        )
        self._checks: list[str] = []
        self._reads: list[str] = []
        self._fixed = [*_SETTINGS]
        self._numbers: list[str] = []
        #: For each array: its name, its facts, and what knows its stream.
        self._arrays: list[tuple[str, str, str]] = []

        self._require("len(args)", "!=", len(args))
        self._require("len(kwargs)", "!=", len(kwargs))
        self._checks += [f"if {key!r} not in kwargs: raise Unusual" for key in kwargs]
        spelled = parameters.in_order(
            [_Code(f"args[{position}]") for position in range(len(args))],
            {key: _Code(f"kwargs[{key!r}]") for key in kwargs},
        )
        values = parameters.in_order(args, kwargs)
        self._take("v", map(self._spell, spelled), values, parameters.meanings)
        # The name puts it among nvdsl's own files, so that errors are placed at its caller.
        exec(compile(self._source(), f"{__file__} (written out)", "exec"), self._namespace)
        self.take_apart, self.launch = self._namespace["take_apart"], self._namespace["launch"]

    def pass_others_to(self, launch: Callable[..., None]) -> None:
        self._namespace["otherwise"] = launch

    def _remember(self, call: tuple[Any, ...], *arrays: Any) -> Any:
        key, packed, whereabouts = describe(call, arrays)
        return self.recent.keep(call, (self.shortcuts[key], packed, *whereabouts))

    def _source(self) -> str:
        arrays, facts, views = zip(*self._arrays, strict=True)
        asks = [f"{view}.current_stream" for view in views]
        reading = "\n".join(self._checks + self._reads)
        return _FUNCTIONS.format(
            reading=textwrap.indent(reading, " " * 4),
            reading_in_try=textwrap.indent(reading, " " * 8),
            call=_listed([*self._fixed, *facts]),
            numbers=_listed(self._numbers),
            arrays=_listed(arrays),
            views=_listed(views),
            whereabouts=_listed(f"{array}_whereabouts" for array in arrays),
            one_stream=" is ".join([f"(ask := {asks[0]})", *(asks[1:] or ["ask"])]),
        )

    def _named(self, value: Any) -> str:
        self._namespace[name := f"known{len(self._namespace)}"] = value
        return name

    def _spell(self, part: Any) -> str:
        """An argument, what `*args` or `**kwargs` gathers, or a default."""
        if type(part) is tuple and part and isinstance(part[0], _Code):
            return f"({_listed(part)})"
        if type(part) is dict and any(isinstance(code, _Code) for code in part.values()):
            # Its order is the caller's, and a kernel can see that.
            return f"{{key: value for key, value in kwargs.items() if key in {self._named(part)}}}"
        return part if isinstance(part, _Code) else self._named(part)

    def _require(self, expression: str, differs: str, expected: Any) -> None:
        self._checks.append(f"if {expression} {differs} {self._named(expected)}: raise Unusual")

    def _take(
        self, stem: str, spelled: Iterable[str], values: Iterable[Any], meanings: Iterable[Any]
    ) -> None:
        parts = zip(spelled, values, meanings, strict=True)
        for position, (expression, value, meaning) in enumerate(parts):
            self._checks.append(f"{(name := f'{stem}_{position}')} = {expression}")
            if meaning is COMPILE_TIME:
                self._fixed.append(f"{name} if type({name}) is int else constant_token({name})")
            else:
                self._require(f"type({name})", "is not", type(value))
                self._add(name, value, meaning)

    def _add(self, name: str, value: Any, meaning: Any) -> None:
        if type(value) in (bool, int, float):
            self._numbers.append(name)
        elif is_number(value):
            if not isinstance(value, np.generic) or meaning not in (None, as_dtype(value.dtype)):
                raise Unusual
            self._numbers.append(f"{name}.tobytes()")
        elif is_plain_tensor(value):
            self._arrays.append((name, _TENSOR_FACTS.format(name), f"{name}_whereabouts"))
        elif reading := _view_reading(type(value)):
            view, is_map = f"{name}_view", isinstance(value, MappedArray)
            self._reads.append(f"{view} = {reading.format(name)}")
            facts = _VIEW_FACTS.format(view, f"{name}._layout" if is_map else f"{view}.dtype")
            self._arrays.append((name if is_map else view, facts, view))
        elif isinstance(value, (*ALWAYS_CONSTANT, FunctionType, Func, type)):
            self._fixed.append(f"constant_token({name})")
        elif (members := group_members(value)) is None or callable(value):
            raise Unusual
        else:
            if isinstance(value, tuple):
                self._require(f"len({name})", "!=", len(value))
                spelled = [f"{name}[{position}]" for position in range(len(value))]
            else:
                self._require(f"tuple({name} := group_members({name}))", "!=", tuple(members))
                spelled = [f"{name}[{self._named(key)}]" for key in members]
            self._take(name, spelled, members.values(), map(meanings_in(type(value)).get, members))


def _listed(expressions: Iterable[str]) -> str:
    return "".join(f"{expression}, " for expression in expressions)


def _view_reading(kind: type) -> str | None:
    if issubclass(kind, MappedArray):
        return "{}._source"
    if kind in (ArrayView, DeviceArray):
        return "{}" if kind is ArrayView else "{}._view"
    is_foreign = hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__dlpack__")
    return "require_view({})" if is_foreign else None
