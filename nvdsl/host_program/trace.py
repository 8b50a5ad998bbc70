"""Tracing a host program: copies in, the user's launches, copies back.

The function's parameters are, in order:
- a `memref<?xi8>` for each span of bytes, on the host or already on the device;
- for each run-time argument, a number, or the fields of `abi.in_span`;
- the grid, if the program is one kernel's launch;
- if it returns run-time numbers, a `memref<?xi8>` that gets them, eight bytes apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.guards import Guards
from nvdsl.frontend.tracer import Tracer, add_parameter, add_symbol, new_module, set_signature
from nvdsl.host_program.memory import Buffer, bytes_type, free_temporaries, queue
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, emit, integer_attribute, named_type
from nvdsl.language.copy.tma import TensorMap
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.conversion import convert, raw_index
from nvdsl.language.memory.buffers import Memory, Position
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.memory.views import COLUMN
from nvdsl.language.threads.warps import map_numbers
from nvdsl.runtime import abi
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import ArraySpec, NumberSpec, Spec

RESULT_BYTES = 8


class Returned(NamedTuple):
    """Where a run-time number of the result is stored."""

    offset: int
    dtype: types.DType


class SpanSpec(NamedTuple):
    on_host: bool
    members: tuple[int, ...]

    @property
    def is_realigned(self) -> bool:
        """Whether its device copy is aligned to 16 bytes, whatever the host array's alignment."""
        return self.on_host and len(self.members) == 1


class TracedProgram(NamedTuple):
    module: Any
    name: str
    entry: str
    arch: str
    kernels: dict[Build, str]
    #: Of the run-time arguments. `written` and each span's members are places among them.
    names: tuple[str, ...]
    specs: tuple[Spec, ...]
    spans: tuple[SpanSpec, ...]
    written: tuple[int, ...]
    takes_grid: bool
    #: What the function returns, with a list of one `Returned` for each run-time number.
    result: Any
    returned: tuple[Returned, ...]
    guards: Guards


def integer_parameter(name: str, multiple: int = 1) -> Any:
    mlir = add_parameter(named_type("i64"), name)
    return values.wrap(mlir, types.i64, expr=affine.opaque(multiple))


def trace_program(
    name: str,
    place: Place,
    roots: Iterable[Any],
    arguments: Arguments,
    arch: str,
    body: Callable[[list[Any]], Any],
) -> TracedProgram:
    """`body` gets the run-time arguments as the program's own values."""
    tracer, entry_name = Tracer(place, roots), f"{name}_host"
    with new_module(place) as module:
        function, entry = add_symbol("func.func", entry_name, module.body)
        with tracer.tracing(None, module.body, entry) as trace:
            trace.launch_arch = arch
            spans = [
                add_parameter(bytes_type(), f"{arguments.names[min(span.members)]}.bytes")
                for span in arguments.spans
            ]
            on_device = [
                _copy_in(mlir, number) if span.on_host else mlir
                for number, (span, mlir) in enumerate(zip(arguments.spans, spans, strict=True))
            ]
            buffers = {
                position: Buffer(mlir, "global", VECTOR_BYTES, origin=span)
                for span, mlir in zip(arguments.spans, on_device, strict=True)
                for position in span.members
            }
            received = [
                _receive(arguments.names[at], spec, buffers.get(at))
                for at, spec in enumerate(arguments.specs)
            ]
            count = len(entry.arguments)
            value = body(received)
            takes_grid = len(entry.arguments) > count
            result, returned = _store_result(value)
            written = tuple(at for at, b in buffers.items() if b.storage.is_marked("written"))
            copies = [
                (host, device, any(position in written for position in span.members))
                for span, host, device in zip(arguments.spans, spans, on_device, strict=True)
                if span.on_host
            ]
            _copy_back(copies)
            kernels = trace.launched
            create("func.return", [])
        set_signature(function)
        free_temporaries(function)
    return TracedProgram(
        module=module,
        name=name,
        entry=entry_name,
        arch=arch,
        kernels=kernels,
        names=tuple(arguments.names),
        specs=tuple(arguments.specs),
        spans=tuple(SpanSpec(span.on_host, tuple(span.members)) for span in arguments.spans),
        written=written,
        takes_grid=takes_grid,
        result=result,
        returned=returned,
        guards=tracer.guards(),
    )


def _copy_in(host: Any, number: int) -> Any:
    nbytes = emit("memref.dim", [host, raw_index(0)], ir.IndexType.get())
    device = queue().allocate(nbytes, **{"nvdsl.buffer": integer_attribute(number)})
    queue().add("gpu.memcpy", [device, host])
    return device


def _copy_back(copies: Sequence[tuple[Any, Any, bool]]) -> None:
    if not copies:
        return
    if any(is_written for _, _, is_written in copies):
        # A kernel that fails must be found out before anything of the host's is overwritten.
        queue().wait()
    for host, device, is_written in copies:
        if is_written:
            queue().add("gpu.memcpy", [host, device])
    queue().end()
    for _, device, _ in copies:
        create("gpu.dealloc", [device])


def _receive(name: str, spec: Spec, buffer: Buffer | None) -> Any:
    if isinstance(spec, NumberSpec):
        mlir = add_parameter(types.register_type(spec.dtype), name)
        return values.wrap(mlir, spec.dtype, weak=spec.weak)
    assert buffer is not None
    array = spec.array

    def parameter(field: abi.Field) -> Any:
        (multiple,) = abi.fill((field,), offset=array.alignment, stride=array.stride_multiples())
        return integer_parameter(f"{name}.{field.name}", multiple or 1)

    own = abi.declare(spec.host_fields, parameter)
    strides = [*own["stride"], 1][: array.rank]
    start = own["offset"][0] // array.element.itemsize
    tensor = Tensor(buffer, array.element, own["size"], strides, start=start)
    if array.is_column:
        buffer.storage.mark(COLUMN)
    if isinstance(spec, ArraySpec):
        return tensor
    mapped = TensorMap(tensor, spec.layout.box, spec.layout.swizzle)
    mapped.shape = tuple(own["map_size"])
    return mapped


def _store_result(result: Any) -> tuple[Any, tuple[Returned, ...]]:
    stored: list[Any] = []
    returned: list[Returned] = []

    def note(value: Any) -> Any:
        if isinstance(value, values.Scalar):
            stored.append(convert(value, types.storage_dtype(value.dtype)))
            returned.append(Returned(len(returned) * RESULT_BYTES, value.dtype))
            return returned[-1:]
        if value is None or values.is_literal(value) or isinstance(value, str):
            return value
        if values.is_number(value) and not isinstance(value, values.Value):
            return value
        raise CompileError(
            f"a host program returns numbers or tuples of them, not {values.describe(value)}",
            "For an array, pass one in and write to it.",
        )

    noted = map_numbers(note, result)
    if stored:
        memory = Memory(add_parameter(bytes_type(), "result"), "local", RESULT_BYTES)
        for number, value in enumerate(stored):
            memory.write(
                Position(value.dtype, number * RESULT_BYTES // value.dtype.itemsize), value
            )
    return noted, tuple(returned)
