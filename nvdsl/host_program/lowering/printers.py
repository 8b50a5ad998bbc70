"""The print functions that MLIR programs expect of the runner's libraries, built on `printf`.

They are IR, so that the JIT and an exported executable share one definition.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from nvdsl.host_program.lowering.support import define
from nvdsl.ir.bindings import ir
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import children, symbol_name


class _Element(NamedTuple):
    type: str
    format: str
    #: How C's rules for variadic arguments widen it, and to what.
    widen: str = "llvm.bitcast"
    wide_type: str = ""


_ELEMENTS = {
    "I8": _Element("i8", "%c", "llvm.sext", "i32"),
    "I16": _Element("i16", "%d", "llvm.sext", "i32"),
    "I32": _Element("i32", "%d"),
    "I64": _Element("i64", "%ld"),
    "U64": _Element("i64", "%lu"),
    "Ind": _Element("i64", "%lu"),
    "F16": _Element("f16", "%g", "llvm.fpext", "f64"),
    "BF16": _Element("bf16", "%g", "llvm.fpext", "f64"),
    "F32": _Element("f32", "%g", "llvm.fpext", "f64"),
    "F64": _Element("f64", "%g"),
}
_COMPLEX = {"C32": "F32", "C64": "F64"}
_PUNCTUATION = {"printOpen": "( ", "printClose": " )", "printComma": ", ", "printNewline": "\n"}
_SCALAR = re.compile(f"print({'|'.join(_ELEMENTS)})")
_MEMREF = re.compile(rf"printMemref(\dd)?(Shape)?({'|'.join([*_ELEMENTS, *_COMPLEX])})")

_DESCRIPTOR = """
  %base_field = llvm.getelementptr %descriptor[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %offset_field = llvm.getelementptr %descriptor[2] : (!llvm.ptr) -> !llvm.ptr, i64
  %sizes = llvm.getelementptr %descriptor[3] : (!llvm.ptr) -> !llvm.ptr, i64
  %strides = llvm.getelementptr %sizes[%rank] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  %base = llvm.load %base_field : !llvm.ptr -> !llvm.ptr
  %offset = llvm.load %offset_field : !llvm.ptr -> i64
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
"""


class _Library:
    """Collects the text of the definitions that a program needs."""

    def __init__(self) -> None:
        self.symbols = {"printf": "llvm.func @printf(!llvm.ptr, ...) -> i32"}
        self._count = 0

    def printf(self, form: str, **values: str) -> str:
        """A call of printf. Each keyword names a value, and gives its type."""
        self._count += 1
        name = f"nvdsl.print.{self._count}"
        text = ir.StringAttr.get(f"{form}\0")
        self.symbols[name] = f"llvm.mlir.global private constant @{name}({text})"
        operands = ", ".join(f"%{value}" for value in (name, *values))
        return f"""
          %{name} = llvm.mlir.addressof @{name} : !llvm.ptr
          llvm.call @printf({operands}) vararg(!llvm.func<i32 (ptr, ...)>)
              : ({", ".join(("!llvm.ptr", *values.values()))}) -> i32"""

    def define(self, name: str, parameters: str, body: str) -> None:
        self.symbols[name] = f"llvm.func internal @{name}({parameters}) {{ {body}\n llvm.return }}"

    def _value(self, suffix: str, value: str) -> str:
        kind, form, widen, wide_type = _ELEMENTS[suffix]
        wide_type = wide_type or kind
        call = self.printf(form, **{f"{value}.wide": wide_type})
        return f"\n%{value}.wide = {widen} %{value} : {kind} to {wide_type} {call}"

    def scalar(self, name: str, suffix: str) -> None:
        kind = _ELEMENTS[suffix].type
        # vector.print passes the bits of a 16-bit float.
        passed = "i16" if kind in ("f16", "bf16") else kind
        cast = f"%value = llvm.bitcast %passed : {passed} to {kind}"
        self.define(name, f"%passed: {passed}", cast + self._value(suffix, "value"))

    def _element(self, suffix: str) -> str:
        """Prints the element number `%at` of `%base`."""
        kind = _ELEMENTS[_COMPLEX.get(suffix, suffix)].type
        parts = range(2 if suffix in _COMPLEX else 1)
        real, *imaginary = (
            f"""
            %address{part} = llvm.getelementptr %base[%at, {part}]
                : (!llvm.ptr, i64) -> !llvm.ptr, !llvm.array<{len(parts)} x {kind}>
            %part{part} = llvm.load %address{part} : !llvm.ptr -> {kind}
            {self._value(_COMPLEX.get(suffix, suffix), f"part{part}")}"""
            for part in parts
        )
        if not imaginary:
            return real
        return self.printf("(") + real + self.printf(",") + imaginary[0] + self.printf(")")

    def _list(self, array: str) -> str:
        return f"""
          {self.printf(f" {array} = [")}
          scf.for %axis = %zero to %rank step %one : i64 {{
            %later = arith.cmpi ne, %axis, %zero : i64
            scf.if %later {{ {self.printf(", ")} }}
            %field = llvm.getelementptr %{array}[%axis] : (!llvm.ptr, i64) -> !llvm.ptr, i64
            %number = llvm.load %field : !llvm.ptr -> i64
            {self.printf("%ld", number="i64")}
          }}
          {self.printf("]")}"""

    def _data(self, suffix: str) -> str:
        """Defines the function that prints the axes from `%axis` on, and returns its name."""
        name = f"nvdsl.print.data.{suffix}"
        body = f"""{_DESCRIPTOR}
          %is_element = arith.cmpi eq, %axis, %rank : i64
          scf.if %is_element {{ {self._element(suffix)} }} else {{
            %size_field = llvm.getelementptr %sizes[%axis] : (!llvm.ptr, i64) -> !llvm.ptr, i64
            %stride_field = llvm.getelementptr %strides[%axis] : (!llvm.ptr, i64) -> !llvm.ptr, i64
            %size = llvm.load %size_field : !llvm.ptr -> i64
            %stride = llvm.load %stride_field : !llvm.ptr -> i64
            %next = arith.addi %axis, %one : i64
            %indent = arith.trunci %next : i64 to i32
            %has_rows = arith.cmpi ne, %next, %rank : i64
            {self.printf("[")}
            scf.for %i = %zero to %size step %one : i64 {{
              %later = arith.cmpi ne, %i, %zero : i64
              scf.if %later {{
                {self.printf(", ")}
                scf.if %has_rows {{ {self.printf(chr(10))} }}
                {self.printf("%*c", indent="i32", space="i32")}
              }}
              %step = arith.muli %i, %stride : i64
              %inner = arith.addi %at, %step : i64
              llvm.call @{name}(%rank, %descriptor, %next, %inner)
                  : (i64, !llvm.ptr, i64, i64) -> ()
            }}
            {self.printf("]")}
          }}"""
        space = f"%space = arith.constant {ord(' ')} : i32"
        self.define(name, "%rank: i64, %descriptor: !llvm.ptr, %axis: i64, %at: i64", space + body)
        return name

    def memref(self, name: str, title: str, suffix: str | None) -> None:
        """Defines a function of an unranked memref. With no suffix it prints only the shape."""
        heading = f"{title} base@ = %p rank = %ld offset = %ld"
        body = _DESCRIPTOR + self.printf(heading, base="!llvm.ptr", rank="i64", offset="i64")
        body += self._list("sizes") + self._list("strides")
        if suffix:
            body += f"""
              {self.printf(" data = " + chr(10))}
              %is_scalar = arith.cmpi eq, %rank, %zero : i64
              scf.if %is_scalar {{ {self.printf("[")} }}
              llvm.call @{self._data(suffix)}(%rank, %descriptor, %zero, %offset)
                  : (i64, !llvm.ptr, i64, i64) -> ()
              scf.if %is_scalar {{ {self.printf("]")} }}"""
        self.define(name, "%rank: i64, %descriptor: !llvm.ptr", body + self.printf("\n"))

    def memref_of_type(self, name: str, kind: Any, suffix: str | None) -> None:
        """Defines `name` for the memref type that the program declared it with."""
        is_ranked = isinstance(kind, ir.MemRefType)
        self.memref(f"nvdsl.{name}", "Memref" if is_ranked else "Unranked Memref", suffix)
        unranked = ir.UnrankedMemRefType.get(kind.element_type, None)
        cast = f"%unranked = memref.cast %memref : {kind} to {unranked}" if is_ranked else ""
        self.symbols[name] = f"""
          func.func private @{name}(%memref: {kind})
              attributes {{llvm.linkage = #llvm.linkage<internal>}} {{
            {cast}
            %pair = builtin.unrealized_conversion_cast {"%unranked" if is_ranked else "%memref"}
                : {unranked} to !llvm.struct<(i64, ptr)>
            %rank = llvm.extractvalue %pair[0] : !llvm.struct<(i64, ptr)>
            %descriptor = llvm.extractvalue %pair[1] : !llvm.struct<(i64, ptr)>
            llvm.call @nvdsl.{name}(%rank, %descriptor) : (i64, !llvm.ptr) -> ()
            return
          }}"""


def define_printers(module: Any) -> None:
    """Gives a body to each print function that the program only declares."""
    functions = {symbol_name(op): op for op in children(module, "func.func", "llvm.func")}
    library = _Library()
    for name, op in functions.items():
        if op.regions[0].blocks:
            continue
        if name in _PUNCTUATION:
            library.define(name, "", library.printf(_PUNCTUATION[name]))
        elif name == "printString":
            library.define(name, "%text: !llvm.ptr", library.printf("%s", text="!llvm.ptr"))
        elif match := _SCALAR.fullmatch(name):
            library.scalar(name, match[1])
        elif match := _MEMREF.fullmatch(name):
            suffix = None if match[2] else match[3]
            if op.name == "llvm.func":
                library.memref(name, "Unranked Memref", suffix)
            else:
                library.memref_of_type(name, _memref_parameter(op, match[3]), suffix)
    if len(library.symbols) > 1:
        define(module, "\n".join(library.symbols.values()))


def _memref_parameter(function: Any, suffix: str) -> Any:
    element = _ELEMENTS[_COMPLEX.get(suffix, suffix)].type
    element = f"complex<{element}>" if suffix in _COMPLEX else element
    signature = function.attributes["function_type"].value
    kind = signature.inputs[0] if len(signature.inputs) == 1 else None
    if isinstance(kind, ir.MemRefType | ir.UnrankedMemRefType) and not len(signature.results):
        given = re.sub(r"^[su]i", "i", str(kind.element_type)).replace("index", "i64")
        if given == element:
            return kind
    raise error_at(
        function,
        f"@{symbol_name(function)} is declared as {signature}",
        f"It takes one memref of {element}, and returns nothing.",
    )
