"""GEMMs on `mma.sync`, from operands that threads gather to a ring of swizzled `cp.async` tiles.

`ldmatrix` and the MMA are written out, since the designs differ in just what nvdsl would choose.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Literal

import numpy as np

import nvdsl as nv
from benchmarks.published.gemm_points import Launch, Shape
from benchmarks.published.like_cuda import Matrix

#: Elements in 16 bytes, which is a thread's copy and a row of one of ldmatrix's matrices.
_CHUNK = 8
_MMA_M, _MMA_N, _MMA_K = 16, 8, 16

Sums = dict[tuple[int, int], Any]


def _mma(sums: Any, a: Any, b: Any, dtype: Any) -> Any:
    kind = "f16" if dtype == np.float16 else "bf16"
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return nv.ptx(text, *a, *b, *sums, returns=(nv.f32,) * 4)


def _load_matrices(address: Any, count: int) -> Any:
    results = ", ".join(f"${at}" for at in range(count))
    text = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {{{results}}}, [${count}];"
    return nv.ptx(text, address, returns=(nv.u32,) * count)


def _zeros(rows: int, columns: int) -> Sums:
    return {at: (nv.f32(0),) * 4 for at in product(range(rows), range(columns))}


def _pairs(sums: Sums, row_step: int, column_step: int) -> Iterator[tuple[Any, Any, Any]]:
    """A thread's neighbouring sums, with their row and column in its warp's tile."""
    row, column = nv.u32(nv.lane_idx) // 4, nv.u32(nv.lane_idx) % 4 * 2
    for (m, n), four in sums.items():
        for half in range(2):
            yield row + m * row_step + 8 * half, column + n * column_step, four[2 * half :][:2]


@dataclass(frozen=True, kw_only=True)
class Gathered:
    """Eight warps move single elements to shared memory, and from there into their operands."""

    #: A warp has so many MMAs along each side, and a block's tile 32 rows and columns for each.
    repeats: int
    blocks_per_sm: int
    dtype = np.float16
    scales = None
    column_major = False
    small_shape: Shape = (128, 64, 48)

    def launch(self, a: nv.DeviceArray, b: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        rows, columns = (side // (32 * self.repeats) for side in c.shape)
        kernel = _gathered_kernel(self.blocks_per_sm)
        return Launch(
            kernel,
            (a.reshape(-1), b.reshape(-1), c.reshape(-1), b.shape, self),
            (columns, rows),
            256,
        )


@cache
def _gathered_kernel(blocks_per_sm: int) -> nv.Kernel:
    return nv.kernel(gathered, blocks_per_sm=blocks_per_sm)


def gathered(
    a: nv.Tensor,
    b: nv.Tensor,
    c: nv.Tensor,
    shape_of_b: nv.Const[tuple[int, int]],
    design: nv.Const[Gathered],
) -> None:
    """With B's shape a constant, addresses take as few registers as the original's."""
    depth, width = shape_of_b
    side, repeats = 32 * design.repeats, range(design.repeats)
    tile_a, tile_b = nv.shared((side, _MMA_K), nv.f16), nv.shared((_MMA_K, side), nv.f16)
    thread, top, left = (nv.u32(x) for x in (nv.thread_idx.x, nv.block_idx.y, nv.block_idx.x))
    top, left, y, x = top * side, left * side, thread // 16, thread % 16
    row, column = thread // 128 * _MMA_M, thread // 32 % 4 * _MMA_N
    group, pair = thread % 32 // 4, thread % 4
    sums = _zeros(design.repeats, design.repeats)
    for k in range(0, depth, _MMA_K):
        for at in nv.unroll(range(0, side, 16)):
            tile_a[y + at, x] = a[nv.i64((top + y) * depth + x) + at * depth + k]
            tile_b[y, x + at] = b[nv.i64(y * width + left + x) + k * width + at]
        nv.sync_threads()
        for m in nv.unroll(repeats):
            first = row + 32 * m + group
            words = [
                nv.ptx("ld.shared.b32 $0, [$1];", tile_a[first + i, 2 * pair + j :], returns=nv.u32)
                for j, i in product((0, 8), (0, 8))
            ]
            for n in nv.unroll(repeats):
                own = [tile_b[2 * pair + i, column + 32 * n + group] for i in (0, 1, 8, 9)]
                packed = [
                    nv.ptx("mov.b32 $0, {$1, $2};", *own[at : at + 2], returns=nv.u32, pure=True)
                    for at in (0, 2)
                ]
                sums[m, n] = _mma(sums[m, n], words, packed, np.float16)
        nv.sync_threads()
    for i, j, pair_of_sums in _pairs(sums, 32, 32):
        for at, value in enumerate(pair_of_sums):
            c[(top + row + i) * width + left + column + j + at] = value


@dataclass(frozen=True, kw_only=True)
class Staged:
    """Tiles of A and of B's transpose go to shared memory by 16 bytes, for `ldmatrix`."""

    dtype: Any
    #: A block's tile of C is `side` x `side`, and each step takes `depth` of K.
    side: int
    depth: int
    #: Along M and N.
    warps: tuple[int, int]
    blocks_per_sm: int
    #: If not, the tiles pass through registers.
    is_async: bool = True
    rows: Literal["plain", "padded", "swizzled"] = "swizzled"
    #: How many matrices each `ldmatrix` of B takes.
    b_matrices: int = 2
    #: The loops over a step's MMAs, outermost first. Each operand is loaded in the loop over its
    #: own axis, or in all of them if `reloads`. With "", all are loaded before the first MMA.
    loops: Literal["km", "mnk", ""] = "km"
    reloads: bool = False
    stages: int = 1
    #: If so, a step has one barrier, and then refills the slot of the step before.
    refills_late: bool = False
    #: Blocks go down so many rows of tiles before they take the next column.
    group: int = 1
    scales = None
    #: With the operands swapped, C's transpose is what the design calls C.
    column_major = True

    @property
    def small_shape(self) -> Shape:
        return self.side, max(self.group, 2) * self.side, (self.stages + 1) * self.depth

    @property
    def threads(self) -> int:
        return 32 * self.warps[0] * self.warps[1]

    @property
    def pitch(self) -> int:
        """In bytes."""
        return 2 * (self.depth + _CHUNK * (self.rows == "padded"))

    def offset(self, row: Any, chunk: Any) -> Any:
        """In bytes, within a tile."""
        plain = row * self.pitch + 16 * chunk
        return plain ^ plain // 128 % (self.pitch // 16) * 16 if self.rows == "swizzled" else plain

    def moved(self, offset: Any, rows: int, chunks: int) -> Any:
        """By whole swizzle atoms of rows, and by chunks that `offset` has none of."""
        along = offset ^ 16 * chunks if self.rows == "swizzled" else offset + 16 * chunks
        return along + rows * self.pitch

    def launch(self, a: nv.DeviceArray, b: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        arguments = *map(Matrix.of, (b, a, c)), self
        return Launch(staged, arguments, c.size // self.side**2, self.threads)


@nv.kernel
def staged(a: Matrix, b: Matrix, c: Matrix, design: nv.Const[Staged]) -> None:
    side, depth, stages = design.side, design.depth, design.stages
    tile_bytes, per_row = side * design.pitch, depth // _CHUNK
    memory = nv.shared(stages * tile_bytes, design.dtype)
    start = nv.ptx("cvt.u32.u32 $0, $1;", memory, returns=nv.u32, pure=True)
    thread, block = nv.u32(nv.thread_idx.x), nv.u32(nv.block_idx.x)
    lane, warp, in_group = thread % 32, thread // 32, design.group * (c.columns // side)
    top = (block // in_group * design.group + block % design.group) * side
    left = block % in_group // design.group * side
    height, width = (side // count for count in design.warps)
    row, column = warp // design.warps[1] * height, warp % design.warps[1] * width
    ms, ns, ks = range(height // _MMA_M), range(width // _MMA_N), range(depth // _MMA_K)
    sums = _zeros(len(ms), len(ns))

    def fetch(step: Any, slot: Any) -> None:
        y, x = thread // per_row, thread % per_row
        for which, (matrix, first) in enumerate(((a, top), (b, left))):
            for down in nv.unroll(range(0, side, design.threads // per_row)):
                source = matrix.run(first + y + down, step * depth + x * _CHUNK, _CHUNK)
                at = start + (2 * slot + which) * tile_bytes + design.offset(y, x)
                at += down * design.pitch
                if design.is_async:
                    nv.ptx("cp.async.cg.shared.global [$0], [$1], 16;", at, source)
                else:
                    at = nv.assume_multiple((at - start) // 2, _CHUNK)
                    memory[at : at + _CHUNK].store(source.load())
        if design.is_async:
            nv.commit_copies()

    def multiply(slot: Any, between: Any = lambda: None) -> None:
        of_a = design.offset(row + lane % 16, lane // 16)
        of_b = design.offset(column + lane % 8 + lane // 16 * 8, lane // 8 % 2) + tile_bytes
        base, together, loaded = start + 2 * slot * tile_bytes, design.b_matrices // 2, {}

        def left_operand(m: int, k: int) -> Any:
            if design.reloads or ("a", m, k) not in loaded:
                loaded["a", m, k] = _load_matrices(base + design.moved(of_a, m * _MMA_M, 2 * k), 4)
            return loaded["a", m, k]

        def right_operand(n: int, k: int) -> Any:
            first = n - n % together
            if design.loops == "mnk" or ("b", first, k) not in loaded:
                at = base + design.moved(of_b, first * _MMA_N, 2 * k)
                loaded["b", first, k] = _load_matrices(at, design.b_matrices)
            return loaded["b", first, k][2 * (n - first) :][:2]

        if not design.loops:
            [left_operand(m, k) for k, m in product(ks, ms)]
            [right_operand(n, k) for k, n in product(ks, ns)]
            between()
        order = [(m, n, k) for k, m, n in product(ks, ms, ns)]
        for m, n, k in sorted(order) if design.loops == "mnk" else order:
            if design.loops == "km":
                [right_operand(each, k) for each in ns]
            sums[m, n] = _mma(sums[m, n], left_operand(m, k), right_operand(n, k), design.dtype)

    steps, ahead = a.columns // depth, stages - 1
    for step in nv.unroll(range(ahead)):
        fetch(step, step)
    if design.refills_late:
        for step in range(steps):
            nv.wait_copies(ahead - 1)
            nv.sync_threads()
            later = step + ahead
            multiply(step % stages, lambda: fetch(min(later, steps - 1), later % stages))  # noqa: B023
    else:
        for step in range(steps - ahead):
            nv.sync_threads()
            fetch(step + ahead, (step + ahead) % stages)
            nv.wait_copies(ahead)
            nv.sync_threads()
            multiply(step % stages)
        for remaining in nv.unroll(range(ahead, 0, -1)):
            nv.wait_copies(remaining - 1)
            nv.sync_threads()
            multiply((steps - remaining) % stages)
    nv.wait_copies()
    for i, j, pair in _pairs(sums, _MMA_M, _MMA_N):
        out = c.run(top + row + i, left + column + j, 2)
        out.store(nv.vector(pair).astype(out.dtype))
