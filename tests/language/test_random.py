"""Philox, against Random123's known answers and a reference in Python's integers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv

#: From `kat_vectors` in D. E. Shaw Research's Random123: the counter, the key and the result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]
SEED = 0xFEDCBA9876543210


def reference(key, counter):
    """A 64-bit key and a 128-bit counter."""
    x = [counter >> 32 * i & 0xFFFFFFFF for i in range(4)]
    for n in range(10):
        p, q = divmod(0xD2511F53 * x[0], 2**32), divmod(0xCD9E8D57 * x[2], 2**32)
        low, high = (key + n * 0x9E3779B9) % 2**32, ((key >> 32) + n * 0xBB67AE85) % 2**32
        x = [q[0] ^ x[1] ^ low, q[1], p[0] ^ x[3] ^ high, p[1]]
    return x


def word(offset, subsequence=0):
    return reference(SEED, subsequence << 64 | offset % 2**64 // 4)[offset % 4]


def normal(offset):
    radius = math.sqrt(-2 * math.log((word(offset & ~1) + 0.5) / 2**32))
    return radius * (math.cos, math.sin)[offset % 2](2 * math.pi * word(offset | 1) / 2**32)


EXPECTED = {nv.randint: word, nv.rand: lambda n: (word(n) >> 8) / 2**24, nv.randn: normal}


def check(sample, found, offsets):
    expected = [EXPECTED[sample](int(offset)) for offset in np.ravel(offsets)]
    assert_allclose(found.ravel(), expected, rtol=0, atol=1e-4 if sample is nv.randn else 0)


def test_the_published_answers():
    @nv.kernel
    def generate(inputs, out):
        counter, subsequence, key = (inputs[nv.thread_idx.x, i] for i in (0, 1, 2))
        out[nv.thread_idx.x, :4] = nv.vector(nv.philox(key, counter, subsequence))

    words = np.array([[int(w, 16) for w in line.split()] for line in KNOWN_ANSWERS], np.uint32)
    inputs = words[:, :6].copy().view(np.uint64)
    generate[1, 3](inputs, out := np.zeros((3, 4), np.uint32))
    assert_array_equal(out, words[:, 6:])
    by_python = [reference(key, high << 64 | low) for low, high, key in inputs.tolist()]
    assert_array_equal(by_python, words[:, 6:])


@pytest.mark.parametrize("sample", EXPECTED, ids=lambda sample: sample.__name__)
def test_a_number_depends_on_its_offset_alone(sample):
    @nv.kernel
    def generate(starts, seed, out):
        i = nv.thread_idx.x
        start = starts[i]
        out[i, 0] = sample(seed, start)
        out[i, 1:4] = sample(seed, start, 3)
        out[i, 4:7] = sample(seed, start * 2, 3)
        out[i, 7:12] = sample(seed, start * 4, 5)
        out[i, 12:14] = sample(seed, nv.vector([start, start + 6]))
        out[i, 14] = sample(SEED, 2**40 + 3)

    starts = [*range(-3, 6), 2**34 - 1, 2**60 + 2]
    generate[1, len(starts)](np.array(starts), np.uint64(SEED), out := np.zeros((len(starts), 15)))
    for n, row in zip(starts, out, strict=True):
        runs = (n, 1), (n, 3), (2 * n, 3), (4 * n, 5), (n, 1), (n + 6, 1), (2**40 + 3, 1)
        check(sample, row, [first + i for first, count in runs for i in range(count)])


def test_fragments_and_subsequences():
    @nv.kernel
    def generate(out):
        tile = nv.load_fragment(out[0, :16, :8], scope="warp")
        offsets = tile.row_indices * 8 + tile.column_indices
        nv.randint(SEED, offsets, subsequence=2**33).store(out[0])
        for i, words in enumerate(nv.randint(SEED, 4 * offsets, 4)):
            words.store(out[1 + i])

    generate[1, 32](out := np.zeros((5, 16, 8), np.uint32))
    assert out[0].ravel().tolist() == [word(n, 2**33) for n in range(128)]
    check(nv.randint, out[1:].transpose(1, 2, 0), range(512))


def test_the_distributions():
    @nv.kernel
    def generate(uniform, gaussian):
        i = (nv.block_idx.x * 256 + nv.thread_idx.x) * 4
        uniform[i : i + 4], gaussian[i : i + 4] = nv.rand(1, i, 4), nv.randn(2, i, 4)

    n = 2**16
    generate[n // 1024, 256](
        uniform := np.zeros(n, np.float32), gaussian := np.zeros(n, np.float32)
    )
    assert uniform.min() >= 0 and uniform.max() < 1
    for numbers in uniform, [(1 + math.erf(x / 2**0.5)) / 2 for x in gaussian.tolist()]:
        # Kolmogorov and Smirnov's test, at a significance of 0.1%.
        assert abs(np.sort(numbers) - np.arange(n) / n).max() < 1.95 / n**0.5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0.5, 0), "the seed must be an integer"),
        ((0, None), "the offset must be an integer"),
        ((2**64, 0), "the seed is 18446744073709551616"),
        ((0, 0, 0), "count is 0"),
    ],
)
def test_bad_arguments(arguments, words):
    @nv.kernel
    def generate():
        nv.rand(*arguments)

    with pytest.raises(nv.CompileError, match=words):
        generate.compile()
