"""Planning an op's allocations and launches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from nvdsl.errors import Error
from nvdsl.jit import dynamo
from nvdsl.jit.fast_path.binder import Miss
from nvdsl.jit.fast_path.cache import Config, LaunchCache, Recorder
from nvdsl.jit.fast_path.op_memory import OpMemory
from nvdsl.jit.fast_path.plans import Allocator, Plan, Unsupported, view_in
from nvdsl.runtime.arrays import empty_like, require_view, view_of
from nvdsl.runtime.frameworks import is_torch, torch_type
from nvdsl.runtime.launch import cache_put
from nvdsl.runtime.observers import observed_by
from nvdsl.runtime.ordering import on_stream_of
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.torch_tensors import is_watched, leaves, tensors_in
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import Parameters

F = TypeVar("F", bound=Callable[..., Any])
#: Makes a call, given its `args` and `kwargs`, in a way that PyTorch sees.
ThroughPyTorch = Callable[[Any, Any], Any]

# What stands in the place of a plan that is not made yet, or that cannot be.
_SEEN_ONCE, _NO_PLAN = None, False
_NO_CONFIG = None, None


def planned(function: F, through_pytorch: ThroughPyTorch | None = None) -> F:
    """For an op that allocates with `empty_like` of its first argument, and launches kernels.

    What it does may depend on its arrays only by their layouts, their alignment to 16 bytes and
    their overlaps. It writes no argument but the keyword `out`. It returns that, a new array, or a
    tuple of those and of None. If it also fills or copies, it runs unplanned.

    `through_pytorch` takes each call that is differentiated, autocast, compiled or traced.
    """
    cache = _OpCache(function, through_pytorch)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if through_pytorch and dynamo.is_tracing():
            return through_pytorch(args, kwargs)
        return cache.call(_NO_CONFIG, args, kwargs)

    if through_pytorch is None:
        return cast(F, dynamo.hidden_from_dynamo(call))
    # Dynamo keeps its graphs, and the mark that hides this module, with the code: so a copy.
    op = cast(F, call)
    op.__code__ = op.__code__.replace(co_name=function.__name__)
    return op


class _OpCache(LaunchCache):
    is_op = True

    def __init__(
        self, function: Callable[..., Any], through_pytorch: ThroughPyTorch | None
    ) -> None:
        super().__init__(self._run, functools.cache(lambda: Parameters(function)))
        self._function, self._through_pytorch = function, through_pytorch
        self.yields_to_pytorch = through_pytorch is not None

    def _run(self, config: Config, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        values = [*args, *kwargs.values()]
        if self._through_pytorch and (tensors := tensors_in(values)) and is_watched(tensors):
            return self._through_pytorch(args, kwargs)
        # Temporaries that are like a tensor name their stream themselves.
        with on_stream_of([] if args and is_torch(args[0]) else _views_in(leaves(values))):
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
                    plan = _plan(miss, recorder, result, kwargs.get("out"))
                cache_put(miss.plans, miss.overlap, plan)
            return result
        return self._run(config, args, kwargs)


def _plan(miss: Miss, recorder: Recorder, result: Any, out: Any) -> tuple[Any, ...]:
    if not recorder.saw_only_launches:
        raise Unsupported
    arguments = [value for launch in recorder.launches for value in launch.values]
    given = list(map(view_in, miss.arrays))
    used = [view_in(each) for each in arguments if isinstance(each, ArrayView | MappedArray)]
    results, returned = _results(result, out)
    memory = OpMemory(given, list(map(view_in, results)), used)
    checks = [launch.build.traced.guards.hold for launch in recorder.launches]
    plan = Plan(
        recorder.launches,
        memory.slots,
        writes=miss.binder.is_out,
        is_current=functools.reduce(_both, checks),
        allocators=[_allocator(*each, miss.binder.starts_with_tensor) for each in memory.new],
        inner_views=memory.inner_views,
        result_count=len(results),
        returned=returned,
    )
    return plan.bind(arguments, [*given, *used])


def _results(result: Any, out: Any) -> tuple[list[Any], Callable[[Sequence[Any], Any], Any]]:
    """The new arrays in what an op returned, and how to return the like of it."""
    if not isinstance(result, tuple):
        return [] if result is out else [result], lambda new, out: new[0]
    arrays = [each for each in result if each is not None and each is not out]
    if not arrays or type(result) is not tuple:
        raise Unsupported
    ids = [id(None), id(out), *map(id, arrays)]
    places = [ids.index(id(each)) for each in result]
    return arrays, lambda new, out: tuple(map((None, out, *new).__getitem__, places))


def _both(first: Callable[[], bool], second: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: first() and second()


def _allocator(shape: tuple[int, ...], dtype: np.dtype[Any], is_tensor: bool) -> Allocator:
    if not is_tensor:
        return lambda like: (new := empty_like(like, shape, dtype), require_view(new).address)
    element = torch_type(dtype)
    return lambda like: (new := like.new_empty(shape, dtype=element), new.data_ptr())


def _views_in(values: Sequence[Any]) -> list[ArrayView]:
    # Whatever is wrong with an argument, the op itself will say.
    with contextlib.suppress(Error):
        return [view for value in values if (view := view_of(value, "an argument"))]
    return []
