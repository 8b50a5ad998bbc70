"""What a small launch would write, for a later one whose path depends on it.

A table of tiles is the usual case. A simulator of its own runs the launch, on copies of the arrays,
and only once an estimate asks for one of its results.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import math

import numpy as np

from nvdsl.device import Device, DeviceInfo
from nvdsl.errors import Error
from nvdsl.estimator.gpus import model_of
from nvdsl.estimator.launches import KernelLaunch
from nvdsl.sim import GPUS, Simulator
from nvdsl.tuning.overlay import Array, Overlay, Patch, Unknown

#: These keep a run to a second or so.
_MAX_THREADS, _MAX_BYTES, _MAX_STEPS = 2**15, 4 << 20, 20_000
_WORD = 8


class SmallLaunch:
    """It does not have what other launches were to write, so no run starts another."""

    def __init__(self, launch: KernelLaunch, memory: Overlay, arrays: list[Patch], gpu: str):
        self._name, self._image, self._shape = launch.name, launch.image, launch.shape
        self._parameters, self._gpu = launch.parameters, gpu
        self._spans = [range(array.low, array.high) for array in arrays]
        pieces = (piece for array in arrays for piece in memory.pieces(array))
        self._inputs = {
            piece.low: piece.read(np.array([piece.low]), piece.high - piece.low)
            for piece in pieces
            if not isinstance(piece.content, Unknown)
        }
        #: For each array, how far from it its copy lies.
        self._shifts: dict[range, int] = {}

    @classmethod
    def of(cls, launch: KernelLaunch, memory: Overlay, info: DeviceInfo) -> SmallLaunch | None:
        gpu, threads = model_of(info), math.prod(launch.shape.grid) * math.prod(launch.shape.block)
        # Anything longer than an address may hide one, as a tensor map does.
        if not gpu or threads > _MAX_THREADS or any(len(p) > _WORD for p in launch.parameters):
            return None
        found = (memory.array_at(int.from_bytes(p, "little")) for p in launch.parameters)
        arrays = list(dict.fromkeys(filter(None, found)))
        if sum(array.high - array.low for array in arrays) > _MAX_BYTES:
            return None
        # The copies of arrays that overlap would not.
        if any(a is not b and a.low <= b.low < a.high for a in arrays for b in arrays):
            return None
        return cls(launch, memory, arrays, gpu)

    def read(self, addresses: Array, nbytes: int) -> Array | None:
        """From one array, after the launch. None if that faults, or leaves them unwritten."""
        simulator = self._after_run
        if simulator is None:
            return None
        return simulator.peek(addresses + self._shift(int(addresses[0])), nbytes)

    def _shift(self, address: int) -> int:
        return next((shift for span, shift in self._shifts.items() if address in span), 0)

    @functools.cached_property
    def _after_run(self) -> Device | None:
        simulator = Simulator(GPUS[self._gpu], open_output=io.StringIO, step_limit=_MAX_STEPS)
        for span in self._spans:
            # The code may count on an array's alignment.
            misalignment = span.start % 256
            start = simulator.alloc(misalignment + len(span)) + misalignment
            self._shifts[span] = start - span.start
        for low, data in self._inputs.items():
            if data is not None:
                simulator.copy(low + self._shift(low), data.ctypes.data, data.size)
        words = (int.from_bytes(parameter, "little") for parameter in self._parameters)
        moved = [ctypes.c_uint64(word + self._shift(word)) for word in words]
        pointers = (ctypes.c_void_p * len(moved))(*map(ctypes.addressof, moved))
        with contextlib.suppress(Error):
            function = simulator.load(self._image, self._name)
            simulator.launch(function, self._shape, ctypes.addressof(pointers))
            simulator.synchronize()
            return simulator
        return None
