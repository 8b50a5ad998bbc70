"""Code that Python calls by itself is not rewritten, and still takes a stand-in for its value."""

import functools
import numbers

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run


class Wrapped:
    def __init__(self, value):
        self.is_real = isinstance(value, numbers.Real)
        self.value = value

    @property
    def doubled(self):
        match self.value:
            case int(whole):
                return 2 * whole
        return -1


@functools.singledispatch
def kind(value):
    return 0


kind.register(float, lambda value: 1)


def test_constructors_properties_and_dispatch():
    def classify(x, out):
        number = int(x[0])
        out[0], out[1] = Wrapped(number).is_real, Wrapped(number).doubled
        out[2], out[3] = kind(number / 2), isinstance(range(number), range)

    x, out, expected = np.array([4]), np.zeros(4, np.int64), np.zeros(4, np.int64)
    run(classify, x, out)
    classify(x, expected)
    assert out.tolist() == expected.tolist()


WHOLE = (int, np.int64)


@pytest.mark.parametrize(
    "asks",
    [
        lambda box: type(box.value) is int,
        lambda box: type(box.value) in WHOLE,
        lambda box: type(box.value) is not np.float32,
        lambda box: (box.value > 0) is True,
    ],
)
def test_a_property_cannot_ask_which_object_a_run_time_number_is(asks):
    class Box(Wrapped):
        answer = property(asks)

    def known(out):
        out[0] = Box(4).answer

    def by_property(out):
        out[0] = Box(int(out[0])).answer

    def by_map(out):
        (out[0],) = list(map(asks, [Box(int(out[0]))]))

    run(known, out := np.zeros(1, np.int64))
    assert out[0] == Box(4).answer
    for kernel in by_property, by_map:
        with refused("asks which Python object a number is"):
            run(kernel, out)


def test_a_decorated_operator_may_ask():
    class Box(Wrapped):
        @nv.func
        def __mul__(self, other):
            return self.value * other if type(other) is int else -1

    def scale(out):
        out[0] = Box(3) * int(out[0])

    run(scale, out := np.array([5]))
    assert out[0] == 15
