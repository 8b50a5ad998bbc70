"""The binder: straight-line Python for the calls that have the same argument types and keywords.

A loop over the arguments, with a call for each, would take twice as long.
"""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nvdsl import config
from nvdsl.errors import Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.ir import trace
from nvdsl.jit.dynamo import hidden_from_dynamo
from nvdsl.jit.fast_path import overlap
from nvdsl.jit.fast_path.constants import constant_key
from nvdsl.jit.fast_path.plans import Frame, Unsupported
from nvdsl.language.core.values import is_number
from nvdsl.runtime.allocations import note_use, settled_queue
from nvdsl.runtime.arrays import DeviceArray, require_view
from nvdsl.runtime.launch import is_plain_tensor
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.ordering import ops_stream
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.streams import stream_handle
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import void_history
from nvdsl.runtime.views import ArrayView, default_stream
from nvdsl.specialisation.annotations import COMPILE_TIME
from nvdsl.specialisation.arguments import Parameters, group_members, meanings_in

if TYPE_CHECKING:
    from nvdsl.jit.fast_path.cache import LaunchCache

# The fallback runs outside the handler, so that its errors are not chained to ours.
_TEMPLATE = """
def call(config, {arguments}):
    __tracebackhide__ = True
    geometry, stream = config
    try:
        fallback = next_binder
{match_types}
        fallback, arrays = general, None
{read_arrays}
        if tracing() or observer() or {is_differentiated} or not ({are_plain}):
            raise Unsupported
        key = {constants}{layouts}
        entry = entries.get(key) or add_entry(key, arrays := with_views({arrays}))
        plans, {bounds} = entry
        plan = plans.get(overlap := {overlap})
        if not (plan and {is_current}):
            miss = Miss(binder, ({constants}), arrays or with_views({arrays}), plans, overlap)
            fallback = partial(on_miss, miss)
            raise Unsupported
        frame = plan.frames.pop() if plan.frames else Frame(plan)
        plan.pack_into(frame.memory, 0, {addresses}{numbers}plan.constants)
    except Exception:
        frame = None
    if frame is None:
        return fallback(config, args, kwargs)
    try:
        new = plan.complete(frame.memory, {like}, ({addresses})) if plan.is_incomplete else ()
        current_stream = plan.current_stream
        if current_stream and not ({are_elsewhere}) and (
            stream is None or stream_handle(stream, plan.device) == current_stream()
        ):
            key = geometry, current_stream()
            (frame.launchers.get(key) or frame.prepare(key))()
{note_writes}
        elif current_stream is default_stream and (queue := settled_queue(stream, {owners})):
            frame.launch(geometry, queue.handle)
            note_use(queue, {owners})
        else:
            new = plan.launch_in_order(frame, geometry, stream, {like}, ({arrays}), new)
    except Error as error:
        raise for_the_caller(error) from error.__cause__
    plan.frames.append(frame)
    return new[0] if plan.has_result else {out}
"""
# A PyTorch tensor's layout can change in place, so each call reads all of it.
_TENSOR_LAYOUT = "{0}.dtype, {0}.shape, {0}.stride(), {0}.get_device()"
_VIEW_LAYOUT = "{0}.shape, {0}.strides, {0}.device, {0}.writable, type({0}.owner)"


class Miss(NamedTuple):
    """A call that has no plan, as its binder read it."""

    binder: Binder
    constants: tuple[Hashable, ...]
    arrays: list[ArrayView | MappedArray]
    #: The plan belongs at `plans[overlap]`.
    plans: dict[Hashable, Any]
    overlap: Hashable


class _Array(NamedTuple):
    """The variables that hold an array argument. PyTorch's tensors have no `view`."""

    name: str
    address: str
    view: str = ""
    is_map: bool = False
    #: Whether autograd may follow it.
    may_be_torch: bool = True


