"""Atomic operations: `nv.atomic_add(x, i, 1)` returns what `x[i]` held before."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import REGISTER_LETTERS, arith, assembly, memref, repeat
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import make_vector, maximum, minimum
from nvdsl.language.core.conditions import when
from nvdsl.language.core.conversion import bitcast, choice, for_store, truth, typed
from nvdsl.language.core.signatures import Integer, Number, V, from_template
from nvdsl.language.core.types import DType, bf16, f16, f32, f64, i32, i64, u32, u64
from nvdsl.language.core.values import (
    Vector,
    constant,
    describe,
    elements,
    fragment_among,
    raw,
    wrap,
)
from nvdsl.language.fragments.conversion import from_owners
from nvdsl.language.fragments.gather import Elements
from nvdsl.language.fragments.tiles import fitted
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.synchronization import fence, ptx_scope
from nvdsl.runtime.spans import VECTOR_BYTES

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


def _start(element: Tensor, name: str, order: str, scope: str) -> str:
    """Does what comes before the instruction, and gives PTX's word for its order."""
    if element.dtype not in _TYPES[name]:
        raise CompileError(
            f"the hardware has no such atomic operation on {element.dtype}",
            f"Use an array of {', '.join(map(str, _TYPES[name]))}.",
        )
    semantics = choice(order, "order", {"ld": _LOAD_ORDERS, "st": _STORE_ORDERS}.get(name, _ORDERS))
    if order == "seq_cst":
        fence(scope, order)
    if name != "ld":
        element._memory.storage.mark("written")
    return semantics


def _address(element: Tensor) -> tuple[str, Any, str]:
    """PTX's state space, the address in it, and that operand's constraint."""
    memory, offset = element._memory, element._byte_offset([])
    if memory.space == "global":
        return "global", memory.global_pointer(offset), "l"
    return _SPACES[memory.space], raw(memory.shared_address(offset)), "r"


def _instruction(name: str, element: Tensor, operands: list[Any], order: str, scope: str) -> Any:
    dtype, memory, semantics = element.dtype, element._memory, _start(element, name, order, scope)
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
    dtype, (space, address, address_letter) = element.dtype, _address(element)
    bits, letter = types.UNSIGNED[dtype.bits], REGISTER_LETTERS[dtype.bits]
    inputs = [address, *(raw(bitcast(number, bits)) for number in numbers)]
    results = [] if name == "st" else [types.register_type(bits)]
    places = [f"${i}" for i in range(len(results) + len(inputs))]
    places[len(results)] = f"[{places[len(results)]}]"
    qualifiers += f".{space}"
    opcode = f"atom.{qualifiers}.cas" if name == "cas" else f"{name}.{qualifiers}"
    constraints = [f"={letter}"] * len(results) + [address_letter] + [letter] * len(numbers)
    text = f"{opcode}.b{dtype.bits} {', '.join(places)};"
    outputs = assembly(text, ",".join(constraints), inputs, results)
    return bitcast(wrap(outputs[0], bits), dtype) if outputs else None


def _operand(value: Any, dtype: DType) -> Any:
    if isinstance(value, Vector):
        raise CompileError(
            f"an atomic operation takes a scalar or a fragment, not {describe(value)}",
            "Loop over it.",
        )
    return for_store(value, dtype)


def _for_each(
    one: Callable[..., Any],
    array: Any,
    index: Any,
    operands: Sequence[Any],
    mask: Any,
    several: Callable[[Tensor, Any], Any] | None = None,
) -> Any:
    """Calls `one` with each element and its operands. `several` may take a row instead."""
    if fragment_among(index, mask, *operands) is None:
        if mask is None:
            return one(_element(array, index), *operands)
        zero = constant(0, require_tensor(array, "the first argument").dtype)
        holds = typed(truth(mask))
        return when(holds, lambda: one(_element(array, index), *operands), like=zero)
    picked = Elements(array, index, mask, operands)

    def update(row: Tensor, *vectors: Any) -> Any:
        if several and len(row) > 1:
            return several(row, *vectors)
        return make_vector([one(_element(row, 0), *(vector[0] for vector in vectors))])

    zeros, *given = (fitted(x, array.dtype, picked.layout) for x in (0, *operands))
    widest = _most_addends(array) if several else 1
    return from_owners(picked.visit(update, given, zeros, widest))


