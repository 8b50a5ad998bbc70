"""Lowers the accesses that say more than MLIR's own lowering keeps.

A trace has plain `memref` and `vector` ops, with `nvdsl.cache` on a load or a store that has a
cache operator, and `nvdsl.order` and `nvdsl.scope` on an atomic. They become inline PTX: LLVM 22
has no cache operators, and drops the order and the scope of an `atomicrmw`.
"""

from __future__ import annotations

import math
from typing import Any

from nvdsl.ir import memrefs
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import REGISTER_LETTERS, arith, assembly, before, create, emit, pointer_type
from nvdsl.ir.rewriting import attribute, defining_op, find_ops, replace

PLAIN = ("memref.load", "vector.load", "memref.store", "vector.store")

_STATE_SPACES = {memrefs.SHARED: "shared", memrefs.SHARED_CLUSTER: "shared::cluster"}
#: By `arith.AtomicRMWKind`: the operation of `atom`, and the letter of its type.
_ATOMS = {
    "addf": ("add", "f"),
    "addi": ("add", "u"),
    "assign": ("exch", "b"),
    "maxs": ("max", "s"),
    "maxu": ("max", "u"),
    "mins": ("min", "s"),
    "minu": ("min", "u"),
    "andi": ("and", "b"),
    "ori": ("or", "b"),
    "xori": ("xor", "b"),
}


def lower_cache_operators(module: Any) -> None:
    for op in find_ops(module, *PLAIN):
        if (cache := attribute(op, "nvdsl.cache")) is not None:
            with before(op):
                (_load if len(op.results) else _store)(op, cache.value)


def _load(op: Any, cache: str) -> None:
    kind = op.result.type
    word, count, suffix = _words(kind)
    registers = ", ".join(f"${i}" for i in range(count))
    text = f"ld.global.{cache}{suffix} {{{registers}}}, [${count}];"
    constraints = ",".join([f"={REGISTER_LETTERS[word.width]}"] * count + ["l"])
    words = assembly(text, constraints, [_address(*op.operands)], [word] * count)
    if _bits(kind) == 8:
        loaded = emit("arith.trunci", words, _integer(8))
    else:
        loaded = emit("vector.from_elements", words, ir.VectorType.get([count], word))
    replace(op, _bitcast(loaded, kind))


def _store(op: Any, cache: str) -> None:
    value, *place = op.operands
    word, count, suffix = _words(value.type)
    if _bits(value.type) == 8:
        words = [emit("arith.extui", [_bitcast(value, _integer(8))], word)]
    else:
        packed = _bitcast(value, ir.VectorType.get([count], word))
        words = list(create("vector.to_elements", [packed], [word] * count).results)
    registers = ", ".join(f"${i + 1}" for i in range(count))
    constraints = ",".join(["l"] + [REGISTER_LETTERS[word.width]] * count)
    text = f"st.global.{cache}{suffix} [$0], {{{registers}}};"
    assembly(text, constraints, [_address(*place), *words], [])
    op.erase()


def lower_atomics(module: Any) -> None:
    for op in find_ops(module, "memref.atomic_rmw"):
        if "nvdsl.order" not in op.attributes:
            continue
        value, buffer, *indices = op.operands
        name, letter = _ATOMS[arith.AtomicRMWKind(op.attributes["kind"].value).name]
        bits = _bits(value.type)
        kind = f"noftz.{value.type}" if (letter, bits) == ("f", 16) else f"{letter}{bits}"
        space = _STATE_SPACES.get(memrefs.address_space(buffer.type), "global")
        order, scope = (op.attributes[f"nvdsl.{key}"].value for key in ("order", "scope"))
        text = f"atom.{order}.{scope}.{space}.{name}.{kind} $0, [$1], $2;"
        with before(op):
            address, register = _address(buffer, *indices), REGISTER_LETTERS[bits]
            constraints = f"={register},{'l' if space == 'global' else 'r'},{register}"
            operands = [address, _bitcast(value, _integer(bits))]
            (old,) = assembly(text, constraints, operands, [_integer(bits)])
            replace(op, _bitcast(old, value.type))


def lower_zero_fills(module: Any) -> None:
    """Makes a `linalg.fill` of a new array a memset, which LLVM can split into registers."""
    for op in find_ops(module, "linalg.fill"):
        if len(op.operands) != 2 or len(op.results):
            continue
        zero, array = map(defining_op, op.operands)
        if zero is None or array is None or (zero.name, array.name) != _ZERO_FILL:
            continue
        kind, number = array.result.type, zero.attributes["value"].value
        if repr(number) in ("0", "0.0") and kind.has_static_shape:
            with before(op):
                nbytes = math.prod(kind.shape) * _bits(kind.element_type) // 8
                fill = [arith.constant(_integer(8), 0), arith.constant(_integer(64), nbytes)]
                operands = [memrefs.base_pointer(array.result), *fill]
                create("llvm.intr.memset", operands, isVolatile=ir.BoolAttr.get(False))
            op.erase()


_ZERO_FILL = ("arith.constant", "memref.alloca")


def _address(buffer: Any, *indices: Any) -> Any:
    """An element's address in its own state space."""
    kind, index = buffer.type, ir.IndexType.get()
    base = ir.MemRefType.get([], kind.element_type, None, kind.memory_space)
    results = [base, *[index] * (1 + 2 * kind.rank)]
    _, offset, *sides = create("memref.extract_strided_metadata", [buffer], results).results
    for position, stride in zip(indices, sides[kind.rank :], strict=True):
        offset = arith.addi(offset, arith.muli(position, stride))
    count = arith.index_cast(_integer(64), offset)
    pointer = memrefs.advance(memrefs.base_pointer(buffer), count, kind.element_type)
    if memrefs.address_space(kind) in _STATE_SPACES:
        return emit("llvm.ptrtoint", [pointer], _integer(32))
    return emit("llvm.addrspacecast", [pointer], pointer_type(memrefs.GLOBAL))


def _words(kind: Any) -> tuple[Any, int, str]:
    """The registers in which PTX moves a value of this type, and the instruction's suffix."""
    bits = _bits(kind)
    if bits < 32:
        return _integer(16), 1, f".b{bits}"
    return _integer(32), bits // 32, f".v{bits // 32}.b32" if bits > 32 else ".b32"


def _bits(kind: Any) -> int:
    is_vector = isinstance(kind, ir.VectorType)
    return int(kind.shape[0] * kind.element_type.width if is_vector else kind.width)


def _integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _bitcast(value: Any, kind: Any) -> Any:
    return value if value.type == kind else emit("llvm.bitcast", [value], kind)
