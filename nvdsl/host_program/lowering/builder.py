"""Builds the small pieces of IR that the host lowering is made of. Integers are all `index`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nvdsl.host_program.lowering import interface
from nvdsl.host_program.lowering.types import byte_size, llvm_type
from nvdsl.ir.bindings import ir
from nvdsl.ir.diagnostics import place_of
from nvdsl.ir.rewriting import emit
from nvdsl.runtime import abi

_COMPARISONS = {"==": 0, "!=": 1, "<": 2, "<=": 3, ">": 4, ">=": 5}


class Layout(NamedTuple):
    """Where a memref's elements are. The address is that of the first, and strides are in bytes."""

    address: Any
    sizes: list[Any]
    strides: list[Any]
    element_bytes: int


class Builder:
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
        with ir.InsertionPoint(op), op.location:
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
        emit("func.call", i32, *operands, callee=ir.FlatSymbolRefAttr.get(interface.PREFIX + name))
        return emit("llvm.load", self.i64, operands[-1]) if function.has_result else None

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
                linkage=ir.Attribute.parse("#llvm.linkage<private>"),
                value=ir.StringAttr.get(data),
            )
        name = ir.FlatSymbolRefAttr.get(self._strings[text])
        return emit("llvm.mlir.addressof", self.pointer, global_name=name)

    def slot(self, kind: Any, alignment: int = 16) -> Any:
        """Stack space, taken at the function's entry so that a loop does not take it anew."""
        with ir.InsertionPoint.at_block_begin(self._entry):
            aligned = ir.IntegerAttr.get(self.i64, alignment)
            element = ir.TypeAttr.get(kind)
            one = self.as_i64(1)
            return emit("llvm.alloca", self.pointer, one, elem_type=element, alignment=aligned)

    def spill(self, value: Any) -> Any:
        """The address of a copy of `value` on the stack."""
        slot = self.slot(value.type)
        emit("llvm.store", None, value, slot)
        return slot

    def array(self, values: Sequence[Any]) -> Any:
        """The address of an `int64_t` array on the stack."""
        kind = ir.Type.parse(f"!llvm.array<{len(values)} x i64>")
        fields = {(position,): self.as_i64(value) for position, value in enumerate(values)}
        return self.spill(self.aggregate(kind, fields))

    def aggregate(self, kind: Any, fields: dict[Any, Any]) -> Any:
        whole = emit("llvm.mlir.poison", kind)
        for path, value in fields.items():
            position = ir.DenseI64ArrayAttr.get(path)
            whole = emit("llvm.insertvalue", kind, whole, value, position=position)
        return whole

    def memref_at(self, kind: Any, address: Any, sizes: list[Any], strides: list[Any]) -> Any:
        """No op of the `memref` dialect makes one from an address, so this fills its descriptor."""
        pointer = emit("llvm.inttoptr", self.pointer, self.as_i64(address))
        sizes, strides = [*map(self.as_i64, sizes)], [*map(self.as_i64, strides)]
        values = abi.memref_values(pointer, self.as_i64(0), sizes, strides)
        fields = dict(zip(abi.memref_struct(kind.rank)[1], values, strict=True))
        return self.cast(self.aggregate(llvm_type(kind), fields), kind)

    def unpacked(self, memref: Any) -> list[Any]:
        """The fields of a memref's descriptor."""
        whole, rank = self.cast(memref, llvm_type(memref.type)), memref.type.rank
        return [
            emit(
                "llvm.extractvalue",
                self.pointer if field.role == "address" else self.i64,
                whole,
                position=ir.DenseI64ArrayAttr.get(position),
            )
            for field, position in zip(abi.memref(rank), abi.memref_struct(rank)[1], strict=True)
        ]

    def cast(self, value: Any, kind: Any) -> Any:
        """Crosses between a type and its LLVM form. The conversion to LLVM cancels the cast."""
        if value.type == kind:
            return value
        return emit("builtin.unrealized_conversion_cast", kind, value)

    def as_i64(self, value: Any) -> Any:
        if isinstance(value, int):
            return emit("arith.constant", self.i64, value=ir.IntegerAttr.get(self.i64, value))
        if value.type == self.i64:
            return value
        widen = {self.index: "arith.index_cast", self.pointer: "llvm.ptrtoint"}
        return emit(widen.get(value.type, "arith.extsi"), self.i64, value)

    def as_index(self, value: Any) -> Any:
        if isinstance(value, int):
            return emit("arith.constant", self.index, value=ir.IntegerAttr.get(self.index, value))
        return value

    def fold(self, name: str, *values: Any) -> Any:
        """Applies a binary op of `arith` from left to right."""
        return functools.reduce(
            lambda a, b: emit(f"arith.{name}", a.type, a, b), map(self.as_index, values)
        )

    def compare(self, left: Any, relation: str, right: Any) -> Any:
        predicate = ir.IntegerAttr.get(self.i64, _COMPARISONS[relation])
        operands = map(self.as_index, (left, right))
        return emit("arith.cmpi", ir.IntegerType.get_signless(1), *operands, predicate=predicate)

    def require(self, condition: Any, message: str) -> None:
        branch = ir.Operation.create("scf.if", [], [condition], regions=2)
        with ir.InsertionPoint(branch.regions[0].blocks.append()):
            emit("scf.yield")
        with ir.InsertionPoint(branch.regions[1].blocks.append()):
            self.call("fail", message)
            emit("scf.yield")

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        bounds = [*map(self.as_index, (0, count, 1))]
        loop = ir.Operation.create("scf.for", [], bounds, regions=1)
        body = loop.regions[0].blocks.append(self.index)
        with ir.InsertionPoint(body):
            yield body.arguments[0]
            emit("scf.yield")

    def metadata(self, memref: Any) -> tuple[Any, Any, list[Any], list[Any]]:
        """The base address, and in elements the offset, the sizes and the strides."""
        kind = memref.type
        results = [ir.MemRefType.get([], kind.element_type), *[self.index] * (1 + 2 * kind.rank)]
        metadata = ir.Operation.create("memref.extract_strided_metadata", results, [memref])
        _, offset, *axes = metadata.results
        base = emit("memref.extract_aligned_pointer_as_index", self.index, memref)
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
