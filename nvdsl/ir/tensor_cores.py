"""Builds NVVM's tensor-core ops on whole vectors, for a trace and for its lowering."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    assembly,
    cast,
    create,
    emit,
    named_type,
    nvvm,
    struct_type,
    unpack_struct,
)


def elements(vector: Any) -> list[Any]:
    kinds = [vector.type.element_type] * math.prod(vector.type.shape)
    return list(create("vector.to_elements", [vector], kinds).results)


def from_elements(scalars: Sequence[Any], shape: Sequence[int] = ()) -> Any:
    kind = ir.VectorType.get(list(shape) or [len(scalars)], scalars[0].type)
    return emit("vector.from_elements", scalars, kind)


def words(vector: Any) -> Any:
    """A vector of one axis, with its narrow elements packed into 32-bit registers."""
    if (bits := vector.type.element_type.width) >= 32:
        return vector
    packed = ir.VectorType.get([vector.type.shape[0] * bits // 32], named_type("i32"))
    return emit("llvm.bitcast", [vector], packed)


def _shape(shape: Sequence[int]) -> Any:
    return ir.Attribute.parse("#nvvm.shape<m = {}, n = {}, k = {}>".format(*shape))


def nvvm_mma_sync(shape: Sequence[int], inputs: tuple[str, str], a: Any, b: Any, d: Any) -> Any:
    """On the vectors that `nvgpu.mma.sync` takes, for sums of 32 bits. `inputs` are PTX's types."""
    sums, is_integer = elements(d), isinstance(d.type.element_type, ir.IntegerType)
    kinds = [each.type for each in sums]
    result = nvvm.mma_sync(
        *(struct_type(kinds), _shape(shape), nvvm.MMALayout.row, nvvm.MMALayout.col),
        *(elements(words(from_elements(elements(operand)))) for operand in (a, b)),
        sums,
        int_overflow_behavior=nvvm.MMAIntOverflow.wrapped if is_integer else None,
        multiplicand_a_ptx_type=nvvm.MMATypes[inputs[0]],
        multiplicand_b_ptx_type=nvvm.MMATypes[inputs[1]],
    )
    return from_elements(unpack_struct(result, kinds), d.type.shape)


class ScaleOperand(NamedTuple):
    """A register of block scales, and where in it and in a quad the instruction finds its own."""

    register: Any
    byte_id: int
    thread_id: int


def inline_mma_sync(
    shape: Sequence[int],
    qualifiers: Sequence[str],
    a: Any,
    b: Any,
    d: Any,
    scales: Sequence[ScaleOperand],
) -> Any:
    """The same as inline PTX, for floats that fit in a byte: `nvvm.mma.sync` has none."""
    sums, *inputs = (elements(words(from_elements(elements(each)))) for each in (d, a, b))
    groups, numbers = [sums, *inputs, sums], (f"${number}" for number in itertools.count())
    places = ["{" + ", ".join(next(numbers) for _ in group) + "}" for group in groups]
    places += [f"{next(numbers)}, {{{each.byte_id}, {each.thread_id}}}" for each in scales]
    opcode = ".".join(["mma.sync.aligned.m{}n{}k{}.row.col".format(*shape), *qualifiers])
    operands = [*itertools.chain(*groups[1:]), *(each.register for each in scales)]
    letters = ["f" if isinstance(each.type, ir.F32Type) else "r" for each in (*sums, *operands)]
    constraints = ",".join([f"={letter}" for letter in letters[: len(sums)]] + letters[len(sums) :])
    text = f"{opcode} {', '.join(places)};"
    results = assembly(text, constraints, operands, [each.type for each in sums])
    flat = ir.VectorType.get([math.prod(d.type.shape)], d.type.element_type)
    total = from_elements(results)
    total = total if total.type == flat else emit("llvm.bitcast", [total], flat)
    return from_elements(elements(total), d.type.shape)


class Wgmma(NamedTuple):
    """An instruction's qualifiers, in the words of `nvvm.wgmma.mma_async`'s attributes."""

    shape: tuple[int, ...]
    type_d: str
    type_a: str
    type_b: str
    a_is_k_major: bool
    b_is_k_major: bool

    def as_inline_ptx(self, d: Any, sources: Sequence[tuple[Any, Any]], scale_d: bool) -> Any:
        """Adds A·B to `d` for each pair. Without `scale_d`, the first one overwrites it."""
        a_in_registers = isinstance(sources[0][0].type, ir.VectorType)
        # After scale-d come the scales of float inputs, then the transposes of 16-bit tiles.
        tail = "" if self.type_d == "s32" else ", 1, 1"
        if self.type_a in ("f16", "bf16"):
            tail += "" if a_in_registers else f", {not self.a_is_k_major:d}"
            tail += f", {not self.b_is_k_major:d}"
        opcode = "wgmma.mma_async.sync.aligned.m{}n{}k{}".format(*self.shape)
        opcode += f".{self.type_d}.{self.type_a}.{self.type_b}"
        lines = [
            f"{opcode} $0, ${2 * step + 2}, ${2 * step + 3}, {step > 0 or scale_d:d}{tail};"
            for step in range(len(sources))
        ]
        constraints = "=f,0" if self.type_d == "f32" else "=r,0"
        constraints += (",r,l" if a_in_registers else ",l,l") * len(sources)
        operands = [d, *(source for pair in sources for source in pair)]
        return assembly("\n\t".join(lines), constraints, operands, [d.type])[0]

    def as_nvvm(self, d: Any, sources: Sequence[tuple[Any, Any]], scale_d: bool) -> Any:
        """The same as `nvvm` ops, which take neither A in registers nor a sum of packed f16."""
        struct = cast(d, struct_type([d.type.element_type] * d.type.shape[0]))
        for step, (a, b) in enumerate(sources):
            struct = nvvm.wgmma_mma_async(
                *(struct.type, struct, a, b, _shape(self.shape)),
                type_a=nvvm.WGMMATypes[self.type_a],
                type_b=nvvm.WGMMATypes[self.type_b],
                type_d=nvvm.WGMMATypes[self.type_d],
                scale_d=nvvm.WGMMAScaleOut.one if step or scale_d else nvvm.WGMMAScaleOut.zero,
                scale_a=nvvm.WGMMAScaleIn.one,
                scale_b=nvvm.WGMMAScaleIn.one,
                layout_a=nvvm.MMALayout.row if self.a_is_k_major else nvvm.MMALayout.col,
                layout_b=nvvm.MMALayout.col if self.b_is_k_major else nvvm.MMALayout.row,
            )
        return cast(struct, d.type)
