"""The table of tensor-core instructions, against the PTX manual's formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from nvdsl.language.mma import descriptors
from nvdsl.language.mma.operands import tiled
from nvdsl.language.mma.table import INSTRUCTIONS


# By the inputs' bits: the row and column of element i, in thread t of group g.
def a16(g, t, i):
    return g if i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + (8 if i >= 4 else 0)


def a8(g, t, i):
    return g if i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + (16 if i >= 8 else 0)


A = {
    8: a8,
    16: a16,
    32: lambda g, t, i: (g if i in (0, 2) else g + 8, t if i < 2 else t + 4),
    64: lambda g, t, i: (g, t),
}
B = {
    8: lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
    16: lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
    32: lambda g, t, i: (t if i == 0 else t + 4, g),
    64: lambda g, t, i: (t, g),
}


def d(g, t, i):
    return g if i % 4 < 2 else g + 8, i // 4 * 8 + t * 2 + (i & 1)


def assert_follows(layout, formula, shape, warps):
    """Warp w of a warpgroup has rows 16w to 16w + 15."""
    expected = np.zeros((32 * warps, shape[0] * shape[1] // (32 * warps), 2), int)
    for thread, i in itertools.product(*map(range, expected.shape[:2])):
        row, column = formula(thread % 32 >> 2, thread % 4, i)
        expected[thread, i] = row + thread // 32 * 16, column
    assert layout.shape == shape
    np.testing.assert_array_equal(layout.coordinates, expected)


@pytest.mark.parametrize(
    "row",
    [row for row in INSTRUCTIONS if row.a.registers],
    ids=lambda row: f"{row.name}-{row.inputs[0]}",
)
def test_layouts_are_the_manuals(row):
    bits, warps = row.inputs[0].bits, {"warp": 1, "warpgroup": 4}[row.scope]
    assert row.k == {8: 32, 16: 16, 32: 8, 64: 4}[bits]
    assert_follows(row.a.registers, A[bits], (row.m, row.k), warps)
    if row.name == "mma.sync":
        assert_follows(replace(row.b.registers, warp=()), B[bits], (row.k, 8), 1)
        assert row.b.registers.copies == warps
    for n in row.n[0], row.n[-1]:
        assert_follows(tiled(row.d, (row.m, n)), d, (row.m, n), warps)


def test_a_descriptors_fields_are_the_manuals():
    assert descriptors.START_ADDRESS.encode(0x7FFFF) == 0x3FFF
    assert descriptors.LBO.encode(16) == 1 << 16
    assert descriptors.SBO.encode(1024) == 64 << 32
    modes = [descriptors.SWIZZLE_MODES[width] for width in (16, 128, 64, 32)]
    assert list(map(descriptors.SWIZZLE_MODE.encode, modes)) == [0, 1 << 62, 2 << 62, 3 << 62]
