"""Properties of the layout algebra, held to NumPy on random layouts."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvdsl.layout.conversion import look_up, plan_moves
from nvdsl.layout.digits import Digit, along, apply, coalesce, digits_of, split, tabulate
from nvdsl.layout.registers import RegisterLayout

examples = settings(max_examples=60, deadline=None, derandomize=True)
steps = st.tuples(st.integers(-4, 9), st.integers(0, 4))
digit_lists = st.lists(st.builds(Digit, st.integers(1, 6), steps), max_size=4).map(tuple)


@st.composite
def layouts(draw, warps=(1, 2, 3, 4)):
    """Each digit takes a random axis, or none, and a random place in that axis's count."""
    rank = draw(st.integers(1, 3))
    sizes = draw(st.lists(st.sampled_from([2, 2, 3]), max_size=3))
    sizes = [(0, n) for n in sizes] + [(1, 2)] * 5 + [(2, draw(st.sampled_from(warps)))]
    shape, digits = [1] * rank, {}
    for index in draw(st.permutations(range(len(sizes)))):
        level, size = sizes[index]
        axis = draw(st.integers(-1 if level else 0, rank - 1))
        digits[index] = along(axis, rank, size, shape[axis])
        shape[axis] *= size if axis >= 0 else 1
    levels = ([digits[i] for i, (at, _) in enumerate(sizes) if at == level] for level in range(3))
    return RegisterLayout(tuple(shape), *map(tuple, levels))


def distribute(array, layout):
    return array[tuple(np.moveaxis(layout.coordinates, -1, 0))]


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def assert_covers(layout):
    counts = np.bincount(distribute(numbered(layout.shape), layout).ravel())
    assert layout.is_valid()
    assert counts.size == math.prod(layout.shape) and counts.min() == counts.max()
    assert layout.copies == counts[0]


@examples
@given(digit_lists, st.integers(1, 12))
def test_digits(digits, size):
    table = tabulate(digits, 2)
    sizes = [digit.size for digit in digits]
    for index, row in enumerate(table.tolist()):
        places = np.unravel_index(index, [*sizes, 1], order="F")
        expected = [
            sum(p * d.step[a] for p, d in zip(places, digits, strict=False)) for a in (0, 1)
        ]
        assert row == expected == list(apply(digits, index, 2))
    assert np.array_equal(tabulate(coalesce(digits), 2), table)
    assert digits_of(table) == coalesce(digits)
    if parts := split(digits, size):
        assert len(tabulate(parts[0], 2)) == size
        assert np.array_equal(tabulate(parts[0] + parts[1], 2), table)


@pytest.mark.parametrize(("rows", "columns", "warps"), [(16, 8, 1), (64, 176, 4), (128, 24, 4)])
def test_the_accumulator_is_the_manuals(rows, columns, warps):
    layout = RegisterLayout.accumulator(rows, columns, warps)
    thread, register = np.indices(layout.coordinates.shape[:2])
    tile, i = np.divmod(register, columns // 2)
    row = tile * 16 * warps + thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8
    assert np.array_equal(
        layout.coordinates, np.stack([row, i // 4 * 8 + thread % 4 * 2 + i % 2], -1)
    )


@examples
@given(st.lists(st.integers(1, 48), min_size=1, max_size=2), st.integers(1, 6), st.integers(0, 4))
def test_a_blocked_layout_exists_for_any_shape(shape, warps, log_vector):
    layout = RegisterLayout.blocked(shape, warps, 2**log_vector)
    assert_covers(layout)
    assert layout.vectorized(len(shape) - 1, 2**log_vector)[0] == math.gcd(shape[-1], 2**log_vector)


@examples
@given(layouts(), st.data())
def test_transposing_reshaping_and_reducing_move_nothing(layout, data):
    array, axes = numbered(layout.shape), data.draw(st.permutations(range(layout.rank)))
    held = distribute(array, layout)
    assert np.array_equal(distribute(array.transpose(axes), layout.transposed(axes)), held)
    assert layout.reshaped([array.size]) is not None
    rows = data.draw(st.sampled_from([n for n in range(1, 33) if array.size % n == 0]))
    if reshaped := layout.reshaped([rows, array.size // rows]):
        assert np.array_equal(distribute(array.reshape(rows, -1), reshaped), held)
    kept = [side if axis != axes[0] else 1 for axis, side in enumerate(layout.shape)]
    rest = [1 if axis != axes[0] else side for axis, side in enumerate(layout.shape)]
    reduced = layout.reduced_to(kept)
    assert_covers(reduced)
    moves = plan_moves(reduced, layout.coordinates * (np.array(kept) > 1))
    assert all(move.lane is None and len(set(move.register)) == 1 for move in moves)
    outer = reduced.outer(layout.reduced_to(rest))
    assert np.array_equal(np.sort(distribute(array, outer)), np.sort(held))


@examples
@given(layouts(), st.integers(1, 40), st.integers(1, 4), st.data())
def test_resizing_and_vectorizing_give_layouts(layout, side, stride, data):
    axis = data.draw(st.integers(0, layout.rank - 1))
    resized = layout.resized(axis, side, stride)
    assert_covers(resized)
    assert (resized.shape[axis], resized.warps) == (side, layout.warps)
    assert layout.resized(axis, layout.shape[axis]) == layout
    width, reordered = layout.vectorized(axis, 4)
    array = numbered(layout.shape)
    assert np.array_equal(*(np.sort(distribute(array, each)) for each in (layout, reordered)))
    assert (reordered.coordinates[..., axis] % width == np.arange(layout.length) % width).all()


@examples
@given(layouts(warps=(1, 1, 2)), st.integers(0, 2), st.integers(0, 3))
def test_planned_moves_deliver_the_elements(source, log_vector, shift):
    target = RegisterLayout.blocked(source.shape, source.warps, 2**log_vector)
    array = numbered(source.shape)
    for wanted in target.coordinates, (source.coordinates + shift) % source.shape:
        if moves := plan_moves(source, wanted):
            held, thread = distribute(array, source), np.arange(source.threads)
            lanes = [look_up(move.lane, thread) if move.lane else thread % 32 for move in moves]
            found = [
                held[thread // 32 * 32 + lane, look_up(move.register, thread)]
                for move, lane in zip(moves, lanes, strict=True)
            ]
            assert np.array_equal(np.transpose(found), array[tuple(np.moveaxis(wanted, -1, 0))])
