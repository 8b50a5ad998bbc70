"""The shortcut of a whole op: finding a call's plan, and telling autograd of the call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from nvdsl.errors import Error
from nvdsl.ir.trace import tracing
from nvdsl.jit.dynamo import hidden_from_dynamo
from nvdsl.jit.fast_path.binder import Chain, Form, Unusual, indented
from nvdsl.jit.fast_path.plans import Plan, Recorder
from nvdsl.runtime import torch_tensors
from nvdsl.runtime.arrays import require_view, view_of
from nvdsl.runtime.frameworks import is_torch
from nvdsl.runtime.launch import keep
from nvdsl.runtime.observers import current_observer, observed_by
from nvdsl.runtime.ordering import on_stream_of
from nvdsl.runtime.torch_tensors import TorchView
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


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple | list) else [value]


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    tensors = (each.tensor if isinstance(each, TorchView) else each for each in values)
    return list(filter(is_torch, tensors))


def _views_in(values: Sequence[Any]) -> list[ArrayView]:
    # Whatever is wrong with an argument, the op itself will say.
    with contextlib.suppress(Error):
        return [view for value in values if (view := view_of(value, "an argument"))]
    return []


class _Op(Chain[_OpForm]):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(self._call_anew)
        self._function, self._signature = function, inspect.signature(function)
        self._name = f"nvdsl.ops.{function.__name__}"
        self.first = self._call_anew

    def _call_anew(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        leaves = list(_leaves([*args, *kwargs.values()]))
        tensors = _tensors_in(leaves)
        if inputs := tensors and torch_tensors.differentiated(tensors, self._name):
            out = next(iter(_tensors_in([kwargs.get("out")])), None)
            run = functools.partial(cast(Any, self.first), args, kwargs)
            return torch_tensors.without_gradient(self._name, run, inputs, out)
        found = not (tracing() or current_observer()) and self._worth_planning(args, kwargs)
        # Temporaries that are like a tensor name their stream themselves.
        with on_stream_of([] if args and is_torch(args[0]) else _views_in(leaves)):
            if found:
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
        with observed_by(Recorder()) as recorder:
            result = self._function(*args, **kwargs)
        if not recorder.is_provisional:
            like = next(iter(self._signature.bind(*args, **kwargs).arguments.values()))
            new = result if kwargs.get("out") is None else None
            try:
                remember(Plan(recorder, like, views, new, form.is_guarded))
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
