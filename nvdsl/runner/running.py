"""Runs an MLIR file on a GPU or on the simulator."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl import config
from nvdsl.arch import ptx_runs_on
from nvdsl.compiler.dump import dump
from nvdsl.compiler.gpu_binary import UNITS
from nvdsl.compiler.infer_arch import infer_arch
from nvdsl.compiler.kernels import compile_gpu_module, compile_to_ptx
from nvdsl.compiler.options import Options
from nvdsl.device import Device, Image
from nvdsl.errors import DeviceError, KernelError
from nvdsl.host_program.engine.program import HostProgram, running_place
from nvdsl.ir.rewriting import children, find_ops, symbol_name
from nvdsl.runner import arguments
from nvdsl.runner.faults import drop_wrong_launch_bounds, refuse_host_access
from nvdsl.runner.isolation import Job, OnFault, isolated
from nvdsl.runner.reading import Source, read_program
from nvdsl.runner.signature import find_entry, signature_of
from nvdsl.runner.tensors.entries import gathered, return_by_address
from nvdsl.runtime import devices, printing
from nvdsl.runtime.staging import Result, write_back

_ALIGNMENT = 256


class FaultWarning(UserWarning):
    """An MLIR program did something wrong that a GPU would most likely let pass."""

    def __init__(self, fault: KernelError) -> None:
        super().__init__(fault)
        #: The `nv.KernelError` that `strict=True` would have raised.
        self.fault = fault


class Outcome(NamedTuple):
    results: tuple[Any, ...]
    #: The arrays that the program changed, by their position, each with its parameter's name.
    changed: dict[int, tuple[str, NDArray[Any]]]


def run_mlir(
    path: str | os.PathLike[str],
    *args: float | np.generic | NDArray[Any],
    entry: str | None = None,
    arch: str | None = None,
    strict: bool = False,
) -> Any:
    """Lowers an MLIR file, and runs it on a GPU or on the simulator, as `nvdsl run` does.

    Args:
        path: The file.
        *args: A number or a NumPy array for each parameter. A memref's array is updated once the
            run has succeeded. A tensor's never changes, and a sparse tensor's is dense.
        entry: The function to run, if it is not `@main` or the only one.
        arch: The target, such as "sm_80". By default it is the device's, if that has every op.
        strict: On the simulator, a fault that a GPU would most likely survive is an
            `nv.KernelError` if this is true, and else an `nv.FaultWarning`.

    Returns:
        The function's result, a tuple of several, or None. A tensor is a dense NumPy array.

    Limits:
        Two arrays may not overlap, unless they are the very same array or both for tensors.

    GPUs:
        All. Each op of the file needs the GPUs that have its instruction.
    """
    arrays = {i: value for i, value in enumerate(args) if isinstance(value, np.ndarray)}
    outcome = run_source(Source.read(path), args, entry, arch, None if strict else _warn)
    write_back(Result(name, arrays[at], values) for at, (name, values) in outcome.changed.items())
    return outcome.results[0] if len(outcome.results) == 1 else outcome.results or None


def _warn(fault: KernelError) -> None:
    file, line, _ = fault.place or ("<mlir>", 0, "")
    warnings.warn_explicit(FaultWarning(fault), FaultWarning, file, line)


def run_source(
    source: Source,
    args: Sequence[Any],
    entry: str | None,
    arch: str | None,
    on_fault: OnFault | None,
) -> Outcome:
    """Runs a program in a child process. With no `on_fault`, every fault is raised."""
    run = partial(_run, args=args, overlaps=arguments.overlaps(args), strict=on_fault is None)
    job = Job(partial(Program, source, entry, arch), run)
    outcome: Outcome = isolated(source.name, job, on_fault)
    return outcome


def _run(
    program: Program,
    on_fault: OnFault,
    args: Sequence[Any],
    overlaps: list[tuple[int, int]],
    strict: bool,
) -> Outcome:
    arguments.refuse_overlaps(program.signature, overlaps)
    return program.run(args, None if strict else on_fault)


class Program:
    """A file, compiled in this process for the device that will run it."""

    def __init__(self, source: Source, entry: str | None = None, arch: str | None = None) -> None:
        module = read_program(source, entries=[entry])
        function = find_entry(module, entry)
        self._results = return_by_address(function)
        self.signature = signature_of(function)
        refuse_host_access(module)
        self._faults = drop_wrong_launch_bounds(module)
        self._registers_memory = bool(find_ops(module, "gpu.host_register"))
        self._device, arch = _choose_device(source.name, module, arch)
        self._images = {}
        for unit in children(module, *UNITS):
            binary = compile_gpu_module(unit, Options(arch))
            # A copy, since lowering the host program erases the unit.
            marked = partial(compile_to_ptx, unit.clone(ip=False), Options(arch), marks_floats=True)
            self._images[symbol_name(unit)] = Image(
                binary.ptx, binary.cubin, registers=binary.registers, marked_ptx=marked
            )
            if config.dump_folder():
                dump(symbol_name(unit), module.operation.get_asm(enable_debug_info=True), binary)
        self._host = HostProgram(module, self.signature.symbol)

    def run(
        self,
        args: Sequence[Any] = (),
        on_fault: OnFault | None = None,
        device: Device | None = None,
    ) -> Outcome:
        arguments.check(self.signature, args)
        for fault in self._faults:
            if on_fault is None:
                raise fault
            on_fault(fault)
        if device is None:
            device = self._device if self._device.info.kind == "cuda" else _simulator(on_fault)
        # Every kernel is loaded first: a later load would wait for those that are running.
        kernels = {key: device.load(self._images[key[0]], key[1]) for key in self._host.kernels}
        binding = arguments.Binding(self.signature, args, self._allocator(device))
        try:
            # Work on the default stream could not wait for work that is queued after it.
            result = self._host.run(device, kernels, binding.values, stream=device.create_stream())
            device.synchronize()
        except KernelError as error:
            _print_failed_assertions(error)
            raise
        numbers = result if isinstance(result, tuple) else [result]
        returned = map(arguments.returned_number, self.signature.results, numbers)
        return Outcome(gathered(self._results, returned), binding.changed())

    def _allocator(self, device: Device) -> Callable[[int, str], int]:
        """Both sides can reach managed memory, but a program cannot register it."""
        kept: list[NDArray[np.uint8]] = []

        def on_the_host(nbytes: int, name: str) -> int:
            kept.append(np.zeros(nbytes + _ALIGNMENT, np.uint8))
            return (int(kept[-1].ctypes.data) + _ALIGNMENT) & -_ALIGNMENT

        return on_the_host if self._registers_memory else device.alloc_managed


def _choose_device(name: str, module: Any, arch: str | None) -> tuple[Device, str]:
    """The device, and the target to compile for: `arch` if one is given, else the device's."""
    needed = arch or infer_arch(module, devices.target_of(devices.default_device()))
    device = devices.choose_for_target(name, Options(needed).arch)
    if reason := devices.mismatch(name, needed, device):
        able = [gpu for gpu, chip in config.SIM_GPUS.items() if ptx_runs_on(needed, chip)]
        raise DeviceError(
            reason,
            f"Choose another architecture, or set NVDSL_DEVICE=sim NVDSL_SIM_GPU={able[0]}."
            if able
            else "Run it on such a GPU; nvdsl compile needs none.",
        )
    return device, arch or devices.target_of(device)


def _simulator(on_fault: OnFault | None) -> Device:
    from nvdsl.sim import Simulator

    def report(fault: KernelError) -> None:
        fault.place = fault.place or running_place()
        assert on_fault
        on_fault(fault)

    return Simulator(on_fault=report if on_fault else None, open_output=printing.open_output)


def _print_failed_assertions(error: KernelError) -> None:
    """Prints what CUDA's driver does. Only the simulator's error lists the threads."""
    for failure in getattr(error, "failures", ()):
        block, thread = (",".join(map(str, at)) for at in (failure.block, failure.thread))
        print(
            f"{failure.file}:{failure.line}: {failure.function}: block: [{block}], "
            f"thread: [{thread}] Assertion `{failure.message}` failed.",
            file=sys.stderr,
        )
