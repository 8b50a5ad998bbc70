"""What a host function takes and returns, read from its type and its `nvdsl.*` attributes."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvdsl._mlir import ir
from nvdsl.compiler.diagnostics import error_at, place_of
from nvdsl.compiler.rewriting import attribute, children, symbol_name
from nvdsl.errors import CompileError

_DTYPES: dict[str, Any] = {
    "i1": np.bool_,
    "index": np.int64,
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}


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
    #: In bytes, of the first element and of each row.
    alignment: int = 1
    is_written: bool = True
    on_device: bool = False


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    result: np.dtype[Any] | None
    #: Whether the code assumes that an array which it writes overlaps no other.
    assumes_no_overlap: bool


def public_functions(module: Any) -> dict[str, Any]:
    def is_public(op: Any) -> bool:
        visibility = attribute(op, "sym_visibility")
        return visibility is None or visibility.value == "public"

    functions = children(module, "func.func", "llvm.func")
    return {symbol_name(op): op for op in functions if op.regions[0].blocks and is_public(op)}


def find_entry(module: Any, name: str | None) -> Any:
    """The function `name`. The default is `@main`, or else the only public function."""
    functions = public_functions(module)
    name = name or (next(iter(functions)) if len(functions) == 1 else "main")
    if name not in functions:
        known = ", ".join(f"@{name}" for name in functions)
        raise CompileError(
            f"there is no public function @{name}",
            f"Choose one of {known} as the entry." if known else "Add a func.func @main.",
            place_of(module.operation.location),
        )
    return functions[name]


def signature_of(function: Any) -> Signature:
    name = symbol_name(function)
    kinds = [argument.type for argument in function.regions[0].blocks[0].arguments]
    given = attribute(function, "arg_attrs") or [()] * len(kinds)
    parameters = tuple(
        _parameter(function, position, kind, {item.name: item.attr for item in attributes})
        for position, (kind, attributes) in enumerate(zip(kinds, given, strict=True))
    )
    ends = (block.operations[-1].operation for block in function.regions[0].blocks)
    results = next((list(end.operands) for end in ends if end.name.endswith(".return")), [])
    if len(results) > 1 or any(str(result.type) not in _DTYPES for result in results):
        returned = ", ".join(str(result.type) for result in results)
        raise error_at(
            function,
            f"@{name} returns {returned}, and an entry can return only one number",
            "Write the results to memrefs that it takes as arguments.",
        )
    result = np.dtype(_DTYPES[str(results[0].type)]) if results else None
    return Signature(name, parameters, result, "nvdsl.no_overlap" in function.attributes)


def _parameter(function: Any, position: int, kind: Any, facts: dict[str, Any]) -> Parameter:
    is_array = isinstance(kind, ir.MemRefType)
    element = str(kind.element_type if is_array else kind)
    if element not in _DTYPES:
        raise error_at(
            function,
            f"@{symbol_name(function)} takes {kind}",
            "An entry can take numbers, and ranked memrefs of numbers.",
        )
    is_traced = "nvdsl.name" in facts
    name = facts["nvdsl.name"].value if is_traced else f"arg{position}"
    dtype = np.dtype(facts["nvdsl.dtype"].value if "nvdsl.dtype" in facts else _DTYPES[element])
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
        alignment=facts["nvdsl.alignment"].value if "nvdsl.alignment" in facts else 1,
        is_written=not is_traced or "nvdsl.written" in facts,
        on_device="nvdsl.device" in facts or kind.memory_space is not None,
    )


def _static(number: int) -> int | None:
    return None if ir.ShapedType.is_dynamic_size(number) else number
