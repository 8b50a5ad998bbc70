"""Tensors live on the host. This copies those that a kernel uses to the device, and back."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, create, emit, segments
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops, defined_values, defining_op, find_ops
from nvdsl.runner.expansions import after
from nvdsl.runner.faults import VIEWS
from nvdsl.runner.tensors.types import dynamic_sizes, is_sparse, is_tensor


def to_device(buffer: Any, launch: Any, is_written: bool) -> Any:
    """A copy of a memref that lasts for one launch."""
    with before(launch):
        kind, sizes = (
            ir.MemRefType.get(buffer.type.shape, buffer.type.element_type),
            dynamic_sizes(buffer),
        )
        copy = emit("gpu.alloc", sizes, kind, **segments(0, len(sizes), 0))
        create("gpu.memcpy", [copy, buffer])
    with after(launch):
        if len(launch.results):
            create("gpu.wait", list(launch.results))
        if is_written:
            create("gpu.memcpy", [buffer, copy])
        create("gpu.dealloc", [copy])
    return copy


def captured_values(op: Any) -> list[Any]:
    """What `op` and the ops in it use from outside it."""
    ops = all_ops(op)
    own = {value for inner in ops for value in defined_values(inner)}
    return list(dict.fromkeys(v for inner in ops for v in inner.operands if v not in own))


def stage_tensors(module: Any) -> None:
    for launch in find_ops(module, "gpu.launch", "gpu.launch_func"):
        # Later passes would hoist a constant tensor out of the launch, into the host's memory.
        for constant in find_ops(launch, "arith.constant"):
            if is_tensor(constant.result.type):
                constant.move_before(launch)
        copies: dict[Any, Any] = {}
        users = all_ops(launch)
        for value in captured_values(launch):
            with before(launch):
                if is_tensor(value.type):
                    copy = _tensor_on_device(value, launch)
                else:
                    copy = _memref_on_device(value, launch, copies)
            for user in users if copy is not None else ():
                user.replace_uses_of_with(value, copy)


def _tensor_on_device(tensor: Any, launch: Any) -> Any:
    kind = tensor.type
    if launch.name != "gpu.launch" or is_sparse(kind) or not isinstance(kind, ir.RankedTensorType):
        raise error_at(
            launch,
            f"'{launch.name}' cannot take {kind}",
            "Pass a memref from bufferization.to_buffer, or for a sparse tensor from "
            "sparse_tensor.values, positions and coordinates.",
        )
    buffer = emit(
        "bufferization.to_buffer", [tensor], ir.MemRefType.get(kind.shape, kind.element_type)
    )
    copy = to_device(buffer, launch, is_written=False)
    return emit("bufferization.to_tensor", [copy], kind, restrict=ir.UnitAttr.get())


_SPARSE_ARRAYS = tuple(
    f"sparse_tensor.{name}" for name in ("values", "positions", "coordinates", "coordinates_buffer")
)


def _memref_on_device(value: Any, launch: Any, copies: dict[Any, Any]) -> Any:
    """None unless `value` is a tensor's buffer or a view of one. Views share one copy."""
    source = defining_op(value)
    if value in copies or source is None or not isinstance(value.type, ir.MemRefType):
        return copies.get(value)
    if source.name in ("bufferization.to_buffer", *_SPARSE_ARRAYS):
        copy = to_device(value, launch, is_written="read_only" not in source.attributes)
        copies[value] = copy if copy.type == value.type else emit("memref.cast", [copy], value.type)
    elif source.name in VIEWS and _memref_on_device(source.operands[0], launch, copies) is not None:
        view = source.clone(ir.InsertionPoint(launch))
        view.operands[0] = copies[source.operands[0]]
        copies[value] = view.results[0]
    return copies.get(value)
