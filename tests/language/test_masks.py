"""Masked and clipped loads and stores of vectors."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run


def padded(x, shape, fill):
    return np.pad(
        x, [(0, n - side) for n, side in zip(shape, x.shape, strict=True)], constant_values=fill
    )


@pytest.mark.parametrize(
    ("dtype", "part"),
    [(np.float16, np.s_[:, :21]), (np.int64, np.s_[::-1, 1:22]), (np.bool_, np.s_[:, 41::-2])],
    ids=["aligned", "unaligned", "strided"],
)
def test_what_is_out_of_range_is_filled_or_left_out(rng, dtype, part):
    @nv.kernel
    def kernel(x, seen):
        row, i = nv.thread_idx.y, nv.thread_idx.x * 8
        view = x[row, i : i + 8]
        seen[row, i : i + 8] = view.load(fill=True)
        view.store(nv.arange(i, i + 8) % 3 == 0, clip=True)

    whole, seen = rng.integers(0, 9, (3, 48)).astype(dtype), np.zeros((4, 32), dtype)
    before, after = whole.copy(), whole.copy()
    after[part] = np.arange(21) % 3 == 0
    kernel[1, (4, 4)](whole[part], seen)
    assert_array_equal(seen, padded(before[part], seen.shape, 1))
    assert_array_equal(whole, after)


@pytest.mark.parametrize("home", ["global", "streaming", "shared", "swizzled", "local"])
def test_a_mask_chooses_the_elements(rng, home):
    cache = home if home == "streaming" else None

    def kernel(x, masks, seen):
        t = nv.thread_idx.x
        if home == "local":
            row = nv.local(16, nv.f32)
        elif home in ("shared", "swizzled"):
            row = nv.shared((16, 16), nv.f32, swizzle=32 if home == "swizzled" else None)[t]
        else:
            row = x[t]
        row[:16] = x[t, :16].load()
        mask = masks[t, :12].load()
        seen[t, :12] = row[4:16].load(mask=mask, fill=-nv.f32(nv.arange(12)), cache=cache)
        row[4:16].store(7, mask=mask, cache=cache)
        x[t, :16] = row[:16].load()

    x, masks = rng.random((16, 16), np.float32), rng.random((16, 12)) < 0.5
    masks[0], masks[1] = True, False
    before, seen = x.copy(), np.zeros((16, 12), np.float32)
    run(kernel, x, masks, seen, block=16)
    assert_array_equal(seen, np.where(masks, before[:, 4:], -np.arange(12)))
    assert_array_equal(x, np.hstack([before[:, :4], np.where(masks, 7, before[:, 4:])]))


def test_what_is_masked_off_may_be_out_of_range():
    def kernel(x, seen):
        t = nv.thread_idx.x
        seen[0, t, :4] = x[t, :4].load(mask=t < len(x))
        seen[1, t, :4] = x[0, 4 * t : 4 * t + 4].load(mask=nv.arange(4) + 4 * t < 6, fill=-1)
        seen[2, t, 0] = x.at(t, 1).load(mask=t < len(x), fill=-1)
        seen[2, t, 1] = x.at(1, 2 * t).load(fill=-1)

    x, seen = np.arange(12).reshape(2, 6), np.zeros((3, 4, 4), np.int64)
    run(kernel, x, seen, block=4)
    assert_array_equal(seen[0], padded(x[:, :4], (4, 4), 0))
    assert_array_equal(seen[1].ravel(), padded(x[0], (16,), -1))
    assert_array_equal(seen[2, :, :2].T, [padded(v, (4,), -1) for v in (x[:, 1], x[1, ::2])])


def test_a_slice_keeps_its_length_past_an_axis_of_known_size():
    def kernel(x, seen):
        tile = nv.shared(6, nv.i64)
        for i in nv.unroll(range(0, 12, 4)):
            tile[i : i + 4].store(x[i : i + 4].load(), clip=True)
            seen[i : i + 4] = tile[i : i + 4].load(fill=-1)

    x, seen = np.arange(12), np.zeros(12, np.int64)
    run(kernel, x, seen)
    assert_array_equal(seen, padded(x[:6], (12,), -1))


def test_a_host_program_clips_too():
    @nv.host
    def program(x):
        x[4:8].store(x[4:8].load(fill=10).sum(), clip=True)

    x = np.arange(8)
    program(x[:6])
    assert x.tolist() == [0, 1, 2, 3, 29, 29, 6, 7]


def test_a_whole_vector_is_one_instruction():
    @nv.kernel
    def kernel(x, y, n):
        i = nv.thread_idx.x * 8
        y[i : i + 8].store(x[i : i + 8].load(fill=0), mask=nv.arange(i, i + 8) < n)

    compiled = kernel.compile(np.zeros(9, np.float16), np.zeros(9, np.float16), 9, block=2)
    assert "vector.maskedload" in compiled.mlir and "vector.maskedstore" in compiled.mlir
    assert re.findall(r"(LDG|STG)\.E\.128", compiled.sass) == ["LDG", "STG"]
    assert compiled.resources.stack_bytes == 0


def reads_a_row_afterwards(x, i):
    row = x[i, :4]
    return row.load(fill=0) + row.load()


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(
    ("read", "i", "message"),
    [
        (lambda x, i: x[0, i : i + 4].load(mask=nv.arange(4) < 3), 4, "needs 3 .* leaves it 2"),
        (lambda x, i: x[i, :4].load(mask=nv.arange(4) == 2), 2, "the index is 2"),
        (lambda x, i: x[0, i : i + 4].load(fill=0), -1, "counts from the end.*-1:3"),
        (lambda x, i: x[:, i : i + 4][0].load(fill=0), -1, "counts from the end"),
        (lambda x, i: x[0, (j := nv.u32(i)) : j + 4].load(fill=0), -1, "wrapped: it is 4294967295"),
        (reads_a_row_afterwards, 2, "the index is 2"),
    ],
)
def test_an_element_that_is_on_must_be_in_range(read, i, message):
    def kernel(x, out, i):
        out[:4] = read(x, i)

    with pytest.raises(nv.KernelError, match=message):
        run(kernel, np.zeros((2, 6)), np.zeros(4), i)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: x[:4].load(mask=nv.arange(8) < 2), "the mask is a vector of 8 of bool"),
        (lambda x: x[:4].load(mask=nv.arange(4)), "the mask is a vector of 4 of i64"),
        (lambda x: x[:4].load(fill=0.5), "the fill is a float"),
        (lambda x: x[:4].load(fill=nv.arange(2)), "fills with a vector of 2"),
        (lambda x: x.load(fill=0), "length is not known"),
        (lambda x: x[4:0:-1].load(fill=0), "cannot run backwards"),
        (lambda x: x[:4].store(x[4:8], clip=True), "Read it first"),
        (lambda x: x[:4].store(0, clip=x[0] > 0), "clip is"),
        (lambda x: nv.arange(len(x.shape), x.shape[0]), "not known at compile time"),
        (lambda x: nv.arange(10**9), "from 1 to 256"),
    ],
)
def test_refusals(use, message):
    def kernel(x):
        use(x)

    with refused(message):
        run(kernel, np.arange(8))


def test_arange_is_pythons_range():
    def kernel(out, i: nv.u8):
        out[:9] = [*nv.arange(3), *nv.arange(i, i + 5, 2), *nv.arange(i + 5, i - 1, -2)]

    out = np.zeros(9, np.int64)
    run(kernel, out, 7)
    assert out.tolist() == [*range(3), *range(7, 12, 2), *range(12, 6, -2)]
