"""Cross-entropy and its gradient in one kernel, which overwrites the logits with the gradient.

With GPT-2's odd vocabulary, seven rows in eight do not start on 16 bytes. So the first tile of a
row starts a little before it, where memory is aligned, and is clipped like the last.
"""

import numpy as np

import nvdsl as nv

TILE, THREADS, VOCABULARY = 4096, 256, 50_257


@nv.kernel
def cross_entropy(logits, labels, losses):
    row, label = logits[nv.block_idx.x], labels[nv.block_idx.x]
    first, vector = nv.block_idx.x * logits.strides[0], 16 // logits.dtype.itemsize
    tiles = range(first // vector * vector, first + len(row), TILE)
    row_max, total, picked = nv.f32(-3e38), nv.f32(0), nv.f32(row[label])
    for at in tiles:
        x = nv.f32(nv.load_fragment(row, at - first, TILE, scope="block", fill=-np.inf))
        before, row_max = row_max, max(row_max, x.max(axis=None))
        total = total * nv.exp(before - row_max) + nv.exp(x - row_max).sum(axis=None)
    for at in tiles:
        x = nv.f32(nv.load_fragment(row, at - first, TILE, scope="block"))
        is_label = at - first + x.indices[0] == label
        (nv.exp(x - row_max) / total - is_label).store(row, at - first)
    if nv.thread_idx.x == 0:
        losses[nv.block_idx.x] = row_max - picked + nv.log(total)


def main() -> None:
    rng = np.random.default_rng()
    logits = (4 * rng.standard_normal((3, VOCABULARY))).astype(nv.bf16)
    labels, losses = np.array([0, 31_415, VOCABULARY - 1]), np.zeros(3, np.float32)
    exact = np.exp(logits.astype(np.float64))
    exact /= exact.sum(1, keepdims=True)
    cross_entropy[len(logits), THREADS](logits, labels, losses)
    np.testing.assert_allclose(losses, -np.log(exact[range(3), labels]), rtol=1e-5)
    exact[range(3), labels] -= 1
    np.testing.assert_allclose(logits.astype(np.float64), exact, rtol=1e-2)
    print("Losses:", losses)


if __name__ == "__main__":
    main()
