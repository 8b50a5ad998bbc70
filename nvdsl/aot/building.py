"""Builds an export: LLVM compiles the host program, and the system's C compiler does the rest."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nvdsl import config
from nvdsl.aot import c_text
from nvdsl.arch import first_version_after
from nvdsl.compiler import Binary, toolchain
from nvdsl.compiler.fatbin import fatbin, ptx_arch
from nvdsl.compiler.kernels import compile_gpu_module
from nvdsl.compiler.options import Options
from nvdsl.device import Image
from nvdsl.errors import ArgumentError, CompileError
from nvdsl.host_program.engine.program import refuse_undefined
from nvdsl.host_program.lowering.checks import result_type
from nvdsl.host_program.lowering.pipeline import host_part, launched_kernels, lower_host
from nvdsl.host_program.lowering.temporaries import FREE_ALL, NEWEST
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import linkage, llvm
from nvdsl.ir.rewriting import children, symbol_name
from nvdsl.runner.faults import refuse_host_access
from nvdsl.runner.reading import Target
from nvdsl.runner.signature import Signature, find_entry, public_functions, signature_of
from nvdsl.runner.stages import host_llvm, load
from nvdsl.runner.tensors.entries import return_in_arguments, returned_tensors

Kind = Literal["shared", "object", "executable"]

_LIBRARIES = ("-pthread", "-ldl", "-lm")


class Request(NamedTuple):
    targets: Sequence[Target]
    kind: Kind
    name: str
    entries: Sequence[str] = ()
    ptxas_options: Sequence[str] = ()


class Product(NamedTuple):
    binary: bytes
    header: str


def build(request: Request) -> Product:
    modules = load(request.targets, request.entries or [None] * (request.kind == "executable"))
    module = _common_host(modules)
    refuse_host_access(module)
    archs = list(modules)
    made_for = f"{', '.join(archs)}, with PTX for {ptx_arch(archs)}"
    library = c_text.Library(request.name, _signatures(module, request), made_for)
    with module.context, module.operation.location:
        host = lower_host(module)
        if request.kind == "executable":
            refuse_undefined(host)
        _add_entries(host, library.functions)
    kernels = launched_kernels(host)
    units = list(dict.fromkeys(unit for unit, _ in kernels))
    binaries = {
        unit: {
            arch: compile_gpu_module(
                ir.SymbolTable(each.operation)[unit], Options(arch, tuple(request.ptxas_options))
            )
            for arch, each in modules.items()
        }
        for unit in units
    }
    entries = [_kernel_entry(units.index(unit), name, binaries[unit]) for unit, name in kernels]
    source = c_text.source(library, len(units), entries, request.kind == "executable")
    files = {
        "host.ll": host_llvm(host).encode(),
        "export.h": c_text.header(library).encode(),
        "export.c": source.encode(),
        **{f"{number}.fatbin": fatbin(binaries[unit]) for number, unit in enumerate(units)},
    }
    symbols = library.symbols()
    try:
        return Product(_link(files, request.kind, symbols), files["export.h"].decode())
    except CompileError as error:
        if taken := [name for name in symbols if re.search(rf"error.*\b{name}\b", error.cause)]:
            raise ArgumentError(
                f"the name {taken[0]} is taken in C",
                "Start the names otherwise, with --name or name=.",
            ) from None
        raise


def _kernel_entry(image: int, name: str, binaries: dict[str, Binary]) -> c_text.KernelEntry:
    wanted = {arch: Image(binary.ptx).launch_attributes(name) for arch, binary in binaries.items()}
    without_wait = [arch for arch, each in wanted.items() if not each.dependent]
    dependent_from = first_version_after(without_wait, wanted)
    cooperative = any(each.cooperative for each in wanted.values())
    return c_text.KernelEntry(image, name, cooperative, dependent_from)


def _common_host(modules: dict[str, Any]) -> Any:
    (first, module), *others = modules.items()
    for arch, other in others:
        if str(host_part(other)) != str(host_part(module)):
            raise CompileError(
                f"the host programs for {first} and {arch} differ, if only in shared memory",
                "Export each architecture by itself.",
            )
    return module


def _signatures(module: Any, request: Request) -> list[Signature]:
    if request.kind != "executable":
        names: Sequence[str | None] = request.entries or list(public_functions(module)) or [None]
        functions = [find_entry(module, name) for name in names]
        for function in functions:
            return_in_arguments(function)
        return [*map(signature_of, functions)]
    if len(request.entries) > 1:
        raise ArgumentError(f"an executable has one entry, and {len(request.entries)} are named")
    function = find_entry(module, next(iter(request.entries), None))
    why = "returns a tensor" if returned_tensors(function) else "takes arguments"
    return_in_arguments(function)
    signature = signature_of(function)
    if signature.parameters:
        raise ArgumentError(
            f"@{signature.name} {why}, so it cannot be an executable's entry",
            "Export a library, by naming an output that ends in .so or .o.",
        )
    return [signature]


def _add_entries(host: Any, functions: Sequence[Signature]) -> None:
    """Hides the program's own symbols, and gives each function an entry of one C type."""
    for op in children(host, "llvm.func"):
        if op.regions[0].blocks:
            op.attributes["linkage"] = linkage(llvm.Linkage.Internal)
    defined = {symbol_name(op): op for op in children(host, "llvm.func")}
    has_tensors = FREE_ALL in defined
    if has_tensors:
        ir.SymbolTable(host.operation)[NEWEST].attributes["thread_local_"] = ir.UnitAttr.get()
    for number, signature in enumerate(functions):
        text = _entry(f"{c_text.ENTRY_PREFIX}{number}", defined[signature.symbol], has_tensors)
        holder = ir.Module.parse(text)
        children(holder)[-1].clone(ir.InsertionPoint(host.body))


