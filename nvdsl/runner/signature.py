"""What a host function takes and returns, read from its type and its `nvdsl.*` attributes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.host_program.lowering.types import NUMPY_TYPES
from nvdsl.ir.bindings import ir
from nvdsl.ir.diagnostics import error_at, place_of
from nvdsl.ir.rewriting import attribute, children, symbol_name
from nvdsl.runtime import abi
from nvdsl.runtime.element_types import ELEMENT_TYPES, type_name

#: Starts the symbol of the function that stands in for a public one on tensors.
ENTRY_PREFIX = "nvdsl.entry."
ENTRY_TYPES = "i1, index, integers of 8 to 64 bits, f16, bf16, f32, f64, f8E4M3FN or f8E5M2"


class Parameter(NamedTuple):
    """In `shape`, `strides` and `offset`, None stands for a number known only at run time."""

    name: str
    dtype: np.dtype[Any]
    is_array: bool = False
    shape: tuple[int | None, ...] = ()
    strides: tuple[int | None, ...] = ()
    offset: int | None = 0
    #: The default layout, whose strides follow from the sizes.
    is_row_major: bool = False
    #: In bytes: of the first element, and of every stride but the last.
    alignment: int = 1
    row_alignment: int = 1
    is_written: bool = True
    on_device: bool = False
    #: The code assumes that arrays with different numbers do not overlap, if one is written.
    span: int = 0

    @property
    def fields(self) -> abi.Fields:
        return abi.memref(len(self.shape)) if self.is_array else abi.number(self.dtype)


class Signature(NamedTuple):
    symbol: str
    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[np.dtype[Any], ...]


def entry_name(function: Any) -> str:
    return symbol_name(function).removeprefix(ENTRY_PREFIX)


def public_functions(module: Any) -> dict[str, Any]:
    def is_public(op: Any) -> bool:
        visibility = attribute(op, "sym_visibility")
        is_local = "internal" in str(attribute(op, "linkage")) or symbol_name(op).startswith("__")
        return not is_local and (visibility is None or visibility.value == "public")

    functions = children(module, "func.func", "llvm.func")
    return {entry_name(op): op for op in functions if op.regions[0].blocks and is_public(op)}


def find_entry(module: Any, name: str | None) -> Any:
    """The function `name`. The default is `@main`, or else the only public function."""
    functions = public_functions(module)
    name = name or (next(iter(functions)) if len(functions) == 1 else "main")
    if name not in functions:
        place = place_of(module.operation.location)
        known = ", ".join(f"@{name}" for name in functions)
        raise CompileError(
            f"{place.file if place else 'the program'} has no public function @{name}",
            f"Choose one of {known} as the entry." if known else "Add a func.func @main.",
        )
    return functions[name]


def signature_of(function: Any) -> Signature:
    symbol, name = symbol_name(function), attribute(function, "nvdsl.name")
    blocks = function.regions[0].blocks
    ends = (block.operations[-1].operation for block in blocks)
    results = next((list(end.operands) for end in ends if end.name.endswith(".return")), [])
    if refused := [result.type for result in results if str(result.type) not in NUMPY_TYPES]:
        raise error_at(
            function,
            f"@{entry_name(function)} returns {refused[0]}, and an entry can return only numbers "
            "and tensors",
            "Write to a memref that it takes as an argument.",
        )
    parameters = enumerate(_with_facts(function, "arg_attrs", list(blocks[0].arguments)))
    return Signature(
        symbol,
        entry_name(function) if name is None else name.value,
        tuple(_parameter(function, position, *pair) for position, pair in parameters),
        tuple(_dtype(*pair) for pair in _with_facts(function, "res_attrs", results)),
    )


def _with_facts(function: Any, key: str, values: list[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """The type of each value, and its `nvdsl.*` attributes."""
    return [
        (
            value.type,
            {
                item.name.removeprefix("nvdsl."): getattr(item.attr, "value", True)
                for item in attributes
                if item.name.startswith("nvdsl.")
            },
        )
        for value, attributes in zip(
            values, attribute(function, key) or [()] * len(values), strict=True
        )
    ]


def _dtype(kind: Any, facts: dict[str, Any]) -> np.dtype[Any]:
    """MLIR's integers have no sign, and traced code keeps bool and fp8 in them too."""
    own: np.dtype[Any] = np.dtype(NUMPY_TYPES[str(kind)])
    stated = [each for each in ELEMENT_TYPES if type_name(each) == facts.get("dtype")]
    return stated[0] if stated and stated[0].itemsize == own.itemsize else own


def _parameter(function: Any, position: int, kind: Any, facts: dict[str, Any]) -> Parameter:
    is_array = isinstance(kind, ir.MemRefType)
    element = kind.element_type if is_array else kind
    if str(element) not in NUMPY_TYPES:
        if "span" in facts and symbol_name(function).startswith(ENTRY_PREFIX):
            kind = str(kind).replace("memref", "tensor")
        raise error_at(
            function,
            f"@{entry_name(function)} takes {kind}",
            f"An entry can take numbers, and ranked memrefs and tensors, of {ENTRY_TYPES}.",
        )
    name, dtype = facts.get("name", f"arg{position}"), _dtype(element, facts)
    if not is_array:
        return Parameter(name, dtype)
    strides, offset = kind.get_strides_and_offset()
    return Parameter(
        name,
        dtype,
        is_array=True,
        shape=tuple(map(_static, kind.shape)),
        strides=tuple(map(_static, strides)),
        offset=_static(offset),
        is_row_major=isinstance(kind.layout, ir.AffineMapAttr)
        and kind.affine_map == ir.AffineMap.get_identity(kind.rank, kind.context),
        alignment=facts.get("alignment", 1),
        row_alignment=facts.get("row_alignment", 1),
        is_written=facts.get("written", "span" not in facts),
        on_device=facts.get("device", kind.memory_space is not None),
        span=facts.get("span", 0),
    )


def _static(number: int) -> int | None:
    return None if ir.ShapedType.is_dynamic_size(number) else number
