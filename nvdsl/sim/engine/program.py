"""Links a parsed module: gives variables their addresses and decodes each kernel's call graph."""

from __future__ import annotations

import dataclasses
from functools import cache, cached_property, partial

import numpy as np

from nvdsl.device import Image, SharedRegion
from nvdsl.errors import ArgumentError
from nvdsl.sim.checks.cas_loops import relax_initial_loads
from nvdsl.sim.checks.speculation import watch_speculative_loads
from nvdsl.sim.engine.decoder import Instruction, Unsupported, constant
from nvdsl.sim.engine.flow import Jump, Reader, Return, Routine, Step, build_blocks
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.hardware import (
    CONST_START,
    FUNCTIONS_START,
    MAX_STACK_BYTES,
    PARAM_START,
    RANK_SHIFT,
    SHARED_END,
    SHARED_START,
    WINDOWS,
    Gpu,
)
from nvdsl.sim.isa.stack import reserve_dynamic_stack
from nvdsl.sim.isa.tcgen05.loads_in_flight import watch_tensor_memory_loads
from nvdsl.sim.isa.wgmma_hazards import watch_wgmma_registers
from nvdsl.sim.memory.heap import Heap, Segment
from nvdsl.sim.memory.layout import Layout, layout_of, pack
from nvdsl.sim.ptx.parser import parse
from nvdsl.sim.ptx.scalars import B8, PRED, Array, round_up
from nvdsl.sim.ptx.sites import Site
from nvdsl.sim.ptx.syntax import Function, Number, Pointer, Register, Statement, Variable
from nvdsl.sim.targets import refusals, target_of

_MAX_CONST_BYTES = 64 << 10
_MAX_PARAM_BYTES = 32764
_GAP = 64
#: Zeros in the system's part of shared memory, where cooperative groups meet across warps.
SYSTEM_SCRATCH = Variable("reserved memory", "shared", B8, 768, 256, line=0)


