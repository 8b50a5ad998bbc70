"""wgmma: a warpgroup's asynchronous matrix product (PTX manual, "wgmma.mma_async").

It is traced as `nvvm` ops. `nvgpu.warpgroup.mma` handles one operand layout, and its wait after
every product makes ptxas serialise them.
"""

from __future__ import annotations

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm, poison
from nvdsl.ir.tensor_cores import Wgmma, words
from nvdsl.language.core import types
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.completion import COMMIT_GROUPS, pin
from nvdsl.language.mma.descriptors import SharedOperand
from nvdsl.language.mma.instruction import INPUT_NAMES, SUM_NAMES, Instruction
from nvdsl.language.mma.operands import from_words, joined, split, tiled


def issue(
    row: Instruction, total: Fragment, a: Tensor | Fragment, b: Tensor, is_zero: bool
) -> Fragment:
    """One commit group, with an instruction for each M tile and each K tile."""
    m, n = total.shape
    if n not in row.n:
        below = max(each for each in row.n if each < n)
        raise CompileError(
            f"wgmma has no shape with {n} columns of {total.dtype}",
            f"Use {below}, or split the columns among several accumulators.",
        )
    m_tiles, k_tiles = range(0, m, row.m), range(0, a.shape[1], row.k)
    right = SharedOperand(b.T, "right", row.k)
    if isinstance(a, Fragment):
        assert row.a.registers
        in_order = convert_layout(a, tiled(row.a.registers, a.shape))
        lefts, a_is_k_major = split(pin(words(raw(in_order))), (4,)), True
    else:
        left = SharedOperand(a, "left", row.k)
        lefts = [raw(left.descriptor(first, k)) for first in m_tiles for k in k_tiles]
        a_is_k_major = left.k_major
    rights = [raw(right.descriptor(0, k)) for k in k_tiles]
    names = SUM_NAMES[total.dtype], INPUT_NAMES[a.dtype], INPUT_NAMES[b.dtype]
    wgmma = Wgmma((row.m, n, row.k), *names, a_is_k_major, right.k_major)
    is_nvvm = isinstance(a, Tensor) and total.dtype is not types.f16
    chain = wgmma.as_nvvm if is_nvvm else wgmma.as_inline_ptx
    start = words(raw(total))
    start = poison(start.type) if is_zero else pin(start)
    sums = split(start, (start.type.shape[0] // len(m_tiles),))
    nvvm.wgmma_fence_aligned()
    for tile, d in enumerate(sums):
        sources = list(zip(lefts[tile * len(rights) :], rights, strict=False))
        sums[tile] = chain(d, sources, scale_d=not is_zero)
    COMMIT_GROUPS.commit()
    return from_words(joined(sums), total.dtype, total._layout)
