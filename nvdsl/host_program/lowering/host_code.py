"""What the host lowering is made of: calls of the runtime, stack slots and memrefs' addresses.

Integers are all `index`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nvdsl.host_program.lowering import interface
from nvdsl.host_program.lowering.types import byte_size, llvm_type
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    aggregate,
    arith,
    at,
    before,
    cast,
    create,
    emit,
    extract,
    linkage,
    llvm,
    only_if,
)
from nvdsl.ir.diagnostics import place_of
from nvdsl.runtime import abi

_PREDICATES = {"==": "eq", "!=": "ne", "<": "slt", "<=": "sle", ">": "sgt", ">=": "sge"}


class Layout(NamedTuple):
    """Where a memref's elements are. The address is that of the first, and strides are in bytes."""

    address: Any
    sizes: list[Any]
    strides: list[Any]
    element_bytes: int


class HostCode:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._declared: set[str] = set()
        self._strings: dict[str, str] = {}
        self._entry: Any = None
        self.index = ir.IndexType.get()
        self.i64 = ir.IntegerType.get_signless(64)
        self.pointer = ir.Type.parse("!llvm.ptr")

    @contextmanager
    def before(self, op: Any) -> Iterator[None]:
        function = op.parent
        while function.name not in ("func.func", "llvm.func", "builtin.module"):
            function = function.parent
        self._entry = function.regions[0].blocks[0]
        with before(op):
            yield

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the runtime. `checks.py` later adds the test of the status."""
        function = interface.FUNCTIONS[name]
        i32 = ir.IntegerType.get_signless(32)
        if name not in self._declared:
            self._declared.add(name)
            signature = ir.FunctionType.get([*map(ir.Type.parse, function.mlir_types)], [i32])
            self._declare(
                "func.func",
                interface.PREFIX + name,
                function_type=ir.TypeAttr.get(signature),
                sym_visibility=ir.StringAttr.get("private"),
            )
        operands = [
            self._string(value) if isinstance(value, str) else self.as_i64(value)
            for value in (str(place_of(ir.Location.current) or ""), *arguments)
        ]
        if function.has_result:
            operands.append(self.slot(self.i64))
        emit("func.call", operands, i32, callee=ir.FlatSymbolRefAttr.get(interface.PREFIX + name))
        return emit("llvm.load", [operands[-1]], self.i64) if function.has_result else None

    def _declare(self, kind: str, name: str, **attributes: Any) -> None:
        attributes["sym_name"] = ir.StringAttr.get(name)
        at = ir.InsertionPoint.at_block_begin(self._module.body)
        ir.Operation.create(kind, attributes=attributes, regions=1, ip=at)

    def _string(self, text: str) -> Any:
        if text not in self._strings:
            self._strings[text] = f"nvdsl.text.{len(self._strings)}"
            data = text.encode(errors="replace") + b"\0"
            self._declare(
                "llvm.mlir.global",
                self._strings[text],
                global_type=ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{len(data)} x i8>")),
                constant=ir.UnitAttr.get(),
                linkage=linkage(llvm.Linkage.Private),
                value=ir.StringAttr.get(data),
            )
        name = ir.FlatSymbolRefAttr.get(self._strings[text])
        return emit("llvm.mlir.addressof", [], self.pointer, global_name=name)

    def slot(self, kind: Any, alignment: int = 16) -> Any:
        """Stack space, taken at the function's entry so that a loop does not take it anew."""
        with at(ir.InsertionPoint.at_block_begin(self._entry)):
            aligned = ir.IntegerAttr.get(self.i64, alignment)
            element = ir.TypeAttr.get(kind)
            one = self.as_i64(1)
            return emit("llvm.alloca", [one], self.pointer, elem_type=element, alignment=aligned)

    def spill(self, value: Any) -> Any:
        """The address of a copy of `value` on the stack."""
        slot = self.slot(value.type)
        create("llvm.store", [value, slot])
        return slot

    def array(self, values: Sequence[Any]) -> Any:
        """The address of an `int64_t` array on the stack."""
        kind = ir.Type.parse(f"!llvm.array<{len(values)} x i64>")
        fields = {(position,): self.as_i64(value) for position, value in enumerate(values)}
        return self.spill(aggregate(kind, fields))

    def memref_at(self, kind: Any, address: Any, sizes: list[Any], strides: list[Any]) -> Any:
        """No op of the `memref` dialect makes one from an address, so this fills its descriptor."""
        pointer = emit("llvm.inttoptr", [self.as_i64(address)], self.pointer)
        sizes, strides = [*map(self.as_i64, sizes)], [*map(self.as_i64, strides)]
        values = abi.memref_values(pointer, self.as_i64(0), sizes, strides)
        fields = dict(zip(abi.memref_struct(kind.rank)[1], values, strict=True))
        return cast(aggregate(llvm_type(kind), fields), kind)

    def unpacked(self, memref: Any) -> list[Any]:
        """The fields of a memref's descriptor."""
        whole, rank = cast(memref, llvm_type(memref.type)), memref.type.rank
        return [
            extract(whole, self.pointer if field.role == "address" else self.i64, *position)
            for field, position in zip(abi.memref(rank), abi.memref_struct(rank)[1], strict=True)
        ]

    def as_i64(self, value: Any) -> Any:
        if isinstance(value, int):
            return arith.constant(self.i64, value)
        if value.type == self.i64:
            return value
        widen = {self.index: "arith.index_cast", self.pointer: "llvm.ptrtoint"}
        return emit(widen.get(value.type, "arith.extsi"), [value], self.i64)

    def as_index(self, value: Any) -> Any:
        if isinstance(value, int):
            return arith.constant(self.index, value)
        return value

    def fold(self, name: str, *values: Any) -> Any:
        """Applies a binary op of `arith` from left to right."""
        return functools.reduce(
            lambda a, b: emit(f"arith.{name}", [a, b], a.type), map(self.as_index, values)
        )

    def compare(self, left: Any, relation: str, right: Any) -> Any:
        predicate = arith.CmpIPredicate[_PREDICATES[relation]]
        return arith.cmpi(predicate, self.as_index(left), self.as_index(right))

    def require(self, condition: Any, message: str) -> None:
        true = arith.constant(condition.type, 1)
        with only_if(arith.xori(condition, true)):
            self.call("fail", message)

    def metadata(self, memref: Any) -> tuple[Any, Any, list[Any], list[Any]]:
        """The base address, and in elements the offset, the sizes and the strides."""
        kind = memref.type
        results = [ir.MemRefType.get([], kind.element_type), *[self.index] * (1 + 2 * kind.rank)]
        metadata = create("memref.extract_strided_metadata", [memref], results)
        _, offset, *axes = metadata.results
        base = emit("memref.extract_aligned_pointer_as_index", [memref], self.index)
        return base, offset, axes[: kind.rank], axes[kind.rank :]

    def layout(self, memref: Any) -> Layout:
        base, offset, sizes, strides = self.metadata(memref)
        width = byte_size(memref.type.element_type)
        address = self.fold("addi", base, self.fold("muli", offset, width))
        return Layout(address, sizes, [self.fold("muli", each, width) for each in strides], width)

    def extent(self, memref: Any) -> tuple[Any, Any]:
        """The lowest address of a memref, and the number of bytes up to its end."""
        start, sizes, strides, width = self.layout(memref)
        steps = [
            self.fold("muli", self.fold("subi", size, 1), stride)
            for size, stride in zip(sizes, strides, strict=True)
        ]
        any_elements = self.fold("minsi", 1, *sizes)
        below = self.fold("addi", 0, *(self.fold("minsi", step, 0) for step in steps))
        above = self.fold("addi", width, *(self.fold("maxsi", step, 0) for step in steps))
        nbytes = self.fold("muli", self.fold("subi", above, below), any_elements)
        return self.fold("addi", start, self.fold("muli", below, any_elements)), nbytes
