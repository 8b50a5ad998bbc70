"""Lowers the host's `gpu`, `nvgpu` and `async` ops, and `cf.assert`, to calls of the runtime.

A token becomes the stream that its chain runs on. An op that is not `async` runs on the caller's
stream, and is waited for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from nvdsl.compiler.checks import sides
from nvdsl.errors import CompileError
from nvdsl.host_program.lowering.host_code import HostCode, Layout
from nvdsl.host_program.lowering.types import (
    DESCRIPTOR_TYPE,
    NUMPY_TYPES,
    TENSOR_MAP_VALUE,
    byte_size,
    convert_types,
    llvm_type,
)
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import cast, create, emit, for_range
from nvdsl.ir.diagnostics import error_at, place_of
from nvdsl.ir.rewriting import (
    attribute,
    children,
    constant_of,
    defining_op,
    find_ops,
    operand_groups,
    replace,
)
from nvdsl.runtime.abi import TENSOR_MAP_ALIGNMENT
from nvdsl.runtime.tensor_maps import data_type_of

#: The module's attribute that lists, as `@module::@kernel`, what each kernel number means.
KERNELS = "nvdsl.kernels"
#: Marks the cast of a tensor map to the pointer that a partly lowered kernel declares.
BY_VALUE = "nvdsl.by_value"

# The descriptor type's parameters, each with its values in the order of the driver's enumeration.
_DESCRIPTOR_MODES = {
    "interleave": ("none", "interleave_16b", "interleave_32b"),
    "swizzle": ("none", "swizzle_32b", "swizzle_64b", "swizzle_128b"),
    "l2promo": ("none", "l2promo_64b", "l2promo_128b", "l2promo_256b"),
    "oob": ("zero", "nan"),
}


def lower_gpu_ops(module: Any) -> None:
    sides.check_host(module)
    convert_types(module)
    lowering = _Lowering(module)
    for op in find_ops(module, *_RULES):
        try:
            with lowering.before(op):
                replace(op, *_RULES[op.name](lowering, op))
        except CompileError as error:
            error.place = error.place or place_of(op.location)
            raise
    module.operation.attributes[KERNELS] = ir.ArrayAttr.get(lowering.kernels)


class _Lowering(HostCode):
    """Each rule builds what replaces an op, and returns the values for its results."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.kernels = list(attribute(module.operation, KERNELS) or ())
        # With one chain nothing can overlap, so the runtime is spared its bookkeeping.
        chains = [op for op in find_ops(module, "gpu.wait") if len(op.results)]
        self._new_chain = "begin_chain" if len(chains) > 1 else "caller_stream"

    @contextmanager
    def _queued(self, dependencies: Sequence[Any], is_async: bool) -> Iterator[Any]:
        """Gives the stream for an op."""
        if is_async and dependencies:
            stream, *dependencies = dependencies
        else:
            stream = self.call("caller_stream")
        for dependency in dependencies:
            self.call("order", stream, dependency)
        yield stream
        if not is_async:
            self.call("wait", stream)

    def wait(self, op: Any) -> list[Any]:
        if len(op.results):
            stream = self.call(self._new_chain)
            for dependency in op.operands:
                self.call("order", stream, dependency)
            return [stream]
        for dependency in op.operands:
            self.call("wait", dependency)
        if not len(op.operands):
            self.call("wait_all")
        return []

    def alloc(self, op: Any) -> list[Any]:
        dependencies, dynamic_sizes, _ = operand_groups(op)
        kind = op.results[0].type
        if _contiguous_axes(kind) < kind.rank or kind.get_strides_and_offset()[1]:
            raise error_at(
                op,
                f"gpu.alloc cannot allocate the layout of {kind}",
                "Allocate a memref with the default layout, and take a view of it.",
            )
        sizes = [
            dynamic_sizes.pop(0) if kind.is_dynamic_dim(axis) else size
            for axis, size in enumerate(kind.shape)
        ]
        buffer, name = attribute(op, "nvdsl.buffer"), attribute(op, "nvdsl.name")
        address = self.call(
            "alloc",
            self.fold("muli", byte_size(kind.element_type), *sizes),
            int("hostShared" in op.attributes),
            -1 if buffer is None else buffer.value,
            "" if name is None else name.value,
        )
        strides = [self.fold("muli", 1, *sizes[axis + 1 :]) for axis in range(kind.rank)]
        memref = self.memref_at(kind, address, sizes, strides)
        if len(op.results) == 1 and not dependencies:
            return [memref]
        with self._queued(dependencies, len(op.results) == 2) as stream:
            return [memref, stream][: len(op.results)]

    def dealloc(self, op: Any) -> list[Any]:
        *dependencies, memref = op.operands
        self.call("free", emit("memref.extract_aligned_pointer_as_index", [memref], self.index))
        if not len(op.results) and not dependencies:
            return []
        with self._queued(dependencies, bool(len(op.results))) as stream:
            return [stream] * len(op.results)

    @contextmanager
    def _runs(self, *memrefs: Any) -> Iterator[tuple[list[Any], Any]]:
        """Loops over the runs of elements that are contiguous in all of `memrefs`.

        Gives the address of the run in each, and its length. The default layout is one run.
        """
        layouts = [self.layout(memref) for memref in memrefs]
        sizes = layouts[0].sizes
        outer = len(sizes) - min(_contiguous_axes(memref.type) for memref in memrefs)
        addresses = [layout.address for layout in layouts]
        with ExitStack() as loops:
            for axis in range(outer):
                position = loops.enter_context(for_range(*map(self.as_index, (0, sizes[axis], 1))))
                addresses = [
                    self.fold("addi", address, self.fold("muli", position, layout.strides[axis]))
                    for address, layout in zip(addresses, layouts, strict=True)
                ]
            yield addresses, self.fold("muli", 1, *sizes[outer:])

    def memcpy(self, op: Any) -> list[Any]:
        *dependencies, destination, source = op.operands
        for axis in range(source.type.rank):
            if source.type.is_dynamic_dim(axis) or destination.type.is_dynamic_dim(axis):
                left, right = (
                    emit("memref.dim", [memref, self.as_index(axis)], self.index)
                    for memref in (destination, source)
                )
                same = self.compare(left, "==", right)
                self.require(same, f"the two sides of gpu.memcpy differ in size on axis {axis}")
        with (
            self._queued(dependencies, bool(len(op.results))) as stream,
            self._runs(destination, source) as (addresses, count),
        ):
            nbytes = self.fold("muli", count, byte_size(source.type.element_type))
            self.call("copy", *addresses, nbytes, stream)
        return [stream] * len(op.results)

    def memset(self, op: Any) -> list[Any]:
        *dependencies, destination, value = op.operands
        width = byte_size(value.type)
        if width > 8:
            cause = f"gpu.memset fills with up to 8 bytes, and {value.type} has {width}"
            raise error_at(op, cause, "Use linalg.fill in a kernel.")
        pattern = self.spill(self.as_i64(0))
        create("llvm.store", [cast(value, llvm_type(value.type)), pattern])
        with (
            self._queued(dependencies, bool(len(op.results))) as stream,
            self._runs(destination) as ((address,), count),
        ):
            self.call("fill", address, emit("llvm.load", [pattern], self.i64), width, count, stream)
        return [stream] * len(op.results)

    def host_register(self, op: Any) -> list[Any]:
        self.call("register_host", *self.extent(_known_rank(op, op.operands[0])))
        return []

    def host_unregister(self, op: Any) -> list[Any]:
        self.call("unregister_host", self.extent(_known_rank(op, op.operands[0]))[0])
        return []

    def set_default_device(self, op: Any) -> list[Any]:
        cause = f"'{op.name}' can choose only device 0, which is the one that the program runs on"
        if constant_of(number := op.operands[0]):
            raise error_at(op, cause, "Choose the GPU with CUDA_VISIBLE_DEVICES.")
        self.require(self.compare(self.as_i64(number), "==", self.as_i64(0)), cause)
        return []

    def launch_func(self, op: Any) -> list[Any]:
        dependencies, *shape, shared_bytes, arguments, stream_object = operand_groups(op)
        if stream_object:
            raise error_at(op, f"'{op.name}' cannot launch on a stream object", "Use a token.")
        kernel = op.attributes["kernel"]
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        values = [value for argument in arguments for value in self._parameters(argument)]
        with self._queued(dependencies, bool(len(op.results))) as stream:
            self.call(
                "launch",
                self.kernels.index(kernel),
                *(size[0] if size else 1 for size in shape),
                shared_bytes[0] if shared_bytes else 0,
                self.array([self.spill(value) for value in values]),
                stream,
            )
        return [stream] * len(op.results)

    def _parameters(self, argument: Any) -> list[Any]:
        """The kernel parameters that MLIR's calling convention makes of one argument."""
        source = defining_op(argument)
        if source is not None and BY_VALUE in source.attributes:
            argument = source.operands[0]
        kind = argument.type
        if isinstance(kind, ir.UnrankedMemRefType):
            raise CompileError(
                f"a kernel cannot take {kind}, whose sizes stay in the host's memory",
                "Cast it to a ranked memref before the launch.",
            )
        if isinstance(kind, ir.MemRefType):
            return self.unpacked(argument)
        return [cast(argument, llvm_type(kind))]

    def create_descriptor(self, op: Any) -> list[Any]:
        tensor, *box = op.operands
        address, sizes, strides, width = self._tensor_layout(tensor, len(box))
        dense = self.fold(
            "ori", self.compare(strides[-1], "==", width), self.compare(sizes[-1], "<=", 1)
        )
        self.require(dense, "the last axis of a tensor map must have a stride of one element")
        modes = dict(re.findall(r"(\w+) = (\w+)", str(op.attributes[DESCRIPTOR_TYPE].value)))
        value = ir.Type.parse(TENSOR_MAP_VALUE)
        out = self.slot(value, TENSOR_MAP_ALIGNMENT)
        self.call(
            "encode_tensor_map",
            out,
            _data_type(op, tensor.type.element_type),
            address,
            len(box),
            self.array([*sizes[::-1], *strides[::-1], *box[::-1]]),
            *(values.index(modes[name]) for name, values in _DESCRIPTOR_MODES.items()),
        )
        return [emit("llvm.load", [out], value)]

    def _tensor_layout(self, tensor: Any, rank: int) -> Layout:
        ranked = _ranked_source(tensor)
        if ranked is None:
            same = self.compare(emit("memref.rank", [tensor], self.index), "==", rank)
            self.require(same, f"the box has {rank} axes, and the tensor has another number")
            any_size = ir.ShapedType.get_dynamic_size()
            layout = ir.StridedLayoutAttr.get(any_size, [any_size] * rank)
            kind = ir.MemRefType.get([any_size] * rank, tensor.type.element_type, layout)
            ranked = emit("memref.cast", [tensor], kind)
        if not rank or ranked.type.rank != rank:
            raise CompileError(f"the box has {rank} axes, and the tensor {ranked.type.rank}")
        return self.layout(ranked)

    def copy_on_host(self, op: Any) -> list[Any]:
        """MLIR would call a library function for memrefs that are not contiguous."""
        source, destination = (_known_rank(op, memref) for memref in op.operands)
        with self._runs(destination, source) as (addresses, count):
            pointers = [emit("llvm.inttoptr", [self.as_i64(a)], self.pointer) for a in addresses]
            nbytes = self.as_i64(self.fold("muli", count, byte_size(source.type.element_type)))
            create("llvm.intr.memmove", [*pointers, nbytes], isVolatile=ir.BoolAttr.get(False))
        return []

    def execute(self, op: Any) -> list[Any]:
        """Runs an `async.execute` where it stands: program order respects every dependency."""
        _, values = operand_groups(op)
        for argument, value in zip(op.regions[0].blocks[0].arguments, values, strict=True):
            argument.replace_all_uses_with(value)
        *body, end = children(op)
        for inner in body:
            inner.move_before(op)
        return [self.as_i64(0), *end.operands]

    def awaited(self, op: Any) -> list[Any]:
        return [op.operands[0]] * len(op.results)

    def group(self, op: Any) -> list[Any]:
        return [self.as_i64(0)]

    def add_to_group(self, op: Any) -> list[Any]:
        return [self.as_index(0)]

    def assertion(self, op: Any) -> list[Any]:
        self.require(op.operands[0], op.attributes["msg"].value)
        return []


