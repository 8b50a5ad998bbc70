"""wgmma: a warpgroup's asynchronous matrix product (PTX manual, "wgmma.mma_async").

It is traced as `nvvm` ops. `nvgpu.warpgroup.mma` handles one operand layout, and its wait after
every product makes ptxas serialise them. An accumulator stays one vector: the pass in
compiler/passes/register_vectors.py spreads it over registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, cast, create, emit, nvvm, poison, struct_type
from nvdsl.ir.trace import Scope, current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.types import DType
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


def _constraint(registers: Any) -> str:
    return "f" if isinstance(registers.type.element_type, ir.F32Type) else "r"


def _pin(registers: Any) -> Any:
    """Keeps LLVM from moving code that touches these registers across a fence or a wait.

    Those name no registers, and no op can tie any to them, so this is empty inline PTX.
    """
    return assembly("", f"={_constraint(registers)},0", [registers], [registers.type])[0]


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
    variant = _Variant((M, n, step), total.dtype, a.dtype, b.dtype, a_is_k_major, right.k_major)
    # nvvm's op takes neither A in registers nor a sum of packed f16.
    is_nvvm = isinstance(a, Tensor) and total.dtype is not types.f16
    issue = variant.as_nvvm if is_nvvm else variant.as_inline_ptx
    registers = _registers(total)
    sums = _split(poison(registers.type) if is_zero else _pin(registers), len(m_tiles))
    nvvm.wgmma_fence_aligned()
    for tile, first in enumerate(range(0, len(lefts), len(rights))):
        sums[tile] = issue(sums[tile], lefts[first : first + len(rights)], rights, is_zero)
    nvvm.wgmma_commit_group_sync_aligned()
    history().events.append((current().scope, True))
    return _from_registers(_joined(sums), total)


@dataclass(frozen=True)
class _Variant:
    """An instruction with its qualifiers. A method issues it along K, for one M tile."""

    shape: tuple[int, int, int]
    d: DType
    a: DType
    b: DType
    a_is_k_major: bool
    b_is_k_major: bool

    @property
    def _types(self) -> tuple[str, str, str]:
        return SUM_NAMES[self.d], INPUT_TYPES[self.a][0], INPUT_TYPES[self.b][0]

    def as_nvvm(self, d: Any, lefts: Sequence[Any], rights: Sequence[Any], is_zero: bool) -> Any:
        type_d, type_a, type_b = (nvvm.WGMMATypes[name] for name in self._types)
        shape = ir.Attribute.parse("#nvvm.shape<m = {}, n = {}, k = {}>".format(*self.shape))
        struct = cast(d, struct_type(_members(d)))
        for step, (a, b) in enumerate(zip(lefts, rights, strict=True)):
            struct = nvvm.wgmma_mma_async(
                *(struct.type, struct, a, b, shape, type_a, type_b, type_d),
                scale_d=nvvm.WGMMAScaleOut.one if step or not is_zero else nvvm.WGMMAScaleOut.zero,
                scale_a=nvvm.WGMMAScaleIn.one,
                scale_b=nvvm.WGMMAScaleIn.one,
                layout_a=nvvm.MMALayout.row if self.a_is_k_major else nvvm.MMALayout.col,
                layout_b=nvvm.MMALayout.col if self.b_is_k_major else nvvm.MMALayout.row,
            )
        return cast(struct, d.type)

    def as_inline_ptx(
        self, d: Any, lefts: Sequence[Any], rights: Sequence[Any], is_zero: bool
    ) -> Any:
        a_in_registers = isinstance(lefts[0].type, ir.VectorType)
        # After scale-d come the scales of float inputs, then the transposes of 16-bit tiles.
        tail = "" if self.a.is_integer else ", 1, 1"
        if self.a.bits == 16:
            tail += "" if a_in_registers else f", {not self.a_is_k_major:d}"
            tail += f", {not self.b_is_k_major:d}"
        opcode = "wgmma.mma_async.sync.aligned.m{}n{}k{}.{}.{}.{}".format(*self.shape, *self._types)
        lines = [
            f"{opcode} $0, ${2 * step + 2}, ${2 * step + 3}, {step > 0 or not is_zero:d}{tail};"
            for step in range(len(rights))
        ]
        constraints = f"={_constraint(d)},0" + (",r,l" if a_in_registers else ",l,l") * len(rights)
        sources = [source for pair in zip(lefts, rights, strict=True) for source in pair]
        return assembly("\n\t".join(lines), constraints, [d, *sources], [d.type])[0]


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
