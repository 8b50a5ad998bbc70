"""The result of a compile, and what ptxas reported about it."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nvdsl.compiler import toolchain


@dataclass(frozen=True)
class Resources:
    """What one kernel uses. Registers, stack and spills are those of each thread."""

    #: The 32-bit registers of each thread.
    registers: int
    #: The shared memory that the cubin itself declares.
    static_shared_bytes: int
    #: Each thread's stack frame, in local memory.
    stack_bytes: int
    #: The bytes that the code's spill instructions store, for each thread.
    spill_store_bytes: int
    #: The bytes that they load.
    spill_load_bytes: int
    #: How many of a block's 16 named barriers it uses.
    barriers: int


_FIGURES = {
    "registers": r"Used (\d+) registers",
    "static_shared_bytes": r"(\d+) bytes smem",
    "stack_bytes": r"(\d+) bytes (?:stack frame|cumulative stack size)",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
    "barriers": r"used (\d+) barriers",
}
# A kernel's report ends at its "Used" line; what follows is about the functions it calls.
_KERNEL_REPORT = re.compile(r"Compiling entry function '([^']+)'(.*?Used [^\n]*)", re.DOTALL)
_PERFORMANCE_LOSS = re.compile(r"(?m)Potential Performance Loss: *(.*?)(?: in line \d+)?$")
#: ptxas blames a call, which the kernel's author did not write as one.
_CALL = re.compile(r"wgmma pipeline crossing function boundary at a function call.*")
_CALL_EXPLAINED = "a function call, such as that of a print or an assert"


@dataclass(frozen=True)
class Binary:
    """One compiled `gpu.module`. `log` is what ptxas printed."""

    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)

    @cached_property
    def sass(self) -> str:
        with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(self.cubin)
            nvdisasm = toolchain.tool("nvdisasm")
            return toolchain.output_of(nvdisasm, "--print-code", "--print-line-info", cubin)

    @cached_property
    def resources(self) -> Mapping[str, Resources]:
        """By kernel name."""
        return {name: _resources(report) for name, report in _KERNEL_REPORT.findall(self.log)}

    @property
    def registers(self) -> Mapping[str, int]:
        return {name: used.registers for name, used in self.resources.items()}

    @cached_property
    def performance_notes(self) -> tuple[str, ...]:
        """Where the code is slower than it was written to be."""
        spills = [
            f"registers spill in '{name}': each thread stores {used.spill_store_bytes} bytes to "
            f"local memory and loads {used.spill_load_bytes}, with {used.registers} registers"
            for name, used in self.resources.items()
            if used.spill_store_bytes or used.spill_load_bytes
        ]
        losses = (_CALL.sub(_CALL_EXPLAINED, loss) for loss in _PERFORMANCE_LOSS.findall(self.log))
        return (*dict.fromkeys(losses), *spills)


def _resources(report: str) -> Resources:
    # ptxas leaves out some figures that are zero.
    return Resources(
        **{
            name: max(map(int, re.findall(pattern, report)), default=0)
            for name, pattern in _FIGURES.items()
        }
    )
