"""Loads, stores, and conversions between state spaces."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.ordering import GPU, SCOPES, WEAK, Access
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.hardware import OFFSET_MASK, RANK_SHIFT, WINDOW_BYTES, WINDOWS
from nvdsl.sim.ptx.scalars import B64, PRED, U32, UNITS, Array, Scalar, columns, join, split
from nvdsl.sim.ptx.syntax import Name, Number, Variable

_SPACES = {
    **{name: name for name in ("global", "shared", "shared::cluster", "local", "const", "param")},
    "shared::cta": "shared",
    "param::entry": "param",
    "param::func": "param",
}
_EVICTION = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L{level}::{priority}" for level in (1, 2) for priority in _EVICTION),
)
#: The widest access, in bytes, that memory takes at once.
_UNIT = 16


def state_space(ins: Instruction) -> str:
    return _SPACES.get(ins.option(*_SPACES), "generic")


def expect_with_policy(ins: Instruction, *counts: int) -> int:
    """The number of operands, less the cache policy that may end them."""
    policy = ins.flag("L2::cache_hint")
    ins.expect(*(count + policy for count in counts))
    return len(ins.operands) - policy


def semantics(ins: Instruction, default: str = "weak") -> Access:
    """A volatile access is a relaxed one (PTX manual, section 8.4.2)."""
    orders = "weak", "volatile", "relaxed", "acquire", "release", "acq_rel"
    order, scope = ins.option(*orders, default=default), ins.option(*SCOPES, default="gpu")
    ins.ignore("mmio")
    acquires, releases = order in ("acquire", "acq_rel"), order in ("release", "acq_rel")
    ins.kernel.features.update(
        [f"strong {scope}"] * (order != "weak"),
        [f"acquire {scope}", "acquiring access"] * acquires,
        [f"release {scope}"] * releases,
    )
    return Access(WEAK if order == "weak" else SCOPES[scope], acquires, releases)


def note_strong(ins: Instruction, access: Access, type_: Scalar) -> None:
    if access.strength:
        ins.site.words = max(type_.nbytes // 4, 1)
        ins.site.polls = _only_reads(ins)
        ins.site.signals = not ins.site.polls


def _only_reads(ins: Instruction) -> bool:
    """CUDA code loads a flag with `atomicAdd(flag, 0)` or `atomicCAS(flag, n, n)` too."""
    if ins.opcode != "atom":
        return ins.opcode == "ld"
    values, words = ins.operands[2:4], ins.site.statement.words
    if "cas" in words:
        return len(values) == 2 and values[0] == values[1]
    return Number(0) in values[:1] and "exch" not in words and "and" not in words


def note_poll(ins: Instruction) -> Callable[[Group], None]:
    """For a read that may be a loop's way of waiting for another thread."""

    def explain(g: Group) -> KernelError:
        cause = f"deadlock: `{ins.site.opcode}` spins on a value that no thread will change"
        remedy = "Check the thread that should set it."
        if g.batch.launch.grid_workspace:
            remedy += " At a grid barrier, every block must arrive, and equally often."
        return g.batch.error("deadlock", cause, remedy, g.ids[0], site=ins.site)

    def note(g: Group) -> None:
        g.polls(explain)
        g.batch.memory_polls += 1

    return note


def _vector_length(ins: Instruction) -> int:
    return int(ins.option("v2", "v4", "v8", default="v1")[1])


def _halves(g: Group, space: str, addresses: Array, verb: str) -> tuple[Array, Array]:
    """An access of 256 bits is made as two of 128. Gives their addresses and lanes."""
    addresses = g.spread(addresses)
    for part in g.batch.memory.check(space, addresses, 1, g.ids, verb, 2 * _UNIT):
        if part.space != "global":
            cause = f"`{g.batch.site.opcode}` {verb} {part.space} memory, 256 bits at once"
            remedy = "Only global memory has such accesses. Move 128 bits at a time."
            raise g.batch.error("illegal", cause, remedy, g.ids[part.which][0])
    return (addresses[:, None] + (0, _UNIT)).ravel(), g.ids.repeat(2)


@instruction("ld", "ldu")
def _load(ins: Instruction) -> None:
    space, access, count, type_ = state_space(ins), semantics(ins), _vector_length(ins), ins.type()
    access = access._replace(read_only=ins.flag("nc"))
    note_strong(ins, access, type_)
    ins.ignore(*CACHE_HINTS)
    expect_with_policy(ins, 2)
    address, nbytes, poll = ins.address(1, space), count * type_.nbytes, note_poll(ins)
    write = ins.write(0, type_) if count == 1 else ins.write_table(0, type_, count)

    targets, used = ins.registers(0), ins.site.statement.used_bytes & (1 << nbytes) - 1

    def run(g: Group) -> None:
        if access.strength:
            poll(g)
        values, marks = fetch(g)
        write(g, values if count == 1 else split(values, type_.storage).reshape(-1, count))
        if marks is not None:
            g.batch.undefined.write(g, targets, marks, signed=type_.kind == "signed")

    def fetch(g: Group) -> tuple[Array, Array | None]:
        if nbytes <= _UNIT:
            return g.batch.memory.fetch(space, address(g), nbytes, g.ids, access, used)
        addresses, ids = _halves(g, space, address(g), "reads")
        values, marks = g.batch.memory.fetch(space, addresses, _UNIT, ids, access)
        return values.reshape(-1, 2), marks if marks is None else marks.reshape(-1, nbytes)

    def relax() -> None:
        nonlocal access
        access = access._replace(strength=GPU)

    ins.relax = None if access.strength or access.read_only else relax
    ins.do(run)


