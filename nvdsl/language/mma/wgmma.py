"""wgmma: a warpgroup's asynchronous matrix product (PTX manual, "wgmma.mma_async").

It is traced as `nvvm` ops. `nvgpu.warpgroup.mma` handles one operand layout, and its wait after
every product makes ptxas serialise them. An accumulator stays one vector: the pass in
compiler/passes/register_vectors.py spreads it over registers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, create, emit, nvvm, poison
from nvdsl.ir.trace import Scope, current
from nvdsl.ir.wgmma import Wgmma
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma import operands
from nvdsl.language.mma.descriptors import SharedOperand
from nvdsl.language.mma.operands import INPUT_TYPES, SUM_NAMES
from nvdsl.language.target import device_target

M = 64
MAX_N = 256
MAX_PENDING = 7


@dataclass
class History:
    """What the trace has seen of wgmma, from which a pipeline knows when a slot is free."""

    #: Each commit (True) and each full wait (False), with the scope that it stands in.
    events: list[tuple[Scope, bool]] = field(default_factory=list)
    after_full_wait: list[Callable[[], None]] = field(default_factory=list)


def history() -> History:
    trace = current()
    trace.wgmma_history = trace.wgmma_history or History()
    return trace.wgmma_history


def _registers(fragment: Fragment) -> Any:
    """A fragment as a vector of 32-bit registers."""
    if fragment.dtype.bits == 32:
        return raw(fragment)
    count = fragment._layout.length * fragment.dtype.bits // 32
    return emit("llvm.bitcast", [raw(fragment)], types.register_type(types.u32, count))


def _from_registers(registers: Any, like: Fragment) -> Fragment:
    kind = values.mlir_type(like.dtype, like._layout)
    mlir = registers if registers.type == kind else emit("llvm.bitcast", [registers], kind)
    fragment: Fragment = wrap(mlir, like.dtype, like._layout)
    return fragment


def _split(registers: Any, count: int) -> list[Any]:
    if count == 1:
        return [registers]
    size = registers.type.shape[0] // count
    part = ir.VectorType.get([size], registers.type.element_type)
    masks = (ir.DenseI64ArrayAttr.get(range(i * size, (i + 1) * size)) for i in range(count))
    return [emit("vector.shuffle", [registers, registers], part, mask=mask) for mask in masks]


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    members = _members(parts[0])
    scalars = [r for part in parts for r in create("vector.to_elements", [part], members).results]
    return emit("vector.from_elements", scalars, ir.VectorType.get([len(scalars)], members[0]))


def _members(registers: Any) -> list[Any]:
    members: list[Any] = [registers.type.element_type] * registers.type.shape[0]
    return members


def _pin(registers: Any) -> Any:
    """Keeps LLVM from moving code that touches these registers across a fence or a wait.

    Those name no registers, and no op can tie any to them, so this is empty inline PTX.
    """
    constraints = "=f,0" if isinstance(registers.type.element_type, ir.F32Type) else "=r,0"
    return assembly("", constraints, [registers], [registers.type])[0]


def pinned(total: Fragment) -> Fragment:
    return _from_registers(_pin(_registers(total)), total)


def multiply_add(total: Fragment, a: Tensor | Fragment, b: Tensor, is_zero: bool) -> Fragment:
    """Issues `total += a @ b` as one commit group."""
    device_target("wgmma", "wgmma")
    step = operands.step_length(total.dtype, a, b, refused=(types.f64,))
    rows, n = total.shape
    if n > MAX_N or (total.dtype is types.i32 and n > 24 and n % 16):
        raise CompileError(
            f"wgmma has no shape with {n} columns of {total.dtype}",
            f"Use at most {MAX_N}, and for integers 8, 16, 24 or a multiple of 16.",
        )
    m_tiles, k_tiles = range(0, rows, M), range(0, a.shape[1], step)
    right = SharedOperand(b.T, "right", step)
    if isinstance(a, Fragment):
        scalars, a_is_k_major = values.elements(a), True
        words = [w for m in m_tiles for k in k_tiles for w in operands.words_of(a, scalars, m, k)]
        whole = emit("vector.from_elements", words, types.register_type(types.u32, len(words)))
        lefts = _split(_pin(whole), len(m_tiles) * len(k_tiles))
    else:
        left = SharedOperand(a, "left", step)
        lefts = [raw(left.descriptor(m, k)) for m in m_tiles for k in k_tiles]
        a_is_k_major = left.k_major
    rights = [raw(right.descriptor(0, k)) for k in k_tiles]
    names = SUM_NAMES[total.dtype], INPUT_TYPES[a.dtype][0], INPUT_TYPES[b.dtype][0]
    wgmma = Wgmma((M, n, step), *names, a_is_k_major, right.k_major)
    is_nvvm = isinstance(a, Tensor) and total.dtype is not types.f16
    issue = Wgmma.as_nvvm if is_nvvm else Wgmma.as_inline_ptx
    registers = _registers(total)
    sums = _split(poison(registers.type) if is_zero else _pin(registers), len(m_tiles))
    nvvm.wgmma_fence_aligned()
    for tile, first in enumerate(range(0, len(lefts), len(rights))):
        sources = list(zip(lefts[first:], rights, strict=False))
        sums[tile] = issue(wgmma, sums[tile], sources, not is_zero)
    nvvm.wgmma_commit_group_sync_aligned()
    history().events.append((current().scope, True))
    return _from_registers(_joined(sums), total)


def wait_products(pending: int = 0) -> None:
    """Waits for all but the newest `pending` of this warpgroup's `acc += a @ b`.

    Each warp waits for its own part, so the tiles that those read may be refilled once every warp
    has passed a barrier or released the slot. To read a sum, use `acc.wait()`.
    """
    device_target("wgmma", "wgmma")
    nvvm.wgmma_wait_group_sync_aligned(static_integer(pending, "pending", 0, MAX_PENDING))
    if pending == 0:
        history().events.append((current().scope, False))
        for release in history().after_full_wait:
            release()
