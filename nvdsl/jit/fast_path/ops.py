"""Planning an op's allocations and launches, and telling autograd of the call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from nvdsl.errors import Error
from nvdsl.jit.dynamo import hidden_from_dynamo
from nvdsl.jit.fast_path.binder import Miss
from nvdsl.jit.fast_path.cache import Config, LaunchCache, Recorder
from nvdsl.jit.fast_path.plans import Allocator, Plan, Unsupported, view_in
from nvdsl.runtime import torch_tensors
from nvdsl.runtime.arrays import empty_like, require_view, view_of
from nvdsl.runtime.frameworks import is_torch, torch_type
from nvdsl.runtime.launch import cache_put
from nvdsl.runtime.observers import observed_by
from nvdsl.runtime.ordering import on_stream_of
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import TorchView
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import Parameters

F = TypeVar("F", bound=Callable[..., Any])

#: The driver's own unit. A kernel may touch a whole vector at an array's end.
_ALLOCATION_BYTES = 256
# What stands in the place of a plan that is not made yet, or that cannot be.
_SEEN_ONCE, _NO_PLAN = None, False
_NO_CONFIG = None, None


def planned(function: F) -> F:
    """For an op that allocates with `empty_like` of its first argument, and launches kernels.

    What it does may depend on its arrays only by their layouts, their alignment to 16 bytes and
    their overlaps. It writes no argument but the keyword `out`, which it then returns. It has no
    gradient.
    """
    cache = _OpCache(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return cache.call(_NO_CONFIG, args, kwargs)

    return cast(F, hidden_from_dynamo(call))


class _OpCache(LaunchCache):
    is_op = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(self._run, functools.cache(lambda: Parameters(function)))
        self._function, self._name = function, f"nvdsl.ops.{function.__name__}"

    def _run(self, config: Config, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        leaves = list(_leaves([*args, *kwargs.values()]))
        tensors = _tensors_in(leaves)
        if inputs := tensors and torch_tensors.differentiated(tensors, self._name):
            out = next(iter(_tensors_in([kwargs.get("out")])), None)
            run = functools.partial(self.call, config, args, kwargs)
            return torch_tensors.without_gradient(self._name, run, inputs, out)
        # Temporaries that are like a tensor name their stream themselves.
        with on_stream_of([] if args and is_torch(args[0]) else _views_in(leaves)):
            return self._function(*args, **kwargs)

    def on_miss(self, miss: Miss, config: Config, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        # Planning costs as much as several calls, so it waits for the key to come again.
        if miss.overlap not in miss.plans:
            cache_put(miss.plans, miss.overlap, _SEEN_ONCE)
        elif miss.plans.get(miss.overlap) is not _NO_PLAN:
            with observed_by(Recorder()) as recorder:
                result = self._run(config, args, kwargs)
            if not recorder.is_untuned:
                plan: Any = _NO_PLAN
                with contextlib.suppress(Unsupported):
                    plan = _plan(miss, recorder, result if kwargs.get("out") is None else None)
                cache_put(miss.plans, miss.overlap, plan)
            return result
        return self._run(config, args, kwargs)


def _plan(miss: Miss, recorder: Recorder, result: Any) -> tuple[Any, ...]:
    if not recorder.saw_only_launches:
        raise Unsupported
    arguments = [value for launch in recorder.launches for value in launch.values]
    given = list(map(view_in, miss.arrays))
    used = [view_in(each) for each in arguments if isinstance(each, ArrayView | MappedArray)]
    new = _new_arrays(given, used, result)
    slots = {address: at for at, address in enumerate([*(view.address for view in given), *new])}
    checks = [launch.build.traced.guards.hold for launch in recorder.launches]
    plan = Plan(
        recorder.launches,
        slots=[slots[view.address] for view in used],
        writes=miss.binder.is_out,
        is_current=functools.reduce(_both, checks),
        allocators=[_allocator(*each, miss.binder.starts_with_tensor) for each in new.values()],
        has_result=result is not None,
    )
    return plan.bind(arguments, [*given, *used])


def _both(first: Callable[[], bool], second: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: first() and second()


def _allocator(shape: tuple[int, ...], dtype: np.dtype[Any], is_tensor: bool) -> Allocator:
    if not is_tensor:
        return lambda like: (new := empty_like(like, shape, dtype), require_view(new).address)
    element = torch_type(dtype)
    return lambda like: (new := like.new_empty(shape, dtype=element), new.data_ptr())


def _new_arrays(
    given: Sequence[ArrayView], used: Sequence[ArrayView], result: Any
) -> dict[int, tuple[tuple[int, ...], np.dtype[Any]]]:
    """By address, the shape and type of a new result, then of each temporary as plain bytes."""
    results = [] if result is None else [view_in(result)]
    if not {view.address for view in results} <= {view.address for view in used}:
        raise Unsupported
    known, sizes = {view.address for view in (*results, *given)}, dict[int, int]()
    for view in used:
        if view.address not in known:
            if view.byte_bounds[0] or view.address % VECTOR_BYTES or any(map(view.overlaps, given)):
                raise Unsupported
            size = view.byte_bounds[1] + -view.byte_bounds[1] % _ALLOCATION_BYTES
            sizes[view.address] = max(size, sizes.get(view.address, 0))
    temporaries = {address: ((size,), np.dtype(np.uint8)) for address, size in sizes.items()}
    return {view.address: (view.shape, view.dtype) for view in results} | temporaries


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
