"""Reading one form of call, written out as straight-line Python.

The form is the arguments' types, and which of them go by keyword. A loop over the arguments, with
a call for each, would take twice as long.
"""

from __future__ import annotations

import itertools
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nvdsl import config
from nvdsl.errors import Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.frontend.functions import Func
from nvdsl.ir import trace
from nvdsl.jit.dynamo import hidden_from_dynamo
from nvdsl.jit.fast_path.constants import constant_token
from nvdsl.language.core.types import as_dtype
from nvdsl.language.core.values import is_number
from nvdsl.runtime.allocations import note_use, settled_queue
from nvdsl.runtime.arrays import DeviceArray, require_view
from nvdsl.runtime.launch import is_plain_tensor, keep
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.ordering import common_stream, in_order, ops_stream
from nvdsl.runtime.spans import VECTOR_BYTES, overlapping
from nvdsl.runtime.streams import stream_handle
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import void_history
from nvdsl.runtime.views import ArrayView, default_stream
from nvdsl.specialisation.annotations import COMPILE_TIME
from nvdsl.specialisation.arguments import ALWAYS_CONSTANT, group_members, meanings_in

MAX_FORMS = 64
#: With more arrays than this, sorting their ranges is quicker than comparing each pair.
_MOST_COMPARED = 8

_VIEW_FACTS = "{0}.shape, {0}.strides, {0}.device, {0}.writable, type({0}.owner)"
# PyTorch's tensors change in place, so all is asked anew.
_TENSOR_FACTS = "{0}.dtype, {0}.shape, {0}.stride(), {0}.get_device(), {0}.is_neg()"

_TAKE_APART = """
def take_apart(args, kwargs):
{reading}
    return ({constants}), ({constants}{facts}), ({arrays}), ({numbers})

def overlap_key(known, {addresses}):
{lookup_alone}
    return overlap
"""


class Unusual(Exception):
    """The call has an argument that only the general path takes."""


class Code(str):
    """An expression, where a value could also stand."""


class _Array(NamedTuple):
    """The names of what the code holds of an array. One of `tensor` and `view` is empty."""

    whole: str
    address: str
    tensor: str
    view: str
    is_map: bool


def overlaps(reaches: Sequence[int], *addresses: int) -> tuple[Any, ...]:
    """Which arrays overlap, and how far apart they start."""
    ranges = [(at + reaches[2 * i], at + reaches[2 * i + 1]) for i, at in enumerate(addresses)]
    groups = [group for group in overlapping(ranges) if len(group) > 1]
    return tuple(
        (i, first, addresses[i] - addresses[first]) for first, *rest in groups for i in rest
    )


#: By the code that is written out.
_CALLED: tuple[Any, ...] = (
    *(Error, Unusual, constant_token, default_stream, for_the_caller, group_members, in_order),
    *(note_use, overlaps, require_view, settled_queue, stream_handle, void_history),
)


def _overlaps_written_out(arrays: Sequence[_Array]) -> str:
    """An expression that tells as much as `overlaps`."""
    if len(arrays) > _MOST_COMPARED:
        return f"overlaps(known[2:], {listed(array.address for array in arrays)})"
    tests, distances = [], []
    for first, second in itertools.combinations(arrays, 2):
        a, b = first.address, second.address
        # A tensor starts at its first element, as it has no negative strides.
        tests.append(
            f"({a} - {b} < {b}_high if {a} > {b} else {b} - {a} < {a}_high)"
            if first.tensor and second.tensor
            else f"{b}_low - {a}_high < {a} - {b} < {b}_high - {a}_low"
        )
        distances.append(f"{a} - {b} if {tests[-1]} else None")
    return f"({listed(distances)}) if {' or '.join(tests) or False} else None"


def listed(expressions: Iterable[str]) -> str:
    return "".join(f"{expression}, " for expression in expressions)


