"""Checks the `gpu.subgroup_mma_*` ops, and lowers those that work on a thread's own elements.

The stock lowering has loads, stores and products. It aborts on most elementwise ops, cannot fill a
packed fragment, and has no rule for an extract or an insert.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    arith,
    before,
    cast,
    emit,
    intrinsic,
    named_type,
    pack_struct,
    struct_type,
    unpack_struct,
)
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import constant_of, enum_name, find_ops, replace
from nvdsl.ir.tensor_cores import elements, from_elements
from nvdsl.ir.trace import WARP

PREFIX = "gpu.subgroup_mma_"
_TYPE = re.compile(r'!gpu\.mma_matrix<(\d+)x(\d+)x(\w+), "([ABC])Op">')
_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
#: By the inputs' type, the sums' types and each M, N and K (PTX manual, "wmma.mma"). f32 is tf32.
_PRODUCTS = {
    "f16": (("f16", "f32"), _SHAPES),
    "si8": (("i32",), _SHAPES),
    "ui8": (("i32",), _SHAPES),
    "f32": (("f32",), ((16, 16, 8),)),
    "f64": (("f64",), ((8, 8, 4),)),
}
_LISTED = "; ".join(
    f"{inputs} into {' or '.join(sums)} as "
    + ", ".join("m{}n{}k{}".format(*shape) for shape in shapes)
    for inputs, (sums, shapes) in _PRODUCTS.items()
)


class Fragment(NamedTuple):
    """A `!gpu.mma_matrix`, as the registers that the stock lowering gives each thread."""

    rows: int
    columns: int
    element: str
    #: "A", "B", or "C" for an accumulator.
    role: str

    @classmethod
    def of(cls, kind: Any) -> Fragment | None:
        parts = _TYPE.fullmatch(str(kind))
        return cls(int(parts[1]), int(parts[2]), parts[3], parts[4]) if parts else None

    @property
    def length(self) -> int:
        return self.rows * self.columns // WARP

    @property
    def scalar(self) -> Any:
        return named_type(self.element.lstrip("su"))

    @property
    def _register(self) -> Any:
        is_word = self.role != "C" and self.element != "f64"
        word = "i32" if is_word else self.element
        return named_type("vector<2xf16>" if self.element == "f16" else word)

    @property
    def _per_register(self) -> int:
        return max(32 // int(self.scalar.width), 1)

    @property
    def _copies(self) -> int:
        """An f16 input has eight registers, and repeats itself to fill them."""
        return 16 // self.length if self.element == "f16" and self.role != "C" else 1

    @property
    def lowered(self) -> Any:
        count = self.length // self._per_register * self._copies
        is_bare = self.element == "f64" and count == 1
        return self.scalar if is_bare else struct_type([self._register] * count)

    def unpack(self, matrix: Any) -> Any:
        """The thread's elements, as a vector."""
        distinct = self.length // self._per_register
        if self.element == "f64" and distinct == 1:
            return from_elements([cast(matrix, self.scalar)])
        struct = cast(matrix, self.lowered)
        packed = ir.VectorType.get([self._per_register], self.scalar)
        registers = unpack_struct(struct, [self._register] * distinct)
        return from_elements(
            [x for each in registers for x in elements(emit("llvm.bitcast", [each], packed))]
        )

    def pack(self, vector: Any, kind: Any) -> Any:
        scalars, step = elements(vector), self._per_register
        if self.element == "f64" and len(scalars) == 1:
            return cast(scalars[0], kind)
        registers = [
            emit("llvm.bitcast", [from_elements(scalars[at : at + step])], self._register)
            for at in range(0, self.length, step)
        ]
        return cast(pack_struct(registers * self._copies), kind)


_FORMS = {
    (Fragment(m, k, inputs, "A"), Fragment(k, n, inputs, "B"), Fragment(m, n, sum_, "C"))
    for inputs, (sums, shapes) in _PRODUCTS.items()
    for sum_ in sums
    for m, n, k in shapes
}
_FRAGMENTS = {fragment for form in _FORMS for fragment in form}
#: By `gpu.subgroup_mma_elementwise`'s name for it, the `arith` op. An `f` ends those on floats.
_ELEMENTWISE = {
    **{name: name for name in ("addf", "subf", "mulf", "divf", "addi", "subi", "muli", "extf")},
    "maxf": "maximumf",
    "minf": "minimumf",
    "negatef": "negf",
    "negates": "subi",
    "divs": "divsi",
    "divu": "divui",
}


def fragments_of(op: Any) -> list[Fragment]:
    """Those among the operands, and then the results."""
    return [*filter(None, (Fragment.of(value.type) for value in (*op.operands, *op.results)))]


