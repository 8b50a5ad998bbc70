"""MLIR's op builders, bound to the current trace's insertion point and Python line."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.trace import current


class _Dialect:
    """A dialect's op builders and, as they are, its enumerations, which the builders accept."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        builder = getattr(self._module, name)
        if isinstance(builder, enum.EnumType):
            return builder

        def build(*operands: Any, **attributes: Any) -> Any:
            trace = current()
            trace.count()
            position = trace.scope.insertion_point
            return builder(*operands, **attributes, loc=trace.location(), ip=position)

        setattr(self, name, build)
        return build


arith = _Dialect(bindings.arith)
gpu = _Dialect(bindings.gpu)
llvm = _Dialect(bindings.llvm)
memref = _Dialect(bindings.memref)
nvgpu = _Dialect(bindings.nvgpu)
nvvm = _Dialect(bindings.nvvm)
vector = _Dialect(bindings.vector)


def create(
    name: str,
    operands: Sequence[Any],
    results: Sequence[Any] = (),
    regions: int = 0,
    **attributes: Any,
) -> Any:
    """Builds an operation by name, for those that come from tables."""
    trace = current()
    trace.count()
    return ir.Operation.create(
        name,
        list(results),
        list(operands),
        attributes,
        regions=regions,
        loc=trace.location(),
        ip=trace.scope.insertion_point,
    )


def emit(name: str, operands: Sequence[Any], result: Any, **attributes: Any) -> Any:
    """Builds an operation of one result, and returns that."""
    return create(name, operands, [result], **attributes).results[0]


def named_type(spelling: str) -> Any:
    return ir.Type.parse(spelling)


def enum_attribute(kind: str, member: enum.Enum) -> Any:
    """For `create`, or for a type. `kind` is the attribute's name in MLIR's ODS."""
    return ir.AttrBuilder.get(kind)(member, None)


def linkage(member: enum.Enum) -> Any:
    """The bindings have `llvm.Linkage`, and no builder for its attribute."""
    return ir.Attribute.parse(f"#llvm.linkage<{member}>")


def integer_attribute(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def pointer_type(space: int = 0) -> Any:
    return named_type(f"!llvm.ptr<{space}>")


def struct_type(members: Sequence[Any]) -> Any:
    return bindings.llvm.StructType.get_literal(list(members))


def poison(mlir_type: Any) -> Any:
    """A value that no path which runs will use."""
    return emit("ub.poison", [], mlir_type)


def pack_struct(members: Sequence[Any]) -> Any:
    packed = emit("llvm.mlir.poison", [], mlir_type := struct_type([m.type for m in members]))
    for position, member in enumerate(members):
        at = ir.DenseI64ArrayAttr.get([position])
        packed = emit("llvm.insertvalue", [packed, member], mlir_type, position=at)
    return packed


def unpack_struct(packed: Any, members: Sequence[Any]) -> list[Any]:
    return [
        emit("llvm.extractvalue", [packed], member, position=ir.DenseI64ArrayAttr.get([position]))
        for position, member in enumerate(members)
    ]


def assembly(
    text: str,
    constraints: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    *,
    pure: bool = False,
) -> list[Any]:
    """Inline PTX. Unless it is pure, no memory access and no other such PTX moves across it."""
    if not pure:
        constraints = ",".join(filter(None, [constraints, "~{memory}"]))
    packed = [struct_type(results)] if len(results) > 1 else results
    operation = create(
        "llvm.inline_asm",
        operands,
        packed,
        asm_string=ir.StringAttr.get(text),
        constraints=ir.StringAttr.get(constraints),
        **({} if pure else {"has_side_effects": ir.UnitAttr.get()}),
    )
    if len(results) > 1:
        return unpack_struct(operation.results[0], results)
    return list(operation.results)


def intrinsic(name: str, operands: Sequence[Any], result: Any = None) -> Any:
    return llvm.call_intrinsic(result, name, operands, [], [])


@contextlib.contextmanager
def only_if(condition: Any) -> Iterator[None]:
    """An `scf.if` on an MLIR i1, for library code that changes no variable inside."""
    trace = current()
    scope = trace.enter(create("scf.if", [condition], regions=2).regions[0].blocks.append())
    yield
    create("scf.yield", [])
    trace.leave(scope)


def either(
    condition: Any, if_true: Callable[[], list[Any]], if_false: Callable[[], list[Any]], kinds: Any
) -> list[Any]:
    """An `scf.if` for library code, whose arms return MLIR values of the types `kinds`."""
    trace, branch = current(), create("scf.if", [condition], kinds, regions=2)
    for region, arm in zip(branch.regions, (if_true, if_false), strict=True):
        scope = trace.enter(region.blocks.append())
        create("scf.yield", arm())
        trace.leave(scope)
    return list(branch.results)


def repeat(start: Sequence[Any], body: Callable[..., tuple[Any, list[Any]]]) -> list[Any]:
    """An `scf.while` for library code. `body` returns whether to go on, and the next values."""
    trace, kinds = current(), [value.type for value in start]
    loop = create("scf.while", start, kinds, regions=2)
    forwards, back = (region.blocks.append(*kinds) for region in loop.regions)
    scope = trace.enter(forwards)
    again, following = body(*forwards.arguments)
    create("scf.condition", [again, *following])
    trace.leave(scope)
    scope = trace.enter(back)
    create("scf.yield", list(back.arguments))
    trace.leave(scope)
    return list(loop.results)