class Program:
    """A loaded image. Its global variables keep their values from one launch to the next."""

    def __init__(self, image: Image, heap: Heap, gpu: Gpu) -> None:
        # A copy, since the simulator forgets a program when its image is gone.
        self.image = dataclasses.replace(image)
        self.heap, self.gpu = heap, gpu
        self.module = parse(image.ptx)
        self.target = target_of(self.module, gpu)
        self.module.scope.names.setdefault("%reserved_smem_offset_1", SYSTEM_SCRATCH)
        symbols = list(self.module.scope.names.values())
        self.functions = list(dict.fromkeys(each for each in symbols if isinstance(each, Function)))
        variables = [each for each in symbols if isinstance(each, Variable)]
        variables += [each for function in self.functions for each in function.variables]
        constants = [each for each in variables if each.space == "const"]
        self.check_size(constants, _MAX_CONST_BYTES, "constant memory")
        self.addresses = pack(constants, CONST_START, _GAP)
        self.const_layout = layout_of(self.addresses)
        self.constants = Segment(self.const_layout.end)
        for variable in constants:
            self.initialise(variable, self.constants.data[self.addresses[variable] :])
        self.kernels: dict[str, Kernel] = {}

    @cached_property
    def marked(self) -> Program:
        """What runs under NVDSL_SIM_TRAP."""
        if self.image.marked_ptx is None:
            return self
        return Program(
            dataclasses.replace(self.image, ptx=self.image.marked_ptx()), self.heap, self.gpu
        )

    @cached_property
    def stopping(self) -> Program:
        """What runs if a launch is to stop at its breakpoints."""
        assert self.image.debug is not None
        ptx = self.image.debug.ptx
        image = dataclasses.replace(self.image, ptx=ptx(False), marked_ptx=partial(ptx, True))
        return Program(image, self.heap, self.gpu)

    def check_size(self, variables: list[Variable], limit: int, what: str) -> None:
        total = 0
        for variable in variables:
            total = round_up(total, variable.align) + variable.nbytes
            if total > limit:
                cause = f"`{variable.name}` takes {what} to {total} bytes; the limit is {limit}"
                raise self.module.error(variable.line, cause)

    def kernel(self, name: str) -> Kernel:
        if name not in self.kernels:
            function = self.module.scope.names.get(name)
            if not isinstance(function, Function) or not function.is_kernel:
                names = ", ".join(each.name for each in self.functions if each.is_kernel)
                raise ArgumentError(
                    f"the PTX has no kernel named `{name}`", f"Its kernels are: {names or 'none'}."
                )
            self.kernels[name] = Kernel(self, function)
        return self.kernels[name]

    def address_of(self, symbol: Variable | Function) -> int:
        """A global variable is allocated when something first refers to it."""
        if isinstance(symbol, Function):
            return FUNCTIONS_START + 16 * self.functions.index(symbol)
        if symbol not in self.addresses:
            if symbol.extern:
                raise Unsupported(f"`{symbol.name}` is defined in another module")
            allocation = self.heap.allocate(symbol.nbytes, symbol.name, written=True)
            self.addresses[symbol] = allocation.start
            self.initialise(symbol, allocation.data)
        return self.addresses[symbol]

    def initialise(self, variable: Variable, data: Array) -> None:
        values = [
            constant(self.resolve(value, variable.line), variable.type)
            for value in variable.initial
        ]
        if values:
            initial = np.concatenate(values).view(np.uint8)
            data[: len(initial)] = initial

    def resolve(self, value: Number | Pointer, line: int) -> Number:
        if isinstance(value, Number):
            return value
        target = self.module.scope.find(value.name.text)
        space = target.space if isinstance(target, Variable) else "global"
        if not isinstance(target, Variable | Function) or space not in ("global", "const"):
            raise self.module.error(line, f"`{value.name.text}` has no fixed address")
        try:
            address = self.address_of(target) + value.name.offset
        except Unsupported as reason:
            raise self.module.error(line, str(reason)) from None
        address += WINDOWS.get(space, 0) if value.generic else 0
        mask = value.mask
        return Number((address & mask) // (mask & -mask) if mask else address)


class Kernel:
    """An entry point with everything that it can call."""

    def __init__(self, program: Program, function: Function) -> None:
        self.program = program
        self.image = program.image
        self.function = function
        self.name = function.name
        self.attributes = program.image.launch_attributes(self.name)
        self.regions: tuple[SharedRegion, ...] = tuple(
            program.image.shared_regions.get(self.name, ())
        )
        declared = [each for each in function.parameters if isinstance(each, Variable)]
        if len(declared) != len(function.parameters) or function.body is None:
            raise program.module.error(
                function.line, "a kernel needs a body, and no .reg parameter"
            )
        program.check_size(declared, _MAX_PARAM_BYTES, "the parameters")
        self.parameters = pack(declared, PARAM_START)
        self.param_layout = layout_of(self.parameters)
        #: The kinds of asynchronous work and synchronisation in the code; the rest cost nothing.
        self.features: set[str] = set()
        #: While decoding, whether NVDSL_SIM_TRAP tests arithmetic: see `isa/float_results.py`.
        self.traps_instructions = "// nvdsl.trap." not in self.image.ptx
        self.shared: dict[Variable, int] = {}
        self.routines: dict[Function, Routine] = {}
        self._undecoded: list[Routine] = []
        self.entry = self.routine(function)
        while self._undecoded:
            self._decode(self._undecoded.pop())
        self._place_shared_variables()
        if any(routine.polls() for routine in self.routines.values()):
            for block in (each for routine in self.routines.values() for each in routine.blocks):
                block.signals = any(step.site.signals for step in block.steps)

    def routine(self, function: Function) -> Routine:
        if function not in self.routines:
            reserve_dynamic_stack(function)
            formals = [] if function.is_kernel else [*function.parameters, *function.results]
            stack = [
                each
                for each in (*formals, *function.variables)
                if isinstance(each, Variable) and each.space in ("local", "param")
            ]
            self.program.check_size(stack, MAX_STACK_BYTES, "local memory")
            offsets = pack(stack, 0, gap=16)
            layout = layout_of(offsets)
            align = max([16, *(each.align for each in stack)])
            size = layout.end + 16 if stack else 0
            routine = Routine(
                function, function.scope.registers, offsets, layout.ranges, size, align
            )
            self.routines[function] = routine
            self._undecoded.append(routine)
        return self.routines[function]

    def space_of(self, variable: Variable) -> str:
        """The parameters of calls are kept in local memory."""
        on_stack = variable.space == "param" and variable not in self.parameters
        return "local" if on_stack else variable.space

    def window_of(self, variable: Variable) -> int:
        return WINDOWS.get(self.space_of(variable), 0)

    def address_of(self, symbol: Variable | Function, routine: Routine) -> Reader:
        if isinstance(symbol, Variable) and symbol in routine.offsets:
            offset = routine.offsets[symbol]
            return lambda g: np.array([g.frame.base + offset])
        if isinstance(symbol, Variable) and symbol.space == "shared":
            # Placed once all of the kernel's shared variables are known.
            self.shared[symbol] = 0
            placed = cache(lambda: np.array([self.shared[symbol]]))

            def in_own_block(g: Group) -> Array:
                memory = g.batch.memory
                if not memory.in_cluster:
                    return placed()
                return np.asarray(placed() | memory.ranks.take(g.ids) << RANK_SHIFT)

            return in_own_block
        parameter = self.parameters.get(symbol) if isinstance(symbol, Variable) else None
        address = np.array([parameter or self.program.address_of(symbol)])
        return lambda g: address

    def _place_shared_variables(self) -> None:
        """Packs them as ptxas does, then moves them whole kilobytes apart to expose overruns."""
        static = sorted(
            (each for each in self.shared if not each.extern and each is not SYSTEM_SCRATCH),
            key=lambda v: v.line,
        )
        dynamic = [each for each in self.shared if each.extern]
        self.program.check_size(static, SHARED_END - SHARED_START, "shared memory")
        packed = pack(static, SHARED_START)
        end = max(layout_of(packed).end, SHARED_START)
        self.static_shared_bytes = end - SHARED_START
        # Dynamic memory may take all that a block can have, which leaves about 27 KiB spare.
        spare = (27 << 10) if dynamic else SHARED_END - end
        shift = 0
        for variable, address in packed.items():
            self.shared[variable] = address + shift
            gap = min(round_up(variable.nbytes, 1024), max(spare // len(static) & -1024, 1024))
            shift += gap if shift + gap <= spare else 0
        self.zeroed = slice(0)
        if SYSTEM_SCRATCH in self.shared:
            # A whole kilobyte is added, so what follows keeps its alignment.
            self.shared[SYSTEM_SCRATCH] = start = round_up(end + shift, SYSTEM_SCRATCH.align)
            self.zeroed = slice(start - SHARED_START, start - SHARED_START + SYSTEM_SCRATCH.nbytes)
            static.append(SYSTEM_SCRATCH)
            shift += 1024
        self.dynamic_start = round_up(end + shift, max([16, *(each.align for each in dynamic)]))
        self.dynamic_name = dynamic[0].label if dynamic else "dynamic shared memory"
        self.static_ranges = [(each.label, self.shared[each], each.nbytes) for each in static]
        self.shared.update(dict.fromkeys(dynamic, self.dynamic_start))

    def shared_layout(self, dynamic_bytes: int) -> Layout:
        """Dynamic memory is its named regions, if it has any, and whatever lies past them."""
        start, ranges, used = self.dynamic_start, list(self.static_ranges), 0
        if any(each.extern for each in self.shared):
            for name, offset, nbytes in self.regions:
                ranges.append((name, start + offset, max(min(nbytes, dynamic_bytes - offset), 0)))
                used = max(used, offset + nbytes)
            if dynamic_bytes > used or not used:
                ranges.append((self.dynamic_name, start + used, dynamic_bytes - used))
        return Layout(ranges)

    def _decode(self, routine: Routine) -> None:
        function = routine.function
        for error in refusals(self.program.module, function, self.program.target):
            raise error
        last = Statement(("ret",), (), None, function.scope, function.line, None)
        decoded = [
            self._decode_one(routine, each)
            for each in (*function.prologue, *(function.body or ()), last)
        ]
        watch_wgmma_registers(decoded)
        watch_tensor_memory_loads(decoded)
        watch_speculative_loads(decoded)
        relax_initial_loads(decoded)
        added = len(function.prologue)
        pieces = [_guarded_steps(each, index) for index, each in enumerate(decoded, -added)]
        starts = np.cumsum([0, *map(len, pieces)]).tolist()
        for start, steps in zip(starts, pieces, strict=False):
            for index, step in enumerate(steps, start):
                if isinstance(step.action, Jump):
                    targets = step.action.targets
                    targets[:] = [
                        index + 1 if each < 0 else starts[added + each] for each in targets
                    ]
                elif isinstance(step.action, Return):
                    for result in function.results:
                        step.uses |= 1 << result.index if isinstance(result, Register) else 0
        routine.blocks = build_blocks([step for steps in pieces for step in steps])

    def _decode_one(self, routine: Routine, statement: Statement) -> Instruction:
        decoded = Instruction(self, routine, Site(self.program.module, statement))
        try:
            decoded.decode()
        except Unsupported as reason:
            cause = f"the simulator cannot run `{decoded.site.opcode}`: {reason}"

            def refuse(g: Group) -> None:
                remedy = "Run this kernel on a GPU, with NVDSL_DEVICE=cuda."
                raise g.batch.error("unsupported", cause, remedy, g.ids[0])

            decoded.actions, decoded.is_pure, decoded.rule = [refuse], False, None
        return decoded


def _guarded_steps(decoded: Instruction, index: int) -> list[Step]:
    """Jump targets are still statements' indices here, and -1 is the next step."""
    name = decoded.site.statement.guard
    guard = decoded.read(name, PRED) if name else None
    steps = decoded.steps()
    if guard is None or name is None:
        return steps
    first, register = steps[0].action, decoded.register_index(name)
    if len(steps) == 1 and callable(first):
        steps[0].guard, steps[0].guard_register = guard, register
    elif len(steps) == 1 and isinstance(first, Jump) and first.choose is None:
        steps[0].action = Jump([-1, *first.targets], guard)
    else:
        skip = Jump([index + 1, -1], guard)
        steps.insert(
            0, Step(decoded.site, skip, 0 if register is None else 1 << register, counted=False)
        )
    return steps
