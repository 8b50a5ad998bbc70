import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused


@nv.kernel
def add(x, y):
    for i in range(nv.thread_idx.x, y.shape[0], nv.block_dim.x):
        for j in range(y.shape[1]):
            y[i, j] += x[i, j]


@nv.kernel
def put(out, value):
    out[0] = value


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:4, :6],
        lambda a: a[::2, 1:7],
        lambda a: a[::-2, 5::-1],
        lambda a: a.T[:4, 2:],
        lambda a: a[2:3, 1:2],
        lambda a: a[:0],
    ],
)
def test_only_a_views_own_elements_change(rng, view, on_device):
    x, y = (
        rng.integers(99, size=(8, 8), dtype=np.int16),
        rng.integers(99, size=(8, 8), dtype=np.int16),
    )
    expected = y.copy()
    view(expected)[...] += view(x)
    x, y = map(nv.to_device, (x, y)) if on_device else (x, y)
    add[1, 2](view(x), view(y))
    np.testing.assert_array_equal(y, expected)


def test_broadcast_fortran_and_mixed_places():
    row, y = np.arange(5.0), np.asfortranarray(np.ones((3, 5)))
    add[1, 2](np.broadcast_to(row, (3, 5)), y)
    add[1, 2](nv.to_device(y), y)
    np.testing.assert_array_equal(y, 2 * (np.ones((3, 5)) + row))


def test_interleaved_views_of_one_array():
    a = np.arange(12).reshape(2, 6)
    expected = a.copy()
    expected[:, 1::2] += a[:, ::2]
    add[1, 2](a[:, ::2], a[:, 1::2])
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize("move", [np.asarray, nv.to_device])
def test_one_array_as_two_arguments(move):
    @nv.kernel
    def write_then_read(a, b, out):
        out[0] = b[0]
        a[0] = 5
        out[1] = b[0]

    out = np.zeros(2, np.int32)
    write_then_read[1, 1](move(np.ones(1, np.int32)), move(np.ones(1, np.int32)), out)
    assert out.tolist() == [1, 1]
    both = move(np.ones(1, np.int32))
    write_then_read[1, 1](both, both, out)
    assert out.tolist() == [1, 5]


@pytest.mark.parametrize("move", [np.asarray, nv.to_device])
def test_a_view_from_element_1_in_a_kernel_that_loads_16_bytes(move):
    @nv.kernel
    def double(x):
        x[0:4] = x[0:4].load() * 2

    x = move(np.arange(8, dtype=np.float32))
    double[1, 1](x[4:])
    double[1, 1](x[1:])
    assert np.asarray(x).tolist() == [0, 2, 4, 6, 16, 10, 12, 14]


def test_a_grid_of_0_does_nothing():
    out = np.zeros(1)
    put[0, 1](out, 1.0)
    assert out[0] == 0


@pytest.mark.parametrize("dtype", [nv.f8e4m3, nv.f16, nv.bf16, nv.f32, nv.f64], ids=str)
@pytest.mark.parametrize("move", [np.asarray, nv.to_device])
def test_a_scalar_of_each_float_type(dtype, move):
    def annotated(out, first: dtype, second):
        out[0], out[1] = first, second

    out = move(np.zeros(2))
    nv.kernel(annotated)[1, 1](out, 1.5, dtype(1.5))
    assert np.asarray(out).tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    "value", [True, -(2**63), np.int8(-3), np.uint32(2**32 - 1), np.uint64(2**63)]
)
def test_integer_scalars(value):
    out = np.zeros(1)
    put[1, 1](out, value)
    assert out[0] == value


class Window(NamedTuple):
    data: np.ndarray
    start: int
    length: nv.Const[int]


@dataclasses.dataclass(frozen=True)
class Affine:
    scale: float
    shift: "nv.i32" = 0


def test_structures_keywords_and_defaults():
    @nv.kernel
    def apply(window, *maps, bias=None, out):
        values = window.data[window.start : window.start + window.length].load()
        for affine in maps:
            values = values * affine.scale + affine.shift
        out[: window.length] = values if bias is None else values + bias

    x, out = np.arange(8.0), np.zeros(3)
    apply[1, 1](Window(x, 2, 3), Affine(2.0), Affine(0.5, 7), out=out)
    np.testing.assert_array_equal(out, x[2:5] + 7)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "value", "message"),
    [
        (read_only(np.zeros(1)), 1, "out is read-only"),
        ([0.0], 1, "out is a list"),
        (np.zeros(1, object), 1, "out has elements of type object"),
        (np.zeros(1, ">f4"), 1, "out is big-endian"),
        (np.zeros(1), 2**64, "value is 18446744073709551616, which does not fit i64"),
        (np.zeros(1), 10**400, "does not fit i64"),
        (np.zeros(1), 1j, "value is a complex"),
    ],
    ids=range(7),
)
def test_a_bad_argument_is_named(out, value, message):
    with refused(message, "put[1, 1]", nv.ArgumentError):
        put[1, 1](out, value)


def test_annotations_are_enforced():
    @nv.kernel
    def typed(count: nv.i8, source: nv.TensorMap = None):
        pass

    for arguments, message in [
        ((300,), "count is 300, which does not fit i8"),
        ((1.5,), "got a float"),
        ((1, np.zeros(4)), "annotated TensorMap, and got an array"),
        ((), "missing .* argument: 'count'"),
    ]:
        with pytest.raises(nv.ArgumentError, match=message):
            typed[1, 1](*arguments)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"grid": 1, "block": (64, 32)}, "2048 threads, and the limit is 1024"),
        ({"grid": (1, 70000), "block": 1}, "70000 along y, and the limit is 65535"),
        ({"grid": 1.5, "block": 1}, "the grid is 1.5"),
        ({"grid": 3, "block": 1, "cluster": 2}, "not a whole number of clusters"),
        ({"grid": 1, "block": 1, "shared_bytes": 300000}, "300000, and the limit is"),
    ],
)
def test_a_launch_past_a_limit_gives_both_numbers(shape, message):
    with refused(message, "put.configure", nv.ArgumentError):
        put.configure(**shape)(np.zeros(1), 1.0)


def test_too_many_parameter_bytes_or_registers():
    def many(*values):
        pass

    with pytest.raises(nv.ArgumentError, match="4800 bytes, and the limit is 4096"):
        nv.kernel(many)[1, 1](*range(600))
    with pytest.raises(nv.ArgumentError, match="need 131072, and an SM has 65536"):
        nv.kernel(many, max_registers=128)[1, 1024]()


def test_an_error_has_none_of_our_frames_in_front():
    with pytest.raises(nv.CompileError) as caught:
        put[1, 1](np.zeros(1, np.int32), 0.5)
    assert len(caught.traceback) <= 2
    assert caught.value.place.excerpt().strip() == "out[0] = value"
