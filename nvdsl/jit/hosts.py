"""`@nv.host`: a host program of several launches, whose host arrays are copied in and back once."""

from __future__ import annotations

import functools
from bdb import BdbQuit
from collections.abc import Callable
from typing import Any, Generic

from typing_extensions import TypeVar

from nvdsl import config
from nvdsl.compiler import compile_target
from nvdsl.errors import CompileError, Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.frontend.tracer import symbol_for
from nvdsl.host_program.programs import Program, placement_of
from nvdsl.host_program.trace import trace_program
from nvdsl.ir.trace import current, tracing
from nvdsl.jit.compiled import CompiledProgram
from nvdsl.jit.entry_points import EntryPoint, compile_for_device
from nvdsl.runtime.observers import records_regions
from nvdsl.runtime.signatures import StreamLike
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.specs import compile_time_objects, rebuild

R = TypeVar("R", default=Any)


class Host(EntryPoint, Generic[R]):
    """A host program, from `nv.host`. Call it as the function that it was."""

    def __repr__(self) -> str:
        return f"<host program {self.__name__}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        __tracebackhide__ = True
        result: R = self._call(None, *args, **kwargs)
        return result

    def configure(self, *, stream: StreamLike = None) -> Callable[..., R]:
        """Gives a function that runs the program on a stream.

        Args:
            stream: An `nv.StreamLike`.
        """
        return functools.partial(self._call, stream)

    def compile(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> CompiledProgram:
        """Compiles the program and its kernels, with no device.

        Args:
            *args: Arguments like those of a call.
            **kwargs: The same, by keyword.
            arch: The target, such as "sm_90a". By default it is that of the simulated GPU.

        Returns:
            An `nv.CompiledProgram`.
        """
        try:
            return CompiledProgram(self._program(self._bind(args, kwargs), compile_target(arch)))
        except Error as error:
            raise for_the_caller(error) from error.__cause__

    def _call(self, stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if tracing():
            if current().target is not None:
                raise CompileError(
                    "a kernel cannot call a host program", "Use @nv.func for helpers."
                )
            return self._traceable()(*self._bound, *args, **kwargs)
        try:
            arguments = self._bind(args, kwargs)
            device, program = compile_for_device(
                arguments, functools.partial(self._program, arguments)
            )
            return program.run(device, arguments, stream)
        except BdbQuit as stopped:
            raise stopped.with_traceback(None) from None
        except Error as error:
            raise for_the_caller(error) from error.__cause__

    def _program(self, arguments: Arguments, arch: str) -> Program:
        def body(received: list[Any]) -> Any:
            given = rebuild(arguments.structure, iter(received))
            return self._parameters.call(self._traceable(), given)

        def make() -> Program:
            roots = [self.__wrapped__, *compile_time_objects(arguments.structure)]
            name, place = symbol_for(self.__name__), self._source.place
            program = Program(trace_program(name, place, roots, arguments, arch, body))
            if config.dump_folder():
                program.dump()
            return program

        key = arguments.key, placement_of(arguments), arch, config.check_bounds(), records_regions()
        return self._cached(key, make)


def host(function: Callable[..., R]) -> Host[R]:
    """Makes a function a host program, whose launches and copies are traced into one MLIR program.

    Its host arrays are copied in once at the start, and those that it writes are copied back once
    at the end. `nv.empty` and `nv.zeros` in it make temporaries that stay on the device.

    Args:
        function: A `def` that launches kernels. It may return numbers, or tuples of them.

    Returns:
        An `nv.Host`.

    Limits:
        Grids, shapes, loops and branches may depend on run-time values. Blocks and clusters may
        not. Reading or writing an element waits for the device. A kernel cannot call it.
    """
    return Host(function, "host")
