"""Rotary position embedding, in place, for pairs that are neighbours (GPT-J) or halves (Llama)."""

import numpy as np

import nvdsl as nv

HEADS, THREADS = 8, 64


@nv.kernel
def rope(x, cos, sin, positions, head_dim: nv.Const[int], interleaved: nv.Const[bool]):
    """`x` is (tokens, heads, head dim), and `cos` and `sin` are (positions, head dim / 2)."""
    token, head, half = nv.block_idx.x, nv.block_idx.y * HEADS, head_dim // 2
    tile = x[token, head : head + HEADS, :head_dim]
    if interleaved:
        pairs = nv.load_fragment(tile, scope="block")
        a, b = pairs[:, ::2], pairs[:, 1::2]
    else:
        a = nv.load_fragment(tile[:, :half], scope="block")
        b = nv.load_fragment(tile[:, half:], like=a)
    c, s = (nv.f32(nv.load_fragment(t[positions[token], :half], like=a)) for t in (cos, sin))
    rotated = a * c - b * s, a * s + b * c
    tile[:] = nv.stack(rotated, axis=2 if interleaved else 1).reshape(HEADS, head_dim)


def main() -> None:
    rng = np.random.default_rng()
    tokens, heads, head_dim = 5, 12, 128
    angles = np.outer(np.arange(64), 10000 ** -np.linspace(0, 1, head_dim // 2))
    cos, sin = np.cos(angles).astype(np.float16), np.sin(angles).astype(np.float16)
    positions = rng.integers(0, 64, tokens)
    for interleaved, first, second in (
        (True, np.s_[..., ::2], np.s_[..., 1::2]),
        (False, np.s_[..., : head_dim // 2], np.s_[..., head_dim // 2 :]),
    ):
        x = rng.standard_normal((tokens, heads, head_dim)).astype(np.float16)
        expected = (x[first] + 1j * x[second]) * (cos + 1j * sin)[positions, None]
        grid = tokens, nv.ceil_div(heads, HEADS)
        rope[grid, THREADS](x, cos, sin, positions, head_dim, interleaved)
        np.testing.assert_allclose(x[first] + 1j * x[second], expected, atol=4e-3)
    print("Both pairings agree with NumPy.")


if __name__ == "__main__":
    main()
