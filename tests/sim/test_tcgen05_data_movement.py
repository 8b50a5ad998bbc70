"""Loads, stores, copies and shifts of tensor memory, cell by cell."""

import numpy as np
import pytest

from tests.sim import tcgen05
from tests.sim.tcgen05 import COLUMNS, SHARED_BYTES, dump_tmem, fill_tmem, packed, place, vector

pytestmark = pytest.mark.nvdsl_on("b200")

HALF_OFFSET, FIRST_COLUMN = 20, 3
#: The registers of `.x1`, and the lane and column of thread `t`'s register `r`, as in CUTLASS.
SHAPES = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x32bx2": (1, lambda t, r: (t % 16, r)),
    "16x64b": (1, lambda t, r: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * r)),
    "16x128b": (2, lambda t, r: (t // 4 + 8 * (r % 2), t % 4 + 4 * (r // 2))),
    "16x256b": (4, lambda t, r: (t // 4 + 8 * (r // 2 % 2), t % 4 * 2 + r % 2 + 8 * (r // 4))),
}


def noise(blocks=1):
    return np.random.default_rng(0).integers(2**32, size=(blocks, 128, COLUMNS), dtype=np.uint32)


def transfer(shape, packs):
    """The address operands of an `.x4`, its number of registers, and the cell of each."""
    count, first_lane = 4 * SHAPES[shape][0], 16 * (shape != "32x32b")
    thread, register = np.indices((128, count))
    lanes, columns = SHAPES[shape][1](thread % 32, register)
    columns = FIRST_COLUMN + (columns << packs)
    operands = f"[own+{first_lane << 16 | FIRST_COLUMN}]"
    if shape == "16x32bx2":
        operands, columns = f"{operands}, {HALF_OFFSET}", columns + thread % 32 // 16 * HALF_OFFSET
    return operands, count, thread // 32 * 32 + first_lane + lanes, columns


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_load_gives_each_thread_its_cells(shape, packs):
    (operands, count, lanes, columns), tmem = transfer(shape, packs), noise()
    body = f"""{fill_tmem(96)}
tcgen05.ld.sync.aligned.{shape}.x4{".pack::16b" * packs}.b32 {vector(count)}, {operands};
tcgen05.wait::ld.sync.aligned; mov.u64 cursor, row; {tcgen05.store_row(count)} SYNC"""
    expected = tmem[0, lanes, columns]
    if packs:
        expected = expected & 0xFFFF | tmem[0, lanes, columns + 1] << 16
    found = tcgen05.launch(tcgen05.kernel(body), tmem=tmem)
    np.testing.assert_array_equal(found[0, :, :count], expected)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_store_puts_each_register_in_its_cell(shape, packs):
    (operands, count, lanes, columns), tmem = transfer(shape, packs), noise()
    body = f"""{fill_tmem(96)}
tcgen05.st.sync.aligned.{shape}.x4{".unpack::16b" * packs}.b32 {operands}, {vector(count)};
tcgen05.wait::st.sync.aligned; {dump_tmem(96)} SYNC"""
    expected, registers = tmem.copy(), tmem[0, :, 64 : 64 + count]
    expected[0, lanes, columns] = registers & 0xFFFF if packs else registers
    if packs:
        expected[0, lanes, columns + 1] = registers >> 16
    np.testing.assert_array_equal(tcgen05.launch(tcgen05.kernel(body), tmem=tmem), expected)


@pytest.mark.parametrize(
    ("modifiers", "rows", "length", "bits", "pair"),
    [
        ("128x256b", np.arange(128), 32, 8, False),
        ("128x128b.b8x16.b6x16_p32", np.arange(128), 16, 6, True),
        ("64x128b.warpx2::02_13.b8x16.b4x16_p64", np.r_[0:64, 0:64], 16, 4, False),
        ("64x128b.warpx2::01_23", np.r_[0:32, 0:32, 32:64, 32:64], 16, 8, False),
        ("32x128b.warpx4", np.tile(np.arange(32), 4), 16, 8, True),
    ],
)
def test_a_copy_gives_each_lane_its_row(modifiers, rows, length, bits, pair):
    random, tmem = np.random.default_rng(1), noise(1 + pair)
    shared, expected = np.zeros((1 + pair, SHARED_BYTES), np.uint8), tmem.copy()
    for block in range(1 + pair):
        fields = random.integers(2**bits, size=(rows.max() + 1, length), dtype=np.uint8)
        tile = place(shared[block], 1024, packed(fields, bits), swizzle=16 if pair else 64)
        expected[block].view(np.uint8)[:, 16 : 16 + length] = fields[rows] << (
            2 if bits == 4 else 0
        )
    found = tcgen05.issue(
        f"tcgen05.cp.GROUP.{modifiers} [tmem+4], a", shared, tmem, tile, pair=pair
    )
    np.testing.assert_array_equal(found, expected)


def test_a_shift_and_a_copy_of_four_rows_slide_a_window():
    shared, tmem = np.zeros((1, SHARED_BYTES), np.uint8), noise()
    rows = np.arange(128, dtype=np.uint8).reshape(4, 32)
    steps = [f"tcgen05.shift.GROUP.down [tmem+{lane << 16 | 8}]" for lane in range(0, 128, 32)]
    steps.append(f"tcgen05.cp.GROUP.4x256b [tmem+{31 << 16 | 8}], a")
    found = tcgen05.issue(";\n@issuer ".join(steps), shared, tmem, place(shared[0], 0, rows, 16))
    tmem[0, :-1, 8:16] = tmem[0, 1:, 8:16]
    tmem[0, 31::32, 8:16] = rows.view(np.uint32)
    np.testing.assert_array_equal(found, tmem)


@pytest.mark.parametrize(
    ("modifiers", "dtype", "reference"),
    [
        ("max.f32", np.float32, lambda x: np.nanmax(x, axis=1)),
        ("min.abs.NaN.f32", np.float32, lambda x: np.abs(x).min(axis=1)),
        ("min.s32", np.int32, lambda x: x.min(axis=1)),
        ("max.u32", np.uint32, lambda x: x.max(axis=1)),
    ],
)
def test_a_reducing_load_also_gives_each_threads_extreme(modifiers, dtype, reference, monkeypatch):
    tcgen05.allow_sm_103(monkeypatch)
    tmem = np.random.default_rng(0).normal(size=(1, 128, COLUMNS)).astype(np.float32)
    tmem[0, 5, 2] = np.nan
    body = f"""{fill_tmem(32)}
tcgen05.ld.red.sync.aligned.32x32b.x8.{modifiers} {vector(8, 1)}, v0, [own];
tcgen05.wait::ld.sync.aligned; mov.u64 cursor, row; {tcgen05.store_row(9)} SYNC"""
    (found,) = tcgen05.launch(tcgen05.kernel(body, target="sm_103a"), tmem=tmem.view(dtype))
    np.testing.assert_array_equal(found[:, 1:9], loaded := tmem.view(dtype)[0, :, :8])
    np.testing.assert_array_equal(found[:, 0], reference(loaded))
