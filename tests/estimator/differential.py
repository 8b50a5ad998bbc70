"""Holds the tracer, which reads SASS, to the simulator, which runs the PTX that it came from."""

import contextlib
import dataclasses
import math
from unittest import mock

import ml_dtypes
import numpy as np

from nvdsl import EstimateError, config
from nvdsl.estimator.gpus import GPUS
from nvdsl.estimator.model import Estimator
from nvdsl.estimator.sass.cubins import kernel_of
from nvdsl.estimator.sass.effects import is_atomic
from nvdsl.estimator.sass.operands import signed
from nvdsl.estimator.sass.slicing import Slice
from nvdsl.estimator.trace import accesses, loops
from nvdsl.estimator.trace.inputs import Inputs
from nvdsl.estimator.trace.memories import Tickets
from nvdsl.estimator.trace.paths import Paths
from nvdsl.estimator.trace.tracer import Tracer
from nvdsl.runtime import devices
from nvdsl.sim.isa import tma
from nvdsl.sim.isa.bulk import MbarrierCopies
from nvdsl.sim.memory.state_spaces import Memory
from nvdsl.tuning.watching import simulated_launches


def stores_values(step):
    return step.instruction.opcode in ("STG", "ST") and step.effect


class WithStoredValues(Slice):
    def _operands(self, task):
        data = task.step.effect.data if stores_values(task.step) else ()
        return super()._operands(task) | {name for each in data for name in each.registers}


class Footprint:
    """What a launch did. Each access is a block, an address and a size."""

    def __init__(self):
        self.accesses = {"reads": [], "writes": []}
        #: The corners of TMA boxes and the receivers of multicasts, with the block of each.
        self.copies = set()
        #: By thread and address, the last bytes stored.
        self.values = {}

    def add(self, verb, blocks, addresses, nbytes):
        if len(blocks):
            self.accesses[verb].append(np.broadcast_arrays(blocks, addresses, nbytes))

    def ranges(self, verb, by_block):
        """The bytes, as sorted ranges that do not touch."""
        if not self.accesses[verb]:
            return []
        blocks, starts, sizes = np.concatenate(self.accesses[verb], axis=1)
        starts = starts + (blocks << 48) * by_block
        order = np.argsort(starts)
        starts, ends = starts[order], np.maximum.accumulate((starts + sizes)[order])
        gaps = starts[1:] > ends[:-1]
        return list(
            zip(starts[np.r_[True, gaps]].tolist(), ends[np.r_[gaps, True]].tolist(), strict=True)
        )


class Traced(Footprint):
    """A `Recorder`."""

    is_recording = True

    def __init__(self, inputs):
        super().__init__()
        self.progress = np.zeros(len(inputs.numbers))
        self.guesses, self.unknown_stores = {}, 0

    def observe(self, g, step):
        effect, lanes = step.effect, g.spread(g.active)
        blocks = g.spread(g.blocks.reshape(-1, 1, 1))
        if effect.kind == "global" and (found := accesses.global_lanes(g, effect)):
            address, lanes = map(g.spread, found)
            lanes &= (g.inputs.is_in("param", address) | g.inputs.is_in("module", address)) ^ True
            verb = "writes" if effect.writes else "reads"
            zeros = address[lanes] % effect.nbytes
            self.add(verb, blocks[lanes], address[lanes] - zeros, effect.nbytes - zeros)
            if stores_values(step):
                self._store(g, effect, address, lanes)
        elif effect.kind == "tma" and (box := accesses.box_of(g, effect)):
            read = {name: g.spread(each.read(g))[lanes] for name, each in effect.operands.items()}
            corners = [signed(each) for name, each in read.items() if name.startswith("corner")]
            if corners:
                self.copies.update(
                    zip(*(x.tolist() for x in (blocks[lanes], *corners)), strict=True)
                )
            elif "address" in read:
                verb = "writes" if effect.writes else "reads"
                self.add(verb, blocks[lanes], read["address"], g.spread(box.nbytes)[lanes])
            for block, mask in zip(blocks[lanes].tolist(), read.get("receivers", ()), strict=False):
                self.copies.add((block, "to", int(mask)))
        elif effect.kind in ("global", "tma"):
            self.guesses["an address is unknown", step.instruction.place] = None

    def _store(self, g, effect, address, lanes):
        for at, source in enumerate(effect.data):
            hidden = g.spread(g.hidden(source.registers))[lanes]
            values = np.where(
                hidden,
                -1,
                g.spread(source.read(g))[lanes] % 256**effect.nbytes
                if effect.nbytes < 4
                else g.spread(source.read(g))[lanes],
            )
            places = zip((address[lanes] + 4 * at).tolist(), values.tolist(), strict=True)
            self.values.update((x, (value, min(effect.nbytes, 4))) for x, value in places)

    def leave(self, g, block):
        return None

    def mark(self):
        return None


