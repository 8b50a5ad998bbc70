"""A traced kernel, compiled, and loaded on each device that runs it."""

from __future__ import annotations

import re
import warnings
from functools import partial
from typing import Any

from nvdsl.compiler import Binary, Options, compile_gpu_module, toolchain
from nvdsl.compiler.kernels import compile_to_ptx
from nvdsl.device import Device, Image
from nvdsl.errors import PerformanceWarning, Place
from nvdsl.runtime.devices import compiled_for
from nvdsl.specialisation.kernel_trace import TracedKernel

_A_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
_FIRST_SAFE_PTXAS = (13, 3)


class Build:
    def __init__(self, traced: TracedKernel, is_checked: bool) -> None:
        self.traced = traced
        self._checked = traced.checked if is_checked else None
        self._options = Options(traced.target.arch.name)
        self.is_dumped = False
        #: The host programs that launch this kernel alone, by how their arrays lie in memory.
        self.programs: dict[Any, Any] = {}
        self._binary: Binary | None = None
        self._image: Image | None = None
        self._functions: dict[Device, Any] = {}

    def is_current(self) -> bool:
        """Whether the state that the trace captured is unchanged."""
        return self.traced.guards.hold()

    @property
    def binary(self) -> Binary:
        """Compiled at first use. It gives no warnings, as autotuning calls it for each trial."""
        if self._binary is None:
            self._binary = compile_gpu_module(self.traced.gpu_module, self._options)
        return self._binary

    def compile(self) -> Image:
        """Compiles, and warns once of what ptxas said."""
        if self._image is None:
            binary = self.binary
            for note in binary.performance_notes:
                self._warn(note, PerformanceWarning)
            if _A_IN_REGISTERS.search(binary.ptx) and toolchain.ptxas_version() < _FIRST_SAFE_PTXAS:
                self._warn(
                    "ptxas before 13.3 is reported to miscompile wgmma whose A is in registers; "
                    "install a newer nvidia-cuda-nvcc",
                    RuntimeWarning,
                )
            regions = {self.traced.name: self.traced.shared_regions}
            self._image = Image(
                *(binary.ptx, binary.cubin, regions, self._checked, binary.registers),
                line_regions=self.traced.line_regions,
                recorded_regions=self.traced.recorded_regions,
                debug=self.traced.debug,
                traits=self.traced.traits,
                marked_ptx=partial(
                    compile_to_ptx, self.traced.gpu_module, self._options, marks_floats=True
                ),
            )
        return self._image

    def _warn(self, text: str, category: type[Warning], place: Place | None = None) -> None:
        place = place or self.traced.place
        warnings.warn_explicit(f"{self.traced.name}: {text}", category, place.file, place.line)

    def function_on(self, device: Device) -> Any:
        device = compiled_for(device)
        if device not in self._functions:
            self._functions[device] = device.load(self.compile(), self.traced.name)
            if (debug := self.traced.debug) and device.info.kind == "cuda":
                text = "a GPU does not stop at breakpoint(); the simulator does: NVDSL_DEVICE=sim"
                self._warn(text, RuntimeWarning, debug.place)
        return self._functions[device]
