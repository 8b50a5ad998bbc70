"""Running a traced host program."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nvdsl.compiler import dump
from nvdsl.device import Device
from nvdsl.host_program.engine.program import HostProgram
from nvdsl.host_program.signature import with_interface
from nvdsl.host_program.trace import RESULT_BYTES, TracedProgram
from nvdsl.language.core import types
from nvdsl.language.threads.warps import map_numbers
from nvdsl.runtime import abi
from nvdsl.runtime.ordering import in_order
from nvdsl.runtime.staging import staged
from nvdsl.runtime.tensor_maps import check_map_address
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.specs import MapSpec, NumberSpec


def placement_of(arguments: Arguments) -> tuple[Any, ...]:
    """What a host program is specialised on, beyond what a kernel is."""
    return tuple((span.on_host, *span.members) for span in arguments.spans)


class Program:
    def __init__(self, traced: TracedProgram) -> None:
        self.traced = traced
        # Its own guards miss a kernel that it captured as `kernel[grid, block]`. They do cover what
        # its trace changed after a launch, for which that kernel's guards would always fail.
        kernels = (build.traced.guards for build in traced.kernels if build.is_current())
        self._guards = traced.guards, *kernels

    def is_current(self) -> bool:
        return all(guards.hold() for guards in self._guards)

    @functools.cached_property
    def _compiled(self) -> HostProgram:
        return HostProgram(self.traced.module, self.traced.entry)

    def text(self, with_lines: bool = False) -> str:
        return str(
            with_interface(self.traced).operation.get_asm(
                enable_debug_info=with_lines, use_name_loc_as_prefix=True
            )
        )

    def dump(self) -> None:
        for build in self.traced.kernels:
            if not build.is_dumped:
                dump(build.traced.name, self.text(with_lines=True), build.binary)
                build.is_dumped = True

    def run(
        self, device: Device, arguments: Arguments, stream: Any, grid: Sequence[int] = ()
    ) -> Any:
        arguments.require_writable(self.traced.written)
        with (
            in_order(stream, device, *arguments.views(self.traced.written)) as handle,
            staged(arguments.spans, arguments.names, self.traced.written) as starts,
        ):
            return self._run(device, arguments, starts, handle, grid)

    def _run(
        self,
        device: Device,
        arguments: Arguments,
        starts: Sequence[int],
        stream: int,
        grid: Sequence[int],
    ) -> Any:
        traced, spans = self.traced, arguments.spans
        flat: list[Any] = []
        for span, start in zip(spans, starts, strict=True):
            flat += _bytes_at(start, span.nbytes)
        flat += [*_run_time_values(arguments), *grid]
        results = np.zeros(len(traced.returned) * RESULT_BYTES, np.uint8)
        flat += _bytes_at(results.ctypes.data, results.size) if results.size else []
        functions = {
            (module, build.traced.name): build.function_on(device)
            for build, module in traced.kernels.items()
        }
        names = [span.name(arguments.names) for span in spans]
        self._compiled.run(device, functions, flat, stream=stream, names=names)

        def read(part: Any) -> Any:
            if not isinstance(part, list):
                return part
            offset, dtype = part[0]
            return np.frombuffer(results, dtype._numpy, 1, offset)[0].item()

        return map_numbers(read, traced.result)


def _bytes_at(address: int, nbytes: int) -> list[int]:
    """A `memref<?xi8>` in MLIR's calling convention."""
    return abi.memref_values(address, 0, [nbytes], [1])


def _run_time_values(arguments: Arguments) -> Iterator[Any]:
    offsets = {at: span.offset_of(at) for span in arguments.spans for at in span.members}
    for position, (spec, value) in enumerate(zip(arguments.specs, arguments.values, strict=True)):
        if isinstance(spec, NumberSpec):
            yield value.view(np.uint8).item() if spec.dtype in types.BYTE_FLOATS else value.item()
            continue
        view, offset = arguments.arrays[position], offsets[position]
        if isinstance(spec, MapSpec):
            check_map_address(offset)
        yield from abi.fill(
            spec.host_fields,
            offset=offset,
            size=view.shape,
            stride=view.strides,
            map_size=value.shape,
        )