def _ranked_source(memref: Any) -> Any:
    """The ranked memref that `memref` is, or was cast from; None if there is none to be seen."""
    if isinstance(memref.type, ir.MemRefType):
        return memref
    op = defining_op(memref)
    is_cast = op is not None and op.name in ("memref.cast", "memref.memory_space_cast")
    return _ranked_source(op.operands[0]) if is_cast else None


def _known_rank(op: Any, memref: Any) -> Any:
    if (source := _ranked_source(memref)) is None:
        raise CompileError(
            f"'{op.name}' needs the rank of its {memref.type}, which is not known here",
            "Give it the result of a memref.cast in the same function.",
        )
    return source


def _contiguous_axes(kind: Any) -> int:
    """How many of a memref type's last axes are known to form one run of elements."""
    if kind == ir.MemRefType.get(kind.shape, kind.element_type):
        return int(kind.rank)
    strides, _ = kind.get_strides_and_offset()
    expected = 1
    for count, (size, stride) in enumerate(zip(kind.shape[::-1], strides[::-1], strict=True)):
        if stride != expected and size != 1:
            return count
        if ir.ShapedType.is_dynamic_size(size):
            return count + 1
        expected *= size
    return int(kind.rank)


def _data_type(op: Any, element: Any) -> int:
    if (given := attribute(op, "nvdsl.data_type")) is not None:
        return int(given.value)
    if byte_size(element) > 8:
        raise error_at(op, f"a tensor map cannot have elements of type {element}")
    return data_type_of(np.dtype(NUMPY_TYPES.get(str(element), f"u{byte_size(element)}")))


_RULES: dict[str, Callable[[_Lowering, Any], list[Any]]] = {
    "gpu.wait": _Lowering.wait,
    "gpu.alloc": _Lowering.alloc,
    "gpu.dealloc": _Lowering.dealloc,
    "gpu.memcpy": _Lowering.memcpy,
    "gpu.memset": _Lowering.memset,
    "gpu.host_register": _Lowering.host_register,
    "gpu.host_unregister": _Lowering.host_unregister,
    "gpu.set_default_device": _Lowering.set_default_device,
    "gpu.launch_func": _Lowering.launch_func,
    "nvgpu.tma.create.descriptor": _Lowering.create_descriptor,
    "cf.assert": _Lowering.assertion,
    "memref.copy": _Lowering.copy_on_host,
    "async.execute": _Lowering.execute,
    "async.await": _Lowering.awaited,
    "async.await_all": _Lowering.awaited,
    "async.create_group": _Lowering.group,
    "async.add_to_group": _Lowering.add_to_group,
}
