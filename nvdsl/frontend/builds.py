"""A traced kernel, compiled, and loaded on each device that runs it."""

from __future__ import annotations

import re
import warnings
from typing import Any

from nvdsl.compiler import Options, compile_gpu_module, toolchain
from nvdsl.errors import PerformanceWarning
from nvdsl.frontend.kernel_trace import TracedKernel
from nvdsl.runtime.device import Device, Image

_A_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
_FIRST_SAFE_PTXAS = (13, 3)


class Build:
    def __init__(self, traced: TracedKernel) -> None:
        self.traced = traced
        self.binary = compile_gpu_module(traced.gpu_module, Options(traced.target.arch))
        self.is_dumped = False
        #: The host programs that launch this kernel alone, by how their arrays lie in memory.
        self.programs: dict[Any, Any] = {}
        self._image = Image(
            self.binary.ptx, self.binary.cubin, {traced.name: traced.shared_regions}
        )
        self._functions: dict[Device, Any] = {}
        for note in self.binary.performance_notes:
            self._warn(note, PerformanceWarning)
        if (
            _A_IN_REGISTERS.search(self.binary.ptx)
            and toolchain.ptxas_version() < _FIRST_SAFE_PTXAS
        ):
            self._warn(
                "ptxas before 13.3 is reported to miscompile wgmma whose A is in registers; "
                "install a newer nvidia-cuda-nvcc",
                RuntimeWarning,
            )

    def _warn(self, text: str, category: type[Warning]) -> None:
        place = self.traced.place
        warnings.warn_explicit(f"{self.traced.name}: {text}", category, place.file, place.line)

    def function_on(self, device: Device) -> Any:
        if device not in self._functions:
            self._functions[device] = device.load(self._image, self.traced.name)
        return self._functions[device]
