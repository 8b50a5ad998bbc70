"""Kernels whose every step costs one hardware quantity, and little else.

Each function takes a number of steps, and gives a `Probe`. The difference between the times of two
lengths leaves out the launch, the setup and the first misses.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nvdsl as nv

LINE_BYTES, VECTOR_WORDS, THREADS = 128, 4, 1024
#: What a block's threads read with one 16-byte load each.
BLOCK_BYTES = THREADS * VECTOR_WORDS * 4
STAGES, BOX_ROWS = 8, 128
WGMMA_N = 256


class Probe(NamedTuple):
    work: Callable[[], object]
    out: nv.DeviceArray
    #: What NumPy says that `out` then holds.
    expected: Callable[[], np.ndarray]

    def check(self):
        out = self.out.numpy()
        if out.dtype.kind == "f":
            np.testing.assert_allclose(out, self.expected(), rtol=1e-5)
        else:
            assert (out == self.expected()).all()


def random_words(*shape):
    return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)


def opaque_zero():
    """In an index, it stops ptxas from working out a shared address anew in every step."""
    return nv.block_idx.x


@nv.kernel
def _chase_global(ring, out, steps, cache: nv.Const[str]):
    # These are whole addresses, so no arithmetic stands between two loads.
    address = ring[0]
    for _ in nv.unroll(range(steps), 16):
        address = nv.ptx(f"ld.global{cache}.u64 $0, [$1];", address, returns=nv.i64)
    out[0] = address - ring[0]


def chase_global(steps, cache, lines):
    """Dependent loads, round a ring of cache lines in a random order. `cache` is PTX's."""
    words = LINE_BYTES // 8
    ring, out = nv.empty(lines * words, nv.i64), nv.empty(1, nv.i64)
    order = np.r_[0, 1 + np.random.default_rng(0).permutation(lines - 1)] * words
    links = np.zeros(ring.shape, np.int64)
    links[order] = ring._view.address + 8 * np.roll(order, -1)
    ring.copy_from(links)
    return Probe(
        lambda: _chase_global[1, 1](ring, out, steps, cache),
        out,
        lambda: 8 * (order[(steps + 1) % lines] - order[1]),
    )


@nv.kernel
def _chase_shared(out, steps):
    ring = nv.shared(31, nv.u32)
    first = address = nv.ptx("mov.u32 $0, $1;", ring, returns=nv.u32)
    for i in nv.unroll(range(31)):
        ring[i] = first + (i + 1) % 31 * 4
    for _ in nv.unroll(range(steps), 16):
        address = nv.ptx("ld.shared.u32 $0, [$1];", address, returns=nv.u32)
    out[0] = address - first


def chase_shared(steps):
    out = nv.empty(1, nv.u32)
    return Probe(lambda: _chase_shared[1, 1](out, steps), out, lambda: steps % 31 * 4)


