"""An op's allocations and launches, recorded once and then replayed on other addresses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.device import Device, LaunchShape
from nvdsl.jit.fast_path.binder import Unusual, indented, listed
from nvdsl.jit.fast_path.packing import Packer, encoder_of, extents_of
from nvdsl.runtime.arrays import empty_like, require_view, same_kind
from nvdsl.runtime.launch import MAX_REMEMBERED, is_plain_tensor
from nvdsl.runtime.observers import Observer
from nvdsl.runtime.ordering import common_stream, in_order
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import MappedArray
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation import direct
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import NumberSpec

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


class Recorder(Observer):
    def __init__(self) -> None:
        self.launches: list[_Launch] = []
        self.works = 0
        self.is_provisional = False

    def will_use(self, *work: Any) -> None:
        self.works += 1

    def launched(self, device: Device, build: Any, arguments: Any, shape: LaunchShape) -> None:
        self.launches.append(_Launch(device, build, arguments, shape))

    def was_provisional(self) -> None:
        self.is_provisional = True


class Plan:
    """Each array of each launch starts where an argument does, or else the op allocated it."""

    #: Takes the stream, the op's first array, and each argument's address. Gives a new result.
    run: Callable[..., Any]

    def __init__(
        self,
        recorder: Recorder,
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
