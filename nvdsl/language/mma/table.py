"""The tensor-core instructions, and the choice of one for `acc += a @ b`.

Layouts are those of the PTX manual's "Matrix Fragments for mma.m16n8k16" and the sections like it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from nvdsl.arch import FEATURES, Feature
from nvdsl.errors import CompileError
from nvdsl.language.core.types import (
    FP8,
    DType,
    bf16,
    f4e2m1,
    f4e2m1x2,
    f6e2m3,
    f6e3m2,
    f8e4m3,
    f8e8m0,
    f16,
    f32,
    f64,
    i8,
    i32,
    u8,
)
from nvdsl.language.mma import mma_sync, tcgen05, tcgen05_scaled, wgmma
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


def _block_scaled(
    plain: Callable[[Types], Instruction], bytes_: Types, **changes: Any
) -> Iterator[Instruction]:
    """mxfp8 and its kin, whose numbers take a byte each; mxfp4; and nvfp4."""
    for kind, inputs, scales in (
        ("mxf8f6f4", bytes_, f8e8m0),
        ("mxf4", (f4e2m1x2,), f8e8m0),
        ("mxf4nvf4", (f4e2m1x2,), f8e4m3),
    ):
        yield replace(plain(inputs), kind=kind, scales=scales, **changes)


_F8F6F4 = (*FP8, f6e2m3, f6e3m2, f4e2m1)
_MMA_SYNC = (
    _mma_sync(16, 16, (f16,), (f32, f16)),
    _mma_sync(16, 16, (bf16,), (f32,)),
    _mma_sync(16, 8, (f32,), (f32,)),
    _mma_sync(16, 32, FP8, (f32, f16), "fp8"),
    _mma_sync(16, 32, (i8, u8), (i32,)),
    replace(_mma_sync(16, 32, _F8F6F4, (f32, f16), "mma.block_scale"), kind="f8f6f4"),
    *_block_scaled(lambda inputs: _mma_sync(16, 32, inputs, (f32,), "mma.block_scale"), _F8F6F4),
)
#: The first that the target has, and that takes the types, is chosen.
INSTRUCTIONS = (
    _wgmma(16, (f16,), (f32, f16)),
    _wgmma(16, (bf16,), (f32,)),
    _wgmma(8, (f32,), (f32,)),
    _wgmma(32, FP8, (f32, f16)),
    _wgmma(32, (i8, u8), (i32,), n=(8, 16, 24, *range(32, 257, 16))),
    _tcgen05(16, (f16,), (f32,)),
    _tcgen05(16, (bf16,), (f32,)),
    _tcgen05(8, (f32,), (f32,)),
    _tcgen05(32, FP8, (f32,)),
    _tcgen05(32, (i8, u8), (i32,), "tcgen05.i8", n=(8, 16, 24, *range(32, 257, 16))),
    # It reads fp6 and single fp4 from shared memory only in a padded form that no array has.
    *_block_scaled(lambda inputs: _tcgen05(32, inputs, (f32,)), FP8, issue=tcgen05_scaled.issue),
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


def choose(
    scope: str, a: DType, b: DType, total: DType, k: int, scales: DType | None = None
) -> Instruction:
    if not (taking := [row for row in available(scope) if row.takes(a, b, scales)]):
        _refuse(scope, a, b, scales)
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


def _refuse(scope: str, a: DType, b: DType, scales: DType | None) -> NoReturn:
    """Names the feature that the target lacks or, if no target would do, the types that do."""
    what = f"{a} by {b}" + (f" with scales of {scales}" if scales else "")
    arch = device_target("a matrix product").arch
    rows = [row for row in INSTRUCTIONS if row.takes(a, b, scales)]
    instead = ""
    if any(row.scope == "thread" and arch.has(row.feature) for row in rows):
        instead = "On this target, add it to a sum in nv.tensor_memory. "
    elif f4e2m1x2 in (a, b) and not scales:
        instead = "Packed fp4 needs block scales, from nv.scaled. "
    elif f4e2m1 in (a, b) and (scales is f8e4m3 or (scales and a is b)):
        instead = "nv.pack_fp4 packs fp4. "
    elif {a, b} <= set(_F8F6F4) and not {a, b} <= set(FP8) and arch.has("fp8"):
        instead = "f8e4m3 holds every value of fp6 and fp4, and is as fast. "
    if elsewhere := [row for row in rows if row.scope == scope]:
        row = min(elsewhere, key=lambda row: FEATURES.index(row.feature))
        name = f"{row.name}.block_scale" if scales else row.name
        device_target(f"{name} of {what}", row.feature, instead)
    alike = [row for row in available(scope) if row.scales is scales]
    types = _listed(row.inputs for row in alike or INSTRUCTIONS if row.scales is scales)
    raise CompileError(
        f"{available(scope)[0].name} cannot multiply {what}",
        f"{instead}Give both operands one of these types: {types}.",
    )


def _listed(groups: Iterable[Types]) -> str:
    *others, last = dict.fromkeys(str(dtype) for group in groups for dtype in group)
    return f"{', '.join(others)} or {last}" if others else last
