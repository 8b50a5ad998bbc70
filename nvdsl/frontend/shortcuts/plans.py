"""The shortcut of a whole op: its allocations and launches, recorded once and then replayed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nvdsl.frontend import direct
from nvdsl.frontend.arguments import Arguments
from nvdsl.frontend.builds import Build
from nvdsl.frontend.shortcuts.forms import Chain, Form, Unusual, indented, listed
from nvdsl.frontend.shortcuts.packing import Packer, encoder_of, extents_of
from nvdsl.frontend.specs import NumberSpec
from nvdsl.interop.dynamo import hidden_from_dynamo
from nvdsl.language.tracing import tracing
from nvdsl.runtime import torch_tensors
from nvdsl.runtime.arrays import empty_like, require_view, same_kind
from nvdsl.runtime.device import Device, LaunchShape
from nvdsl.runtime.frameworks import is_torch
from nvdsl.runtime.launch import MAX_REMEMBERED, is_plain_tensor, keep
from nvdsl.runtime.observers import Observer, current_observer, observed_by
from nvdsl.runtime.ordering import common_stream, in_order
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.views import ArrayView

F = TypeVar("F", bound=Callable[..., Any])

_CALL = """
def call(args, kwargs):
    try:
{reading_in_try}
        known = layouts[{constants}{facts}]
{lookup}
        if observer() or {is_differentiated}: raise Unusual
        for guards in plan.guards:
            if not guards.hold(): raise Unusual
    except Exception:
        plan = None
    if plan is None:
        __tracebackhide__ = True
        return otherwise(args, kwargs)
    try:
        if not (plan.needs_no_ordering and {needs_no_ordering}):
            return plan.run_in_order({like}, {out}, ({views}))
        result = plan.run(ask(), {like}, {addresses})
{note_write}
        return {result}
    except Error as error:
        raise for_the_caller(error) from error.__cause__
"""
_RUN = """
def launch(stream, {given}{made}):
{launches}

def run(stream, like, {given}):
{allocations}
{launches}
    return {result}
