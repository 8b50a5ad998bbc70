"""Shared layouts, held to tiles that NumPy builds as the PTX manual draws them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nvdsl.layout.shared import SharedLayout

examples = settings(max_examples=60, deadline=None, derandomize=True)


@st.composite
def tiles(draw, widths=(None, 16, 32, 64, 128)):
    itemsize, width = draw(st.sampled_from([1, 2, 4, 8])), draw(st.sampled_from(widths))
    rows = draw(st.lists(st.integers(1, 12), max_size=2))
    columns = draw(st.integers(1, 5)) * (width or itemsize) // itemsize
    stages = draw(st.lists(st.integers(1, 3), max_size=2))
    return (*rows, columns), itemsize, width, tuple(stages)


def memory_image(shape, itemsize, width, stages):
    """The number of the element in each place of shared memory; -1 for padding."""
    columns = width // itemsize if width else shape[-1]
    numbers = np.arange(np.prod((*stages, *shape)))
    boxes = numbers.reshape(int(np.prod(stages)), -1, shape[-1] // columns, columns).swapaxes(1, 2)
    boxes = boxes.reshape(-1, boxes.shape[2] * columns)
    padding = -boxes.shape[1] % (max(128, 8 * (width or 0)) // itemsize)
    lines = np.pad(boxes, [(0, 0), (0, padding)], constant_values=-1).reshape(-1, 8, 16 // itemsize)
    period = (width or 16) // 16
    return np.array([line[np.arange(8) ^ n % period] for n, line in enumerate(lines)]).ravel()


@examples
@given(tiles())
def test_every_element_lies_where_the_manual_puts_it(tile):
    shape, itemsize, _, stages = tile
    layout, image = SharedLayout.of_tile(*tile), memory_image(*tile)
    places = layout.swizzle(layout.offset(np.indices((*stages, *shape)))).ravel()
    np.testing.assert_array_equal(image[places], np.arange(places.size))
    assert layout.nbytes == image.size * itemsize


@examples
@given(tiles(widths=(16, 32, 64, 128)), st.data())
def test_a_transposed_view_with_steps_finds_the_same_elements(tile, data):
    layout, sides = SharedLayout.of_tile(*tile), (*tile[3], *tile[0])
    order = data.draw(st.permutations(range(len(sides))))
    steps = [*(data.draw(st.integers(1, 3)) for _ in sides[1:]), 1]
    numbers = np.arange(np.prod(sides)).reshape(sides)
    expected = numbers[tuple(slice(None, None, step) for step in steps)].transpose(order)
    strides = [layout.strides[axis] * steps[axis] for axis in order]
    view = layout.view(strides, order.index(len(sides) - 1))
    places = view.swizzle(view.offset(np.indices(expected.shape)))
    np.testing.assert_array_equal(memory_image(*tile)[places], expected)


@examples
@given(st.sampled_from([16, 32, 64, 128]), st.integers(0, 7), st.integers(0, 23))
def test_eight_rows_of_a_column_of_chunks_cover_all_the_banks(width, atom, chunk):
    layout = SharedLayout.of_tile((64, 384), 1, width)
    starts = layout.swizzle(layout.offset([8 * atom + np.arange(8), 16 * chunk]))
    assert sorted(starts % 128) == list(range(0, 128, 16))
