"""Atomic operations on one element: `nv.atomic_add(x, i, 1)` returns what `x[i]` held before.

`order` is "relaxed", "acquire", "release", "acq_rel" or "seq_cst". `scope` names the threads that
it is atomic among: "block", "cluster", "device" or "system".
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import REGISTER_LETTERS, arith, assembly, memref, repeat
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import maximum, minimum
from nvdsl.language.core.conversion import bitcast, choice, for_store
from nvdsl.language.core.types import DType, bf16, f16, f32, f64, i32, i64, u32, u64
from nvdsl.language.core.values import Value, Vector, describe, raw, wrap
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.synchronization import fence, ptx_scope

_INTEGERS = (i32, u32, i64, u64)
_WORDS = (*_INTEGERS, f32, f64)
_ALL = (*_WORDS, types.i16, types.u16, f16, bf16)
#: The types that the hardware has each operation for.
_TYPES: dict[str, tuple[DType, ...]] = {
    "add": (*_WORDS, f16, bf16),
    **dict.fromkeys(("min", "max", "and", "or", "xor"), _INTEGERS),
    "exch": _WORDS,
    **dict.fromkeys(("cas", "ld", "st"), _ALL),
}
#: `arith.AtomicRMWKind`, for signed integers, unsigned integers and floats.
_KINDS = {
    "add": ("addi", "addi", "addf"),
    "min": ("mins", "minu"),
    "max": ("maxs", "maxu"),
    "and": ("andi", "andi"),
    "or": ("ori", "ori"),
    "xor": ("xori", "xori"),
    "exch": ("assign",) * 3,
}
_ORDERS = {name: name for name in ("relaxed", "acquire", "release", "acq_rel")} | {
    "seq_cst": "acq_rel"
}
_LOAD_ORDERS = {"relaxed": "relaxed", "acquire": "acquire", "seq_cst": "acquire"}
_STORE_ORDERS = {"relaxed": "relaxed", "release": "release", "seq_cst": "release"}
_SPACES = {"global": "global", "shared": "shared", "remote": "shared::cluster"}


def _element(array: Any, index: Any) -> Tensor:
    device_target("an atomic operation")
    element = require_tensor(array, "the first argument").at(
        *index if isinstance(index, tuple) else [index]
    )
    if element.ndim or element._memory.space not in _SPACES:
        raise CompileError(
            f"an atomic operation takes one element of global or shared memory, not {element!r}",
            "Give an index for every axis, as a tuple."
            if element.ndim
            else "No other thread can reach it, so read and write it plainly.",
        )
    # Also after a load: another kernel may be writing the array, so it is not read-only.
    element._memory.storage.mark("volatile")
    return element


def _instruction(name: str, element: Tensor, operands: list[Any], order: str, scope: str) -> Any:
    dtype, memory = element.dtype, element._memory
    if dtype not in _TYPES[name]:
        raise CompileError(
            f"the hardware has no such atomic operation on {dtype}",
            f"Use an array of {', '.join(map(str, _TYPES[name]))}.",
        )
    semantics = choice(order, "order", {"ld": _LOAD_ORDERS, "st": _STORE_ORDERS}.get(name, _ORDERS))
    if order == "seq_cst":
        fence(scope, order)
    if name != "ld":
        memory.storage.mark("written")
    numbers = [_operand(operand, dtype) for operand in operands]
    if name not in _KINDS:
        return _in_ptx(name, element, numbers, f"{semantics}.{ptx_scope(scope)}")
    kind = arith.AtomicRMWKind[_KINDS[name][2 if dtype.is_float else 1 - dtype.is_signed]]
    buffer, indices = memory.locate(element._position([]))
    old = memref.atomic_rmw(kind, raw(numbers[0]), buffer, indices)
    # compiler/passes/accesses.py reads these.
    for key, word in ("order", semantics), ("scope", ptx_scope(scope)):
        old.owner.attributes[f"nvdsl.{key}"] = ir.StringAttr.get(word)
    return wrap(old, dtype)


def _in_ptx(name: str, element: Tensor, numbers: list[Any], qualifiers: str) -> Any:
    """`memref` has no compare-and-swap, and MLIR merges and removes its loads and stores."""
    dtype, memory, offset = element.dtype, element._memory, element._byte_offset([])
    bits, letter = types.UNSIGNED[dtype.bits], REGISTER_LETTERS[dtype.bits]
    is_global = memory.space == "global"
    address = memory.global_pointer(offset) if is_global else raw(memory.shared_address(offset))
    inputs = [address, *(raw(bitcast(number, bits)) for number in numbers)]
    results = [] if name == "st" else [types.register_type(bits)]
    places = [f"${i}" for i in range(len(results) + len(inputs))]
    places[len(results)] = f"[{places[len(results)]}]"
    qualifiers += f".{_SPACES[memory.space]}"
    opcode = f"atom.{qualifiers}.cas" if name == "cas" else f"{name}.{qualifiers}"
    constraints = (
        [f"={letter}"] * len(results) + ["l" if is_global else "r"] + [letter] * len(numbers)
    )
    text = f"{opcode}.b{dtype.bits} {', '.join(places)};"
    outputs = assembly(text, ",".join(constraints), inputs, results)
    return bitcast(wrap(outputs[0], bits), dtype) if outputs else None


def _operand(value: Any, dtype: DType) -> Any:
    if isinstance(value, Value) and value._layout:
        raise CompileError(
            f"an atomic operation takes a scalar, not {describe(value)}",
            "Loop over it."
            if isinstance(value, Vector)
            else "Give it each element: f.map(lambda v, r, c: nv.atomic_add(x, (r, c), v),"
            " f.row_indices, f.column_indices).",
        )
    return for_store(value, dtype)


def _by_retrying(element: Tensor, update: Callable[[Any], Any], order: str, scope: str) -> Any:
    """Compare-and-swap until no other thread got in between, for what the hardware lacks."""
    dtype, bits = element.dtype, types.UNSIGNED[element.dtype.bits]

    def attempt(mlir: Any) -> tuple[Any, list[Any]]:
        expected = wrap(mlir, dtype)
        seen = _instruction("cas", element, [expected, update(expected)], order, scope)
        return raw(bitcast(seen, bits) != bitcast(expected, bits)), [raw(seen)]

    first = raw(_instruction("ld", element, [], "relaxed", scope))
    return wrap(repeat([first], attempt)[0], dtype)


class _Update(Protocol):
    def __call__(
        self,
        array: Tensor,
        index: Any,
        value: Any,
        *,
        order: str = "relaxed",
        scope: str = "device",
    ) -> Any: ...


def _update(
    public_name: str, name: str, doc: str, in_software: Callable[[Any, Any], Any] | None = None
) -> _Update:
    def update(
        array: Tensor, index: Any, value: Any, *, order: str = "relaxed", scope: str = "device"
    ) -> Any:
        element = _element(array, index)
        dtype = element.dtype
        native = dtype in _TYPES[name] and (
            dtype is not bf16 or device_target(public_name).arch.has("atom.bf16")
        )
        if in_software and not native and dtype in _TYPES["cas"]:
            operand = _operand(value, dtype)
            return _by_retrying(element, lambda old: in_software(old, operand), order, scope)
        return _instruction(name, element, [value], order, scope)

    update.__name__ = update.__qualname__ = public_name
    update.__doc__ = doc
    return update


atomic_add = _update("atomic_add", "add", "Adds, and returns the old value.", lambda a, b: a + b)
atomic_min = _update("atomic_min", "min", "Keeps the smaller, and returns the old value.", minimum)
atomic_max = _update("atomic_max", "max", "Keeps the larger, and returns the old value.", maximum)
atomic_and = _update("atomic_and", "and", "Clears bits, and returns the old value.")
atomic_or = _update("atomic_or", "or", "Sets bits, and returns the old value.")
atomic_xor = _update("atomic_xor", "xor", "Flips bits, and returns the old value.")
atomic_exchange = _update(
    "atomic_exchange", "exch", "Stores, and returns the old value.", lambda _, b: b
)


def atomic_compare_exchange(
    array: Tensor,
    index: Any,
    expected: Any,
    value: Any,
    *,
    order: str = "relaxed",
    scope: str = "device",
) -> Any:
    """Stores `value` if the element has the bits of `expected`, and returns the old value."""
    return _instruction("cas", _element(array, index), [expected, value], order, scope)


def atomic_load(array: Tensor, index: Any, *, order: str = "relaxed", scope: str = "device") -> Any:
    """Reads an element that other threads may be writing atomically."""
    return _instruction("ld", _element(array, index), [], order, scope)


def atomic_store(
    array: Tensor, index: Any, value: Any, *, order: str = "relaxed", scope: str = "device"
) -> None:
    """Writes an element that other threads may be reading atomically."""
    _instruction("st", _element(array, index), [value], order, scope)