def _most_addends(array: Tensor) -> int:
    """How many neighbours one `atom.add` takes."""
    arch, dtype = device_target("an atomic operation").arch, array.dtype
    if dtype in (f16, bf16, f32) and array._memory.space == "global" and arch.has("atom.vector"):
        return VECTOR_BYTES // dtype.itemsize
    return 2 if dtype is f16 or (dtype is bf16 and arch.has("atom.bf16")) else 1


def _add_vector(row: Tensor, addends: Any, order: str, scope: str) -> Any:
    """In PTX, since neither `memref` nor `nvvm` has atomics on vectors."""
    element, words = _element(row, 0), elements(bitcast(addends, u32))
    semantics = _start(element, "add", order, scope)
    kind = f"v{len(words)}." * (len(words) > 1) + ("f32" if row.dtype is f32 else f"{row.dtype}x2")
    results, inputs = (
        ", ".join(f"${first + i}" for i in range(len(words))) for first in (0, len(words) + 1)
    )
    if len(words) > 1:
        results, inputs = f"{{{results}}}", f"{{{inputs}}}"
    space, address, letter = _address(element)
    opcode = f"atom.{semantics}.{ptx_scope(scope)}.{space}.add{'.noftz' * (row.dtype is not f32)}"
    old = assembly(
        f"{opcode}.{kind} {results}, [${len(words)}], {inputs};",
        ",".join(["=r"] * len(words) + [letter] + ["r"] * len(words)),
        [address, *map(raw, words)],
        [types.register_type(u32)] * len(words),
    )
    return bitcast(make_vector(wrap(word, u32) for word in old), row.dtype)


def _by_retrying(element: Tensor, update: Callable[[Any], Any], order: str, scope: str) -> Any:
    """Compare-and-swap until no other thread got in between, for what the hardware lacks."""
    dtype, bits = element.dtype, types.UNSIGNED[element.dtype.bits]

    def attempt(mlir: Any) -> tuple[Any, list[Any]]:
        expected = wrap(mlir, dtype)
        seen = _instruction("cas", element, [expected, update(expected)], order, scope)
        return raw(bitcast(seen, bits) != bitcast(expected, bits)), [raw(seen)]

    first = raw(_instruction("ld", element, [], "relaxed", scope))
    return wrap(repeat([first], attempt)[0], dtype)


#: An index for each axis. With fragments among them, the operation is done for each element.
Position: TypeAlias = V | Integer | tuple[V | Integer, ...] | EllipsisType


class _Update(Protocol):
    def __call__(
        self,
        array: Tensor,
        index: Position[V],
        value: V | Number,
        *,
        mask: V | Number | None = None,
        order: str = "relaxed",
        scope: str = "device",
    ) -> V:
        """Updates an element atomically.

        Args:
            array: A tensor in global or shared memory.
            index: An index for every axis, as a tuple if there are several. With index fragments,
                or with `...` and a fragment as the value, it is done once for each element.
            value: A scalar or a fragment, which is converted as for a store.
            mask: Where it is false, nothing is accessed, and the result is 0.
            order: `"relaxed"`, `"acquire"`, `"release"`, `"acq_rel"` or `"seq_cst"`.
            scope: The threads that it is atomic among: `"block"`, `"cluster"`, `"device"` or
                `"system"`.

        Returns:
            What the element held before, or a fragment of those.
        """


_LIMITS = """
Limits:
    {}

    Threads get their turns in any order. The simulator reports another thread's plain access to
    the element, or an atomic one from outside `scope`, as a `race`.

GPUs:
    All. `scope="cluster"` needs sm_90 or later.
"""
_RETRIED = "The array's type has 16, 32 or 64 bits. For {} it is a compare-and-swap loop."


def _update(
    public_name: str,
    name: str,
    summary: str,
    limits: str = "The array holds integers of 32 or 64 bits.",
    in_software: Callable[[Any, Any], Any] | None = None,
) -> _Update:
    def one(order: str, scope: str, element: Tensor, value: Any) -> Any:
        dtype = element.dtype
        native = dtype in _TYPES[name] and (
            dtype is not bf16 or device_target(public_name).arch.has("atom.bf16")
        )
        if in_software and not native and dtype in _TYPES["cas"]:
            operand = _operand(value, dtype)
            return _by_retrying(element, lambda old: in_software(old, operand), order, scope)
        return _instruction(name, element, [value], order, scope)

    def update(
        array: Tensor,
        index: Position[V],
        value: V | Number,
        *,
        mask: V | Number | None = None,
        order: str = "relaxed",
        scope: str = "device",
    ) -> V:
        several = (
            functools.partial(_add_vector, order=order, scope=scope) if name == "add" else None
        )
        return _for_each(functools.partial(one, order, scope), array, index, [value], mask, several)

    update.__name__ = update.__qualname__ = public_name
    update.__doc__ = from_template(summary, _Update.__call__.__doc__, _LIMITS.format(limits))
    return update