def _entry(name: str, function: Any, has_tensors: bool) -> str:
    callee = ir.FlatSymbolRefAttr.get(symbol_name(function))
    kinds = [str(argument.type) for argument in function.regions[0].blocks[0].arguments]
    result = result_type(function)
    loads = "".join(
        f"""
        %slot{i} = llvm.getelementptr %slots[{i}] : (!llvm.ptr) -> !llvm.ptr, i64
        %value{i} = llvm.load %slot{i} : !llvm.ptr -> {kind}"""
        for i, kind in enumerate(kinds)
    )
    values = ", ".join(f"%value{i}" for i in range(len(kinds)))
    signature = f"({', '.join(kinds)}) -> ({result or ''})"
    call = f"llvm.call {callee}({values}) : {signature}"
    if result:
        call = f"%result = {call}\n llvm.store %result, %slots : {result}, !llvm.ptr"
    if has_tensors:
        call += f"\n llvm.call @{FREE_ALL}() : () -> ()"
    return f"""
      llvm.func @{FREE_ALL}()
      llvm.func {callee}{signature}
      llvm.func @{name}(%slots: !llvm.ptr) {{ {loads}
        {call}
        llvm.return
      }}"""


def _link(files: dict[str, bytes], kind: Kind, symbols: Sequence[str]) -> bytes:
    cc = _c_compiler()
    includes = f"-I{c_text.FOLDER}", f"-I{toolchain.cuda_include()}"
    # Without -mcpu, llc compiles for every processor of this kind, not just for this one.
    llc = toolchain.llvm_tool("llc"), "-O2", "--relocation-model=pic", "--filetype=obj"
    # Only the interface stays visible, so that any number of exports link into one program.
    public = [f"--keep-global-symbol={symbol}" for symbol in (*symbols, "main")]
    commands: list[Sequence[str | Path]] = [
        (*llc, "host.ll", "-o", "host.o"),
        (*cc, "-std=gnu11", "-O2", "-fPIC", *includes, "-c", "export.c"),
        (*cc, "-r", "-nostdlib", "export.o", "host.o", "-o", "object"),
        (toolchain.llvm_tool("llvm-objcopy"), *public, "object"),
    ]
    if kind != "object":
        flags = ["-shared"] if kind == "shared" else []
        commands.append((*cc, *flags, "object", *_LIBRARIES, "-o", kind))
    with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        for command in commands:
            toolchain.output_of(*command, folder=folder)
        return Path(folder, kind).read_bytes()


def _c_compiler() -> list[str]:
    program, *options = config.c_compiler()
    if found := shutil.which(program):
        return [os.path.abspath(found), *options]
    raise CompileError(
        f"an export needs a C compiler, and there is no {program}",
        "Install gcc or clang, or name one in CC.",
    )
