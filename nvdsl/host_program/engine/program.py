"""A host program, compiled for this process."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, CompileError, Error, Place
from nvdsl.host_program.engine import bridge
from nvdsl.host_program.engine.runtime import Runtime
from nvdsl.host_program.lowering.checks import result_type
from nvdsl.host_program.lowering.pipeline import JIT_STEPS, launched_kernels, lower_host
from nvdsl.host_program.lowering.types import NUMPY_TYPES
from nvdsl.ir.bindings import execution_engine
from nvdsl.ir.diagnostics import as_compile_errors, error_at, errors_collected, place_of
from nvdsl.ir.rewriting import children, symbol_name
from nvdsl.runtime import abi

_SCALARS = NUMPY_TYPES | {"!llvm.ptr": np.uint64}
# PYFUNCTYPE keeps the GIL, and raises the exception that is pending on return.
_PACKED_ENTRY = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class HostProgram:
    """The function `entry` of a `builtin.module`, which is left unchanged."""

    def __init__(self, module: Any, entry: str) -> None:
        location = module.operation.location
        with module.context, location, as_compile_errors(place_of(location)):
            host = lower_host(module, JIT_STEPS)
            function = _find_entry(host, entry)
            self._entry = entry
            self._parameters = [str(a.type) for a in function.regions[0].blocks[0].arguments]
            # Several results are returned as one struct.
            results = str(result_type(function) or "").removeprefix("!llvm.struct<(")
            self._results = [*filter(None, results.removesuffix(")>").split(", "))]
            for kind in (*self._parameters, *self._results):
                if kind not in _SCALARS:
                    raise error_at(function, f"@{entry} cannot be run: it takes or returns {kind}")
            #: The `gpu.module` and name of each kernel that the program launches.
            self.kernels = launched_kernels(host)
            refuse_undefined(host)
            bridge.define_runtime(host)
            # The work is the device's, so optimising would cost more time than it saves.
            with errors_collected(host.context):
                self._engine = execution_engine.ExecutionEngine(host, 0, enable_object_dump=False)
        self._engine.raw_register_runtime(bridge.DISPATCH, ctypes.c_void_p(id(bridge.dispatch)))
        self._engine.initialize()
        address = self._engine.raw_lookup(entry)
        if not address:
            raise CompileError(f"@{entry} could not be compiled for this processor")
        self._call: Callable[[Any], None] = _PACKED_ENTRY(address)

    def run(
        self,
        device: Device,
        functions: Mapping[tuple[str, str], Any],
        arguments: Sequence[int | float],
        *,
        stream: int = 0,
        names: Sequence[str] = (),
    ) -> Any:
        """Runs the program, and returns None, its result, or a tuple of its results.

        `functions` holds a handle from `device.load` for each of `kernels`, and `arguments` a
        number for each lowered parameter. `names[i]` is what reports call the `gpu.alloc` whose
        `nvdsl.buffer` is `i`. Whatever the program still holds at its end is freed.
        """
        if len(arguments) != len(self._parameters):
            raise ArgumentError(
                f"@{self._entry} takes {len(self._parameters)} values, and got {len(arguments)}"
            )
        # The entry takes one pointer for each value, and a last one for its result.
        count = len(arguments) + max(len(self._results), 1)
        slots = (ctypes.c_uint64 * count)(*map(_bits, self._parameters, arguments))
        first = ctypes.addressof(slots)
        pointers = (ctypes.c_uint64 * len(slots))(*range(first, first + 8 * len(slots), 8))
        runtime = Runtime(device, [functions[kernel] for kernel in self.kernels], stream, names)
        outer = getattr(bridge.current, "runtime", None)
        try:
            bridge.current.runtime = runtime
            self._call(pointers)
            runtime.finish()
        except Error as error:
            error.place = error.place or runtime.place
            raise
        finally:
            bridge.current.runtime = outer
            runtime.release()
        if not self._results:
            return None
        layout = np.dtype([("", _SCALARS[kind]) for kind in self._results], align=True)
        results = np.frombuffer(bytes(slots), layout, 1, 8 * len(arguments)).item()
        return results if len(results) > 1 else results[0]


def running_place() -> Place | None:
    """The line of the host op that this thread is running, if it is running one."""
    runtime: Runtime | None = getattr(bridge.current, "runtime", None)
    return runtime.place if runtime else None


def _bits(kind: str, value: Any) -> int:
    if kind.startswith(("f", "bf")):
        (field,) = abi.number(np.dtype(_SCALARS[kind]))
        return int.from_bytes(field.pack(value), "little")
    return operator.index(value)


def _find_entry(host: Any, entry: str) -> Any:
    defined = {symbol_name(op): op for op in children(host, "llvm.func") if op.regions[0].blocks}
    if entry not in defined:
        known = ", ".join(f"@{name}" for name in defined if not name.startswith(("nvdsl", "__")))
        raise CompileError(
            f"there is no function @{entry}",
            f"The functions are: {known}." if known else "",
            place_of(host.operation.location),
        )
    return defined[entry]


def refuse_undefined(host: Any) -> None:
    """The JIT would only print the names that it cannot link."""
    process = ctypes.CDLL(None)
    for op in children(host, "llvm.func"):
        name = symbol_name(op)
        if not (op.regions[0].blocks or name.startswith("nvdslrt_") or hasattr(process, name)):
            raise error_at(op, f"@{name} is called, but neither nvdsl nor the C library defines it")