@nv.kernel
def _copy_tiles(x: nv.TensorMap, out, steps, boxes: nv.Const[int], stages: nv.Const[int]):
    tiles, loaded = nv.shared(x.tile, stages=stages), nv.mbarriers(stages)
    slots = [
        (tiles[i + opaque_zero()], loaded[i + opaque_zero()]) for i in nv.unroll(range(stages))
    ]
    if not nv.elect_one():
        return

    def load(tile, full, step):
        full.arrive(expect_bytes=x.tile.nbytes)
        x.load(tile, (step % boxes * x.box[0], 0), full)

    for stage, (tile, full) in enumerate(slots):
        load(tile, full, stage)
    for first in range(stages, stages + steps, 2 * stages):
        for offset, (tile, full) in enumerate(slots * 2):
            full.wait(offset // stages)
            load(tile, full, first + offset)
    for _, full in slots:
        full.wait(0)
    out[0] = tiles[stages - 1, 0, 0]


def copy_tiles(steps, rows, boxes, stages):
    """One thread's TMA loads of so many 128-byte rows, with `stages` of them in flight."""
    x, out = random_words(boxes * rows, LINE_BYTES // 4), nv.empty(1, nv.u32)
    mapped = nv.TensorMap(nv.to_device(x), box=(rows, x.shape[1]), swizzle=None)
    return Probe(
        lambda: _copy_tiles[1, 32](mapped, out, steps, boxes, stages),
        out,
        lambda: x[(stages + steps - 1) % boxes * rows, 0],
    )


@nv.kernel
def _read_global(x, out, steps, last_row):
    thread = nv.block_idx.x * THREADS + nv.thread_idx.x
    i, total = thread * VECTOR_WORDS, nv.vector([nv.u32(0)] * VECTOR_WORDS)
    for step in nv.unroll(range(steps), 4):
        total += x[nv.u32(step & last_row), i : i + VECTOR_WORDS].load(cache="global")
    out[thread] = total.sum()


def read_global(steps, rows, blocks):
    """Each step reads a row past L1. `rows` is a power of two."""
    x, out = random_words(rows, blocks * BLOCK_BYTES // 4), nv.empty(blocks * THREADS, nv.u32)
    on_device = nv.to_device(x)
    return Probe(
        lambda: _read_global[blocks, THREADS](on_device, out, steps, rows - 1),
        out,
        lambda: x[np.arange(steps) % rows].reshape(steps, -1, VECTOR_WORDS).sum((0, 2), np.uint32),
    )


@nv.kernel
def _copy_global(x, out):
    i = (nv.block_idx.x * THREADS + nv.thread_idx.x) * VECTOR_WORDS
    for top in nv.unroll(range(0, len(x), 4), 1):
        rows = [x[top + row, i : i + VECTOR_WORDS].load() for row in range(4)]
        for row, words in enumerate(rows):
            out[top + row, i : i + VECTOR_WORDS] = words


def copy_global(steps, blocks):
    x = random_words(steps, blocks * BLOCK_BYTES // 4)
    on_device, out = nv.to_device(x), nv.empty(x.shape, nv.u32)
    return Probe(lambda: _copy_global[blocks, THREADS](on_device, out), out, lambda: x)


@nv.kernel
def _read_shared(x, out, steps):
    tile, thread = nv.shared((THREADS, VECTOR_WORDS), nv.u32), nv.thread_idx.x
    tile[thread] = x[thread, :VECTOR_WORDS].load()
    nv.sync_threads()
    total = nv.u32(0)
    for _ in nv.unroll(range(steps), 8):
        text = "ld.volatile.shared.v4.u32 {$0, $1, $2, $3}, [$4];"
        total += sum(nv.ptx(text, tile[thread], returns=[nv.u32] * VECTOR_WORDS))
    out[thread] = total


def read_shared(steps):
    x, out = random_words(THREADS, VECTOR_WORDS), nv.empty(THREADS, nv.u32)
    on_device = nv.to_device(x)
    return Probe(
        lambda: _read_shared[1, THREADS](on_device, out, steps),
        out,
        lambda: x.sum(1, np.uint32) * np.uint32(steps),
    )


@nv.func
def _tiles(a, b, rows):
    tile_a = nv.shared((rows, 64), nv.f16, swizzle=128)
    tile_b = nv.shared((WGMMA_N, 64), nv.f16, swizzle=128)
    row, column = divmod(nv.thread_idx.x, 16)
    for tile, source in (tile_a, a), (tile_b, b):
        for top in nv.unroll(range(0, len(tile), 8), 1):
            tile[top + row, column] = source[top + row, column]
    nv.fence_async_proxy()
    nv.sync_threads()
    return tile_a, tile_b


@nv.kernel
def _wgmma(a, b, out, steps, waits: nv.Const[bool]):
    tile_a, tile_b = _tiles(a, b, 64)
    acc = nv.accumulator((64, WGMMA_N))
    for _ in nv.unroll(range(steps // 4), 1):
        for _ in nv.unroll(range(4)):
            acc += tile_a[:, :16] @ tile_b[:, :16].T
            if waits:
                nv.wait_products()
    acc.wait().sum().store(out)


@nv.kernel
def _tcgen05(a, b, out, steps):
    acc, done = nv.tensor_memory((128, WGMMA_N)), nv.mbarriers(1)[0]
    acc[...] = 0
    tile_a, tile_b = _tiles(a, b, 128)
    if nv.warp_idx == 0 and nv.elect_one():
        for _ in nv.unroll(range(steps // 4), 1):
            for _ in nv.unroll(range(4)):
                acc += tile_a[:, :16] @ tile_b[:, :16].T
        done.arrive_after_products()
        done.wait(0)
    nv.sync_threads()
    sum(acc[:, n : n + 64].load().sum(axis=1) for n in range(0, WGMMA_N, 64)).store(out)


@nv.kernel
def _mma_sync(a, b, out, steps):
    left = nv.load_fragment(a[:32, :16], scope="warp")
    right = nv.load_fragment(b[:32, :16], scope="warp")
    acc = nv.accumulator((32, 32), scope="warp")
    for _ in nv.unroll(range(steps), 2):
        acc += left @ right.T
    acc.wait().sum().store(out, 32 * nv.warp_idx)


def _product(launch, m, n, copies, steps, *options):
    a, b = (np.random.default_rng(n).integers(-1, 2, (n, 16)).astype(np.float16) for n in (m, n))
    on_device, out = [*map(nv.to_device, (a, b))], nv.empty(copies * m, nv.f32)
    return Probe(
        lambda: launch(*on_device, out, steps, *options),
        out,
        lambda: np.tile(steps * (a.astype(float) @ b.T).sum(1), copies),
    )


def wgmma(steps, waits):
    """One m64n256k16 in each step, which `waits` for it or not."""
    return _product(_wgmma[1, 128], 64, WGMMA_N, 1, steps, waits)


def tcgen05(steps):
    """One m128n256k16 in each step."""
    return _product(_tcgen05[1, 128], 128, WGMMA_N, 1, steps)


def mma_sync(steps):
    """Two warps on each scheduler, with eight independent m16n8k16 in each step."""
    return _product(_mma_sync[1, 256], 32, 32, 8, steps)


@nv.kernel
def _ex2(x, out, steps):
    value = x[nv.thread_idx.x]
    for _ in nv.unroll(range(steps), 16):
        # The sign is folded into the instruction, and keeps the value finite.
        value = nv.ptx("neg.f32 $0, $1; ex2.approx.ftz.f32 $0, $0;", value, returns=nv.f32)
    out[nv.thread_idx.x] = value


def ex2(steps, warps):
    """A dependent ex2 in each step of each warp."""
    x = np.linspace(-4, 4, 32 * warps, dtype=np.float32)
    on_device, out = nv.to_device(x), nv.empty(x.shape, nv.f32)

    def expected():
        value = x
        for _ in range(steps):
            value = np.exp2(-value)
        return value

    return Probe(lambda: _ex2[1, 32 * warps](on_device, out, steps), out, expected)


@nv.kernel
def _hand_off(out, steps, by_mbarrier: nv.Const[bool]):
    token, barriers = nv.shared(1, nv.i64), nv.mbarriers(2, arrivals=32)
    barriers = [barriers[side + opaque_zero()] for side in (0, 1)]

    def give(side):
        barriers[side].arrive() if by_mbarrier else nv.barrier_arrive(1 + side, 64)

    def take(side, step):
        barriers[side].wait(step) if by_mbarrier else nv.barrier_sync(1 + side, 64)

    if nv.warp_idx == 0:
        token[0] = steps
        for _ in nv.unroll(range(steps // 8), 1):
            for step in nv.unroll(range(8)):
                give(0)
                take(1, step)
    else:
        for _ in nv.unroll(range(steps // 8), 1):
            for step in nv.unroll(range(8)):
                take(0, step)
                give(1)
        out[nv.lane_idx] = token[0]


def hand_off(steps, by_mbarrier):
    """Two warps take turns, so each step has two hand-offs."""
    out = nv.empty(32, nv.i64)
    return Probe(lambda: _hand_off[1, 64](out, steps, by_mbarrier), out, lambda: steps)


@nv.kernel
def _note(out, step):
    out[0] = step


def launches(steps):
    out = nv.empty(1, nv.i64)
    return Probe(lambda: [_note[1, 1](out, i) for i in range(steps)], out, lambda: steps - 1)
