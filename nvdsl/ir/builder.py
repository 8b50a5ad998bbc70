"""The one way to build IR, for traces and for passes.

In a trace, ops go to its insertion point and carry the user's line. A pass says where with `at`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.trace import current

_in_pass = ContextVar("nvdsl_in_pass", default=False)
#: The constraint in `assembly` for an integer register of so many bits.
REGISTER_LETTERS = {16: "h", 32: "r", 64: "l"}


@contextlib.contextmanager
def at(insertion_point: Any, location: Any = None) -> Iterator[None]:
    """Builds into existing IR, even if a trace is under way."""
    token = _in_pass.set(True)
    try:
        with insertion_point, location or ir.Location.current:
            yield
    finally:
        _in_pass.reset(token)


def before(op: Any) -> contextlib.AbstractContextManager[None]:
    return at(ir.InsertionPoint(op), op.location)


def _place_next_op() -> tuple[Any, Any]:
    """Its location and insertion point. None leaves each to MLIR's own `with` stack."""
    if _in_pass.get():
        return None, None
    trace = current()
    trace.count()
    return trace.location(), trace.scope.insertion_point


@contextlib.contextmanager
def inside(block: Any) -> Iterator[None]:
    """Builds the block of a region."""
    if _in_pass.get():
        with ir.InsertionPoint(block):
            yield
    else:
        scope = current().enter(block)
        yield
        current().leave(scope)


class _Dialect:
    """A dialect's op builders and, as they are, its enumerations, which the builders accept."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        builder = getattr(self._module, name)
        if isinstance(builder, enum.EnumMeta):
            return builder

        def build(*operands: Any, **attributes: Any) -> Any:
            location, position = _place_next_op()
            return builder(*operands, **attributes, loc=location, ip=position)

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
    location, position = _place_next_op()
    return ir.Operation.create(
        name,
        list(results),
        list(operands),
        attributes,
        regions=regions,
        loc=location,
        ip=position,
    )


def emit(name: str, operands: Sequence[Any], result: Any, **attributes: Any) -> Any:
    """Builds an operation of one result, and returns that."""
    return create(name, operands, [result], **attributes).results[0]


def segments(*sizes: int) -> dict[str, Any]:
    """For `create`: how many operands each of an op's groups has."""
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(sizes)}


def named_type(spelling: str) -> Any:
    return ir.Type.parse(spelling)


def enum_attribute(kind: str, member: enum.Enum) -> Any:
    """For `create`, or for a type. `kind` is the attribute's name in MLIR's ODS."""
    return _enum_attribute(kind, member, ir.Context.current)


# The bindings parse text to make one, and every float operation has one.
@functools.lru_cache(maxsize=16)
def _enum_attribute(kind: str, member: enum.Enum, context: Any) -> Any:
    return ir.AttrBuilder.get(kind)(member, context)


def linkage(member: enum.Enum) -> Any:
    """The bindings have `llvm.Linkage`, and no builder for its attribute."""
    return ir.Attribute.parse(f"#llvm.linkage<{member}>")


def unroll_annotation(count: int | None) -> Any:
    """For a loop's `loop_annotation`. None unrolls it fully, and 1 not at all."""
    setting = {None: "full = true", 1: "disable = true"}.get(count, f"count = {count} : i32")
    return ir.Attribute.parse(f"#llvm.loop_annotation<unroll = <{setting}>>")


def integer_attribute(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(bits), value)


def pointer_type(space: int = 0) -> Any:
    return named_type(f"!llvm.ptr<{space}>")


def struct_type(members: Sequence[Any]) -> Any:
    return bindings.llvm.StructType.get_literal(list(members))


def poison(mlir_type: Any) -> Any:
    """A value that no path which runs will use."""
    return emit("ub.poison", [], mlir_type)


def cast(value: Any, result: Any) -> Any:
    """Crosses between a type and what it is lowered to. The conversion to LLVM cancels the cast."""
    if value.type == result:
        return value
    return emit("builtin.unrealized_conversion_cast", [value], result)


def aggregate(mlir_type: Any, fields: Mapping[Any, Any]) -> Any:
    """An LLVM struct or array, from the value at each position, which is a tuple."""
    whole = emit("llvm.mlir.poison", [], mlir_type)
    for path, value in fields.items():
        position = ir.DenseI64ArrayAttr.get(path)
        whole = emit("llvm.insertvalue", [whole, value], mlir_type, position=position)
    return whole


def extract(whole: Any, result: Any, *path: int) -> Any:
    return emit("llvm.extractvalue", [whole], result, position=ir.DenseI64ArrayAttr.get(path))


def pack_struct(members: Sequence[Any]) -> Any:
    fields = {(position,): member for position, member in enumerate(members)}
    return aggregate(struct_type([member.type for member in members]), fields)


def unpack_struct(packed: Any, members: Sequence[Any]) -> list[Any]:
    return [extract(packed, member, position) for position, member in enumerate(members)]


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
    with inside(create("scf.if", [condition], regions=2).regions[0].blocks.append()):
        yield
        create("scf.yield", [])


def either(
    condition: Any, if_true: Callable[[], list[Any]], if_false: Callable[[], list[Any]], kinds: Any
) -> list[Any]:
    """An `scf.if` for library code, whose arms return MLIR values of the types `kinds`."""
    branch = create("scf.if", [condition], kinds, regions=2)
    for region, arm in zip(branch.regions, (if_true, if_false), strict=True):
        with inside(region.blocks.append()):
            create("scf.yield", arm())
    return list(branch.results)


@contextlib.contextmanager
def for_range(start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """An `scf.for` that carries nothing. Gives its induction variable."""
    body = create("scf.for", [start, stop, step], regions=1).regions[0].blocks.append(start.type)
    with inside(body):
        yield body.arguments[0]
        create("scf.yield", [])


def repeat(start: Sequence[Any], body: Callable[..., tuple[Any, list[Any]]]) -> list[Any]:
    """An `scf.while` for library code. `body` returns whether to go on, and the next values."""
    kinds = [value.type for value in start]
    loop = create("scf.while", start, kinds, regions=2)
    forwards, back = (region.blocks.append(*kinds) for region in loop.regions)
    with inside(forwards):
        again, following = body(*forwards.arguments)
        create("scf.condition", [again, *following])
    with inside(back):
        create("scf.yield", list(back.arguments))
    return list(loop.results)


def inlined(owner: Any, operands: Sequence[Any], kinds: Sequence[Any], terminator: str) -> Any:
    """An `scf.execute_region` with a copy of the region of `owner`, applied to `operands`."""
    holder, copy = create("scf.execute_region", [], kinds, regions=1), owner.clone().operation
    for block in list(copy.regions[0].blocks):
        block.append_to(holder.regions[0])
    copy.erase()
    entry = holder.regions[0].blocks[0]
    for operand in operands:
        entry.arguments[0].replace_all_uses_with(operand)
        entry.erase_argument(0)
    for block in holder.regions[0].blocks:
        if (end := block.operations[-1].operation).name == terminator:
            with before(end):
                create("scf.yield", [*end.operands])
            end.erase()
    return holder
