"""Code that Python calls by itself is not rewritten, and still takes a stand-in for its value."""

import dataclasses
import functools
import numbers

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import assert_agrees_on_pairs, refused, run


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
        lambda box: type(box.value).__name__ == "int",
        lambda box: int in map(type, [box.value]),
    ],
)
def test_a_property_cannot_ask_which_object_a_run_time_number_is(asks):
    class Box(Wrapped):
        answer = property(asks)

    def known(out):
        out[0] = Box(4).answer

    def by_property(out):
        out[0] = Box(int(out[0])).answer

    def by_filter(out):
        out[0] = len(list(filter(asks, [Box(int(out[0]))])))

    run(known, out := np.zeros(1, np.int64))
    assert out[0] == Box(4).answer
    for kernel in by_property, by_filter:
        with refused("asks which Python object a run-time value is"):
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


def test_questions_about_other_things_and_functions_that_are_passed():
    class Checked(Wrapped):
        def __init__(self, value, is_signed=False):
            if not isinstance(value, numbers.Real):
                raise TypeError(type(value).__name__)
            self.value, self.is_signed = value, is_signed

        @property
        def magnitude(self):
            return self.value if self.is_signed is False else abs(self.value)

    def is_scalar(value):
        return np.isscalar(value)

    def classify(x, out):
        number = int(x[0])
        out[0], out[1] = Checked(number).magnitude, sum(t is int for t in map(type, (number, 2)))
        out[2], out[3] = is_scalar(number), functools.reduce(max, [1, number, 2])
        out[4] = np.clip(x[0], 0, 3) + np.clip(x[0], 9, None)

    x, out, expected = np.array([4]), np.zeros(5, np.int64), np.zeros(5, np.int64)
    run(classify, x, out)
    classify(x, expected)
    assert out.tolist() == expected.tolist()


def test_dataclasses_compare_by_their_fields():
    @dataclasses.dataclass(order=True)
    class Candidate:
        cost: int
        index: int
        note: int = dataclasses.field(compare=False)

    def compare(a, b):
        one, other = Candidate(a, 1, 0), Candidate(b, a, 5)
        return (one == other) + 2 * (one != other) + 4 * (one <= other) + 8 * min(one, other).note

    assert_agrees_on_pairs(compare, np.indices((3, 3)).reshape(2, -1).T)


def test_is_on_arguments_is_answered_unless_they_overlap():
    @nv.kernel
    def compare(a, b, out):
        out[0], out[1] = a is b, a is a

    @nv.kernel
    def compare_views(a, b, out):
        out[0], out[1] = a[1:] is b, b is b

    x, y, out = (nv.zeros(2, np.int32) for _ in range(3))
    compare[1, 1](x, y, out)
    assert out.numpy().tolist() == [0, 1]
    compare_views[1, 1](x, x, out)
    assert out.numpy().tolist() == [0, 1]
    with refused("passed as one object", "a is b"):
        compare[1, 1](x, x, out)
