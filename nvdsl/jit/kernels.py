"""`@nv.kernel`: a function that is traced, compiled and launched."""

from __future__ import annotations

import functools
from bdb import BdbQuit
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn, overload

from typing_extensions import Self

from nvdsl import config
from nvdsl.arch import architecture
from nvdsl.compiler import compile_target
from nvdsl.device import Dim3, LaunchShape
from nvdsl.errors import ArgumentError, CompileError, Error
from nvdsl.frontend.diagnosis import for_the_caller
from nvdsl.host_program.launch import by_alignment, emit_launch
from nvdsl.host_program.programs import Program, placement_of
from nvdsl.host_program.trace import integer_parameter, trace_program
from nvdsl.ir.target import Target
from nvdsl.ir.trace import current, tracing
from nvdsl.jit.compiled import CompiledKernel
from nvdsl.jit.entry_points import EntryPoint, compile_for_device
from nvdsl.jit.fast_path import Config, KernelCache
from nvdsl.language.core.conversion import integer, static_integer
from nvdsl.language.printing.printf import has_run_time_part
from nvdsl.runtime import launch
from nvdsl.runtime.devices import compiled_for
from nvdsl.runtime.launch import Geometry, are_ints, cache_put
from nvdsl.runtime.observers import current_observer, is_dry_run, records_regions
from nvdsl.runtime.ordering import in_order
from nvdsl.runtime.signatures import Dims, StreamLike
from nvdsl.runtime.streams import stream_handle
from nvdsl.specialisation import limits
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.direct_launch import launch_directly
from nvdsl.specialisation.kernel_trace import trace_kernel


