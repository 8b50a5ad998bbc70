"""Shared libraries, object files and executables that need only the NVIDIA driver."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nvdsl.aot.building import Kind, Request, build
from nvdsl.errors import ArgumentError
from nvdsl.runner.isolation import Job, isolated
from nvdsl.runner.output_files import write_file
from nvdsl.runner.reading import Target


def write_export(
    targets: Sequence[Target],
    output: Path,
    name: str | None,
    entries: Sequence[str],
    ptxas_options: Sequence[str],
) -> None:
    """The output's suffix decides its kind. `libgemm.so` and `gemm.o` each get a `gemm.h`."""
    if not targets:
        raise ArgumentError("there is nothing to export")
    kind = _kind_of(output)
    stem = output.name.partition(".")[0]
    stem = (stem.removeprefix("lib") or stem) if kind == "shared" else stem
    prefix = "program" if kind == "executable" else name or re.sub(r"[- ]", "_", stem)
    if not (prefix.isascii() and prefix.isidentifier()):
        raise ArgumentError(f"{prefix!r} cannot start a name in C", "Give a name that can.")
    header = output.parent / f"{stem}.h"
    if kind != "executable" and header.is_file() and b"by nvdsl" not in header.read_bytes()[:32]:
        raise ArgumentError(
            f"the header would replace {header}, which nvdsl did not write",
            "Choose another output, or remove that file.",
        )
    request = Request(targets, kind, prefix, entries, ptxas_options)
    product = isolated(targets[0].source.name, Job(partial(build, request)))
    write_file(output, product.binary, is_program=kind != "object")
    if kind != "executable":
        write_file(header, product.header.encode())


def _kind_of(output: Path) -> Kind:
    if ".so" in output.suffixes:
        return "shared"
    if output.suffix in ("", ".out", ".o"):
        return "object" if output.suffix == ".o" else "executable"
    raise ArgumentError(
        f"an export cannot be a {output.suffix} file",
        "End the name in .so for a library, in .o for an object, or in nothing for an executable.",
    )
