"""The debug build of a kernel that has a `breakpoint()`, which the simulator runs in its place.

One trace gives both. The code that ships has no breakpoint, so it is what a GPU, an estimate and an
export get.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from nvdsl.compiler import Options
from nvdsl.compiler.kernels import compile_to_ptx
from nvdsl.device import Stop
from nvdsl.frontend.debugger import prompt
from nvdsl.frontend.debugger.breakpoints import Breakpoint
from nvdsl.ir.rewriting import module_of
from nvdsl.ir.target import Target
from nvdsl.runtime import printing


class DebugKernel:
    def __init__(
        self, name: str, gpu_module: Any, target: Target, sites: Sequence[Breakpoint]
    ) -> None:
        """Copies `gpu_module`, which must still have its markers."""
        self._name, self._target, self._sites = name, target, sites
        self._module = module_of([gpu_module], gpu_module.location)
        self.place = sites[0].place

    def is_wanted(self) -> bool:
        """The trials of tuning and estimating neither print nor stop."""
        is_default = sys.breakpointhook is sys.__breakpointhook__
        return not (printing.is_muted() or (is_default and os.getenv("PYTHONBREAKPOINT") == "0"))

    def ptx(self, marks_floats: bool) -> str:
        unit = self._module.body.operations[0].operation
        return compile_to_ptx(unit, Options(self._target.arch.name), marks_floats)

    def stop(self, stop: Stop) -> None:
        prompt.show(self._name, self._sites[stop.number], stop)
