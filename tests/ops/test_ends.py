import subprocess
import sys

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.ops.common.ends import Ends, Tile, TileTable, write_tile_table


def table_of(ends, rows, tile_rows, other, other_rows):
    own, other = Ends.checked(ends, "ends", rows), Ends.checked(other, "kv_ends", other_rows)
    return entries_of(TileTable.of(np.empty(0), own, tile_rows, other))


def entries_of(table):
    return [Tile(*entry[:7]) for entry in table.entries.owner.tolist()]


def expected(ends, rows, tile_rows, other):
    own, other = [0, *ends, rows], [0, *other, [0, *other][-1]]
    tiles = [
        Tile(row, own[group], own[group + 1], 0, group, other[group], other[group + 1])
        for group in range(len(ends) + 1)
        for row in (range(own[group], own[group + 1], tile_rows) if tile_rows else [own[group]])
    ]
    return tiles, len(tiles)


@pytest.mark.parametrize(
    ("sizes", "spare_rows", "tile_rows"),
    [
        ([], 0, 16),
        ([], 40, 16),
        ([0, 0, 5, 0, 48, 49, 0], 0, 48),
        ([1] * 30, 1, 128),
        ([9000, 17], 3, 16),
        ([0, 20, 1] * 171, 70, 16),
        ([3, 0] * 256, 0, 2),
        pytest.param([0, 20, 1] * 171, 70, None, marks=pytest.mark.sweep),
    ],
)
def test_the_table_has_every_tile_once(sizes, spare_rows, tile_rows):
    ends = np.cumsum(sizes, dtype=np.int32)
    other = np.cumsum(sizes[::-1], dtype=np.int64).repeat(2)[::2]
    rows = sum(sizes) + spare_rows
    entries = table_of(ends, rows, tile_rows, other, rows + 5)
    tiles, count = expected(ends.tolist(), rows, tile_rows, other.tolist())
    tiles += [Tile(*[0] * 7)] * (len(entries) - count)
    assert entries == [tile._replace(count=count) for tile in tiles]


@pytest.mark.parametrize("bad", [[5, 4, 9], [-1, 4, 9], [1, 4, 11], [1, 2**32 + 2, 9]])
@pytest.mark.nvdsl_sim
def test_bad_ends_are_named(bad):
    good = np.array([1, 2, 3], np.int32)
    with pytest.raises(nv.KernelError, match="kv_ends decreases, is negative, or passes"):
        table_of(good, 10, 4, np.array(bad).repeat(2)[::2], 10)
    with pytest.raises(nv.KernelError, match=r"\bends decreases"):
        table_of(
            np.array(bad).clip(max=99).astype(np.int32), 10, 4, good.astype(int).repeat(2)[::2], 10
        )


@pytest.mark.sweep
@pytest.mark.nvdsl_sim
def test_bad_ends_leave_a_table_of_no_tiles():
    entries = nv.to_device(np.full((4, 8), 7, np.int32))
    ends = Ends.checked(nv.to_device(np.int32([5, 900])), "ends", 9)
    with pytest.raises(nv.KernelError):
        write_tile_table[1, 512](entries, ends, None, np.uint32(4), None)
    assert not entries.numpy().any()


@pytest.mark.sweep
def test_the_check_survives_optimised_python():
    program = (
        "import numpy as np; from nvdsl.ops.common.ends import Ends, TileTable;"
        "TileTable.of(np.empty(0), Ends.checked(np.array([5, 4]), 'ends', 9), 4)"
    )
    run = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True)
    assert "ends decreases" in run.stderr.partition("AssertionFailure")[2]


def test_what_the_host_can_know_is_refused():
    for ends in np.zeros(3, np.float32), np.zeros((1, 3), np.int32), [1, 2]:
        with pytest.raises(nv.ArgumentError, match="ends"):
            Ends.checked(ends, "ends", 10)
    with pytest.raises(nv.ArgumentError, match="ends has 2 elements, and kv_ends has 3"):
        table_of(np.zeros(2, np.int32), 10, 4, np.zeros(3, np.int32), 10)
