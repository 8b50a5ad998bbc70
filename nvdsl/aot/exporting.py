"""`nv.export`: a kernel, a host program or an MLIR file, as code that needs no Python."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from nvdsl.errors import ArgumentError
from nvdsl.jit.compiled import CompiledKernel, CompiledProgram
from nvdsl.runner.reading import Source, Target

Compiled = CompiledKernel | CompiledProgram


def target_of(compiled: object) -> Target:
    if not isinstance(compiled, Compiled):
        raise ArgumentError(
            f"{compiled!r} cannot be exported",
            "Pass the path of an MLIR file, or what a kernel's or host program's compile returns.",
        )
    program = compiled._program() if isinstance(compiled, CompiledKernel) else compiled._program
    text = program.text(with_lines=True)
    return Target(Source(program.traced.name, text.encode()), program.traced.arch)


def export(
    program: str | os.PathLike[str] | Compiled | Sequence[Compiled],
    output: str | os.PathLike[str],
    *,
    name: str | None = None,
    arch: str | Sequence[str] = (),
    entry: str | Sequence[str] = (),
    ptxas_options: Sequence[str] = (),
) -> None:
    """Compiles ahead of time, to a library or an executable that needs only NVIDIA's driver.

    Args:
        program: What `compile` returned, a list of those with one for each architecture, or the
            path of an MLIR file.
        output: The path to write. `libNAME.so` is a shared library and `NAME.o` an object file,
            each with `NAME.h`. With no suffix it is an executable, which runs an MLIR file's
            `@main`.
        name: What starts the names of the C functions.
        arch: For an MLIR file, a target such as "sm_90a", or a list of them.
        entry: For an MLIR file, which of its public functions to export: a name, or a list.
        ptxas_options: Further arguments for ptxas.

    Limits:
        It needs a C compiler, and no GPU. The result needs a driver of CUDA 13.0 or later.
    """
    from nvdsl.aot.writing import write_export

    archs, entries = ([each] if isinstance(each, str) else each for each in (arch, entry))
    if isinstance(program, str | os.PathLike):
        targets = Source.read(program).targets(archs)
    elif archs:
        raise ArgumentError("arch is only for MLIR files", "Pass it to compile, once for each.")
    else:
        targets = [*map(target_of, program if isinstance(program, list | tuple) else [program])]
    write_export(targets, Path(output), name, entries, ptxas_options)
