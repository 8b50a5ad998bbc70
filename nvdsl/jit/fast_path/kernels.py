"""Planning a kernel's launch. A plan serves any numbers, grid and stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from nvdsl.jit.fast_path.binder import Miss
from nvdsl.jit.fast_path.cache import Config, LaunchCache, Recorder
from nvdsl.jit.fast_path.plans import Launch, Plan, Unsupported, view_in
from nvdsl.runtime.launch import cache_put
from nvdsl.runtime.observers import observed_by
from nvdsl.runtime.spans import overlap_groups
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT, MappedArray
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import Parameters, view_spec
from nvdsl.specialisation.specs import NumberSpec


class KernelCache(LaunchCache):
    """Its first binder takes `*args` and `**kwargs`, as the user wrote them."""

    is_op = False

    def __init__(self, general: Callable[..., Any], parameters: Callable[[], Parameters]) -> None:
        super().__init__(general, parameters)
        #: By all that the general path looks at, so that new sizes need not go there.
        self._plans: dict[Hashable, Plan] = {}

    def dispatch(self, config: Config, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if self.binders:
            self.call(config, *args, **kwargs)
        else:
            self._add_binder(config, args, kwargs)

    def on_miss(self, miss: Miss, config: Config, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        views = list(map(view_in, miss.arrays))
        groups = miss.overlap and repr(overlap_groups(views))
        key = miss.constants, groups, *map(_specialisation, miss.arrays, views)
        if (plan := self._plans.get(key)) and plan.is_current():
            cache_put(miss.plans, miss.overlap, plan.bind(miss.arrays, views))
            self.dispatch(config, args, kwargs)
            return
        with observed_by(Recorder()) as recorder:
            self.general(config, args, kwargs)
        if recorder.saw_only_launches:
            with contextlib.suppress(Unsupported):
                plan = cache_put(self._plans, key, _plan(miss, recorder.launches[-1]))
                cache_put(miss.plans, miss.overlap, plan.bind(miss.arrays, views))


def _plan(miss: Miss, launch: Launch) -> Plan:
    traced, count, numbers = launch.build.traced, len(miss.arrays), miss.binder.number_types
    positions = [at for at, spec in enumerate(traced.specs) if not isinstance(spec, NumberSpec)]
    if (len(positions), len(traced.specs)) != (count, count + len(numbers)):
        raise Unsupported
    writes = [at in traced.written for at in positions]
    return Plan([launch], range(count), writes, traced.guards.hold, numbers)


def _specialisation(array: ArrayView | MappedArray, view: ArrayView) -> Hashable:
    """What the general path compiles for, and checks, in one array."""
    box = array._layout if isinstance(array, MappedArray) else None
    has_whole_rows = box and view.shape[-1] * view.dtype.itemsize % TMA_ALIGNMENT == 0
    spec = view_spec(view, view.address, overlaps=False)
    return spec, view.device, view.writable, box, has_whole_rows