class Binder:
    """Made from one call, whose types and keywords the generated `call` then matches."""

    call: Callable[..., Any]

    def __init__(
        self, cache: LaunchCache, parameters: Parameters, args: Sequence[Any], kwargs: Any
    ) -> None:
        self._is_op = cache.is_op
        self._globals: dict[str, Any] = {}
        self._matches: list[str] = []
        self._reads: list[str] = []
        self._constants = [str(len(cache.binders)), *([] if cache.is_op else ["geometry.kind"])]
        self._constants += [f"setting({name!r})" for name in config.LAUNCH_VARIABLES]
        self._layouts: list[str] = []
        self._arrays: list[_Array] = []
        self._numbers: list[str] = []
        #: The type of each run-time number, and the parameter that each array belongs to.
        self.number_types: list[type] = []
        self.array_parameters: list[str] = []
        #: An op's traces capture state that may change only if it is passed the caller's code.
        self.is_guarded = not cache.is_op
        self._add_call(parameters, args, kwargs)
        if not self._arrays:
            raise Unsupported
        self._generate(cache)

    def chain_to(self, call: Callable[..., Any]) -> None:
        """Sets what takes the calls of other types."""
        self._globals["next_binder"] = call

    def _add_call(self, parameters: Parameters, args: Sequence[Any], kwargs: Any) -> None:
        positional = [(f"arg{at}", value) for at, value in enumerate(args)]
        keywords = {key: (f"keyword{at}", kwargs[key]) for at, key in enumerate(kwargs)}
        self._matches.append(f"({_listed(name for name, _ in positional)}) = args")
        self._matches.append(f"if len(kwargs) != {len(kwargs)}: raise Unsupported")
        self._matches += [f"{name} = kwargs[{key!r}]" for key, (name, _) in keywords.items()]
        self._out = keywords["out"][0] if self._is_op and "out" in keywords else None
        given = parameters.signature.bind(*positional, **keywords).arguments
        listed = parameters.signature.parameters.values()
        for parameter, meaning in zip(listed, parameters.meanings, strict=True):
            for name, value in self._given_for(parameter, given.get(parameter.name), kwargs):
                self._add(name, value, meaning)
            self.array_parameters += [
                parameter.name for _ in self._arrays[len(self.array_parameters) :]
            ]

    def _given_for(self, parameter: inspect.Parameter, given: Any, kwargs: Any) -> Iterable[Any]:
        """The variable and the value of each argument that a parameter takes."""
        if parameter.kind is parameter.VAR_POSITIONAL:
            return given or ()
        if parameter.kind is parameter.VAR_KEYWORD:
            # A kernel can see their order.
            self._require("tuple(kwargs)", "!=", tuple(kwargs))
            return (given or {}).values()  # type: ignore[no-any-return]
        if given is None:
            return [] if self._is_op else [(self._named(parameter.default), parameter.default)]
        return [given]

    def _add(self, name: str, value: Any, meaning: Any) -> None:
        """Follows `Arguments._add`, so that arrays and numbers come in the same order."""
        if meaning is COMPILE_TIME:
            self._constants.append(f"{name} if type({name}) is int else constant_key({name})")
            return
        self._require(f"type({name})", "is not", type(value))
        if is_number(value):
            self._add_number(name, type(value))
        elif is_plain_tensor(value):
            self._arrays.append(_Array(name, f"{name}_at"))
            self._reads.append(f"{name}_at = {name}.data_ptr()")
            self._layouts.append(_TENSOR_LAYOUT.format(name))
        elif get_view := _view_getter(type(value)):
            view, is_map = f"{name}_view", isinstance(value, MappedArray)
            self._arrays.append(
                _Array(name, f"{name}_at", view, is_map, type(value) is not DeviceArray)
            )
            self._reads += [f"{view} = {get_view.format(name)}", f"{name}_at = {view}.address"]
            self._layouts.append(_VIEW_LAYOUT.format(view))
            self._layouts.append(f"{name}._layout" if is_map else f"{view}.dtype")
        elif isinstance(value, tuple | list):
            self._require(f"len({name})", "!=", len(value))
            self._add_members(name, name, enumerate(value), value)
        elif not callable(value) and (members := group_members(value)) is not None:
            self._require(f"tuple({name}_all := group_members({name}))", "!=", tuple(members))
            self._add_members(name, f"{name}_all", members.items(), value)
        elif value is not None:
            self.is_guarded |= callable(value)
            self._constants.append(f"constant_key({name})")

    def _add_members(self, name: str, container: str, members: Iterable[Any], group: Any) -> None:
        meanings = meanings_in(type(group))
        for at, (key, value) in enumerate(members):
            self._matches.append(f"{name}_{at} = {container}[{self._named(key)}]")
            field = group._fields[at] if hasattr(group, "_fields") else key
            self._add(f"{name}_{at}", value, meanings.get(field))

    def _add_number(self, name: str, kind: type) -> None:
        if not (kind in (bool, int, float) or issubclass(kind, np.generic)):
            raise Unsupported
        value = f"{name}.tobytes()" if issubclass(kind, np.generic) else name
        if self._is_op:
            # An op may compute with it on the host. 0.0 and -0.0 are equal, and their text is not.
            self._constants.append(f"{value} or repr({name})")
        else:
            self._numbers.append(value)
            self.number_types.append(kind)

    def _named(self, value: Any) -> str:
        self._globals[name := f"global{len(self._globals)}"] = value
        return name

    def _require(self, expression: str, differs: str, expected: Any) -> None:
        self._matches.append(
            f"if {expression} {differs} {self._named(expected)}: raise Unsupported"
        )

    def _generate(self, cache: LaunchCache) -> None:
        arrays, low_bits = self._arrays, VECTOR_BYTES - 1
        addresses = [array.address for array in arrays]
        owners = [f"{array.view}.owner" for array in arrays if array.view]
        misalignments = _listed(f"{address} & {low_bits}" for address in addresses)
        alignment = f"({' | '.join(addresses)}) & {low_bits} and ({misalignments})"
        elsewhere = " or ".join(["ops_stream()", *(f"{owner}.is_elsewhere" for owner in owners)])
        unnegated = [f"not {array.name}.is_neg()" for array in arrays if not array.view]
        bounds, overlap_key = overlap.key_source(addresses)
        # The user calls a kernel's first binder itself, with no frame between.
        is_entry = not (cache.is_op or cache.binders)
        source = _TEMPLATE.format(
            arguments="/, *args, **kwargs" if is_entry else "args, kwargs",
            match_types=_indented(self._matches, 2),
            read_arrays=_indented(self._reads, 2),
            is_differentiated=self._is_differentiated() if self._is_op else False,
            are_plain=" and ".join([*addresses, *unnegated]),
            constants=_listed(self._constants),
            layouts=_listed([*self._layouts, alignment]),
            bounds=_listed(bounds),
            arrays=_listed(a.name if a.is_map else a.view or a.name for a in arrays),
            overlap=overlap_key,
            addresses=_listed(addresses),
            numbers=_listed(self._numbers),
            is_current="plan.is_current()" if self.is_guarded else True,
            like=arrays[0].name,
            out=self._out,
            owners=_listed(owners),
            are_elsewhere=bool(owners) and f"current_stream is default_stream and ({elsewhere})",
            note_writes=_indented(self._note_writes(), 3),
        )
        self._globals |= _GLOBALS | {
            "binder": self,
            "entries": cache.entries,
            "add_entry": cache.add_entry,
            "on_miss": cache.on_miss,
            "general": cache.general,
        }
        # The file's name is one of nvdsl's own, so that errors are placed at the caller.
        exec(compile(source, f"{__file__} (generated)", "exec"), self._globals)
        self.call = hidden_from_dynamo(self._globals["call"])

    def _is_differentiated(self) -> str:
        """Whether autograd may want an op's gradient."""
        terms = [
            f"{array.view}.is_differentiated"
            for array in self._arrays
            if array.view and array.may_be_torch
        ]
        if wanted := [f"{array.name}.requires_grad" for array in self._arrays if not array.view]:
            is_enabled = self._named(sys.modules["torch"].is_grad_enabled)
            terms += [f"({' or '.join(wanted)}) and {is_enabled}()", self._in_forward_mode()]
        return " or ".join(terms) or "False"

    def _in_forward_mode(self) -> str:
        return f"{self._named(sys.modules['torch'].autograd.forward_ad)}._current_level >= 0"

    def _note_writes(self) -> Iterable[str]:
        """`ArrayView.note_write` for each written array, with no view made of a tensor."""
        yield f"{_listed(f'{array.name}_written' for array in self._arrays)} = plan.writes"
        for array in self._arrays:
            name, is_written = array.name, f"{array.name}_written"
            if not array.view:
                # What the public `increment_version` calls, at half its cost.
                increment = self._named(sys.modules["torch"]._C._increment_version)
                yield f"if {is_written}: {increment}(({name},))"
                if not self._is_op:
                    has_history = f"{name}.requires_grad or {self._in_forward_mode()}"
                    yield f"if {is_written} and ({has_history}): void_history({name})"
            elif array.may_be_torch:
                yield f"if {is_written}: {array.view}.note_write()"


def _view_getter(kind: type) -> str | None:
    """For a type of array, the expression that gives its view."""
    if issubclass(kind, np.ndarray):
        raise Unsupported
    if issubclass(kind, MappedArray):
        return "{}._source"
    if issubclass(kind, ArrayView):
        return "{}"
    if kind is DeviceArray:
        return "{}._view"
    is_foreign = hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__dlpack__")
    return "require_view({})" if is_foreign else None


def with_views(*arrays: Any) -> list[ArrayView | MappedArray]:
    return [each if isinstance(each, MappedArray) else require_view(each) for each in arrays]


def _listed(expressions: Iterable[str]) -> str:
    return "".join(f"{expression}, " for expression in expressions)


def _indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


_CALLED: tuple[Any, ...] = (
    *(Error, Frame, Miss, Unsupported, constant_key, default_stream, for_the_caller),
    *(functools.partial, group_members, note_use, overlap.sorted_key, require_view, settled_queue),
    *(stream_handle, void_history, with_views),
)
_GLOBALS = {each.__name__: each for each in _CALLED} | {
    "observer": current_observer,
    "ops_stream": ops_stream,
    "setting": config.raw,
    "tracing": trace._current.get,
}
