"""Keeping a shortcut for a launch that the general path has made."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nvdsl.frontend import direct
from nvdsl.frontend.arguments import Arguments
from nvdsl.frontend.builds import Build
from nvdsl.frontend.shortcuts.launchers import Launcher
from nvdsl.frontend.shortcuts.tokens import Unusual, describe
from nvdsl.frontend.specs import NumberSpec
from nvdsl.runtime.device import Device, LaunchShape
from nvdsl.runtime.launch import Geometry, Memo

MAX_LAUNCHERS = 16

_adding = threading.Lock()
_NUMBER_CODES = {np.dtype(code): code for code in "?bhiqBHIQefd"}


class _Block:
    """Room for one launch's parameters, and the table of pointers into it."""

    def __init__(self, nbytes: int, offsets: Sequence[int]) -> None:
        self.memory = ctypes.create_string_buffer(nbytes)
        start = ctypes.addressof(self.memory)
        self._table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.address = ctypes.addressof(self._table)


class _Shortcut:
    def __init__(self, device: Device, build: Build, packer: struct.Struct, offsets: list[int]):
        self.device, self.function = device, build.function_on(device)
        self.guards, self.shared_bytes = build.traced.guards, build.traced.dynamic_shared_bytes
        self.pack_into = packer.pack_into
        self.new_block = functools.partial(_Block, packer.size, offsets)
        #: A launch takes one for itself, since other threads run while the driver reads it.
        self.free_blocks: list[_Block] = []
        self.queues = Memo()

    def prepare(self, geometry: Geometry, stream: int) -> Any:
        grid, block, cluster, shared_bytes = geometry.shape
        shape = LaunchShape(grid, block, cluster, max(shared_bytes, self.shared_bytes))
        queue = self.device.prepare(self.function, shape, stream)
        return self.queues.keep((geometry, stream), queue)


def _packing(
    build: Build, expected: list[list[bytes]], arrays: bytes, numbers: Sequence[Any]
) -> tuple[struct.Struct, list[int]]:
    """Arrays go before numbers. Gives each parameter's offset, if it then holds what it should."""
    specs = build.traced.specs
    dtypes = [spec.dtype._numpy for spec in specs if isinstance(spec, NumberSpec)]
    codes = [
        f"{len(number)}s" if isinstance(number, bytes) else _NUMBER_CODES.get(dtype)
        for number, dtype in zip(numbers, dtypes, strict=False)
    ]
    # `struct` has no code for bf16 or fp8.
    if None in codes or len(numbers) != len(dtypes):
        raise Unusual
    packer = struct.Struct(f"={len(arrays)}s{''.join(map(str, codes))}")
    packed, offsets, ends = packer.pack(arrays, *numbers), [], {False: 0, True: len(arrays)}
    for spec, parameters in zip(specs, expected, strict=True):
        is_number = isinstance(spec, NumberSpec)
        for parameter in parameters:
            offsets.append(ends[is_number])
            ends[is_number] += len(parameter)
            if not packed.startswith(parameter, offsets[-1]):
                raise Unusual
    return packer, offsets


class Shortcuts:
    """Those of one kernel."""

    def __init__(self, general: Callable[..., None]) -> None:
        self._general = general
        self._launchers: list[Launcher] = []
        #: Takes the geometry, the stream and the arguments. A call that one launcher does not take
        #: goes to the next, and from the last to the general path.
        self.first: Callable[..., None] | None = None
        #: What `kernel[grid, block]` gives, by the subscript.
        self.configured = Memo()

    def learn(self, geometry: Geometry, arguments: Arguments, device: Device, build: Build) -> None:
        """Keeps a shortcut for calls like this, if it packs just what the general path does."""
        if not arguments.spans:
            return
        with contextlib.suppress(Unusual, OverflowError, struct.error):
            launcher, (call, arrays, numbers) = self._launcher_for(geometry, arguments)
            key, packed, _ = describe(call, arrays)
            expected = direct.parameters(device, build, arguments)
            packing = _packing(build, expected, packed, numbers)
            launcher.shortcuts.keep(key, _Shortcut(device, build, *packing))
            # Some may lead to the shortcut that this one replaces.
            launcher.recent.clear()

    def _launcher_for(self, geometry: Geometry, arguments: Arguments) -> tuple[Launcher, Any]:
        args, kwargs = arguments.as_given
        for launcher in self._launchers:
            with contextlib.suppress(Unusual):
                return launcher, launcher.take_apart(geometry, args, kwargs)
        if len(self._launchers) >= MAX_LAUNCHERS:
            raise Unusual
        launcher = Launcher(arguments.parameters, args, kwargs)
        launcher.pass_others_to(self._general)
        with _adding:
            if self._launchers:
                self._launchers[-1].pass_others_to(launcher.launch)
            self._launchers.append(launcher)
            self.first = self._launchers[0].launch
        return launcher, launcher.take_apart(geometry, args, kwargs)
