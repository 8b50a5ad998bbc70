"""A prefix sum of any length, in three launches: block totals, their scan, and the final pass."""

import numpy as np

import nvdsl as nv

BLOCK = 256


@nv.kernel
def block_totals(x: nv.Tensor, totals: nv.Tensor) -> None:
    i = nv.block_idx.x * BLOCK + nv.thread_idx.x
    total = nv.block_reduce(x[i] if i < len(x) else 0)
    if nv.thread_idx.x == 0:
        totals[nv.block_idx.x] = total


@nv.kernel
def totals_to_offsets(totals: nv.Tensor) -> None:
    carry = 0
    for start in range(0, len(totals), BLOCK):
        i = start + nv.thread_idx.x
        own = totals[i] if i < len(totals) else 0
        offset = nv.block_scan(own, initial=carry)
        if i < len(totals):
            totals[i] = offset
        carry += nv.block_reduce(own)


@nv.kernel
def scan_blocks(x: nv.Tensor, offsets: nv.Tensor, out: nv.Tensor) -> None:
    i = nv.block_idx.x * BLOCK + nv.thread_idx.x
    running = nv.block_scan(x[i] if i < len(x) else 0)
    if i < len(x):
        out[i] = offsets[nv.block_idx.x] + running


@nv.host
def cumulative_sum(x: nv.Tensor, out: nv.Tensor) -> None:
    blocks = nv.ceil_div(len(x), BLOCK)
    totals = nv.empty(blocks, out.dtype)
    block_totals[blocks, BLOCK](x, totals)
    totals_to_offsets[1, BLOCK](totals)
    scan_blocks[blocks, BLOCK](x, totals, out)


def main() -> None:
    x = np.random.default_rng().integers(-100, 100, 70_001)
    out = np.empty_like(x)
    cumulative_sum(x, out)
    np.testing.assert_array_equal(out, np.cumsum(x))
    print("last:", out[-1])


if __name__ == "__main__":
    main()
