"""A kernel's one allocation of tensor memory, which lasts from its start to its end.

See the PTX manual's "Tensor Memory Allocation". With one allocation, no order of requests can be
illegal or deadlock, and no path can leak.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import emit, integer_attribute, named_type, nvvm, only_if
from nvdsl.ir.trace import WARP, Scope, current
from nvdsl.language.core import types
from nvdsl.language.core.indices import warp_idx
from nvdsl.language.core.values import Scalar, constant, raw, wrap
from nvdsl.language.memory.buffers import Position
from nvdsl.language.memory.shared_plan import reserve_shared
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import require_pair, sync_cluster
from nvdsl.language.threads.synchronization import sync_threads

COLUMNS, LANES, COLUMN_BITS = 512, 128, 32
_FEWEST_COLUMNS = 32


@dataclass(eq=False)
class Allocation:
    is_pair: bool
    #: The columns of each tensor, with its name.
    tensors: list[tuple[str, int]] = field(default_factory=list)
    #: The first of the columns that products keep block scales in, by their warp and their number.
    scratch: dict[tuple[Any, int], int] = field(default_factory=dict)
    #: Where in shared memory the allocation leaves its address.
    _slot: Any = None
    #: MLIR values: that address as each scope has read it, and the columns, known only at the end.
    _bases: dict[Scope, Any] = field(default_factory=dict)
    _columns: Any = None

    @property
    def used(self) -> int:
        return sum(columns for _, columns in self.tensors)

    @property
    def base(self) -> Scalar:
        """Each role reads it before its loops. ptxas spills what roles of unequal size share."""
        trace = current()
        outer = list(trace.scope.outwards())[::-1]
        scope = list(itertools.takewhile(lambda each: not each.is_loop, outer))[-1]
        if scope not in self._bases:
            start = ir.InsertionPoint.at_block_begin(scope.insertion_point.block)
            with trace.inside(Scope(trace, scope, start)):
                self._bases[scope] = self._read_base()
        base: Scalar = wrap(self._bases[scope], types.u32)
        return base

    def _read_base(self) -> Any:
        return raw(self._slot.read(Position(types.u32, 0)))

    @property
    def group(self) -> Any:
        return nvvm.CTAGroupKind.CTA_2 if self.is_pair else nvvm.CTAGroupKind.CTA_1

    def take(self, name: str, columns: int) -> int:
        first = self.used
        self.tensors.append((name, columns))
        if self.used > COLUMNS:
            parts = ", ".join(f"`{each}` {count}" for each, count in self.tensors)
            raise CompileError(
                f"the kernel takes {self.used} columns of tensor memory ({parts}), and an SM "
                f"has {COLUMNS}",
                "Use fewer stages or columns, or let two tensors take turns with .view(dtype).",
            )
        return first

    def allocate(self) -> None:
        slot = self._slot = reserve_shared("tensor memory's address", (1,), types.u32, 16)
        self._columns = emit(
            "arith.constant", [], named_type("i32"), value=integer_attribute(0, 32)
        )
        if self.is_pair:
            # The two warps that allocate together must both be running.
            sync_cluster(relaxed=True)
        with only_if(raw(warp_idx == 0)):
            nvvm.tcgen05_alloc(slot.pointer(0), self._columns, group=self.group)
            # Until then, no other block starts on this SM.
            nvvm.tcgen05_relinquish_alloc_permit(group=self.group)
        nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)
        sync_threads()
        if self.is_pair:
            sync_cluster(relaxed=True)
        self._bases[current().body] = self._read_base()

    def free(self) -> None:
        """Every thread gets to the kernel's end, since a `return` is only a flag."""
        columns = max(1 << (self.used - 1).bit_length(), _FEWEST_COLUMNS)
        self._columns.owner.attributes["value"] = integer_attribute(columns, 32)
        sync_cluster(relaxed=True) if self.is_pair else sync_threads()
        with only_if(raw(warp_idx == 0)):
            nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
            nvvm.tcgen05_dealloc(
                as_pointer(wrap(self._read_base(), types.u32)), self._columns, group=self.group
            )
        if columns == COLUMNS:
            # All of the memory can start in one place only, and a constant takes no register.
            for base in self._bases.values():
                base.replace_all_uses_with(raw(constant(0, types.u32)))


def as_pointer(address: Scalar) -> Any:
    return emit("llvm.inttoptr", [raw(address)], named_type("!llvm.ptr<6>"))


def reserve(name: str, columns: int, is_pair: bool) -> int:
    """The first of so many columns, counted from the allocation's start."""
    trace, threads = current(), device_target("tensor memory", "tcgen05").threads
    if any(scope.is_loop for scope in trace.scope.outwards()):
        raise CompileError(
            "tensor memory is taken in a run-time loop, and it lasts until the kernel's end",
            "Make it before the loop.",
        )
    if threads % WARP:
        raise CompileError(
            f"tensor memory needs whole warps, and the block has {threads} threads",
            f"Launch with a multiple of {WARP} threads.",
        )
    if is_pair:
        require_pair("tensor memory for a pair")
    if trace.tensor_memory is None:
        trace.tensor_memory = Allocation(is_pair)
        with trace.inside(Scope(trace, None, ir.InsertionPoint.after(trace._marker))):
            trace.tensor_memory.allocate()
        trace.before_exit.append(trace.tensor_memory.free)
    allocation = trace.tensor_memory
    if allocation.is_pair != is_pair:
        raise CompileError(
            f"`{name}` has pair={is_pair} and `{allocation.tensors[0][0]}` has not, and all of a "
            "kernel's tcgen05 instructions have one cta_group",
            "Give all of its tensor memory the same `pair`.",
        )
    return allocation.take(name, columns)


def allocation(what: str = "this") -> Allocation:
    device_target(what, "tcgen05")
    if (found := current().tensor_memory) is None:
        raise CompileError(
            f"{what} is for products in tensor memory, and the kernel has none so far",
            "Call nv.tensor_memory or nv.accumulator_pipeline first.",
        )
    return found


def cta_group() -> Any:
    return allocation().group
