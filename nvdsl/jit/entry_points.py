"""The base of kernels and host programs: method binding, and the cache of specialisations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from typing_extensions import Self

from nvdsl.device import Device
from nvdsl.frontend.functions import Traceable
from nvdsl.runtime import devices
from nvdsl.runtime.launch import common_device
from nvdsl.specialisation.arguments import Arguments, Parameters

T = TypeVar("T")

MAX_SPECIALISATIONS = 1024


class EntryPoint(Traceable):
    _unbound: EntryPoint

    def __init__(self, function: Any, decorator: str) -> None:
        super().__init__(function, decorator)
        self._specialisations: dict[Hashable, Any] = {}
        #: The instance, if this is a method that was reached through one.
        self._bound: tuple[Any, ...] = ()

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self.__wrapped__)

    @functools.cached_property
    def _method(self) -> Self:
        """A copy whose first parameter, `self`, is a constant. All instances share it."""
        method = copy.copy(self)
        method._parameters = Parameters(self.__wrapped__, is_bound=True)
        return method

    def __get__(self, instance: Any, owner: Any = None) -> Self:
        if instance is None:
            return self
        bound = object.__new__(type(self))
        own = {"_bound": (instance,), "_method": self._method, "_unbound": self}
        bound.__dict__ = vars(self._method) | own
        return bound

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = dict(vars(self))
        return duplicate

    def __reduce__(self) -> Any:
        return (self._unbound.__get__, self._bound) if self._bound else super().__reduce__()

    def __deepcopy__(self, memo: Any) -> Any:
        return self._unbound.__get__(copy.deepcopy(self._bound[0], memo)) if self._bound else self

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        return Arguments(self._parameters, (*self._bound, *args), kwargs)

    def _cached(self, key: Hashable, make: Callable[[], T]) -> T:
        known = self._specialisations.get(key)
        if known is None or not known.is_current():
            # A new lambda in every call would otherwise fill the memory.
            for oldest in list(self._specialisations)[: -MAX_SPECIALISATIONS + 1]:
                self._specialisations.pop(oldest, None)
            known = self._specialisations[key] = make()
        return known


def compile_for_device(arguments: Arguments, prepare: Callable[[str], T]) -> tuple[Device, T]:
    """Chooses the device, and compiles for it with `prepare(arch)`."""
    names = [arguments.names[position] for position in arguments.arrays]
    return devices.choose(prepare, common_device(list(arguments.arrays.values()), names))
