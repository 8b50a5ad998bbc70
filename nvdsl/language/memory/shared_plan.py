"""Where a kernel's shared tensors lie. Two overlap only if one is freed before the other exists."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

from nvdsl.device import SharedRegion
from nvdsl.errors import Place
from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, gpu, memref
from nvdsl.ir.memrefs import workgroup_space
from nvdsl.ir.trace import Scope, current, user_place
from nvdsl.language.core import types
from nvdsl.language.core.types import DType
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.layout.shared import TILE_ALIGNMENT
from nvdsl.runtime.spans import VECTOR_BYTES, overlapping

MAX_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(eq=False)
class SharedBuffer:
    name: str
    mlir: Any
    memory: Memory
    nbytes: int
    alignment: int
    place: Place
    #: The tensor that it holds, and where that is made. None if it lasts the whole kernel.
    tensor: Tensor | None = None
    scope: Scope | None = None
    #: The buffers that every path to this one has freed.
    successor_of: list[SharedBuffer] = field(default_factory=list)
    #: Each scope that frees it, with the line.
    frees: dict[Scope, Place] = field(default_factory=dict)

    def may_reuse(self, earlier: SharedBuffer) -> bool:
        if earlier not in self.successor_of:
            return False
        assert earlier.scope is not None
        if not any(scope.is_loop for scope in earlier.scope.outwards()):
            return True
        # `earlier` lives again in the next round, so this one must end first.
        return self.scope is earlier.scope and self.scope in self.frees


@dataclass
class SharedPlan:
    """A kernel's shared tensors, which get their places once all of them are known."""

    buffers: list[SharedBuffer] = field(default_factory=list)
    regions: tuple[SharedRegion, ...] = ()
    dynamic_bytes: int = 0

    def behind(self, memory: Memory) -> list[SharedBuffer]:
        """There are several if the tensor is chosen at run time."""
        return [each for each in self.buffers if each.memory.storage.may_be(memory.storage)]

    def begin_lifetime(self, tensor: Tensor) -> Tensor:
        """Lets a new tensor's buffer reuse those that are free by now, and be freed itself."""
        (buffer,), scope = self.behind(tensor._memory), current().scope
        enclosing = set(scope.outwards())
        buffer.tensor, buffer.scope = tensor, scope
        buffer.successor_of = [old for old in self.buffers if not enclosing.isdisjoint(old.frees)]
        return tensor

    def lay_out(self) -> None:
        # A loop that was traced twice leaves its first tensors unused.
        for buffer in list(self.buffers):
            if next(iter(buffer.mlir.uses), None) is None:
                self.buffers.remove(buffer)
                buffer.mlir.owner.erase()
        pairs = [(a, b) for a in self.buffers for b in a.successor_of if a.may_reuse(b)]
        reused = {each for pair in pairs if pair[1] in self.buffers for each in pair}
        padded = sum(buffer.nbytes + buffer.alignment for buffer in self.buffers)
        if padded <= MAX_STATIC_SHARED_BYTES and not reused:
            self._lay_out_statically()
        else:
            self._lay_out_dynamically(reused)

    def _lay_out_statically(self) -> None:
        """A symbol for each tensor lets the simulator see an overrun from one into the next."""
        for buffer in self.buffers:
            bindings.memref.global_(
                buffer.mlir.owner.attributes["name"].value,
                buffer.mlir.type,
                sym_visibility="private",
                initial_value=ir.UnitAttr.get(),
                alignment=buffer.alignment,
                ip=ir.InsertionPoint.at_block_begin(current().symbols),
            )

    def _lay_out_dynamically(self, reused: set[SharedBuffer]) -> None:
        self.buffers.sort(key=lambda buffer: (buffer not in reused, -buffer.alignment))
        offsets = self._place(reused, gap=VECTOR_BYTES)
        if self.dynamic_bytes > device_target("shared memory").arch.max_shared_bytes_per_block:
            offsets = self._place(reused, gap=0)
        self.regions = _regions(offsets)
        byte = ir.IntegerType.get_signless(8)
        whole = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], byte, None, workgroup_space())
        trace = current()
        with trace.inside(Scope(trace, None, ir.InsertionPoint.at_block_begin(trace.entry))):
            window = gpu.dynamic_shared_memory(whole)
            for buffer, offset in offsets.items():
                start = arith.constant(ir.IndexType.get(), offset)
                buffer.mlir.replace_all_uses_with(memref.view(buffer.mlir.type, window, start, []))
        for buffer in self.buffers:
            buffer.mlir.owner.erase()

    def _place(self, reused: set[SharedBuffer], gap: int) -> dict[SharedBuffer, int]:
        """First fit for those that take turns, and then the others in a row.

        An overrun shows only if it lands in a gap. One after a swizzled tile would cost 1 KiB.
        """
        spans: dict[SharedBuffer, tuple[int, int]] = {}
        for buffer in self.buffers:
            size, start = buffer.nbytes + gap * (buffer.alignment <= TILE_ALIGNMENT), 0
            live = (o for o in spans if not (buffer.may_reuse(o) or o.may_reuse(buffer)))
            for low, high in sorted(map(spans.__getitem__, live)):
                if buffer in reused and start + size <= low:
                    break
                start = max(start, -(-high // buffer.alignment) * buffer.alignment)
            spans[buffer] = start, start + size
        self.dynamic_bytes = max(start + buffer.nbytes for buffer, (start, _) in spans.items())
        return {buffer: start for buffer, (start, _) in spans.items()}


def _regions(offsets: dict[SharedBuffer, int]) -> tuple[SharedRegion, ...]:
    """An address cannot tell buffers that overlap apart, so they make one region."""
    buffers, regions = list(offsets), []
    spans = [(offsets[each], offsets[each] + each.nbytes) for each in buffers]
    for group in overlapping(spans):
        start, end = min(spans[i][0] for i in group), max(spans[i][1] for i in group)
        regions.append(SharedRegion(" | ".join(buffers[i].name for i in group), start, end - start))
    return tuple(regions)


def shared_plan() -> SharedPlan:
    trace = current()
    if trace.shared_plan is None:
        trace.shared_plan = SharedPlan()
        trace.finishers.append(trace.shared_plan.lay_out)
    return trace.shared_plan


def reserve_shared(name: str, shape: tuple[int, ...], dtype: DType, alignment: int) -> Memory:
    device_target("shared memory")
    plan, element = shared_plan(), types.register_type(types.storage_dtype(dtype))
    # The number keeps the symbol apart from PTX's own words, the kernel and its namesakes.
    symbol = f"{re.sub(r'[^A-Za-z0-9]', '_', name)}${len(plan.buffers)}"
    with current().prologue():
        mlir = memref.get_global(ir.MemRefType.get(shape, element, None, workgroup_space()), symbol)
    memory, nbytes = (
        Memory(mlir, "shared", alignment, Storage(name)),
        math.prod(shape) * dtype.itemsize,
    )
    plan.buffers.append(SharedBuffer(name, mlir, memory, nbytes, alignment, user_place()))
    return memory
