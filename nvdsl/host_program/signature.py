"""The C signature of a traced host program, for `nvdsl run` and `nvdsl export`.

The traced function takes spans of bytes and offsets into them. The one added here takes a number or
a memref for each run-time argument, states in attributes what the trace assumed, and calls it.
"""

from __future__ import annotations

from typing import Any

from nvdsl.host_program.lowering.host_code import HostCode
from nvdsl.host_program.trace import RESULT_BYTES, Returned, SpanSpec, TracedProgram
from nvdsl.ir.bindings import ir, passmanager
from nvdsl.ir.builder import at, create, emit, segments
from nvdsl.ir.rewriting import children, module_of
from nvdsl.language.core import types
from nvdsl.runtime import abi
from nvdsl.runtime.element_types import type_name
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.specialisation.specs import ArraySpec, NumberSpec, Spec


def with_interface(traced: TracedProgram) -> Any:
    """A copy of the module, whose only public function is the typed one."""
    location = traced.module.operation.location
    with traced.module.context, location:
        module = module_of(children(traced.module), location)
        module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
        inner = ir.SymbolTable(module.operation)[traced.entry].operation
        inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
        _Interface(module, traced).build()
    return module


def _array_of(spec: Spec) -> ArraySpec:
    assert not isinstance(spec, NumberSpec)
    return spec.array


class _Interface(HostCode):
    def __init__(self, module: Any, traced: TracedProgram) -> None:
        super().__init__(module)
        self._traced = traced
        self._function = ir.Operation.create(
            "func.func", regions=1, ip=ir.InsertionPoint(module.body)
        )
        self._body = self._function.regions[0].blocks.append()
        self._bytes = ir.Type.parse("memref<?xi8>")
        self._facts: list[dict[str, Any]] = []

    def build(self) -> None:
        traced = self._traced
        grid = [self._parameter(f"grid_{axis}", self.i64) for axis in "xyz" * traced.takes_grid]
        given = [self._receive(position) for position in range(len(traced.specs))]
        with at(ir.InsertionPoint(self._body)):
            offsets: dict[int, Any] = {}
            operands = [self._span(span, given, offsets) for span in traced.spans]
            for position, spec in enumerate(traced.specs):
                operands += self._flatten(spec, given[position], offsets.get(position))
            results = self._call([*operands, *grid])
            create("func.return", results)
        inputs = [argument.type for argument in self._body.arguments]
        signature = ir.FunctionType.get(inputs, [result.type for result in results])
        attributes = {
            "sym_name": ir.StringAttr.get(f"{traced.name}_call"),
            "function_type": ir.TypeAttr.get(signature),
            "nvdsl.name": ir.StringAttr.get(traced.name),
            "arg_attrs": self._dictionaries(self._facts),
            "res_attrs": self._dictionaries(
                [{"dtype": type_name(r.dtype.dtype)} for r in traced.returned]
            ),
        }
        for name, attribute in attributes.items():
            self._function.attributes[name] = attribute
        passmanager.PassManager.parse("func.func(canonicalize,cse)").run(self._function)

    def _dictionaries(self, facts: list[dict[str, Any]]) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, str):
                return ir.StringAttr.get(value)
            return ir.UnitAttr.get() if value is True else ir.IntegerAttr.get(self.i64, value)

        stated = (
            {f"nvdsl.{name}": convert(value) for name, value in each.items() if value is not False}
            for each in facts
        )
        return ir.ArrayAttr.get([*map(ir.DictAttr.get, stated)])

    def _parameter(self, name: str, kind: Any, **facts: Any) -> Any:
        self._facts.append({"name": name, **facts})
        return self._body.add_argument(kind, ir.Location.name(name, ir.Location.current))

    def _receive(self, position: int) -> Any:
        traced = self._traced
        name, spec = traced.names[position], traced.specs[position]
        if isinstance(spec, NumberSpec):
            kind = types.register_type(spec.dtype)
            return self._parameter(name, kind, dtype=type_name(spec.dtype.dtype))
        array = _array_of(spec)
        number, span = next((n, s) for n, s in enumerate(traced.spans) if position in s.members)
        element = array.memref_type().element_type
        dynamic = ir.ShapedType.get_dynamic_size()
        strides = [1 if multiple is None else dynamic for multiple in array.stride_multiples()]
        layout = ir.StridedLayoutAttr.get(0, strides)
        return self._parameter(
            name,
            ir.MemRefType.get([dynamic] * array.rank, element, layout),
            dtype=type_name(array.dtype),
            span=number,
            device=not span.on_host,
            written=position in traced.written,
            alignment=array.aligned and not span.is_realigned and VECTOR_BYTES,
            row_alignment=array.rank > 1 and array.rows_aligned and VECTOR_BYTES,
        )

    def _span(self, span: SpanSpec, given: list[Any], offsets: dict[int, Any]) -> Any:
        """The bytes that a span's arrays cover. Notes where each of them starts in those."""
        lows, sizes = zip(*(self.extent(given[member]) for member in span.members), strict=True)
        start = self.fold("minui", *lows)
        end = self.fold(
            "maxui", *(self.fold("addi", *pair) for pair in zip(lows, sizes, strict=True))
        )
        names = " and ".join(self._traced.names[member] for member in span.members)
        if span.on_host and len(span.members) > 1:
            touch = self.compare(self.fold("subi", end, start), "<=", self.fold("addi", *sizes))
            self._assert(touch, f"this program was traced for {names} that overlap")
        if not span.is_realigned:
            start = self.fold("andi", start, -VECTOR_BYTES)
        for member in span.members:
            offsets[member] = self.fold("subi", self.layout(given[member]).address, start)
        if span.is_realigned and _array_of(self._traced.specs[member]).aligned:
            remainder = self.fold("andi", offsets[member], VECTOR_BYTES - 1)
            self._assert(self.compare(remainder, "==", 0), f"{names} cannot have these strides")
        return self.memref_at(self._bytes, start, [self.fold("subi", end, start)], [1])

    def _assert(self, condition: Any, message: str) -> None:
        create("cf.assert", [condition], msg=ir.StringAttr.get(message))

    def _flatten(self, spec: Spec, value: Any, offset: Any) -> list[Any]:
        if isinstance(spec, NumberSpec):
            return [value]
        _, _, sizes, strides = self.metadata(value)
        fields = abi.fill(
            spec.host_fields, offset=offset, size=sizes, stride=strides, map_size=sizes
        )
        return list(map(self.as_i64, fields))

    def _call(self, operands: list[Any]) -> list[Any]:
        returned = self._traced.returned
        if returned:
            kind = ir.Type.parse(f"memref<{len(returned) * RESULT_BYTES}xi8>")
            alignment = ir.IntegerAttr.get(self.i64, RESULT_BYTES)
            stored = emit("memref.alloca", [], kind, alignment=alignment, **segments(0, 0))
            operands.append(emit("memref.cast", [stored], self._bytes))
        create("func.call", operands, callee=ir.FlatSymbolRefAttr.get(self._traced.entry))
        return [self._read(operands[-1], number) for number in returned]

    def _read(self, stored: Any, number: Returned) -> Any:
        kind = types.register_type(types.storage_dtype(number.dtype))
        place = emit(
            "memref.view", [stored, self.as_index(number.offset)], ir.MemRefType.get([], kind)
        )
        return emit("memref.load", [place], kind)
