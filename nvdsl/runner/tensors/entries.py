"""Tensors as the arguments and results of an entry function."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.host_program.lowering.types import NUMPY_TYPES
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, create, emit, integer_attribute, segments
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import attribute, children, symbol_name
from nvdsl.runner.signature import (
    ENTRY_PREFIX,
    ENTRY_TYPES,
    entry_name,
    find_entry,
    public_functions,
)
from nvdsl.runner.tensors.checks import require_equal
from nvdsl.runner.tensors.types import converted, dense, dynamic_sizes, is_tensor, size_of

_TENSOR = "nvdsl.tensor"


def keep_public(module: Any, names: Sequence[str | None]) -> None:
    """Hides the other functions, so that none is given an entry, or compiled if it is unused."""
    entries = [find_entry(module, name) for name in names]
    for function in public_functions(module).values():
        if function not in entries and function.name == "func.func":
            function.attributes["sym_visibility"] = ir.StringAttr.get("private", function.context)


def wrap_entries(module: Any) -> None:
    """Calls each public function on tensors from one whose tensors are dense and read-only."""
    for function in public_functions(module).values():
        if function.name == "func.func" and not symbol_name(function).startswith(ENTRY_PREFIX):
            signature = function.attributes["function_type"].value
            if any(map(is_tensor, (*signature.inputs, *signature.results))):
                with at(ir.InsertionPoint(module.body), function.location):
                    _wrap(function, list(signature.inputs), list(signature.results))


def _wrap(function: Any, inputs: list[Any], results: list[Any]) -> None:
    name = symbol_name(function)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private", function.context)
    # A span apart from the memrefs' says that the tensor is only read.
    read_only = {
        "bufferization.writable": ir.BoolAttr.get(False),
        "nvdsl.span": integer_attribute(1),
    }
    arg_attrs = []
    for kind, given in zip(
        inputs, attribute(function, "arg_attrs") or [()] * len(inputs), strict=True
    ):
        own = {item.name: item.attr for item in given if item.name.startswith("nvdsl.")}
        arg_attrs.append(own | read_only if is_tensor(kind) else own)
    entry = create(
        "func.func",
        [],
        regions=1,
        sym_name=ir.StringAttr.get(ENTRY_PREFIX + name),
        function_type=_signature([*map(dense, inputs)], [*map(dense, results)]),
        arg_attrs=_dictionaries(arg_attrs),
        res_attrs=_dictionaries(
            [{_TENSOR: ir.UnitAttr.get()} if is_tensor(r) else {} for r in results]
        ),
    )
    # MLIR aborts on an empty list.
    for key in [key for key in ("arg_attrs", "res_attrs") if not len(entry.attributes[key])]:
        del entry.attributes[key]
    body = entry.regions[0].blocks.append(*map(dense, inputs))
    with at(ir.InsertionPoint(body)):
        arguments = [*map(converted, body.arguments, inputs)]
        call = create("func.call", arguments, results, callee=ir.FlatSymbolRefAttr.get(name))
        create("func.return", [converted(result, dense(result.type)) for result in call.results])


def _signature(inputs: list[Any], results: list[Any]) -> Any:
    return ir.TypeAttr.get(ir.FunctionType.get(inputs, results))


def _dictionaries(items: Sequence[dict[str, Any]]) -> Any:
    return ir.ArrayAttr.get([*map(ir.DictAttr.get, items)])


def returned_tensors(entry: Any) -> list[bool]:
    """For each result of a bufferised entry, whether it was a tensor. Empty if none was."""
    marks = [_TENSOR in each for each in attribute(entry, "res_attrs") or ()]
    if not any(marks):
        return []
    for kind, is_marked in zip(entry.attributes["function_type"].value.results, marks, strict=True):
        if is_marked and not (
            isinstance(kind, ir.MemRefType) and str(kind.element_type) in NUMPY_TYPES
        ):
            raise error_at(
                entry,
                f"@{entry_name(entry)} returns {str(kind).replace('memref', 'tensor')}",
                f"An entry can return numbers, and ranked tensors, of {ENTRY_TYPES}.",
            )
    return marks


def _return(entry: Any, values: list[Any]) -> None:
    end = children(entry)[-1]
    create("func.return", values)
    end.erase()
    inputs = [argument.type for argument in entry.regions[0].blocks[0].arguments]
    entry.attributes["function_type"] = _signature(inputs, [value.type for value in values])
    del entry.attributes["res_attrs"]


def return_in_arguments(entry: Any) -> None:
    """For C: each tensor result is copied into an array that the caller passes last."""
    if not (marks := returned_tensors(entry)):
        return
    end = children(entry)[-1]
    with entry.context, before(end):
        arg_attrs = list(attribute(entry, "arg_attrs") or ())
        arg_attrs += [ir.DictAttr.get({})] * (len(end.block.arguments) - len(arg_attrs))
        tensors = [value for value, is_marked in zip(end.operands, marks, strict=True) if is_marked]
        numbers = [value for value in end.operands if value not in tensors]
        for number, value in enumerate(tensors):
            name = f"tensor{number}"
            target = end.block.add_argument(value.type, entry.location)
            for axis in range(value.type.rank):
                sizes = size_of(target, axis), size_of(value, axis)
                require_equal(*sizes, f"{name} and the result differ in size on axis {axis}")
            create("memref.copy", [value, target])
            facts = {
                "nvdsl.name": ir.StringAttr.get(name),
                "nvdsl.span": integer_attribute(2 + number),
                "nvdsl.written": ir.UnitAttr.get(),
            }
            arg_attrs.append(ir.DictAttr.get(facts))
        entry.attributes["arg_attrs"] = ir.ArrayAttr.get(arg_attrs)
        _return(entry, numbers)


class Returned(NamedTuple):
    """A tensor result. It travels as an address from `malloc`, and then its sizes."""

    dtype: np.dtype[Any]
    rank: int


def return_by_address(entry: Any) -> list[Returned | None]:
    """For Python, which learns the sizes from the call. Gives None for each number."""
    if not (marks := returned_tensors(entry)):
        return []
    end = children(entry)[-1]
    results: list[Returned | None] = []
    values = []
    with entry.context, before(end):
        for value, is_marked in zip(end.operands, marks, strict=True):
            if not is_marked:
                results.append(None)
                values.append(value)
                continue
            kind, sizes = value.type, dynamic_sizes(value)
            own = emit("memref.alloc", sizes, kind, **segments(len(sizes), 0))
            create("memref.copy", [value, own])
            values.append(
                emit("memref.extract_aligned_pointer_as_index", [own], ir.IndexType.get())
            )
            values += [size_of(own, axis) for axis in range(kind.rank)]
            results.append(Returned(np.dtype(NUMPY_TYPES[str(kind.element_type)]), kind.rank))
        _return(entry, values)
    return results


def gathered(results: Sequence[Returned | None], numbers: Iterator[Any]) -> tuple[Any, ...]:
    """What an entry returned, with an array in the place of each address and its sizes."""
    values = [next(numbers) if each is None else _take(each, numbers) for each in results]
    return (*values, *numbers)


def _take(result: Returned, numbers: Iterator[Any]) -> NDArray[Any]:
    address = ctypes.c_void_p(next(numbers))
    array = np.empty([next(numbers) for _ in range(result.rank)], result.dtype)
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    ctypes.CDLL(None).free(address)
    return array
