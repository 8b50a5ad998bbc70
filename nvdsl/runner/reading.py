"""Reads an MLIR file, and brings it to one form: host functions beside `gpu.module`s."""

from __future__ import annotations

import codecs
import linecache
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nvdsl.compiler.checks.forms import check_ops
from nvdsl.compiler.passes.launches import prepare_launches
from nvdsl.compiler.passes.nvgpu_types import inline_helpers
from nvdsl.compiler.passes.shared_allocations import ALLOCATIONS, share_allocations
from nvdsl.compiler.passes.sizes import correct_sizes
from nvdsl.compiler.pipeline import Step, before_pass, needed, run_steps, verify
from nvdsl.errors import ArgumentError, CompileError, Place
from nvdsl.ir.bindings import ir, new_context
from nvdsl.ir.diagnostics import as_compile_errors, place_of
from nvdsl.ir.rewriting import (
    all_ops,
    children,
    op_names,
)
from nvdsl.runner.alignment import TILE_OPS, align_host_buffers, align_tiles
from nvdsl.runner.crashes import dry_parse
from nvdsl.runner.expansions import (
    ACCESSES,
    EXPANSIONS,
    VECTOR_OPS,
    expand_ops,
    expand_vector_ops,
    widen_narrow_accesses,
)
from nvdsl.runner.nesting import refuse_deep_nesting
from nvdsl.runner.tensors.entries import keep_public
from nvdsl.runner.tensors.pipeline import TENSOR_STEPS
from nvdsl.runner.tensors.types import tensors_in

# MLIR's file name for text that was parsed from a string.
_NO_FILE = "-"
# Spares other files a look at every type. Bytecode does not spell its types.
_MAY_HAVE_TENSORS = re.compile(rb"tensor\s*<|sparse_tensor|^ML\xefR")


class Source(NamedTuple):
    """MLIR text or bytecode, and the file name that reports give it."""

    name: str
    data: bytes

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Source:
        # Errors quote the file, which may have been edited since the last run.
        linecache.checkcache(os.fspath(path))
        try:
            return cls(os.fspath(path), Path(path).read_bytes().removeprefix(codecs.BOM_UTF8))
        except OSError as error:
            raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None

    def targets(self, archs: Sequence[str]) -> list[Target]:
        return [Target(self, arch) for arch in dict.fromkeys(archs)] or [Target(self)]


class Target(NamedTuple):
    """A program to compile for one architecture. A Python kernel is traced anew for each."""

    source: Source
    arch: str | None = None


def parse(source: Source) -> Any:
    """The verified module, in a context of its own."""

    def named(place: Place) -> Place:
        return place._replace(file=source.name) if place.file == _NO_FILE else place

    if source.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise CompileError(f"{source.name} is UTF-16 text", "Save it as UTF-8.")
    refuse_deep_nesting(source.name, source.data)
    if before_pass.get():
        dry_parse(source.name, source.data)
    with new_context():
        try:
            with as_compile_errors(Place(_NO_FILE, 1)):
                module = ir.Module.parse(source.data)
        except CompileError as error:
            error.place = error.place and named(error.place)
            error.related = [(role, named(place)) for role, place in error.related]
            raise
        _place_ops(module, source.name)
    return module


def _place_ops(module: Any, file: str) -> None:
    """Names the file. What has no line, as the implicit body of a `linalg.add`, takes its op's."""

    def placed(old: Any, otherwise: Any) -> Any:
        if old.is_a_file() and old.filename == _NO_FILE:
            return ir.Location.file(file, max(old.start_line, 1), old.start_col)
        return old if place_of(old) else otherwise

    for op in reversed(all_ops(module)):
        op.location = placed(
            op.location, op.parent.location if op.parent else ir.Location.file(file, 1, 0)
        )
        for argument in (a for region in op.regions for block in region for a in block.arguments):
            argument.set_location(placed(argument.location, op.location))


def _erase_script(module: Any) -> None:
    for op in children(module):
        is_script = op.name == "builtin.module" and all(
            inner.name.startswith("transform.") for inner in children(op)
        )
        if is_script or op.name.startswith("transform."):
            op.erase()


def _unwrap(module: Any) -> None:
    """A program that is written as a module beside its script is left one level down."""
    while len(inner := children(module)) == 1 and inner[0].name == "builtin.module":
        for name in inner[0].attributes:
            module.operation.attributes[name] = inner[0].attributes[name]
        for op in children(inner[0]):
            op.move_before(inner[0])
        inner[0].erase()


#: docs/pipeline.md gives the reason for each step.
FILE_STEPS = (
    Step("transform-interpreter", only_for=("transform.named_sequence",)),
    Step("nvdsl-erase-script", _erase_script, ("transform.",)),
    Step("nvdsl-unwrap", _unwrap),
    Step("expand-realloc", only_for=("memref.realloc",)),
    *TENSOR_STEPS,
    Step("convert-bufferization-to-memref", only_for=("bufferization.clone",)),
    Step("nvdsl-expand-vector-ops", expand_vector_ops, VECTOR_OPS),
    Step("nvdsl-expand-ops", expand_ops, tuple(EXPANSIONS)),
    Step("memref-expand", only_for=("memref.reshape",)),
    Step("convert-linalg-to-loops", only_for=("linalg.",)),
    Step("nvdsl-widen-narrow-accesses", widen_narrow_accesses, ACCESSES),
    Step("nvdsl-prepare-launches", prepare_launches, ("gpu.launch",)),
    Step("gpu-launch-sink-index-computations", only_for=("gpu.launch",)),
    Step("gpu-kernel-outlining", only_for=("gpu.launch",)),
    Step("inline", only_for=("func.call",), anchor="gpu.module"),
    Step("nvdsl-inline-nvgpu-helpers", inline_helpers, ("nvgpu.",)),
    Step("nvdsl-share-allocations", share_allocations, ALLOCATIONS),
    Step("nvdsl-check-ops", check_ops),
    Step("nvdsl-correct-sizes", correct_sizes),
    Step("nvdsl-align-tiles", align_tiles, TILE_OPS),
    Step("nvdsl-align-host-buffers", align_host_buffers, ("memref.alloc",)),
)


def read_program(
    source: Source, steps: tuple[Step, ...] = FILE_STEPS, entries: Sequence[str | None] = ()
) -> Any:
    """`entries` are the functions that will be called, as `find_entry` takes them, if not all."""
    module = parse(source)
    names, tensors = op_names(module), set()
    for step in steps:
        if step is TENSOR_STEPS[0] and _MAY_HAVE_TENSORS.search(source.data):
            tensors = tensors_in(module)
            if tensors and entries:
                keep_public(module, entries)
        if needed([step], names | tensors):
            run_steps(module, [step])
            verify(module)
            # A step can make any op.
            names = op_names(module)
    return module
