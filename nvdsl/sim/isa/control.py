"""Branches, calls, and the instructions that end or pace a thread."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.flow import Call, Jump, Return, Routine
from nvdsl.sim.engine.lanes import LOCAL_START, Group
from nvdsl.sim.isa.library import LIBRARY
from nvdsl.sim.ptx.scalars import B64, SCALARS, U32, Array, split
from nvdsl.sim.ptx.syntax import Function, Name, Operand, Register, Variable, Vector


@instruction("bra")
def _branch(ins: Instruction) -> None:
    ins.ignore("uni")
    ins.expect(1)
    ins.do(Jump([ins.label(0).position]))


@instruction("brx.idx")
def _indexed_branch(ins: Instruction) -> None:
    ins.ignore("uni")
    ins.expect(2)
    read = ins.read(0, U32)
    targets = [ins.label(Name(name)).position for name in ins.label(1).targets]

    def choose(g: Group) -> Array:
        if (stray := read(g) >= len(targets)).any():
            cause = f"the branch index is past its {len(targets)} targets"
            raise g.batch.error("illegal", cause, "Check the index.", g.ids[stray.argmax()])
        return read(g)

    ins.do(Jump(targets, choose))


@instruction("ret", "exit")
def _leave(ins: Instruction) -> None:
    ins.ignore("uni")
    ins.expect(0)
    ins.do(Return(exits=ins.opcode == "exit"))


@instruction("trap", "brkpt")
def _trap(ins: Instruction) -> None:
    def run(g: Group) -> None:
        cause = f"the kernel stopped itself with `{ins.opcode}`"
        raise g.batch.error("illegal", cause, "See the condition that leads here.", g.ids[0])

    ins.do(run)


@instruction("griddepcontrol")
def _grid_dependency(ins: Instruction) -> None:
    """A stream's kernels run one after another here. Only the race checker lets them overlap."""
    waits = ins.choice("wait", "launch_dependents") == "wait"

    def run(g: Group) -> None:
        if not ((task := g.batch.launch.task) and task.overlaps_from):
            return
        if waits:
            task.has_waited = True
            g.batch.clocks.wait_for_prerequisites(g.ids)
        elif g.batch.clocks.may_overlap_prerequisites(g.ids).any():
            task.launches_dependents_early = True

    ins.do(run)


@instruction("nanosleep", "pmevent")
def _no_effect(ins: Instruction) -> None:
    """There is no time to pass."""
    ins.ignore("u32", "mask")
    ins.do(lambda g: None)


def _stack_bytes(g: Group, variable: Variable) -> tuple[Array, slice]:
    start = g.frame.base - LOCAL_START + g.frame.routine.offsets[variable]
    return g.ids, slice(start, start + variable.nbytes)


def _get(g: Group, holder: Variable | Register) -> Array:
    """An argument or a result, as a row of bytes for each lane."""
    if isinstance(holder, Register):
        return split(g.spread(g[holder.index]), np.uint8)
    return g.batch.memory.stacks[_stack_bytes(g, holder)]


def _put(g: Group, holder: Variable | Register, data: Array) -> None:
    size = holder.type.nbytes if isinstance(holder, Register) else holder.nbytes
    fitted = np.zeros((g.size, size), np.uint8)
    fitted[:, : data.shape[1]] = data[:, :size]
    if isinstance(holder, Register):
        g[holder.index] = fitted.view(holder.type.storage)[:, 0]
    else:
        g.batch.memory.stacks[_stack_bytes(g, holder)] = fitted


def _holder(ins: Instruction, operand: Operand) -> Variable | Register | None:
    symbol = ins.symbol(operand)
    if isinstance(symbol, Variable):
        return symbol if symbol in ins.routine.offsets else None
    return symbol if isinstance(symbol, Register) else None


def _argument(ins: Instruction, operand: Operand) -> Callable[[Group], Array]:
    if (holder := _holder(ins, operand)) is None:
        type_ = SCALARS[f"b{8 * (getattr(operand, 'float_bytes', 0) or 8)}"]
        read = ins.read(operand, type_)
        return lambda g: split(g.spread(read(g)), np.uint8)
    if isinstance(holder, Register):
        ins.read(operand, holder.type)
    return lambda g: _get(g, holder)


def _result(ins: Instruction, operand: Operand) -> Variable | Register:
    if (holder := _holder(ins, operand)) is None:
        raise ins.error("a call's result must go to a register or a .param variable")
    if isinstance(holder, Register):
        ins.write(operand, holder.type)
    return holder


@instruction("call")
def _call(ins: Instruction) -> None:
    ins.ignore("uni")
    first = ins.operand(0)
    results = [_result(ins, each) for each in first.items] if isinstance(first, Vector) else []
    target = ins.operand(int(isinstance(first, Vector)))
    lists = [each for each in ins.operands[1:] if isinstance(each, Vector)]
    arguments = [_argument(ins, each) for each in lists[0].items] if lists else []

    def fits(function: Function) -> bool:
        return (len(function.parameters), len(function.results)) == (len(arguments), len(results))

    function = ins.symbol(target)
    if isinstance(function, Function) and (function.is_kernel or not fits(function)):
        raise ins.error(f"this call does not match the declaration of `{function.name}`")
    if isinstance(function, Function) and function.body is None:
        builtin, arity = LIBRARY.get(function.name, (None, 0))
        if builtin is None or arity != len(arguments):
            raise Unsupported(f"`{function.name}` is defined in another module")

        def run(g: Group) -> None:
            values = [np.pad(get(g), ((0, 0), (0, 8)))[:, :8].copy() for get in arguments]
            returned = builtin(g, *(each.view(np.int64)[:, 0].tolist() for each in values))
            for holder in results:
                _put(g, holder, split(np.array(returned or [0] * g.size, np.int64), np.uint8))

        ins.do(run)
        return

    def pass_arguments(outer: Group, inner: Group) -> None:
        for get, formal in zip(arguments, inner.frame.routine.function.parameters, strict=True):
            _put(inner, formal, get(outer))

    def take_results(outer: Group, inner: Group) -> None:
        for holder, formal in zip(results, inner.frame.routine.function.results, strict=True):
            _put(outer, holder, _get(inner, formal))

    if isinstance(function, Function):
        only = ins.kernel.routine(function)
        ins.do(Call(lambda g: [(only, None)], pass_arguments, take_results))
    else:
        ins.do(Call(_indirect_callees(ins, target, fits), pass_arguments, take_results))


def _indirect_callees(
    ins: Instruction, target: Operand, fits: Callable[[Function], bool]
) -> Callable[[Group], list[tuple[Routine, Array | None]]]:
    program, read = ins.kernel.program, ins.read(target, B64)
    routines = {
        program.address_of(each): ins.kernel.routine(each)
        for each in program.functions
        if each.body is not None and not each.is_kernel and fits(each)
    }

    def callees(g: Group) -> list[tuple[Routine, Array | None]]:
        pointers = g.spread(read(g))
        if (stray := ~np.isin(pointers, list(routines))).any():
            cause = f"{pointers[stray.argmax()]:#x} is not the address of a function of this type"
            raise g.batch.error("illegal", cause, "Check the pointer.", g.ids[stray.argmax()])
        return [(routines[each], pointers == each) for each in np.unique(pointers).tolist()]

    return callees