def inputs_of(launch, started=None):
    """With `started`, only so many clusters start, and may take over the rest."""
    kernel = kernel_of(launch.image, launch.name, GPUS[config.sim_gpu()].target)
    blocks = started * math.prod(launch.shape.cluster) if started else math.prod(launch.shape.grid)
    return kernel.program, Inputs(kernel, launch, np.arange(blocks), started)


def without_skipping():
    return mock.patch.object(loops, "_WORTH_SKIPPING", math.inf)


def traced(launch, started=None):
    program, inputs = inputs_of(launch, started)
    found = Traced(inputs)
    with without_skipping():
        Tracer(
            WithStoredValues(program, lambda step: True), inputs, found, Tickets(), found.guesses
        ).run()
    return found


def paths_of(launch):
    """Each warp's basic blocks, with what each of its accesses costs."""
    program, inputs = inputs_of(launch)
    paths = Paths(inputs, np.zeros(len(inputs.numbers), bool))
    Tracer(Slice(program, lambda step: True), inputs, paths, Tickets(), {}).run()
    visits = list(paths.visits)
    return [[visits[at] for at in path] for path in paths.paths]


@dataclasses.dataclass
class Comparison:
    kernel: str
    opcodes: set
    draws_tickets: bool
    traced: Traced | None = None
    refusal: EstimateError | None = None
    simulated: Footprint = dataclasses.field(default_factory=Footprint)

    @property
    def guesses(self):
        return [self.refusal.cause] if self.refusal else [guess for guess, _ in self.traced.guesses]

    def check(self, has_dead_loads=False, has_masked_stores=False):
        """Gives the number of stored words whose values the tracer knew."""
        if self.guesses:
            return 0
        for verb in ("reads", "writes"):
            ours, theirs = (
                x.ranges(verb, not self.draws_tickets) for x in (self.traced, self.simulated)
            )
            if verb == "reads" and has_dead_loads:
                # ptxas leaves out the loads whose values a thread does not use.
                theirs = [(a, b) for a, b in ours if any(c <= a and b <= d for c, d in theirs)]
            if verb == "writes" and has_masked_stores:
                assert all(any(a <= c and d <= b for a, b in ours) for c, d in theirs)
                return 0
            assert ours == theirs, f"{self.kernel} {verb} {_difference(ours, theirs)}"
        ours, theirs = self.traced.copies, self.simulated.copies
        if self.draws_tickets:
            ours, theirs = ({each[1:] for each in x} for x in (ours, theirs))
        assert ours == theirs, f"{self.kernel} copies {_difference(ours, theirs)}"
        known = {x: stored for x, stored in self.traced.values.items() if stored[0] >= 0}
        wrong = []
        for address, (value, nbytes) in () if self.draws_tickets else known.items():
            data = bytes(self.simulated.values[address + at] for at in range(nbytes))
            if not self._agrees(value.to_bytes(nbytes, "little"), data, address):
                wrong.append((hex(address), hex(value), data[::-1].hex()))
        assert not wrong, f"{self.kernel}: {len(wrong)} of {len(known)} words differ: {wrong[:4]}"
        return len(known)

    def _agrees(self, ours, theirs, address):
        """Floats may differ a little: MUFU is approximate, and ptxas fuses and reorders."""
        if ours == theirs:
            return True
        if address % 8 == 0 and self.opcodes & {"DFMA", "DMUL", "DADD"}:
            return True
        kinds = {np.float32: 1e-4, np.float16: 2e-3, ml_dtypes.bfloat16: 2e-2}
        for dtype, tolerance in kinds.items() if self.opcodes & _FLOATS else ():
            if len(ours) % np.dtype(dtype).itemsize == 0:
                a, b = (np.frombuffer(x, dtype).astype(float) for x in (ours, theirs))
                is_integer = len(ours) == 4 and not any(x[3] for x in (ours, theirs))
                if not is_integer and np.allclose(a, b, tolerance, 1e-5, equal_nan=True):
                    return True
        return False


