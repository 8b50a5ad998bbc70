"""Any stage of a program's compile, as the bytes of a file."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nvdsl.compiler import toolchain
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.fatbin import fatbin
from nvdsl.compiler.gpu_binary import UNITS
from nvdsl.compiler.infer_arch import infer_arch
from nvdsl.compiler.kernels import KERNEL_STEPS, compile_gpu_module, lower_gpu_module
from nvdsl.compiler.options import Options
from nvdsl.compiler.serialize import serialize
from nvdsl.errors import ArgumentError
from nvdsl.host_program.lowering.gpu_ops import BY_VALUE
from nvdsl.host_program.lowering.pipeline import HOST_STEPS, lower_host
from nvdsl.ir.bindings import execution_engine, ir, llvm
from nvdsl.ir.builder import before, emit
from nvdsl.ir.diagnostics import errors_collected
from nvdsl.ir.rewriting import attribute, children, find_ops, module_of, symbol_name
from nvdsl.runner.faults import drop_wrong_launch_bounds, launched_kernel
from nvdsl.runner.reading import FILE_STEPS, Source, Target, read_program

#: Every pass in order. The host's have a prefix, as some of them also run on kernels.
PASSES = (
    *(step.title for step in (*FILE_STEPS, *KERNEL_STEPS)),
    *(f"host:{step.title}" for step in HOST_STEPS),
)
_FROM_BINARY: dict[str, Callable[[Binary], bytes]] = {
    "ptx": lambda binary: binary.ptx.encode(),
    "cubin": lambda binary: binary.cubin,
    "sass": lambda binary: binary.sass.encode(),
    "log": lambda binary: binary.log.encode(),
}
STAGES = ("mlir", "llvm", "host-llvm", *_FROM_BINARY, "fatbin")
BINARY_STAGES = ("cubin", "fatbin")


def load(targets: Sequence[Target], entries: Sequence[str | None] = ()) -> dict[str, Any]:
    """The module for each architecture, which is inferred where none is given."""
    modules = {}
    for source, arch in targets:
        module = read_program(source, entries=entries)
        drop_wrong_launch_bounds(module)
        arch = Options(arch or infer_arch(module)).arch
        if arch in modules:
            raise ArgumentError(
                f"two programs are for {arch}", "Give one program, once for each architecture."
            )
        modules[arch] = module
    return modules


def mlir_after(source: Source, after: str | None) -> bytes:
    """The whole program after a pass, or as it was read."""
    count = PASSES.index(after) + 1 if after else 0
    module = read_program(source, FILE_STEPS[:count])
    if kernel_steps := KERNEL_STEPS[: max(count - len(FILE_STEPS), 0)]:
        drop_wrong_launch_bounds(module)
        host_steps = HOST_STEPS[: max(count - len(FILE_STEPS) - len(KERNEL_STEPS), 0)]
        units = [lower_gpu_module(unit, kernel_steps) for unit in children(module, "gpu.module")]
        units += [module_of([op], op.location) for op in children(module, "gpu.binary")]
        module = lower_host(module, host_steps)
        with module.context, module.operation.location:
            module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
            for lowered in units:
                children(lowered)[0].clone(ir.InsertionPoint(module.body))
            _match_launches(module)
    text = module.operation.get_asm(enable_debug_info=True, use_name_loc_as_prefix=True)
    return f"{text}\n".encode()


def _match_launches(module: Any) -> None:
    """Keeps launches valid while their kernels are `gpu.func`s that take tensor maps by pointer."""
    for launch in find_ops(module, "gpu.launch_func"):
        kernel = launched_kernel(module, launch)
        if kernel.name != "gpu.func":
            continue
        kinds = kernel.attributes["function_type"].value.inputs
        for position, kind in enumerate(kinds, len(launch.operands) - len(kinds)):
            if (operand := launch.operands[position]).type != kind:
                with before(launch):
                    mark = {BY_VALUE: ir.UnitAttr.get()}
                    cast = emit("builtin.unrealized_conversion_cast", [operand], kind, **mark)
                    launch.operands[position] = cast


def compiled(
    targets: Sequence[Target], stage: str, unit_name: str | None, ptxas_options: tuple[str, ...]
) -> bytes:
    """A stage after MLIR. Text for several modules or architectures is joined."""
    modules = load(targets)
    if stage == "host-llvm":
        return host_llvm(lower_host(next(iter(modules.values())))).encode()
    units = [
        (unit, Options(arch, ptxas_options))
        for arch, module in modules.items()
        for unit in _chosen_units(targets[0].source.name, module, unit_name, stage)
    ]
    if stage == "llvm":
        return "\n".join(_kernel_llvm(unit, options) for unit, options in units).encode()
    binaries = [(options.arch, compile_gpu_module(unit, options)) for unit, options in units]
    if stage == "fatbin":
        return fatbin(dict(binaries))
    return b"\n".join(_FROM_BINARY[stage](binary) for _, binary in binaries)


def _chosen_units(file: str, module: Any, name: str | None, stage: str) -> list[Any]:
    kinds = ["gpu.module"] if stage == "llvm" else UNITS
    units = {symbol_name(unit): unit for unit in children(module, *kinds)}
    remedy = f"Choose one of {', '.join(units)} with --module."
    if not units:
        raise ArgumentError(f"{file} has no gpu.module and no gpu.launch, so it has no {stage}")
    if name and name not in units:
        raise ArgumentError(f"{file} has no gpu.module named {name}", remedy)
    if not name and len(units) > 1 and stage in BINARY_STAGES:
        raise ArgumentError(f"{file} has {len(units)} gpu.modules, and a {stage} holds one", remedy)
    return [units[name]] if name else list(units.values())


def host_llvm(host: Any) -> str:
    values = (attribute(op, "value") for op in children(host, "llvm.mlir.global"))
    if any(str(value).startswith("dense_resource<") for value in values):
        # The translation below crashes on a resource that is elided or short. This one reports it.
        with errors_collected(host.context):
            execution_engine.ExecutionEngine(host, 0, enable_object_dump=False)
    return str(llvm.translate_module_to_llvmir(host.operation))


def _kernel_llvm(unit: Any, options: Options) -> str:
    with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
        bitcode = Path(folder, "kernels.bc")
        bitcode.write_bytes(serialize(lower_gpu_module(unit), options, "llvm"))
        return toolchain.output_of(
            toolchain.llvm_tool("llvm-dis"), bitcode.name, "-o", "-", folder=folder
        )
