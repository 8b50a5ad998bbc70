"""Warps, barriers, atomics and clusters, from nvcc."""

import numpy as np

from tests.conformance.arrays import DTYPES, any_bits, blank, summable
from tests.conformance.case import Output, Trial, case

PROGRAM = "cuda/cooperation"


def by_thread(kernel, x, row, kind="s32", extra=()):
    """One block; `row(lane, values of the warp)` lists what a thread puts in its column of y."""
    want = np.array([row(t % 32, x[t // 32 * 32 :][:32]) for t in range(len(x))], np.int64).T
    y = blank(want.shape, kind)
    return Trial(kernel, (x, y, *extra), [Output(y, want.copy())], block=len(x))


def mask_of(flags):
    return sum(1 << lane for lane in np.flatnonzero(flags).tolist())


@case(PROGRAM, delta=[1, 5, 16], width=[32, 8])
def shuffles(rng, delta, width):
    def row(lane, warp):
        first, place, partner = lane - lane % width, lane % width, lane ^ delta
        up = lane - delta if place >= delta else lane
        down = lane + delta if place + delta < width else lane
        # A butterfly may reach back into an earlier segment, but not forward.
        across = partner if partner < first + width else lane
        return warp[[first + warp[lane] % width, up, down, across]]

    return by_thread("shuffles", any_bits(rng, 64, "s32"), row, extra=(delta, width))


@case(PROGRAM)
def votes(rng):
    x = np.concatenate([rng.integers(*span, 32, np.int32) for span in [(0, 8), (0, 4), (4, 8)]])

    def row(lane, warp):
        flags = int(any(warp > 5)) + 2 * all(warp > 0) + 4 * (len(set(warp < 4)) == 1)
        equals, same = mask_of(warp == warp[lane]), len(set(warp // 4)) == 1
        block = [np.count_nonzero(x & 2), 1 + 2 * all(x) + 4 * any(x == 7)]
        return [mask_of(warp & 1), flags, equals, equals, same * (2**32 - 1), same, *block]

    return by_thread("votes", x, row, "u32")


@case(PROGRAM)
def masked_reductions(rng):
    def row(lane, warp):
        v = warp[warp % 2 == warp[lane] % 2]
        bitwise = [np.bitwise_and.reduce(v | 0xFFF0), np.bitwise_or.reduce(v & 0x11)]
        return [v.sum(), v.min(), v.view("u4").max(), *bitwise, np.bitwise_xor.reduce(v)]

    return by_thread("masked_reductions", any_bits(rng, 64, "s32"), row)


@case(PROGRAM)
def shuffle_across_branches(rng):
    def row(lane, warp):
        return [warp[lane ^ 1] if warp[lane] & 1 else ~warp[lane ^ 2]]

    return by_thread("shuffle_across_branches", any_bits(rng, 64, "s32"), row)


@case(PROGRAM)
def tile_groups(rng):
    def row(lane, warp):
        eight, alike = warp[lane // 8 * 8 :][:8], warp % 4 == warp[lane] % 4
        return [eight[: lane % 8 + 1].sum(), eight.max(), alike[:lane].sum(), warp[alike].sum()]

    return by_thread("tile_groups", any_bits(rng, 64, "s32"), row)


@case(PROGRAM)
def tree_sum(rng):
    x, y = any_bits(rng, (3, 128), "s32"), blank(3, "s32")
    return Trial("tree_sum", (x, y), [Output(y, x.sum(1))], grid=3)


@case(PROGRAM)
def named_barriers(rng):
    x, y = any_bits(rng, (4, 32), "s32"), blank((4, 32), "s32")
    return Trial("named_barriers", (x, y, 4), [Output(y, x[:, ::-1].copy())], block=96)


@case(PROGRAM)
def mbarrier_drop(rng):
    x, y = any_bits(rng, 64, "s32"), blank(32, "s32")
    want = (x + x[::-1])[np.arange(32) ^ 1]
    return Trial("mbarrier_drop", (x, y), [Output(y, want)], block=64)


@case(PROGRAM, space=["global", "shared"])
def integer_atomics(rng, space):
    x = any_bits(rng, 64, "u32")
    cells = np.array([5, 5, 0, 0, 2**32 - 1, 0, 9, 3, 3, 1], np.uint32)
    want = [
        5 + int(x.sum()),
        5 - int(x.sum()),
        x.view("i4").min(),
        x.max(),
        np.bitwise_and.reduce(x | x >> 1 | x >> 2 | x >> 3 | 0xFF),
        np.bitwise_or.reduce(x & x >> 1 & x >> 2 & x >> 3 & 0xFFFF),
        np.bitwise_xor.reduce(x) ^ 9,
        (3 + 64) % 37,
        (3 - 64) % 37,
        np.prod(x | 1, dtype=np.uint32),
    ]
    grid, block = (2, 32) if space == "global" else (1, 64)
    outputs = [Output(cells, np.array(want, np.int64))]
    return Trial(f"{space}_atomics", (x, cells), outputs, grid, block)


@case(PROGRAM)
def typed_atomics(rng):
    x = summable(rng, (24, 4), "f32")
    sums, count = x.sum(0), np.full(4, 24)
    wants = {
        "f32": np.column_stack([sums, 0 - sums, 2 * sums, count]),
        "f64": sums,
        "f16": sums,
        "bf16": np.column_stack([sums, count]),
        "s64": np.array([x.sum(), x.min()]).astype(np.int64) << 33,
    }
    outputs = [Output(np.zeros(want.shape, DTYPES[kind]), want) for kind, want in wants.items()]
    return Trial("typed_atomics", (x, *(output.array for output in outputs)), outputs, 3, 32)


@case(PROGRAM)
def tickets(rng):
    counter, drawn, handed = np.zeros(1, np.uint32), blank(150, "u32"), np.zeros(151, np.uint32)
    outputs = [Output(array, np.arange(len(array)), settle=np.sort) for array in (drawn, handed)]
    return Trial("tickets", (counter, drawn, handed), outputs, grid=3, block=50)


@case(PROGRAM)
def last_block(rng):
    x, total = any_bits(rng, (6, 32), "s32"), blank(1, "s32")
    args = (x, blank(6, "s32"), np.zeros(1, np.uint32), total)
    return Trial("last_block", args, [Output(total, x.sum()[None])], grid=6, block=32)


@case(PROGRAM)
def chained_scan(rng):
    x, sums = any_bits(rng, 7, "s32"), blank(7, "s32")
    args = (x, sums, np.zeros(7, np.int32), np.zeros(1, np.int32))
    return Trial("chained_scan", args, [Output(sums, x.cumsum())], grid=7, block=1)


@case(PROGRAM)
def lane_lock(rng):
    x, total = any_bits(rng, 12, "s32"), np.zeros(1, np.int32)
    args = (x, total, np.zeros(1, np.int32))
    return Trial("lane_lock", args, [Output(total, x.sum()[None])], grid=2, block=6)


@case(PROGRAM)
def cluster_geometry(rng):
    out, (y, x) = blank((6, 4, 4), "u32"), np.indices((6, 4))
    rank, place = x % 2 + 2 * (y % 3), x % 2 + 100 * (y % 3)
    want = np.dstack([rank + 600, place, x // 2 + 100 * (y // 3), 0 * x + 302])
    return Trial("cluster_geometry", (out,), [Output(out, want)], (4, 6), 1, (2, 3))


@case(PROGRAM)
def distributed_shared(rng):
    x, y, counts = any_bits(rng, (2, 4, 32), "s32"), blank((2, 4, 32), "s32"), blank((2, 32), "s32")
    outputs = [
        Output(y, np.roll(x[..., ::-1], -1, 1)),
        Output(counts, np.array([np.bincount(part.ravel() & 31, minlength=32) for part in x])),
    ]
    return Trial("distributed_shared", (x, y, counts), outputs, grid=8, block=32, cluster=4)


@case(PROGRAM)
def async_exchange(rng):
    x, y = any_bits(rng, (2, 2, 32), "u32"), blank((2, 2, 32), "u32")
    peer = x[:, ::-1]
    want = peer ^ peer[..., ::-1] * 3 ^ peer.sum(2, np.uint32, keepdims=True)
    return Trial("async_exchange", (x, y), [Output(y, want)], grid=4, block=32, cluster=2)


@case(PROGRAM)
def remote_arrive(rng):
    x, y = any_bits(rng, (2, 2, 32), "s32"), blank((2, 2, 32), "s32")
    outputs = [Output(y, x[:, ::-1, ::-1].copy())]
    return Trial("remote_arrive", (x, y), outputs, grid=4, block=32, cluster=2)


@case(PROGRAM)
def grid_barrier(rng):
    x, y = summable(rng, 3 * 64, "s32"), blank(3 * 64, "s32")
    return Trial("grid_barrier", (x, y), [Output(y, x[::-1] * 3 + x)], grid=3, block=64)