_FLOATS = {
    "MUFU",
    "FFMA",
    "FADD",
    "FMUL",
    "HFMA2",
    "HADD2",
    "HMUL2",
    "F2F",
    "F2FP",
    "FMNMX",
    "DFMA",
}


def _difference(ours, theirs):
    extra, missing = (
        sorted(set(a) - set(b), key=str)[:3] for a, b in ((ours, theirs), (theirs, ours))
    )
    return f"only in the trace: {extra}; only on the simulator: {missing}"


@contextlib.contextmanager
def _recording(comparisons):
    """Notes what the simulator does, except in its trial of a checked build."""
    resolve, store, check, plan = Memory.resolve, Memory.store, tma._check, MbarrierCopies.__init__

    def blocks_of(batch, ids):
        return batch.first_block + batch.block_of[ids]

    def resolving(memory, space, addresses, nbytes, ids, verb, used=0):
        parts = resolve(memory, space, addresses, nbytes, ids, verb, used)
        if memory.launch.profile and "tensor" not in memory.batch.site.opcode.split("."):
            for part in (each for each in parts if each.space == "global"):
                blocks = blocks_of(memory.batch, ids[part.which])
                starts = part.offsets.astype(np.int64) + part.segment.origin
                kind = "reads" if verb == "reads" else "writes"
                comparisons[-1].simulated.add(kind, blocks, starts, nbytes)
        return parts

    def storing(memory, space, addresses, values, ids, *rest, **named):
        if memory.launch.profile and space in ("global", "generic"):
            starts, data, _ = np.broadcast_arrays(addresses, values, ids)
            each_byte = (starts[:, None].astype(np.int64) + np.arange(data.itemsize)).ravel()
            comparisons[-1].simulated.values.update(
                zip(each_byte.tolist(), data.tobytes(), strict=True)
            )
        return store(memory, space, addresses, values, ids, *rest, **named)

    def checking(batch, box, request, to, ids):
        if batch.launch.profile:
            rows = np.column_stack([blocks_of(batch, ids), request.coordinates]).tolist()
            comparisons[-1].simulated.copies.update(map(tuple, rows))
        check(batch, box, request, to, ids)

    def planning(copies, g, barriers, masks, *rest):
        if g.batch.launch.profile and masks is not None and g.batch.site.opcode.startswith("cp."):
            pairs = zip(blocks_of(g.batch, g.ids).tolist(), g.spread(masks).tolist(), strict=True)
            comparisons[-1].simulated.copies.update((block, "to", mask) for block, mask in pairs)
        plan(copies, g, barriers, masks, *rest)

    with (
        mock.patch.multiple(Memory, resolve=resolving, store=storing),
        mock.patch.object(tma, "_check", checking),
        mock.patch.object(MbarrierCopies, "__init__", planning),
        devices.simulator().profile(),
    ):
        yield


def compare(function, whole=True):
    """Runs `function`, and gives a `Comparison` for each launch.

    If `whole`, each launch must also get an estimate, and the same paths with loops skipped as
    without. The estimate's replay holds the mbarriers' counts to the copies: a wrong one hangs it.
    """
    comparisons = []

    def watch(launch):
        program, gpu = inputs_of(launch)[0], GPUS[config.sim_gpu()]
        steps, steals = program.steps, program.steals_work
        draws = steals or any(is_atomic(x.instruction) and x.meaning.results for x in steps)
        if steals:
            # Room for one cluster, which must then take over the others.
            gpu = dataclasses.replace(gpu, gpcs=(math.prod(launch.shape.cluster),))
        comparisons.append(
            each := Comparison(launch.name, {x.instruction.opcode for x in steps}, draws)
        )
        try:
            each.traced = traced(launch, 1 if steals else None)
        except EstimateError as error:
            each.refusal = error
            return
        if whole:
            with without_skipping():
                plain = paths_of(launch)
            assert paths_of(launch) == plain, f"skipping changes the paths of {launch.name}"
            assert Estimator(gpu).launch(launch).cycles > 0

    with simulated_launches(watch), _recording(comparisons):
        function()
        devices.simulator().synchronize()
    assert comparisons
    return comparisons


def agree(function):
    """The tracer must follow each launch to the same result as the simulator, with no guess."""
    for each in compare(function):
        assert not each.guesses
        each.check()