@instruction("st")
def store(ins: Instruction) -> None:
    space, access, count, type_ = state_space(ins), semantics(ins), _vector_length(ins), ins.type()
    note_strong(ins, access, type_)
    ins.ignore(*CACHE_HINTS)
    expect_with_policy(ins, 2)
    address, items = ins.address(0, space), ins.items(1, count)
    # A 256-bit store skips the elements that are sinks.
    kept = [at for at, each in enumerate(items) if each != Name("_")]
    readers = [ins.read(items[at], type_) for at in kept]
    sources = [ins.registers(1)[at] for at in kept]
    ins.carry(1)

    def run(g: Group) -> None:
        values = readers[0](g) if count == 1 else join(columns([read(g) for read in readers]))
        marks = g.batch.undefined.read(g, sources, type_.nbytes)
        g.batch.memory.store(space, address(g), values, g.ids, access, marks)

    def run_wide(g: Group) -> None:
        addresses, ids = _halves(g, space, address(g), "writes")
        values, size = g.spread(columns([read(g) for read in readers])), _UNIT
        if len(kept) < count:
            addresses = (addresses[::2, None] + np.multiply(kept, type_.nbytes)).ravel()
            ids, size = g.ids.repeat(len(kept)), type_.nbytes
        marks = g.batch.undefined.read(g, sources, type_.nbytes)
        marks = marks if marks is None else marks.reshape(-1, size)
        g.batch.memory.store(space, addresses, values.view(UNITS[size]).ravel(), ids, access, marks)

    ins.do(run if count * type_.nbytes <= _UNIT else run_wide)


@instruction("cvta")
def _convert_address(ins: Instruction) -> None:
    sign, space, type_ = -1 if ins.flag("to") else 1, state_space(ins), ins.type("u64")
    window = WINDOWS.get(space.partition("::")[0], 0)
    if sign > 0 and isinstance(variable := ins.symbol(1), Variable):
        window = ins.kernel.window_of(variable)
    shift = np.uint64(sign * window % 2**64)
    ins.compute((lambda a: a + shift) if window else np.asarray, type_, type_)


@instruction("isspacep")
def _is_in_space(ins: Instruction) -> None:
    space = state_space(ins)
    ins.expect(2)
    write, read = ins.write(0, PRED), ins.read(1, B64)
    numbers = {name: start // WINDOW_BYTES for name, start in WINDOWS.items()}

    def run(g: Group) -> None:
        window = read(g) // WINDOW_BYTES
        if space == "global":
            # Kernel parameters lie within the global window.
            write(g, ~np.isin(window, [numbers[each] for each in ("shared", "local", "const")]))
        elif space == "shared":
            write(
                g, (window == numbers[space]) & (_rank_of(read(g)) == g.batch.memory.ranks[g.ids])
            )
        else:
            write(g, window == numbers.get(space.partition("::")[0]))

    ins.do(run)


def _rank_of(addresses: Array) -> Array:
    return (addresses >> RANK_SHIFT & 0xFF).astype(np.uint32)


@instruction("mapa")
def _map_to_block(ins: Instruction) -> None:
    ins.ignore("shared::cluster")
    type_ = ins.type("u32", "u64")
    keep = ~type_.dtype.type(0xFFFFFFFF ^ OFFSET_MASK)
    ins.compute(lambda a, rank: a & keep | rank << RANK_SHIFT, type_, type_, U32)


@instruction("getctarank")
def _block_of_address(ins: Instruction) -> None:
    ins.ignore("shared::cluster")
    ins.expect(2)
    write, read = ins.write(0, U32), ins.read(1, ins.type("u32", "u64"))
    ins.do(lambda g: write(g, _rank_of(read(g))))


@instruction("prefetch", "prefetchu", "applypriority", "discard")
def _cache_control(ins: Instruction) -> None:
    ins.ignore("L1", "L2", "tensormap", *CACHE_HINTS)
    ins.address(0, state_space(ins))
    ins.do(lambda g: None)


@instruction("createpolicy")
def _create_policy(ins: Instruction) -> None:
    ins.ignore("range", "fractional", "cvt", "global", "L2", *CACHE_HINTS)
    write, policy = ins.write(0, ins.type("b64")), np.zeros(1, np.uint64)
    ins.do(lambda g: write(g, policy))
