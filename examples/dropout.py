"""Dropout that stores no mask: given the same seed, the backward pass makes it again."""

import numpy as np

import nvdsl as nv

THREADS, TILE = 128, 1024


@nv.kernel
def drop(x: nv.Tensor, out: nv.Tensor, p: float, scale: float, seed: int) -> None:
    start = nv.block_idx.x * TILE
    values = nv.load_fragment(x[start : start + TILE], scope="block")
    # A thread holds neighbours, so four of its numbers come from one Philox counter.
    keep = nv.rand(seed, start + values.indices[0]) >= p
    nv.where(keep, nv.f32(values) * scale, 0).store(out, start)


def dropout(x: np.ndarray, p: float, seed: int) -> np.ndarray:
    out, scale = np.empty(x.shape, x.dtype), 1 / (1 - p) if p < 1 else 0.0
    drop[nv.ceil_div(x.size, TILE), THREADS](x.reshape(-1), out.reshape(-1), p, scale, seed)
    return out


def uniform_by_numpy(seed: int, count: int) -> np.ndarray:
    """What `nv.rand(seed, i)` is for each `i` below `count`."""
    mask = 0xFFFFFFFF
    a: np.ndarray = np.arange(nv.ceil_div(count, 4), dtype=np.uint64)
    b = c = d = a * 0
    for n in range(10):
        low, high = (seed + n * 0x9E3779B9) & mask, ((seed >> 32) + n * 0xBB67AE85) & mask
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ low, q & mask, p >> 32 ^ d ^ high, p & mask
    words = np.stack([a, b, c, d], axis=1).astype(np.uint32).ravel()
    return (words[:count] >> 8) / 2**24


def main() -> None:
    x, gradient = np.random.default_rng().standard_normal((2, 37, 271)).astype(np.float16)
    p, seed = 0.25, 0x123456789ABCDEF
    keep = uniform_by_numpy(seed, x.size).reshape(x.shape) >= p
    for array in x, gradient:
        expected = np.where(keep, array.astype(np.float32) / (1 - p), 0)
        np.testing.assert_allclose(dropout(array, p, seed), expected, rtol=1e-3, atol=1e-7)
    sass = drop.compile(x.flatten(), x.flatten(), p, 1.0, seed, block=THREADS).sass
    assert "LDG.E.128" in sass and "STG.E.128" in sass
    print(f"dropped {1 - keep.mean():.1%} of {x.size} numbers, forwards and backwards")


if __name__ == "__main__":
    main()