"""
_LAUNCH = """\
block = blocks{0}.pop() if blocks{0} else packer{0}.new_block()
packer{0}.pack_into(block.memory, 0, extents{0}, {places})
(block.queues.get(stream) or packer{0}.prepare(block, stream, shape{0}, stream))()
blocks{0}.append(block)"""
#: The driver's own unit. A kernel may touch a whole vector at an array's end.
_ALLOCATION_BYTES = 256

_compiled = functools.lru_cache(maxsize=MAX_REMEMBERED)(
    functools.partial(compile, filename=f"{__file__} (written out)", mode="exec")
)


class _Launch(NamedTuple):
    device: Device
    build: Build
    #: These keep the op's temporaries alive, so that each has an address of its own.
    arguments: Arguments
    shape: LaunchShape


class _Recorder(Observer):
    def __init__(self) -> None:
        self.launches: list[_Launch] = []
        self.works = 0
        self.is_provisional = False

    def will_write(self, views: Sequence[ArrayView], stream: int) -> None:
        self.works += 1

    def launched(self, device: Device, build: Any, arguments: Any, shape: LaunchShape) -> None:
        self.launches.append(_Launch(device, build, arguments, shape))

    def was_provisional(self) -> None:
        self.is_provisional = True


class _Plan:
    """Each array of each launch starts where an argument does, or else the op allocated it."""

    #: Takes the stream, the op's first array, and each argument's address. Gives a new result.
    run: Callable[..., Any]

    def __init__(
        self,
        recorder: _Recorder,
        like: Any,
        given: Sequence[ArrayView],
        result: Any,
        is_guarded: bool,
    ) -> None:
        launches = recorder.launches
        if not launches or recorder.works != len(launches):
            raise Unusual
        used = [view for launch in launches for view in launch.arguments.arrays.values()]
        made = _allocations(given, used, result)
        self._device, self._has_result = launches[0].device, result is not None
        self._allocators = [_allocator(like, *each) for each in made.values()]
        self.needs_no_ordering = common_stream([*given, *used]) is not None
        self.guards = [launch.build.traced.guards for launch in launches] if is_guarded else []

        names = {view.address: f"given{at}" for at, view in enumerate(given)}
        names |= {address: f"made{at}" for at, address in enumerate(made)}
        namespace = {f"allocate{at}": each for at, each in enumerate(self._allocators)}
        address = "{}.data_ptr()" if is_plain_tensor(like) else "require_view({}).address"
        allocations = [
            f"made{at} = {address.format(f'(array{at} := allocate{at}(like))')}"
            for at in range(len(made))
        ]
        steps = [_written_out(at, each, names, namespace) for at, each in enumerate(launches)]
        source = _RUN.format(
            given=listed(f"given{at}" for at in range(len(given))),
            made=listed(f"made{at}" for at in range(len(made))),
            allocations=indented(allocations, 1),
            launches=indented(steps, 1),
            result="array0" if self._has_result else None,
        )
        exec(_compiled(source), namespace := namespace | {"require_view": require_view})
        self.run, self._launch = namespace["run"], namespace["launch"]

    def run_in_order(self, like: Any, out: Any, given: Sequence[ArrayView]) -> Any:
        made = [allocate(like) for allocate in self._allocators]
        views = [*given, *map(require_view, made)]
        written = [] if out is None else [require_view(out)]
        with in_order(None, self._device, views, written) as stream:
            self._launch(stream, *(view.address for view in views))
        return same_kind(made[0], like) if self._has_result else out


def _allocations(
    given: Sequence[ArrayView], used: Sequence[ArrayView], result: Any
) -> dict[int, tuple[tuple[int, ...], np.dtype[Any]]]:
    """By address, the shape and type of each array that the op made. A new result is the first."""
    made: dict[int, Any] = {}
    if result is not None:
        view = require_view(result)
        if not any(each.address == view.address for each in used):
            raise Unusual
        made[view.address] = view.shape, view.dtype
    known = {*made, *(view.address for view in given)}
    sizes: dict[int, int] = {}
    for view in used:
        if view.address not in known:
            if view.reach[0] or view.address % VECTOR_BYTES or any(map(view.overlaps, given)):
                raise Unusual
            sizes[view.address] = max(view.reach[1], sizes.get(view.address, 0))
    byte = np.dtype(np.uint8)
    return made | {at: ((size + -size % _ALLOCATION_BYTES,), byte) for at, size in sizes.items()}


def _allocator(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    if not is_plain_tensor(like):
        return lambda like: empty_like(like, shape, dtype)
    element = getattr(sys.modules["torch"], dtype.name)
    return lambda like: like.new_empty(shape, dtype=element)


def _written_out(at: int, launch: _Launch, names: dict[int, str], namespace: dict[str, Any]) -> str:
    device, build, arguments, shape = launch
    parameters = zip(build.traced.specs, direct.parameters(device, build, arguments), strict=True)
    numbers = [values[0] for spec, values in parameters if isinstance(spec, NumberSpec)]
    packer = Packer(device, build, arguments, numbers)
    arrays, places = [arguments.values[position] for position in arguments.arrays], []
    for array, view in zip(arrays, arguments.arrays.values(), strict=True):
        places.append(names[view.address])
        if isinstance(array, MappedArray):
            namespace[encoder := f"map{at}_{len(places)}"] = encoder_of(array)
            places[-1] = f"{encoder}({places[-1]})"
    for number in numbers:
        places.append(f"number{at}_{len(places)}")
        namespace[places[-1]] = number
    held = {"packer": packer, "blocks": packer.free_blocks, "shape": shape}
    namespace |= {f"{name}{at}": v for name, v in (held | {"extents": extents_of(arrays)}).items()}
    return _LAUNCH.format(at, places=listed(places))


class _OpForm(Form):
    """All that is not an array is a constant, numbers too."""

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(args, kwargs)
        #: Whether a constant is the caller's own code, which may read what changes.
        self.is_guarded = False
        #: The keys of the calls so far.
        self.seen: dict[Any, None] = {}
        spelled = signature.bind(*self._args, **self._kwargs).arguments
        values = signature.bind(*args, **kwargs).arguments
        starts = {}
        for name, value in values.items():
            starts[name] = len(self._arrays)
            self._take(name, [spelled[name]], [value], [None])
        if not self._arrays:
            raise Unusual
        has_out = values.get("out") is not None
        self._define(
            _CALL,
            like=next(iter(spelled.values())),
            out=spelled["out"] if has_out else "None",
            result=spelled["out"] if has_out else "result",
            note_write=indented(
                self._note_write(self._arrays[starts["out"]]) if has_out else [], 2
            ),
            is_differentiated=self._is_differentiated(),
        )

    def _is_differentiated(self) -> str:
        wants = [f"{array.tensor}.requires_grad" for array in self._arrays if array.tensor]
        views = [f"{array.view}.is_differentiated" for array in self._arrays if array.view]
        if wants:
            torch = sys.modules["torch"]
            views += [
                f"({' or '.join(wants)}) and {self._named(torch.is_grad_enabled)}()",
                f"{self._named(torch.autograd.forward_ad)}._current_level >= 0",
            ]
        return " or ".join(views)

    def _add_number(self, expression: str, is_bytes: bool) -> None:
        # 0.0 and -0.0 are equal.
        self._constants.append(expression if is_bytes else f"{expression} or repr({expression})")

    def _add_other(self, name: str, value: Any) -> None:
        if isinstance(value, tuple | list):
            self._add_sequence(name, value, [None] * len(value))
        else:
            self.is_guarded |= callable(value)
            self._constants.append(f"constant_token({name})")


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, torch_tensors.TorchView):
            yield value.tensor
        elif is_torch(value):
            yield value


class _Op(Chain[_OpForm]):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(self._call_anew)
        self._function, self._signature = function, inspect.signature(function)
        self._name = f"nvdsl.ops.{function.__name__}"
        self.first = self._call_anew

    def _call_anew(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        if inputs := tensors and torch_tensors.differentiated(tensors, self._name):
            out = next(_tensors_in([kwargs.get("out")]), None)
            run = functools.partial(cast(Any, self.first), args, kwargs)
            return torch_tensors.without_gradient(self._name, run, inputs, out)
        if not (tracing() or current_observer()) and (found := self._worth_planning(args, kwargs)):
            return self._call_and_plan(args, kwargs, *found)
        return self._function(*args, **kwargs)

    def _worth_planning(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Planning costs several calls, so it waits until the same layouts come a second time."""
        # Whatever is wrong with the call, the op itself will say.
        with contextlib.suppress(Exception):
            make = functools.partial(_OpForm, self._signature, args, kwargs)
            form, (_, key, arrays, _) = self.find(args, kwargs) or self.add(make, args, kwargs)
            if key not in form.seen:
                keep(form.seen, key, None)
                return None
            views = list(map(require_view, arrays))
            plans, overlaps = form.plans_for(key, views)
            known = plans.get(overlaps)
            if known is None or (known and not all(guards.hold() for guards in known.guards)):
                return form, views, functools.partial(keep, plans, overlaps)
        return None

    def _call_and_plan(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        form: _OpForm,
        views: list[ArrayView],
        remember: Callable[[Any], Any],
    ) -> Any:
        with observed_by(_Recorder()) as recorder:
            result = self._function(*args, **kwargs)
        if not recorder.is_provisional:
            like = next(iter(self._signature.bind(*args, **kwargs).arguments.values()))
            new = result if kwargs.get("out") is None else None
            try:
                remember(_Plan(recorder, like, views, new, form.is_guarded))
            except (Unusual, struct.error):
                # Not to be tried again.
                remember(False)
        return result


def planned(function: F) -> F:
    """For an op that allocates with `empty_like` of its first argument, and launches kernels.

    What it does may depend on its arrays only by their layouts, their alignment to 16 bytes and
    their overlaps. It writes no argument but the keyword `out`. It has no gradient.
    """
    op = _Op(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return op.first(args, kwargs)  # type: ignore[misc]

    return cast(F, hidden_from_dynamo(call))