class Kernel(EntryPoint):
    """A function that runs on the device, from `nv.kernel`."""

    def __init__(
        self,
        function: Callable[..., Any],
        check_bounds: bool | None = None,
        blocks_per_sm: int | None = None,
        max_registers: int | None = None,
    ) -> None:
        super().__init__(function, "kernel")
        self._check_bounds = check_bounds
        self._reset_fast_path()
        self._hints = (
            _option(blocks_per_sm, "blocks_per_sm", 1, 32),
            _option(max_registers, "max_registers", 24, 255),
        )

    def __copy__(self) -> Self:
        duplicate = super().__copy__()
        duplicate._reset_fast_path()
        return duplicate

    def _reset_fast_path(self) -> None:
        self._cache = KernelCache(self._launch, lambda: self._parameters)
        #: What `kernel[grid, block]` gives, by the subscript, with the one that was checked.
        self._configured: dict[Any, tuple[Callable[..., None], Any]] = {}

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        remedy = f"Write {self.__name__}[grid, block](...). A helper for kernels takes @nv.func."
        raise for_the_caller(ArgumentError("a kernel is launched, not called", remedy))

    def __getitem__(self, subscript: tuple[Dims, Dims]) -> Callable[..., None]:
        """`kernel[grid, block](*args)` launches it, as `kernel<<<grid, block>>>(...)` does.

        With host arrays the call copies them in and back, and blocks. With only device arrays it is
        queued, unless the kernel prints.

        Args:
            subscript: The grid and the block, as for `nv.Kernel.configure`.
        """
        try:
            known, same = self._configured[subscript]
            if subscript is same or _are_plain(*subscript):
                return known
        # In a host program, hashing a run-time grid is an Error.
        except (KeyError, TypeError, Error):
            pass
        try:
            grid, block = launch.grid_and_block(subscript)
        except Error as error:
            raise for_the_caller(error) from None
        configured = self.configure(grid=grid, block=block)
        if self._cache.binders and _are_plain(grid, block) and not (self._bound or tracing()):
            cache_put(self._configured, subscript, (configured, subscript))
        return configured

    def configure(
        self,
        *,
        grid: Dims,
        block: Dims,
        cluster: Dims | None = None,
        stream: StreamLike = None,
        shared_bytes: int = 0,
    ) -> Callable[..., None]:
        """The long form of a launch, as `cudaLaunchKernelEx`.

        Args:
            grid: How many blocks: an int, or a tuple of up to three. A grid of 0 does nothing.
            block: How many threads each has, in the same form. It is compiled in.
            cluster: How many blocks each cluster has, in the same form. It is compiled in.
            stream: An `nv.StreamLike`. By default it is the current stream of the arrays' library.
            shared_bytes: The least dynamic shared memory. A kernel sizes its own, so this only
                raises that.

        Returns:
            A function that takes the kernel's arguments, and launches it.

        Limits:
            A grid has up to 2³¹ - 1 blocks along x, and 65,535 along y and z. A block has up to
            1,024 threads, and 64 along z. A cluster has up to 16 blocks, and divides the grid along
            each axis.

        GPUs:
            All. A cluster needs sm_90 or later.
        """
        if tracing():
            return functools.partial(
                self._emit, _traced_shape(grid, block, cluster, stream, shared_bytes)
            )
        launch_config = _geometry(grid, block, cluster, shared_bytes), stream
        call = self._cache.call if self._cache.binders else self._dispatch
        if self._bound or not self._cache.binders:
            return functools.partial(call, launch_config, *self._bound)
        # Python calls a method more quickly than a partial.
        return MethodType(call, launch_config)

    def compile(
        self,
        /,
        *args: Any,
        block: Dims = 128,
        cluster: Dims | None = None,
        arch: str | None = None,
        **kwargs: Any,
    ) -> CompiledKernel:
        """Compiles the kernel to PTX and a cubin, with no device.

        Args:
            *args: Arguments like those of a launch.
            **kwargs: The same, by keyword.
            block, cluster: As for `nv.Kernel.configure`.
            arch: The target, such as "sm_90a". By default it is that of the simulated GPU.

        Returns:
            An `nv.CompiledKernel`.
        """
        try:
            arguments = self._bind(args, kwargs)
            shape = launch.block_shape(block), launch.cluster_shape(cluster)
            build = self._build(arguments, *shape, compile_target(arch))
        except Error as error:
            raise for_the_caller(error) from error.__cause__
        return CompiledKernel(build, functools.partial(_program, build, arguments, 0))

    def max_resident_blocks(
        self,
        /,
        *args: Any,
        block: Dims,
        cluster: Dims | None = None,
        shared_bytes: int = 0,
        **kwargs: Any,
    ) -> int:
        """The occupancy of the whole device, after `cudaOccupancyMaxActiveBlocksPerMultiprocessor`.

        Args:
            *args: Arguments like those of a launch.
            **kwargs: The same, by keyword.
            block, cluster, shared_bytes: As for `nv.Kernel.configure`.

        Returns:
            How many blocks all the SMs hold at once: the largest grid that may call `nv.sync_grid`.

        Limits:
            It cannot be called in a kernel or a host program.
        """
        try:
            if tracing():
                raise CompileError(
                    "a kernel or host program is compiled with no device to ask",
                    "Call max_resident_blocks outside, and pass the number as an argument.",
                )
            shape = launch.geometry_of(cluster or 1, block, cluster, shared_bytes).shape
            arguments = self._bind(args, kwargs)
            prepare = functools.partial(self._build, arguments, shape.block, shape.cluster)
            device, build = compile_for_device(arguments, prepare)
            dynamic = max(shared_bytes, build.traced.dynamic_shared_bytes)
            shape = shape._replace(dynamic_shared_bytes=dynamic)
            return compiled_for(device).max_resident_blocks(build.function_on(device), shape)
        except Error as error:
            raise for_the_caller(error) from error.__cause__

    def _build(self, arguments: Arguments, block: Dim3, cluster: Dim3, arch: str) -> Build:
        checks = config.check_bounds() if self._check_bounds is None else self._check_bounds
        records = records_regions()

        def make() -> Build:
            target = Target(architecture(arch), block, cluster, checks, *self._hints, records)
            traced = trace_kernel(self, self._parameters, arguments, target)
            build = Build(traced, is_checked=self._check_bounds is not False)
            if config.dump_folder() and not tracing():
                _program(build, arguments, 0).dump()
            return build

        build = self._cached((arguments.key, block, cluster, arch, checks, records), make)
        if not is_dry_run():
            build.compile()
        return build

    def _dispatch(self, launch_config: Config, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        try:
            self._cache.dispatch(launch_config, args, kwargs)
        except (Error, BdbQuit) as error:
            raise error.with_traceback(None) from error.__cause__

    def _launch(self, launch_config: Config, args: Any, kwargs: Any) -> None:
        """The general path."""
        __tracebackhide__ = True
        geometry, stream = launch_config
        if tracing():
            grid, block, cluster, shared_bytes = geometry.shape
            self._emit(_traced_shape(grid, block, cluster, stream, shared_bytes), *args, **kwargs)
            return
        try:
            self._run(geometry, stream, self._bind(args, kwargs))
        except Error as error:
            raise for_the_caller(error) from error.__cause__

    def _run(self, geometry: Geometry, stream: Any, arguments: Arguments) -> None:
        grid, block, cluster, shared_bytes = geometry.shape
        prepare = functools.partial(self._build, arguments, block, cluster)
        device, build = compile_for_device(arguments, prepare)
        traced, observer = build.traced, current_observer()
        arguments.require_writable(traced.written)
        for position in traced.stored_by_tma:
            mapped = arguments.values[position]
            limits.check_stored_rows(
                arguments.names[position], mapped.shape[-1], mapped.dtype.itemsize
            )
        if shared_bytes > (limit := compiled_for(device).info.max_shared_bytes_per_block):
            raise ArgumentError(
                f"shared_bytes is {shared_bytes}, and the limit is {limit}",
                "Leave it out: a traced kernel sizes its own shared memory.",
            )
        if 0 in grid:
            # Nothing runs, but a bad stream is still an error.
            stream_handle(stream, device)
            return
        if observer and observer.is_dry_run:
            observer.skipped(build)
            return
        if any(span.on_host for span in arguments.spans):
            _program(build, arguments, shared_bytes).run(device, arguments, stream, grid)
            return
        shape = LaunchShape(grid, block, cluster, max(shared_bytes, traced.dynamic_shared_bytes))
        with in_order(stream, device, *arguments.views(traced.written)) as handle:
            launch_directly(device, build, arguments, shape, handle)
        if not arguments.spans and stream is None:
            # With no array to read back later, nothing else would show its output or faults.
            device.synchronize(handle)
        if observer:
            observer.launched(device, build, arguments, shape)

    def _emit(self, shape: LaunchShape, /, *args: Any, **kwargs: Any) -> None:
        arguments, arch = self._bind(args, kwargs), current().launch_arch

        def launch_with(arguments: Arguments) -> None:
            build = self._build(arguments, shape.block, shape.cluster, arch)
            emit_launch(build, shape.grid, arguments.values, shape.dynamic_shared_bytes)

        by_alignment(arguments, launch_with)


def _are_plain(grid: Any, block: Any) -> bool:
    return (type(grid) is int or are_ints(grid)) and (type(block) is int or are_ints(block))


def _geometry(grid: Any, block: Any, cluster: Any, shared_bytes: Any) -> Geometry:
    try:
        return launch.geometry_of(grid, block, cluster, shared_bytes)
    except Error as error:
        raise for_the_caller(error) from None


def _option(value: Any, name: str, least: int, most: int) -> int | None:
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        error = ArgumentError(f"{name} is {value!r}", f"Give an integer from {least} to {most}.")
        raise for_the_caller(error)
    return value


def _traced_shape(
    grid: Any, block: Any, cluster: Any, stream: Any, shared_bytes: Any
) -> LaunchShape:
    """A launch's shape inside a host program, where the grid may be a run-time one."""
    if current().target is not None:
        raise CompileError(
            "a kernel cannot launch a kernel", "Launch both from an @nv.host program."
        )
    if stream is not None:
        raise CompileError(
            "a host program runs on one stream",
            "Give it to the program, with program.configure(stream=...).",
        )
    if has_run_time_part([block, cluster]):
        raise CompileError(
            "the block and the cluster must be known at compile time",
            "Use a literal, or a parameter marked nv.Const[int].",
        )
    clusters = launch.cluster_shape(cluster)
    sides = [
        integer(s, "a side of the grid")
        for s in (grid if isinstance(grid, tuple | list) else [grid])
    ]
    known = [
        s if isinstance(s, int) else c for s, c in zip(sides, (*clusters, *sides), strict=False)
    ]
    launch.grid_shape(known, clusters)
    x, y, z = (*sides, 1, 1)[:3]
    shared_bytes = static_integer(shared_bytes, "shared_bytes")
    return LaunchShape((x, y, z), launch.block_shape(block), clusters, shared_bytes)


def _program(build: Build, arguments: Arguments, shared_bytes: int) -> Program:
    """The host program that launches one kernel."""
    key, traced = (placement_of(arguments), shared_bytes), build.traced

    def body(received: list[Any]) -> None:
        emit_launch(
            build, [integer_parameter(f"grid.{axis}") for axis in "xyz"], received, shared_bytes
        )

    if key not in build.programs:
        arch = traced.target.arch.name
        build.programs[key] = Program(
            trace_program(traced.name, traced.place, [], arguments, arch, body)
        )
    program: Program = build.programs[key]
    return program


@overload
def kernel(
    function: Callable[..., Any],
    *,
    check_bounds: bool | None = None,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
) -> Kernel: ...
@overload
def kernel(
    *,
    check_bounds: bool | None = None,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    *,
    check_bounds: bool | None = None,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
) -> Any:
    """Makes a function a kernel, as `__global__` does. Launch it as `kernel[grid, block](*args)`.

    Args:
        function: A `def` that returns nothing. With only keywords, the result is a decorator.
        check_bounds: True checks every index against its own axis on a GPU too, and False nowhere.
            By default the simulator checks, and `NVDSL_CHECK_BOUNDS` decides for a GPU.
        blocks_per_sm: How many blocks must fit on an SM, from 1 to 32. It bounds each thread's
            registers to keep that occupancy, as `__launch_bounds__` does.
        max_registers: The most registers for each thread, from 24 to 255, as `__maxnreg__`.

    Returns:
        An `nv.Kernel`, which is compiled at the first launch with each kind of arguments.

    Limits:
        The function's source must be in a file or a notebook cell. It gets arrays only as
        arguments, and those take at most 4,096 bytes of parameters.
    """

    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(function, check_bounds, blocks_per_sm, max_registers)

    return decorate if function is None else decorate(function)