class Form:
    """A subclass gives the text of a function `call`, around the parts that `_parts` lists."""

    #: Gives the key of the constants alone, the key of `layouts`, the arrays and the run-time
    #: numbers. It raises at a call of another form.
    take_apart: Callable[[Sequence[Any], dict[str, Any]], Any]
    call: Callable[..., Any]

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        #: For the calls that differ only in their addresses and run-time numbers: their plans by
        #: `overlaps`, what `common_stream` gave, and the reach of each array in turn.
        self.layouts: dict[Any, Any] = {}
        self._namespace: dict[str, Any] = {
            **{each.__name__: each for each in _CALLED},
            "layouts": self.layouts,
            "observer": current_observer,
            "ops_stream": ops_stream,
            "setting": config.raw,
            "tracing": trace._current.get,
        }
        self._constants = [f"setting({name!r})" for name in config.LAUNCH_VARIABLES]
        self._facts: list[str] = []
        self._numbers: list[str] = []
        self._arrays: list[_Array] = []
        self._reads: list[str] = []
        self._args = [Code(f"arg{position}") for position in range(len(args))]
        self._kwargs = {key: Code(f"keyword{position}") for position, key in enumerate(kwargs)}
        self._checks = [f"({listed(self._args)}) = args"]
        self._require("len(kwargs)", "!=", len(kwargs))
        self._checks += [f"{name} = kwargs[{key!r}]" for key, name in self._kwargs.items()]

    def pass_others_to(self, call: Callable[..., Any]) -> None:
        self._namespace["otherwise"] = call

    def plans_for(self, key: Any, views: Sequence[ArrayView]) -> tuple[dict[Any, Any], Any]:
        """The table that holds the plan for a call with these arrays, and its key there."""
        if any(view.device is None or not view.reach[1] for view in views):
            raise Unusual
        if (known := self.layouts.get(key)) is None:
            reaches = (end for view in views for end in view.reach)
            known = keep(self.layouts, key, ({}, common_stream(views), *reaches))
        return known[0], self._namespace["overlap_key"](known, *[view.address for view in views])

    def _define(self, template: str, **parts: str) -> None:
        if not self._arrays:
            raise Unusual
        source = (_TAKE_APART + template).format(**self._parts(), **parts)
        # The name puts it among nvdsl's own files, so that errors are placed at its caller.
        exec(compile(source, f"{__file__} (written out)", "exec"), self._namespace)
        self.take_apart = self._namespace["take_apart"]
        self.call = hidden_from_dynamo(self._namespace["call"])

    def _parts(self) -> dict[str, str]:
        addresses = [array.address for array in self._arrays]
        reading = [*self._checks, *self._reads]
        shifts = listed(f"{address} & {VECTOR_BYTES - 1}" for address in addresses)
        alignments = f"({' | '.join(addresses)}) & {VECTOR_BYTES - 1} and ({shifts})"
        lookup = [
            f"if not ({' and '.join(addresses)}): raise Unusual",
            f"plans, ask, {listed(f'{a}_low, {a}_high' for a in addresses)} = known",
            f"overlap = {_overlaps_written_out(self._arrays)}",
        ]
        elsewhere = " or ".join(f"{a.view}.owner.is_elsewhere" for a in self._arrays if a.view)
        is_unsettled = f"ask is default_stream and (ops_stream() or {elsewhere})"
        return {
            "reading": indented(reading, 1),
            "reading_in_try": indented(reading, 2),
            "constants": listed(self._constants),
            "facts": listed([*self._facts, alignments]),
            "lookup": indented([*lookup, "plan = plans[overlap]"], 2),
            "lookup_alone": indented(lookup, 1),
            "owners": listed(f"{a.view}.owner" for a in self._arrays if a.view),
            "arrays": listed(array.whole for array in self._arrays),
            "addresses": listed(addresses),
            "numbers": listed(self._numbers),
            "views": listed(a.view or f"require_view({a.tensor})" for a in self._arrays),
            "needs_no_ordering": f"ask and not ({is_unsettled})" if elsewhere else "ask",
        }

    def _note_write(self, array: _Array) -> list[str]:
        """`ArrayView.note_write`, with no view made for it."""
        if array.view:
            return [f"{array.view}.note_write()"]
        # What the public `increment_version` calls, at half its cost.
        torch, tensor = sys.modules["torch"], array.tensor
        forward_mode = f"{self._named(torch.autograd.forward_ad)}._current_level >= 0"
        return [
            f"{self._named(torch._C._increment_version)}(({tensor},))",
            f"if {tensor}.requires_grad or {forward_mode}: void_history({tensor})",
        ]

    def _named(self, value: Any) -> str:
        self._namespace[name := f"known{len(self._namespace)}"] = value
        return name

    def _require(self, expression: str, differs: str, expected: Any) -> None:
        self._checks.append(f"if {expression} {differs} {self._named(expected)}: raise Unusual")

    def _take(
        self, stem: str, spelled: Iterable[str], values: Iterable[Any], meanings: Iterable[Any]
    ) -> None:
        parts = zip(spelled, values, meanings, strict=True)
        for position, (name, value, meaning) in enumerate(parts):
            if not isinstance(name, Code):
                self._checks.append(f"{stem}_{position} = {name}")
                name = f"{stem}_{position}"
            if meaning is COMPILE_TIME:
                self._constants.append(f"{name} if type({name}) is int else constant_token({name})")
            else:
                self._require(f"type({name})", "is not", type(value))
                self._add(name, value, meaning)

    def _add(self, name: str, value: Any, meaning: Any) -> None:
        if type(value) in (bool, int, float):
            self._add_number(name, is_bytes=False)
        elif is_number(value):
            if not isinstance(value, np.generic) or meaning not in (None, as_dtype(value.dtype)):
                raise Unusual
            self._add_number(f"{name}.tobytes()", is_bytes=True)
        elif is_plain_tensor(value):
            self._arrays.append(_Array(name, f"{name}_at", name, "", False))
            self._reads.append(f"{name}_at = {name}.data_ptr()")
            self._facts.append(_TENSOR_FACTS.format(name))
        elif isinstance(value, np.ndarray):
            raise Unusual
        elif reading := _view_reading(type(value)):
            view, is_map = f"{name}_view", isinstance(value, MappedArray)
            self._arrays.append(_Array(name if is_map else view, f"{name}_at", "", view, is_map))
            self._reads += [f"{view} = {reading.format(name)}", f"{name}_at = {view}.address"]
            self._facts += [
                _VIEW_FACTS.format(view),
                f"{name}._layout" if is_map else f"{view}.dtype",
            ]
        elif value is not None:
            self._add_other(name, value)

    def _add_number(self, expression: str, is_bytes: bool) -> None:
        self._numbers.append(expression)

    def _add_other(self, name: str, value: Any) -> None:
        if isinstance(value, (*ALWAYS_CONSTANT, FunctionType, Func, type)):
            self._constants.append(f"constant_token({name})")
        elif (members := group_members(value)) is None or callable(value):
            raise Unusual
        elif isinstance(value, tuple):
            self._add_sequence(name, value, map(meanings_in(type(value)).get, members))
        else:
            self._require(f"tuple({name} := group_members({name}))", "!=", tuple(members))
            spelled = [f"{name}[{self._named(key)}]" for key in members]
            self._take(name, spelled, members.values(), map(meanings_in(type(value)).get, members))

    def _add_sequence(self, name: str, values: Sequence[Any], meanings: Iterable[Any]) -> None:
        self._require(f"len({name})", "!=", len(values))
        self._take(name, [f"{name}[{at}]" for at in range(len(values))], values, meanings)


def indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _view_reading(kind: type) -> str | None:
    if issubclass(kind, MappedArray):
        return "{}._source"
    if issubclass(kind, ArrayView):
        return "{}"
    if kind is DeviceArray:
        return "{}._view"
    is_foreign = hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__dlpack__")
    return "require_view({})" if is_foreign else None


F = TypeVar("F", bound=Form)
_adding = threading.Lock()


class Chain(Generic[F]):
    """A call that one form does not take goes to the next, and from the last to `general`."""

    def __init__(self, general: Callable[..., Any]) -> None:
        self._general = general
        self._forms: list[F] = []
        #: Where calls start, once there is a form.
        self.first: Callable[..., Any] | None = None

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[F, Any] | None:
        """The form of a call, and what its `take_apart` gives."""
        for form in self._forms:
            try:
                return form, form.take_apart(args, kwargs)
            except Exception:
                continue
        return None

    def add(self, make: Callable[[], F], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(self._forms) >= MAX_FORMS:
            raise Unusual
        form = make()
        parts = form.take_apart(args, kwargs)
        form.pass_others_to(self._general)
        with _adding:
            if self._forms:
                self._forms[-1].pass_others_to(form.call)
            self._forms.append(form)
            self.first = self._forms[0].call
        return form, parts
