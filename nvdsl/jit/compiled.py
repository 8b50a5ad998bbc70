"""What `compile` returns: every stage of a kernel, to look at."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from nvdsl import compiler
from nvdsl.arch import architecture
from nvdsl.host_program.programs import Program
from nvdsl.specialisation.builds import Build


@dataclasses.dataclass(frozen=True)
class Resources(compiler.Resources):
    """What a kernel uses, as `ptxas -v` and `cudaFuncGetAttributes` report it."""

    #: The shared memory that each block gets at the launch.
    dynamic_shared_bytes: int

    @property
    def shared_bytes(self) -> int:
        """All of a block's shared memory, static and dynamic."""
        return self.static_shared_bytes + self.dynamic_shared_bytes


class CompiledKernel:
    """One specialisation of a kernel, at each stage. `nv.Kernel.compile` makes it."""

    def __init__(self, build: Build, program: Callable[[], Program]) -> None:
        self._build, self._program = build, program
        #: The kernel's name in the PTX.
        self.name = build.traced.name
        #: The name of its target, such as "sm_90a".
        self.arch = build.traced.target.arch.name

    @functools.cached_property
    def mlir(self) -> str:
        """The MLIR as traced, with the host program."""
        return self._program().text()

    @property
    def ptx(self) -> str:
        """The PTX, as text."""
        return self._build.binary.ptx

    @property
    def cubin(self) -> bytes:
        """The bytes of the ELF file that ptxas made."""
        return self._build.binary.cubin

    @property
    def sass(self) -> str:
        """The machine code, as `nvdisasm` prints it."""
        return self._build.binary.sass

    @property
    def log(self) -> str:
        """What ptxas printed."""
        return self._build.binary.log

    @property
    def resources(self) -> Resources:
        """Its registers, spills and shared memory, as an `nv.Resources`."""
        used = dataclasses.asdict(self._build.binary.resources[self.name])
        return Resources(**used, dynamic_shared_bytes=self._build.traced.dynamic_shared_bytes)

    def __repr__(self) -> str:
        used = self.resources
        return (
            f"<{self.name} for {self.arch}: {used.registers} registers, "
            f"{used.shared_bytes} bytes of shared memory>"
        )

    def _repr_html_(self) -> str:
        from nvdsl.reports import resources, stages

        used, threads = self.resources, self._build.traced.target.threads
        facts = resources.describe(
            used, used.dynamic_shared_bytes, threads, architecture(self.arch)
        )
        texts = {"MLIR": self.mlir, "PTX": self.ptx, "SASS": self.sass, "ptxas log": self.log}
        return stages.stages_html(f"{self.name} for {self.arch}", facts, texts)


class CompiledProgram:
    """One specialisation of a host program. `nv.Host.compile` makes it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        #: A tuple with an `nv.CompiledKernel` for each kernel that it launches.
        self.kernels = tuple(CompiledKernel(b, lambda: program) for b in program.traced.kernels)

    @property
    def mlir(self) -> str:
        """The MLIR as traced, with its kernels."""
        return self._program.text()
