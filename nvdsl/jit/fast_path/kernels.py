"""The shortcut of one kernel's launch, for calls with other numbers, grids and streams too."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.device import Device
from nvdsl.errors import Error
from nvdsl.ir.trace import tracing
from nvdsl.jit.fast_path.binder import Chain, Code, Form, Unusual, indented, listed
from nvdsl.jit.fast_path.packing import Array, Packer, encoder_of, extents_of, view_in
from nvdsl.runtime.arrays import require_view
from nvdsl.runtime.launch import Geometry, keep
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.spans import overlap_groups
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT, MappedArray
from nvdsl.specialisation.arguments import Arguments, Parameters, view_spec
from nvdsl.specialisation.builds import Build

_CALL = """
def call(geometry, stream, /, *args, **kwargs):
    try:
{reading_in_try}
        known = layouts[geometry.kind, {constants}{facts}]
{lookup}
        packer, extents, {encoders}{writes} = plan
        if tracing() or observer() or not packer.guards.hold(): raise Unusual
        blocks = packer.free_blocks
        block = blocks.pop() if blocks else packer.new_block()
        packer.pack_into(block.memory, 0, extents, {places}{numbers})
    except Exception:
        block = None
    if block is None:
        __tracebackhide__ = True
        return otherwise(geometry, stream, *args, **kwargs)
    try:
        if {needs_no_ordering} and (
            stream is None or stream_handle(stream, packer.device) == ask()
        ):
            key = geometry, ask()
            (block.queues.get(key) or packer.prepare(block, key, geometry.shape, key[1]))()
{note_writes}
        elif ask is default_stream and (queue := settled_queue(stream, {owners})):
            key = geometry, queue.handle
            (block.queues.get(key) or packer.prepare(block, key, geometry.shape, key[1]))()
            note_use(queue, {owners})
        else:
            views = {views}
            written = [view for view, writes in zip(views, packer.writes) if writes]
            with in_order(stream, packer.device, views, written) as handle:
                key = geometry, handle
                (block.queues.get(key) or packer.prepare(block, key, geometry.shape, handle))()
    except Error as error:
        raise for_the_caller(error) from error.__cause__
    blocks.append(block)
"""


class _LaunchForm(Form):
    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__(args, kwargs)
        #: By all that the general path looks at, which leaves out sizes.
        self.packers: dict[Any, Any] = {}
        spelled = map(self._spell, parameters.in_order(self._args, self._kwargs))
        self._take("v", spelled, parameters.in_order(args, kwargs), parameters.meanings)
        note_writes = [
            f"if {array.address}_written:\n{indented(self._note_write(array), 1)}"
            for array in self._arrays
        ]
        self._define(
            _CALL,
            encoders=listed(f"{a.address}_map" for a in self._arrays if a.is_map),
            writes=listed(f"{a.address}_written" for a in self._arrays),
            places=listed(
                f"{a.address}_map({a.address})" if a.is_map else a.address for a in self._arrays
            ),
            note_writes=indented(note_writes, 3),
        )

    def _spell(self, part: Any) -> str:
        """An argument, what `*args` or `**kwargs` gathers, or a default."""
        if type(part) is tuple and part and isinstance(part[0], Code):
            return f"({listed(part)})"
        if type(part) is dict and any(isinstance(code, Code) for code in part.values()):
            # Its order is the caller's, and a kernel can see that.
            return f"{{key: value for key, value in kwargs.items() if key in {self._named(part)}}}"
        return part if isinstance(part, Code) else self._named(part)

    def plan(self, geometry: Geometry, parts: Any, packer: Packer | None = None) -> bool:
        """Plans for a call's layouts, with `packer` or else a known one. False if it cannot."""
        constants, key, given, _ = parts
        arrays = [each if isinstance(each, MappedArray) else require_view(each) for each in given]
        plans, overlaps = self.plans_for((geometry.kind, *key), views := list(map(view_in, arrays)))
        groups = overlaps and tuple(map(tuple, overlap_groups(views)))
        build_key = geometry.kind, constants, groups, *map(_as_compiled, arrays)
        if packer:
            keep(self.packers, build_key, packer)
        elif (packer := self.packers.get(build_key)) is None:
            return False
        elif (known := plans.get(overlaps)) and known[0] is packer:
            # The call had its plan, and failed for another reason.
            return False
        encoders = [encoder_of(array) for array in arrays if isinstance(array, MappedArray)]
        keep(plans, overlaps, (packer, extents_of(arrays), *encoders, *packer.writes))
        return True


def _as_compiled(array: Array) -> Any:
    view, box = view_in(array), array._layout if isinstance(array, MappedArray) else None
    can_be_stored = box and view.shape[-1] * view.dtype.itemsize % TMA_ALIGNMENT == 0
    spec = view_spec(view, view.address, overlaps=False)
    return spec, view.device, view.writable, box, can_be_stored


class Shortcuts(Chain[_LaunchForm]):
    """Those of one kernel. `general` and `first` take the geometry, stream and arguments."""

    def __init__(self, general: Callable[..., None]) -> None:
        super().__init__(self._launch_new_layouts)
        self._launch_anew = general
        #: What `kernel[grid, block]` gives, by the subscript, with the one that was checked.
        self.configured: dict[Any, tuple[Callable[..., None], Any]] = {}

    def _launch_new_layouts(
        self, geometry: Geometry, stream: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        __tracebackhide__ = True
        launch = self._launch_anew
        if not (tracing() or current_observer()) and (found := self.find(args, kwargs)):
            with contextlib.suppress(Unusual, Error, struct.error):
                if found[0].plan(geometry, found[1]):
                    launch = found[0].call
        launch(geometry, stream, *args, **kwargs)

    def learn(self, geometry: Geometry, arguments: Arguments, device: Device, build: Build) -> None:
        """Keeps a shortcut for calls like one that the general path has made."""
        args, kwargs = arguments.as_given
        with contextlib.suppress(Unusual, OverflowError, struct.error):
            form, parts = self.find(args, kwargs) or self.add(
                lambda: _LaunchForm(arguments.parameters, args, kwargs), args, kwargs
            )
            form.plan(geometry, parts, Packer(device, build, arguments, parts[-1]))