atomic_add = _update(
    "atomic_add",
    "add",
    "Adds to an element atomically: CUDA's `atomicAdd()`.",
    _RETRIED.format("16-bit integers, and for bf16 before sm_90,")
    + " In global memory, an f32 sum flushes subnormal numbers to 0.",
    lambda a, b: a + b,
)
atomic_min = _update(
    "atomic_min",
    "min",
    "Keeps the smaller of an element and a value, or a NaN: CUDA's `atomicMin()`.",
    _RETRIED.format("floats and 16-bit integers"),
    minimum,
)
atomic_max = _update(
    "atomic_max",
    "max",
    "Keeps the larger of an element and a value, or a NaN: CUDA's `atomicMax()`.",
    _RETRIED.format("floats and 16-bit integers"),
    maximum,
)
atomic_and = _update("atomic_and", "and", "Does `&=` on an element: CUDA's `atomicAnd()`.")
atomic_or = _update("atomic_or", "or", "Does `|=` on an element: CUDA's `atomicOr()`.")
atomic_xor = _update("atomic_xor", "xor", "Does `^=` on an element: CUDA's `atomicXor()`.")
atomic_exchange = _update(
    "atomic_exchange",
    "exch",
    "Replaces an element atomically: CUDA's `atomicExch()`.",
    _RETRIED.format("16 bits"),
    lambda _, b: b,
)


def atomic_compare_exchange(
    array: Tensor,
    index: Position[V],
    expected: V | Number,
    value: V | Number,
    *,
    mask: V | Number | None = None,
    order: str = "relaxed",
    scope: str = "device",
) -> V:
    """Stores a value if an element has the expected bits: CUDA's `atomicCAS()`.

    Args:
        array: A tensor in global or shared memory, of a type with 16, 32 or 64 bits.
        index: As in `nv.atomic_add`.
        expected: What the element must hold. Bits are compared, so 0.0 and -0.0 differ.
        value: What replaces it.
        mask: Where it is false, nothing is accessed, and the result is 0.
        order: `"relaxed"`, `"acquire"`, `"release"`, `"acq_rel"` or `"seq_cst"`.
        scope: `"block"`, `"cluster"`, `"device"` or `"system"`.

    Returns:
        What the element held before, or a fragment of those.

    Limits:
        Those of `nv.atomic_add`.

    GPUs:
        All. `scope="cluster"` needs sm_90 or later.
    """

    def swap(element: Tensor, *operands: Any) -> Any:
        return _instruction("cas", element, list(operands), order, scope)

    return _for_each(swap, array, index, [expected, value], mask)


def atomic_load(
    array: Tensor, index: Position[V], *, order: str = "relaxed", scope: str = "device"
) -> V:
    """Reads an element that other threads may be writing atomically: `cuda::atomic_ref::load`.

    Args:
        array: A tensor in global or shared memory, of a type with 16, 32 or 64 bits.
        index: An index for every axis, as a tuple if there are several. With fragments among them,
            the result is a fragment.
        order: `"relaxed"`, `"acquire"` or `"seq_cst"`.
        scope: `"block"`, `"cluster"`, `"device"` or `"system"`.

    Limits:
        A plain store to the element, or an atomic one from outside `scope`, is a `race`.

    GPUs:
        All. `scope="cluster"` needs sm_90 or later.
    """
    return _for_each(lambda at: _instruction("ld", at, [], order, scope), array, index, [], None)


def atomic_store(
    array: Tensor,
    index: Position[V],
    value: V | Number,
    *,
    order: str = "relaxed",
    scope: str = "device",
) -> None:
    """Writes an element that other threads may be reading atomically: `cuda::atomic_ref::store`.

    Args:
        array: A tensor in global or shared memory, of a type with 16, 32 or 64 bits.
        index: As in `nv.atomic_add`.
        value: A scalar or a fragment, which is converted as for a store.
        order: `"relaxed"`, `"release"` or `"seq_cst"`.
        scope: `"block"`, `"cluster"`, `"device"` or `"system"`.

    Limits:
        A plain access to the element, or an atomic one from outside `scope`, is a `race`.

    GPUs:
        All. `scope="cluster"` needs sm_90 or later.
    """

    def store(element: Tensor, number: Any) -> Any:
        _instruction("st", element, [number], order, scope)
        return number

    _for_each(store, array, index, [value], None)
