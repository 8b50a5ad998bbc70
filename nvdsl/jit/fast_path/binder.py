"""The binder: straight-line Python for the calls that have the same argument types and keywords.

A loop over the arguments, with a call for each, would take twice as long.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from nvdsl import config
from nvdsl.errors import ArgumentError, Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.ir import trace
from nvdsl.jit.dynamo import hidden_from_dynamo
from nvdsl.jit.fast_path import overlap
from nvdsl.jit.fast_path.array_kinds import (
    INVALIDATE_GRAD_FN,
    IS_WATCHED,
    TENSOR,
    ArrayKind,
    kind_of,
    torch_names,
    watch_names,
)
from nvdsl.jit.fast_path.constants import constant_key
from nvdsl.jit.fast_path.plans import Frame, Unsupported
from nvdsl.language.core.values import is_number
from nvdsl.runtime.allocations import note_use, sole_stream_of
from nvdsl.runtime.arrays import require_view
from nvdsl.runtime.frameworks import is_torch
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.ordering import ops_stream
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.streams import stream_handle
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import invalidate_grad_fn
from nvdsl.runtime.views import ArrayView, default_stream
from nvdsl.specialisation.annotations import COMPILE_TIME
from nvdsl.specialisation.arguments import Parameters, field_annotations, group_members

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
        if tracing() or observer() or {is_refused}:
            raise Unsupported
        key = {constants}{layouts}
        entry = entries.get(key) or add_entry(key, arrays := with_views({arrays}))
        plans, {bounds} = entry
        plan, constants, maps, current_stream = plans.get(overlap := {overlap}) or NO_PLAN
        if not (plan and {is_current}):
            miss = Miss(binder, ({constants}), arrays or with_views({arrays}), plans, overlap)
            fallback = partial(on_miss, miss)
            raise Unsupported
        frame = plan.frames.pop() if plan.frames else Frame(plan)
        plan.pack_into(frame.memory, 0, {addresses}{numbers}constants)
    except Exception:
        frame = None
    if frame is None:
        return fallback(config, args, kwargs)
    try:
        new = ()
        if maps or plan.allocators or plan.inner_views:
            new = plan.complete(frame.memory, maps, {like}, ({addresses}))
        if current_stream and not ({have_side_stream}) and (
            stream is None or stream_handle(stream, plan.device) == current_stream()
        ):
            key = geometry, current_stream()
            (frame.launchers.get(key) or frame.prepare(key))()
{note_writes}
        elif current_stream is default_stream and (queue := sole_stream_of(stream, {owners})):
            frame.launch(geometry, queue.handle)
            note_use(queue, {owners})
        else:
            new = plan.launch_in_order(frame, geometry, stream, {like}, ({arrays}), new)
    except Error as error:
        raise for_the_caller(error) from error.__cause__
    plan.frames.append(frame)
    return plan.returned(new, {out}) if plan.result_count else {out}
"""


class Miss(NamedTuple):
    """A call that has no plan, as its binder read it."""

    binder: Binder
    constants: tuple[Hashable, ...]
    arrays: list[ArrayView | MappedArray]
    #: What `Plan.bind` gives belongs at `plans[overlap]`.
    plans: dict[Hashable, Any]
    overlap: Hashable


class _UnpicklableName(str):
    """`kernel[grid, block]` is a binder as a method, which pickle would save by this name alone."""

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "kernel[grid, block] holds launches that are prepared for this process, and cannot be "
            "pickled",
            "Pickle the kernel itself, and give the grid and the block after loading it.",
        )


