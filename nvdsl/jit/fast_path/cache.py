"""The cache of one kernel's or op's plans, and the binders that look calls up in it."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from nvdsl.device import Device, LaunchShape
from nvdsl.ir.trace import tracing
from nvdsl.jit.fast_path import overlap
from nvdsl.jit.fast_path.binder import Binder, Miss
from nvdsl.jit.fast_path.plans import Launch, Unsupported, view_in
from nvdsl.runtime.launch import cache_put
from nvdsl.runtime.observers import Observer
from nvdsl.specialisation.arguments import Arguments, Parameters
from nvdsl.specialisation.builds import Build

#: A launch's geometry and its stream. An op has None for both.
Config = tuple[Any, Any]

MAX_BINDERS = 64

_adding_binder = threading.Lock()


class LaunchCache(ABC):
    """`call` and `general` take a `Config`, `args` and `kwargs`."""

    #: An op's numbers are constants, and it has no geometry.
    is_op: bool
    #: Whether a call that PyTorch has to see must go to `general`.
    yields_to_pytorch = False

    def __init__(self, general: Callable[..., Any], parameters: Callable[[], Parameters]) -> None:
        self.general, self._parameters = general, parameters
        #: By cache key: the plans for each way in which the arrays overlap, then `overlap.bounds`.
        self.entries: dict[Hashable, tuple[Any, ...]] = {}
        #: A call goes to each in turn, until one matches its types.
        self.binders: list[Binder] = []
        #: The first binder, once there is one.
        self.call: Callable[..., Any] = self._add_binder

    @abstractmethod
    def on_miss(self, miss: Miss, config: Config, args: Any, kwargs: Any) -> Any:
        """Makes a call that has no plan, and may store one."""

    def add_entry(self, key: Hashable, arrays: Iterable[Any]) -> tuple[Any, ...]:
        views = list(map(view_in, arrays))
        if any(view.device is None or not view.byte_bounds[1] for view in views):
            raise Unsupported
        return cache_put(
            self.entries, key, ({}, *overlap.bounds([view.byte_bounds for view in views]))
        )

    def _add_binder(self, config: Config, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        count = len(self.binders)
        # A TypeError means that the arguments do not fit the parameters, as `general` will say.
        with _adding_binder, contextlib.suppress(Unsupported, TypeError):
            if not tracing() and count == len(self.binders) < MAX_BINDERS:
                binder = Binder(self, self._parameters(), args, kwargs)
                binder.chain_to(self._add_binder)
                if self.binders:
                    self.binders[-1].chain_to(binder.call)
                else:
                    self.call = binder.call
                self.binders.append(binder)
        call = self.general if count == len(self.binders) else self.dispatch
        return call(config, args, kwargs)

    def dispatch(self, config: Config, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self.call(config, args, kwargs)


class Recorder(Observer):
    """The launches of one call on the general path. It holds their arrays, so no address recurs."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.is_untuned = False
        self._queued = 0

    @property
    def saw_only_launches(self) -> bool:
        return 0 < len(self.launches) == self._queued

    def will_use(self, *work: Any) -> None:
        self._queued += 1

    def launched(
        self, device: Device, build: Build, arguments: Arguments, shape: LaunchShape
    ) -> None:
        self.launches.append(Launch(device, build, shape, arguments.values))

    def note_untuned(self) -> None:
        self.is_untuned = True