def lower_fragment_ops(module: Any) -> None:
    for op in find_ops(module, *OPS):
        fragments = fragments_of(op)
        is_product = op.name == f"{PREFIX}compute"
        if not (tuple(fragments[:3]) in _FORMS if is_product else {*fragments} <= _FRAGMENTS):
            names = ", ".join(dict.fromkeys("{3} of {0}x{1}x{2}".format(*f) for f in fragments))
            raise error_at(op, f"'{op.name}' has {names}, and wmma has not", f"It has {_LISTED}.")
        with before(op):
            if (value := _RULES[op.name.removeprefix(PREFIX)](op, fragments[-1])) is not None:
                replace(op, value)


def load_single_registers(module: Any) -> None:
    """For a fragment of one register, MLIR expects a struct of LLVM's intrinsic, and aborts."""
    word = named_type("i32")
    for op in find_ops(module, "nvvm.wmma.load"):
        if op.result.type == struct_type([word]):
            shape = "".join(f"{side}{op.attributes[side].value}" for side in "mnk")
            role, layout, element = (enum_name(op, key) for key in ("frag", "layout", "eltype"))
            name = f"llvm.nvvm.wmma.{shape}.load.{role}.{layout}.stride.{element}"
            with before(op):
                replace(op, pack_struct([intrinsic(name, list(op.operands), word)]))


def _check_access(op: Any, fragment: Fragment) -> None:
    array, *indices = op.operands[1 - len(op.results) :]
    stored = array.type.element_type
    stored = stored.element_type if isinstance(stored, ir.VectorType) else stored
    if str(stored).lstrip("su") != str(fragment.scalar):
        cause = f"'{op.name}' has a matrix of {fragment.element} and a memref of {stored}"
        raise error_at(op, cause, "Give both one element type.")
    if len(indices) != array.type.rank:
        cause = f"'{op.name}' has {len(indices)} indices into {array.type}"
        raise error_at(op, cause, "Give one index for each axis.")
    if (leading := op.attributes["leadDimension"].value) not in range(2**31):
        cause = f"'{op.name}' has a leadDimension of {leading}"
        raise error_at(op, cause, f"Give one from 0 to {2**31 - 1}.")


def _constant(op: Any, fragment: Fragment) -> Any:
    value = cast(op.operands[0], fragment.scalar)
    return fragment.pack(from_elements([value] * fragment.length), op.result.type)


def _elementwise(op: Any, result: Fragment) -> Any:
    name, (*sources, _) = enum_name(op, "opType"), fragments_of(op)
    count = 1 if name.startswith(("neg", "ext")) else 2
    if len(sources) != count:
        cause = f"'{op.name}' has {len(sources)} operands, and {name} takes {count}"
        raise error_at(op, cause, f"Give it {count}.")
    source = sources[0]
    if name == "extf":
        fits = source.element == "f16" and result == source._replace(element="f32")
    else:
        fits = result == source and name.endswith("f") == source.element.startswith("f")
    if not fits:
        raise error_at(
            op,
            f"'{op.name}' cannot make {op.result.type} of {op.operands[0].type} by {name}",
            "Use an operation of the elements' kind. Only extf changes the type, from f16 to f32.",
        )
    kind = ir.VectorType.get([result.length], result.scalar)
    operands = [source.unpack(matrix) for matrix in op.operands]
    if name == "negates":
        operands.insert(0, from_elements([arith.constant(result.scalar, 0)] * result.length))
    return result.pack(emit(f"arith.{_ELEMENTWISE[name]}", operands, kind), op.result.type)


def _position(op: Any, fragment: Fragment, indices: list[Any]) -> dict[str, Any]:
    """The attributes of a `vector` op that takes the one index."""
    if len(indices) != 1 or (constant_of(indices[0]) or 0) not in range(fragment.length):
        raise error_at(
            op,
            f"'{op.name}' needs one index into the {fragment.length} elements that a thread holds",
            f"Give one from 0 to {fragment.length - 1}.",
        )
    return {"static_position": ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()])}


def _extract(op: Any, fragment: Fragment) -> Any:
    matrix, *indices = op.operands
    position = _position(op, fragment, indices)
    return emit("vector.extract", [fragment.unpack(matrix), *indices], fragment.scalar, **position)


def _insert(op: Any, fragment: Fragment) -> Any:
    value, matrix, *indices = op.operands
    if op.result.type != matrix.type:
        cause = f"'{op.name}' cannot make {op.result.type} of {matrix.type}"
        raise error_at(op, cause, "Give the result the operand's type.")
    position, vector = _position(op, fragment, indices), fragment.unpack(matrix)
    operands = [value, vector, *indices]
    return fragment.pack(emit("vector.insert", operands, vector.type, **position), matrix.type)


#: Each gives the op's result, or None to leave the op to the stock lowering.
_RULES: dict[str, Callable[[Any, Fragment], Any]] = {
    "load_matrix": _check_access,
    "store_matrix": _check_access,
    "compute": lambda op, fragment: None,
    "constant_matrix": _constant,
    "elementwise": _elementwise,
    "extract_thread_local": _extract,
    "insert_thread_local": _insert,
}
OPS = tuple(PREFIX + name for name in _RULES)
