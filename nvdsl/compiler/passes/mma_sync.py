"""Checks `nvgpu.mma.sync` and `nvgpu.mma.sp.sync`, and lowers the forms that MLIR gets wrong.

MLIR verifies shapes that PTX lacks. It has no rule for bf16 or for f64 in 16 rows, and reads
unsigned integers as signed.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from nvdsl.ir.builder import assembly, before, cast, emit, named_type
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import attribute, find_ops, replace
from nvdsl.ir.tensor_cores import elements, from_elements, nvvm_mma_sync, words

DENSE, SPARSE = OPS = "nvgpu.mma.sync", "nvgpu.mma.sp.sync"


class _Input(NamedTuple):
    """A row of the PTX manual's "Matrix Shape". N is always 8."""

    ptx_type: str
    sums: tuple[str, ...]
    #: Each M and K.
    dense: tuple[tuple[int, int], ...]
    #: Each K, with an M of 16. The last takes its metadata from all lanes if it holds integers.
    sparse: tuple[int, ...]


_BYTES = ("i32",), ((8, 16), (16, 16), (16, 32)), (32, 64)
_NIBBLES = ("i32",), ((8, 32), (16, 32), (16, 64)), (64, 128)
_INPUTS = {
    "f16": _Input("f16", ("f16", "f32"), ((16, 8), (16, 16)), (16, 32)),
    "bf16": _Input("bf16", ("f32",), ((16, 8), (16, 16)), (16, 32)),
    "f32": _Input("tf32", ("f32",), ((16, 4), (16, 8)), (8, 16)),
    "f64": _Input("f64", ("f64",), ((8, 4), (16, 4), (16, 8), (16, 16)), ()),
    **{name: _Input("s8", *_BYTES) for name in ("i8", "si8")},
    **{name: _Input("s4", *_NIBBLES) for name in ("i4", "si4")},
    "ui8": _Input("u8", *_BYTES),
    "ui4": _Input("u4", *_NIBBLES),
}


def shape_of(op: Any) -> tuple[int, ...]:
    return tuple(side.value for side in op.attributes["mmaShape"])


def input_of(op: Any) -> str:
    return str(op.operands[0].type.element_type)


def check(op: Any) -> None:
    inputs, sums = input_of(op), op.operands[2].type
    form = _INPUTS[inputs]
    sizes = form.dense if op.name == DENSE else [(16, k) for k in form.sparse]
    if shape_of(op) not in (shapes := [(m, 8, k) for m, k in sizes]):
        cause = f"'{op.name}' has the shape {list(shape_of(op))}, which no GPU has for {inputs}"
        raise error_at(op, cause, f"Use {' or '.join(str(list(each)) for each in shapes)}.")
    if str(sums.element_type) not in form.sums or op.result.type != sums:
        cause = f"'{op.name}' cannot add products of {inputs} to {sums} to give {op.result.type}"
        raise error_at(op, cause, f"Give C and the result one type, of {' or '.join(form.sums)}.")
    if inputs == "f32" and "tf32Enabled" not in op.attributes:
        cause = f"'{op.name}' has f32 inputs, of which tensor cores read only tf32's 10 bits"
        raise error_at(op, cause, "Allow that with the attribute tf32Enabled.")
    if form.sums == ("i32",) and _selector(op) and shape_of(op) == shapes[-1]:
        cause = f"'{op.name}' takes its metadata from all lanes in this shape"
        raise error_at(op, cause, "Remove the sparsitySelector.")


def _selector(op: Any) -> int:
    return 0 if (given := attribute(op, "sparsitySelector")) is None else int(given.value)


def lower_missing_forms(module: Any) -> None:
    for op in find_ops(module, *OPS):
        inputs = input_of(op)
        if op.name == DENSE and inputs == "bf16":
            with before(op):
                replace(op, nvvm_mma_sync(shape_of(op), ("bf16", "bf16"), *op.operands))
        elif op.name == SPARSE or inputs not in ("f16", "f32", "i8", "i4"):
            with before(op):
                replace(op, _as_inline_ptx(op))


def _registers(vector: Any) -> list[Any]:
    signless = named_type(str(vector.type).replace("xsi", "xi").replace("xui", "xi"))
    return elements(words(from_elements(elements(cast(vector, signless)))))


def _as_inline_ptx(op: Any) -> Any:
    a, b, c, *metadata = map(_registers, op.operands)
    inputs, sums = _INPUTS[input_of(op)].ptx_type, op.result.type
    total = str(sums.element_type).replace("i", "s")
    numbers = (f"${number}" for number in itertools.count())
    places = ["{" + ", ".join(next(numbers) for _ in group) + "}" for group in (c, a, b, c)]
    places += [next(numbers), str(_selector(op))] if metadata else []
    opcode = op.name.removeprefix("nvgpu.") + ".aligned.m{}n{}k{}.row.col".format(*shape_of(op))
    # Integer sums saturate, as in the stock lowering of the other forms.
    opcode += ".satfinite" * (total == "s32") + f".{total}.{inputs}.{inputs}.{total}"
    operands = [*a, *b, *c, *itertools.chain(*metadata)]
    letters = ["d" if inputs == "f64" else "r" for _ in operands]
    constraints = ",".join([f"={letters[0]}"] * len(c) + letters)
    results = assembly(f"{opcode} {', '.join(places)};", constraints, operands, [x.type for x in c])
    flat = named_type(f"vector<{sums.shape[0] * sums.shape[1]}x{sums.element_type}>")
    return from_elements(elements(emit("llvm.bitcast", [from_elements(results)], flat)), sums.shape)
