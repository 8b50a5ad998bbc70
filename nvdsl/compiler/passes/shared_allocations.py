"""Gives a whole block one buffer for an allocation in shared memory."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, create, integer_attribute, memref
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.memrefs import SHARED, address_space
from nvdsl.ir.rewriting import attribute, children, find_ops, replace

ALLOCATIONS = ("memref.alloc", "memref.alloca")
# What wmma needs, which covers every vector too.
_ALIGNMENT = 32


def share_allocations(module: Any) -> None:
    """The stock lowering gives each thread its own, on the heap or the stack."""
    for unit in children(module, "gpu.module"):
        for op in find_ops(unit, "memref.dealloc"):
            if address_space(op.operands[0].type) == SHARED:
                op.erase()
        for op in find_ops(unit, *ALLOCATIONS):
            if address_space(op.result.type) == SHARED:
                _make_global(op, unit)


def _make_global(op: Any, unit: Any) -> None:
    kind = op.result.type
    plain = ir.MemRefType.get(kind.shape, kind.element_type, None, kind.memory_space)
    if kind != plain or not kind.has_static_shape:
        raise error_at(
            op,
            f"'{op.name}' cannot put {kind} in shared memory",
            "Give it a static shape and the default layout, or use gpu.dynamic_shared_memory.",
        )
    with at(ir.InsertionPoint.at_block_begin(unit.regions[0].blocks[0]), op.location):
        symbols = ir.SymbolTable(unit)
        array = create(
            "memref.global",
            [],
            sym_name=ir.StringAttr.get("__shared_memory"),
            sym_visibility=ir.StringAttr.get("private"),
            type=ir.TypeAttr.get(kind),
            initial_value=ir.UnitAttr.get(),
            alignment=attribute(op, "alignment") or integer_attribute(_ALIGNMENT),
        )
    name = ir.FlatSymbolRefAttr.get(symbols.insert(array).value)
    with before(op):
        replace(op, memref.get_global(kind, name))
