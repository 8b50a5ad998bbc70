"""A softmax whose blocks each hold a row in registers, as that of Gluon's tutorial does."""

import math
import operator
from functools import reduce
from typing import Any

import nvdsl as nv
from benchmarks.published.points import Work


@nv.kernel
def _softmax_kernel(
    x: nv.Tensor, out: nv.Tensor, columns: nv.Const[int], warps: nv.Const[int]
) -> None:
    partials = nv.shared((2, warps), nv.f32)

    def over_block(value: Any, combine: Any, slot: int) -> Any:
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, nv.shuffle_xor(value, distance))
        if warps == 1:
            return value
        if nv.lane_idx == 0:
            partials[slot, nv.warp_idx] = value
        nv.sync_threads()
        return reduce(combine, [partials[slot, each] for each in range(warps)])

    first = nv.block_idx.x * columns + 4 * nv.thread_idx.x
    starts = [nv.u32(first) + each for each in range(0, columns, 128 * warps)]
    runs = [x[at : at + 4].load() for at in starts]
    row_max = over_block(reduce(nv.maximum, runs).max(), nv.maximum, 0)
    runs = [nv.exp2((each - row_max) * math.log2(math.e)) for each in runs]
    scale = 1 / over_block(reduce(operator.add, runs).sum(), operator.add, 1)
    for at, each in zip(starts, runs, strict=True):
        out[at : at + 4].store(each * scale)


def row_softmax(x: nv.DeviceArray) -> Work:
    (rows, columns), out = x.shape, nv.empty(x.shape, x.dtype)
    warps = 1 if columns <= 2048 else 4

    def work() -> nv.DeviceArray:
        _softmax_kernel[rows, 32 * warps](x.reshape(-1), out.reshape(-1), columns, warps)
        return out

    return work
