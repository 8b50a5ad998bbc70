"""Device memory as a host program sees it: buffers of bytes, and the ops that move them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast, overload

from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, emit, memref, named_type, segments
from nvdsl.ir.rewriting import find_ops
from nvdsl.ir.trace import Scope, assigned_name, current, tracing
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import require
from nvdsl.language.core.conversion import integer, raw_index
from nvdsl.language.memory.buffers import Memory, Position, Space, Storage
from nvdsl.language.memory.tensors import Slicing, Tensor
from nvdsl.runtime import arrays
from nvdsl.runtime.signatures import Dims, DTypeLike
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.views import row_major_strides


def bytes_type() -> Any:
    return named_type("memref<?xi8>")


class Queue:
    """The chain of tokens that puts a host program's device work in order, on one stream."""

    def __init__(self) -> None:
        self._token_type = named_type("!gpu.async.token")
        self._newest: dict[Scope, Any] = {current().body: emit("gpu.wait", [], self._token_type)}

    def _token(self) -> Any:
        return next(self._newest[s] for s in current().scope.outwards() if s in self._newest)

    def add(self, name: str, operands: Sequence[Any], *results: Any, **attributes: Any) -> Any:
        """Queues an op after the earlier ones, and returns its first result."""
        operation = create(
            name, [self._token(), *operands], [*results, self._token_type], **attributes
        )
        self._newest[current().scope] = operation.results[len(results)]
        return operation.results[0]

    def wait(self) -> None:
        create("gpu.wait", [self._token()])
        self._newest[current().scope] = emit("gpu.wait", [], self._token_type)

    def end(self) -> None:
        create("gpu.wait", [self._token()])

    def allocate(self, nbytes: Any, **attributes: Any) -> Any:
        return self.add("gpu.alloc", [nbytes], bytes_type(), **segments(1, 1, 0), **attributes)


def queue() -> Queue:
    trace = current()
    if trace.queue is None:
        with trace.prologue():
            trace.queue = Queue()
    return trace.queue


class Buffer(Memory):
    """Bytes on the device. The host reaches an element by a copy, and so waits for the device."""

    def __init__(
        self,
        mlir: Any,
        space: Space,
        alignment: int,
        storage: Storage | None = None,
        origin: Any = None,
    ) -> None:
        super().__init__(mlir, space, alignment, storage)
        #: Identifies the allocation, for alias analysis. None if control flow selects it.
        self._origin = origin

    def may_overlap(self, other: Memory) -> bool:
        assert isinstance(other, Buffer)
        return self._origin is None or other._origin is None or self._origin is other._origin

    def carried_type(self) -> Any:
        return bytes_type()

    def carried(self, kind: Any) -> Any:
        return self.mlir

    def view(self, mlir_type: Any, offset: Any) -> Any:
        return memref.view(mlir_type, self.mlir, raw_index(offset), [])

    def _staging(self, position: Position, count: int | None) -> tuple[Memory, Any]:
        """A buffer on the host's stack, and the range of device memory that it is a copy of."""
        kind = named_type(f"memref<{position.dtype.itemsize * (count or 1)}xi8>")
        with current().prologue():
            staging = memref.alloca(kind, [], [], alignment=VECTOR_BYTES)
        return Memory(staging, "local", VECTOR_BYTES), self.view(kind, position.offset)

    def read(
        self, position: Position, count: int | None = None, alignment: int = 1, cache: Any = None
    ) -> Any:
        staging, source = self._staging(position, count)
        queue().add("gpu.memcpy", [staging.mlir, source])
        queue().wait()
        return staging.read(Position(position.dtype, 0), count)

    def write(
        self, position: Position, value: values.Value, alignment: int = 1, cache: Any = None
    ) -> None:
        self.storage.mark("written")
        staging, destination = self._staging(position, value._layout and value._layout.length)
        staging.write(Position(position.dtype, 0), value)
        queue().add("gpu.memcpy", [destination, staging.mlir])
        queue().wait()


def _temporary(shape: Any, dtype: Any) -> Tensor:
    if current().target is not None:
        raise CompileError(
            "a kernel cannot allocate global memory",
            "Use nv.shared or nv.local, or pass an array from the host.",
        )
    element = types.as_dtype(dtype)
    sides = tuple(
        integer(s, "a side") for s in (shape if isinstance(shape, tuple | list) else [shape])
    )
    for side in sides:
        require(side >= 0, "a side of the array's shape is negative")
    name = {"nvdsl.name": ir.StringAttr.get(assigned_name("a temporary"))}
    mlir = queue().allocate(raw_index(math.prod(sides) * element.itemsize), **name)
    memory = Buffer(mlir, "global", VECTOR_BYTES, origin=object())
    return Tensor(memory, element, sides, row_major_strides(sides))


def free_temporaries(function: Any) -> None:
    """Frees each at the end of its block. One that escapes it is freed when the program ends."""
    for allocation in find_ops(function, "gpu.alloc"):
        buffer = allocation.results[0]
        if "nvdsl.name" in allocation.attributes and not any(
            use.owner.operation.name.startswith("scf.") for use in buffer.uses
        ):
            end = ir.InsertionPoint.at_block_terminator(allocation.block)
            ir.Operation.create("gpu.dealloc", [], [buffer], loc=allocation.location, ip=end)


if TYPE_CHECKING:

    class NewArray(arrays.DeviceArray, Tensor):  # type: ignore[misc, override]
        """A `Tensor` in a host program, and a `DeviceArray` outside. A type checker sees both."""

        dtype: Any

        @overload
        def __getitem__(self, subscript: Slicing) -> Self: ...
        @overload
        def __getitem__(self, subscript: Any) -> Any: ...
        def __getitem__(self, subscript: Any) -> Any: ...
        def __setitem__(self, subscript: Any, value: Any) -> None: ...  # type: ignore[override]


def empty(shape: Dims, dtype: DTypeLike) -> NewArray:
    """Allocates an array on the device, as `cudaMallocAsync` does. Its contents start undefined.

    Args:
        shape: An int, or a tuple of them.
        dtype: An `nv.DTypeLike`.

    Returns:
        A row-major `nv.DeviceArray`. In a host program it is a temporary `nv.Tensor`, whose shape
        may be a run-time value.

    Limits:
        A kernel cannot call it: use `nv.shared` or `nv.local` there.
    """
    return cast("NewArray", (_temporary if tracing() else arrays.allocate)(shape, dtype))


def zeros(shape: Dims, dtype: DTypeLike) -> NewArray:
    """The same as `nv.empty`, and then filled with zeros, as by `cudaMemset`.

    Args:
        shape: An int, or a tuple of them.
        dtype: An `nv.DTypeLike`.

    Limits:
        A kernel cannot call it.
    """
    if not tracing():
        return cast("NewArray", arrays.allocate_zeros(shape, dtype))
    tensor = _temporary(shape, dtype)
    queue().add("gpu.memset", [tensor._memory.mlir, values.raw(values.constant(0, types.u8))])
    return cast("NewArray", tensor)