class Binder:
    """Made from one call, whose types and keywords the generated `call` then matches."""

    call: Callable[..., Any]

    def __init__(
        self, cache: LaunchCache, parameters: Parameters, args: Sequence[Any], kwargs: Any
    ) -> None:
        self._is_op, self._yields_to_pytorch = cache.is_op, cache.yields_to_pytorch
        self._globals: dict[str, Any] = {}
        self._matches: list[str] = []
        self._constants = [str(len(cache.binders)), *([] if cache.is_op else ["geometry.kind"])]
        self._constants += [f"setting({name!r})" for name in config.LAUNCH_VARIABLES]
        #: By variable.
        self._arrays: dict[str, ArrayKind] = {}
        self._numbers: list[str] = []
        self.number_types: list[type] = []
        #: An op's traces capture state that may change only if it is passed the caller's code.
        self.is_guarded = not cache.is_op
        self._add_call(parameters, args, kwargs)
        if not self._arrays:
            raise Unsupported
        self._generate(cache)

    @property
    def is_out(self) -> list[bool]:
        """For each array of an op."""
        return [name == self._out for name in self._arrays]

    @property
    def starts_with_tensor(self) -> bool:
        return next(iter(self._arrays.values())) is TENSOR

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
        for parameter, annotation in zip(listed, parameters.annotations, strict=True):
            for name, value in self._given_for(parameter, given.get(parameter.name), kwargs):
                self._add(name, value, annotation)

    def _given_for(self, parameter: inspect.Parameter, given: Any, kwargs: Any) -> Iterable[Any]:
        """The variable and the value of each argument that a parameter takes."""
        if parameter.kind is parameter.VAR_POSITIONAL:
            return given or ()
        if parameter.kind is parameter.VAR_KEYWORD:
            # A kernel can see their order.
            self._require("tuple(kwargs)", "!=", tuple(kwargs))
            return (given or {}).values()
        if given is None:
            return [] if self._is_op else [(self._named(parameter.default), parameter.default)]
        return [given]

    def _add(self, name: str, value: Any, annotation: Any) -> None:
        """Follows `Arguments._add`, so that arrays and numbers come in the same order."""
        if annotation is COMPILE_TIME:
            self._constants.append(f"{name} if type({name}) is int else constant_key({name})")
            return
        self._require(f"type({name})", "is not", type(value))
        if is_number(value):
            self._add_number(name, type(value))
        elif kind := kind_of(value):
            # A subclass of Tensor may have its own meaning for an op.
            if self._yields_to_pytorch and is_torch(value) and kind is not TENSOR:
                raise Unsupported
            self._arrays[name] = kind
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
        annotations = field_annotations(type(group))
        for at, (key, value) in enumerate(members):
            self._matches.append(f"{name}_{at} = {container}[{self._named(key)}]")
            field = group._fields[at] if hasattr(group, "_fields") else key
            self._add(f"{name}_{at}", value, annotations.get(field))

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
        addresses, low_bits = [f"{name}_at" for name in self._arrays], VECTOR_BYTES - 1
        misalignments = _listed(f"{address} & {low_bits}" for address in addresses)
        alignment = f"({' | '.join(addresses)}) & {low_bits} and ({misalignments})"
        bounds, overlap_key = overlap.key_source(addresses)
        refusals = [*(f"not {address}" for address in addresses), *self._each("is_refused")]
        if has_tensor := TENSOR in self._arrays.values():
            self._globals |= torch_names()
        if self._yields_to_pytorch:
            refusals += [*self._each("is_differentiated"), *[IS_WATCHED] * has_tensor]
            self._globals |= watch_names() if has_tensor else {}
        owners = self._each("owner")
        elsewhere = " or ".join(["ops_stream()", *(f"{owner}.has_side_stream" for owner in owners)])
        source = _TEMPLATE.format(
            # The user calls a kernel's first binder itself, with no frame between.
            arguments="args, kwargs" if self._is_op or cache.binders else "/, *args, **kwargs",
            match_types=_indented(self._matches, 2),
            read_arrays=_indented(self._each("read"), 2),
            is_refused=" or ".join(refusals),
            constants=_listed(self._constants),
            layouts=_listed([*self._each("layout"), alignment]),
            arrays=_listed(self._each("array")),
            bounds=_listed(bounds),
            overlap=overlap_key,
            is_current="plan.is_current()" if self.is_guarded else True,
            addresses=_listed(addresses),
            numbers=_listed(self._numbers),
            like=next(iter(self._arrays)),
            have_side_stream=bool(owners) and f"current_stream is default_stream and ({elsewhere})",
            note_writes=_indented(self._note_writes(), 3),
            owners=_listed(owners),
            out=self._out,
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
        self.call.__name__ = _UnpicklableName("call")

    def _each(self, part: str) -> list[str]:
        """A part of `ArrayKind`, for the arrays that have it."""
        sources = (getattr(kind, part).format(x=name) for name, kind in self._arrays.items())
        return list(filter(None, sources))

    def _note_writes(self) -> Iterable[str]:
        yield f"{_listed(f'{name}_written' for name in self._arrays)} = plan.writes"
        for name, kind in self._arrays.items():
            if kind.note_write:
                steps = [
                    kind.note_write,
                    *[INVALIDATE_GRAD_FN] * (kind is TENSOR and not self._is_op),
                ]
                yield f"if {name}_written:\n{_indented(steps, 1).format(x=name)}"


def with_views(*arrays: Any) -> list[ArrayView | MappedArray]:
    return [each if isinstance(each, MappedArray) else require_view(each) for each in arrays]


def _listed(expressions: Iterable[str]) -> str:
    return "".join(f"{expression}, " for expression in expressions)


def _indented(lines: Iterable[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


_CALLED: tuple[Any, ...] = (
    *(Error, Frame, Miss, Unsupported, constant_key, default_stream, for_the_caller),
    *(functools.partial, group_members, note_use, overlap.sorted_key, require_view, sole_stream_of),
    *(stream_handle, invalidate_grad_fn, with_views),
)
_GLOBALS = {each.__name__: each for each in _CALLED} | {
    "NO_PLAN": (None,) * 4,
    "observer": current_observer,
    "ops_stream": ops_stream,
    "setting": config.raw,
    "tracing": trace._current.get,
}
