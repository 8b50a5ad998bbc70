"""The tensor-core instructions, and the choice of one for `acc += a @ b`.

Layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16" and the sections like it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nvdsl.arch import Feature
from nvdsl.errors import CompileError
from nvdsl.language.core.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, f64, i8, i32, u8
from nvdsl.language.mma import mma_sync, tcgen05, wgmma
from nvdsl.language.mma.completion import COMMIT_GROUPS, SYNCHRONOUS
from nvdsl.language.mma.instruction import Instruction, Operand
from nvdsl.language.target import device_target
from nvdsl.layout.digits import Digit
from nvdsl.layout.registers import RegisterLayout

Types = tuple[DType, ...]


def _k_major(rows: int, k: int, dtype: DType, warps: int = 1) -> RegisterLayout:
    """A, or the transpose of B. Lane 4g + t starts at word t of row g. A warp has `rows`."""
    packed = max(4 // dtype.itemsize, 1)
    register = (
        Digit(packed, (0, 1)),
        Digit(rows // 8, (8, 0)),
        Digit(k // packed // 4, (0, 4 * packed)),
    )
    lane = Digit(4, (0, packed)), Digit(8, (1, 0))
    return RegisterLayout((rows * warps, k), register, lane, (Digit(warps, (rows, 0)),))


def _mma_sync(
    m: int, k: int, inputs: Types, sums: Types, feature: Feature = "mma.sync"
) -> Instruction:
    return Instruction(
        name="mma.sync",
        feature=feature,
        scope="warp",
        m=m,
        n=(8,),
        k=k,
        inputs=inputs,
        sums=sums,
        a=Operand(_k_major(m, k, inputs[0])),
        b=Operand(_k_major(8, k, inputs[0]).transposed((1, 0))),
        # Whatever its type, a lane has two neighbouring columns of D.
        d=_k_major(m, 8, f16),
        completion=SYNCHRONOUS,
        issue=mma_sync.issue,
    )


def _for_warpgroup(row: Instruction) -> Instruction:
    """A warp's instruction in wgmma's layout: four warps take 16 rows each, and all read B."""
    assert row.a.registers and row.b.registers
    down, same = (Digit(4, (row.m, 0)),), (Digit(4, (0, 0)),)
    return replace(
        row,
        scope="warpgroup",
        m=4 * row.m,
        a=Operand(replace(row.a.registers, shape=(4 * row.m, row.k), warp=down)),
        b=Operand(replace(row.b.registers, warp=same)),
        d=replace(row.d, shape=(4 * row.m, 8), warp=down),
    )


def _wgmma(k: int, inputs: Types, sums: Types, n: Sequence[int] = range(8, 257, 8)) -> Instruction:
    return Instruction(
        name="wgmma",
        feature="wgmma",
        scope="warpgroup",
        m=64,
        n=n,
        k=k,
        inputs=inputs,
        sums=sums,
        a=Operand(_k_major(16, k, inputs[0], warps=4), shared=True),
        b=Operand(shared=True),
        d=RegisterLayout.accumulator(64, 8, warps=4),
        completion=COMMIT_GROUPS,
        issue=wgmma.issue,
    )


def _tcgen05(
    k: int,
    inputs: Types,
    sums: Types,
    feature: Feature = "tcgen05",
    n: Sequence[int] = range(8, 257, 8),
) -> Instruction:
    """M is also 64, and for a pair 256."""
    return Instruction(
        name="tcgen05.mma",
        feature=feature,
        scope="thread",
        m=128,
        n=n,
        k=k,
        inputs=inputs,
        sums=sums,
        a=Operand(shared=True, tensor_memory=True),
        b=Operand(shared=True),
        d=RegisterLayout.tensor_memory(128, 8, lanes=32, width=1, packed=1),
        completion=tcgen05.COMMITS,
        issue=tcgen05.issue,
    )


_MMA_SYNC = (
    _mma_sync(16, 16, (f16,), (f32, f16)),
    _mma_sync(16, 16, (bf16,), (f32,)),
    _mma_sync(16, 8, (f32,), (f32,)),
    _mma_sync(16, 32, (f8e4m3, f8e5m2), (f32, f16), "fp8"),
    _mma_sync(16, 32, (i8, u8), (i32,)),
)
#: The first that the target has, and that takes the types, is chosen.
INSTRUCTIONS = (
    _wgmma(16, (f16,), (f32, f16)),
    _wgmma(16, (bf16,), (f32,)),
    _wgmma(8, (f32,), (f32,)),
    _wgmma(32, (f8e4m3, f8e5m2), (f32, f16)),
    _wgmma(32, (i8, u8), (i32,), n=(8, 16, 24, *range(32, 257, 16))),
    _tcgen05(16, (f16,), (f32,)),
    _tcgen05(16, (bf16,), (f32,)),
    _tcgen05(8, (f32,), (f32,)),
    _tcgen05(32, (f8e4m3, f8e5m2), (f32,)),
    _tcgen05(32, (i8, u8), (i32,), "tcgen05.i8", n=(8, 16, 24, *range(32, 257, 16))),
    *map(_for_warpgroup, _MMA_SYNC),
    *_MMA_SYNC,
    _mma_sync(8, 4, (f64,), (f64,)),
)


def available(scope: str) -> list[Instruction]:
    """The instructions of a scope that the kernel's target has. There is at least one."""
    arch = device_target("mma.sync", "mma.sync").arch
    return [row for row in INSTRUCTIONS if row.scope == scope and arch.has(row.feature)]


def require_sums(scope: str, total: DType) -> None:
    rows = available(scope)
    if not any(total in row.sums for row in rows):
        raise CompileError(
            f"{rows[0].name} cannot sum in {total}",
            f"Make the accumulator {_listed(row.sums for row in rows)}.",
        )


def choose(scope: str, a: DType, b: DType, total: DType, k: int) -> Instruction:
    rows = available(scope)
    if not (taking := [row for row in rows if row.takes(a, b)]):
        for row in reversed(INSTRUCTIONS):
            if row.scope == scope and row.takes(a, b):
                device_target(f"a product of {a} by {b}", row.feature)
        raise CompileError(
            f"{rows[0].name} cannot multiply {a} by {b}",
            f"Give both operands one of these types: {_listed(row.inputs for row in rows)}.",
        )
    if (row := next((row for row in taking if total in row.sums), None)) is None:
        raise CompileError(
            f"products of {a} cannot be summed in {total}",
            f"Make the accumulator {_listed(row.sums for row in taking)}.",
        )
    if k % row.k:
        raise CompileError(
            f"K, the axis that is summed over, is {k}, and one {row.name} takes {row.k} of {a}",
            f"Make it a multiple of {row.k}.",
        )
    return row


def _listed(groups: Iterable[Types]) -> str:
    *others, last = dict.fromkeys(str(dtype) for group in groups for dtype in group)
    return f"{', '.join(others)} or {last}" if others else last
