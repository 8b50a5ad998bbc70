"""Python's built-ins over run-time values. Plain Python gives each expected value."""

import itertools

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

ROWS = np.random.default_rng(0).integers(-4, 5, (32, 6))
AGREE = []


def agrees(function):
    AGREE.append(function)
    return function


@agrees
def dot_product(x, n):
    return sum(x[i] * x[5 - i] for i in range(n))


@agrees
def sum_of_a_tensor(x, n):
    return sum(x[:n]) + 100 * sum(x, 7) + sum(range(n), start=3)


@agrees
def filtered_sums(x, n):
    unrolled = sum((1, 10, 100)[i] for i in range(3) if x[i] > 0)
    return unrolled + 1000 * sum(12 // v for v in x[:n] if v != 0 if v != 2)


@agrees
def nested_sums(x, n):
    return sum(sum(x[i] * x[j] for j in range(i)) for i in range(n))


@agrees
def extremes(x, n):
    return 100 * max(x) + 10 * min(abs(v) for v in x[: n + 1]) + max(x[:n], default=-9)


@agrees
def first_index_of_the_largest(x, n):
    return 10 * max(range(n + 1), key=lambda i: x[i]) + min(x[0], x[1], x[2], key=abs)


@agrees
def extremes_of_tuples(x, n):
    value, index = max((v, i) for i, v in enumerate(x))
    return 100 * value + 10 * index + min((x[0], n), (x[1], 2))[1]


@agrees
def ordered_tuples(x, n):
    a, b = (x[0] // 3, x[1] // 3), (x[2] // 3, x[3] // 3)
    return (a < b) + 2 * (a <= b) + 4 * (a > (*b, n)) + 8 * ((*a, 0) >= b) + 16 * ((0, a) < (0, b))


@agrees
def searches(x, n):
    return any(x[:n]) + 2 * all(v < 4 for v in x[:n] if v) + 4 * (n in x) + 8 * (3 not in x[:n])


@agrees
def zipped(x, n):
    total = 0
    for i, (a, b, c) in enumerate(zip(x[:n], reversed(x), range(1, 5), strict=False)):
        total = total * 3 + i + a * b * c
    return total + sum(a * b for a, b in zip(x, x[::-1], strict=True))


@agrees
def any_stops_before_a_stray_load(x, n):
    found = any(x[i] > -9 for i in (0, 50_000))
    return found + 2 * all(x[i] > 9 for i in range(0, 50_000 + n, 1000))


@agrees
def membership_stops_before_a_stray_load(x, n):
    return x[1] in (x[i] for i in (0, 1, 50_000))


@agrees
def break_stops_a_generator(x, n):
    for count, value in enumerate(x[i] for i in (0, 1, 50_000)):
        if value == x[1]:
            return count
    return -1


@agrees
def lazy_items_build_on_each_other(x, n):
    for total in itertools.accumulate(x[i] for i in range(6)):
        if total > n:
            break
    else:
        total = 99
    return total + 1000 * any(a > b + 3 for a in (x[0], x[1]) for b in (x[2], x[3]))


@agrees
def the_witness_is_the_first(x, n):
    return any((witness := x[i]) > 0 for i in range(6)) * 100 + witness


@agrees
def terms_are_computed_as_often_as_in_python(x, n):
    calls = 0

    def counted(value):
        nonlocal calls
        calls += 1
        return value

    any(map(counted, (x[0] > 0, x[1] > 0, x[2] > 0)))
    all(counted(v) for v in x)
    return sum(counted(v) for v in x[:n]) + max(counted(v) for v in x) + 100 * calls


@agrees
def a_name_of_the_users_own(x, n):
    def sum(items):
        return len(list(items))

    return sum(x[i] for i in range(5) if i % 2) + n


@agrees
def types_of_numbers(x, n):
    return (type(n) is int) + 2 * (type(n / 2) is float) + 4 * (type(n > 0) is bool) + type(n)(8.5)


@agrees
def a_range_crosses_a_branch(x, n):
    steps = range(n)
    if x[0] > 0:
        n += 1
    return sum(steps) + pow(n, 2)


@agrees
def compile_time_reductions(x, n):
    joined = sum((part for part in ((1,), (), (2, 3)) if part), ())
    return len(joined) + len(max("a", "bcd", key=len)) + max((k for k in ()), default=4) + n


@pytest.mark.parametrize("function", AGREE, ids=lambda function: function.__name__)
def test_gives_pythons_answer(function):
    helper = nv.func(function)

    def each(rows, out):
        i = nv.thread_idx.x
        out[i] = helper(rows[i], i % 6)

    out = np.zeros(len(ROWS), np.int64)
    run(each, ROWS.copy(), out, block=len(ROWS))
    assert out.tolist() == [function(row, i % 6) for i, row in enumerate(ROWS.tolist())]


def test_a_looped_sum_of_halves_is_kept_in_f32():
    def total(x, out):
        out[0] = sum(x)

    out = np.zeros(1, np.float32)
    run(total, np.ones(3000, np.float16), out)
    assert out[0] == 3000


def test_a_number_is_an_instance_of_its_numpy_type():
    kinds = np.float32, np.floating, np.float64, np.integer

    def classify(x, out):
        for position, kind in enumerate(kinds):
            out[position] = isinstance(x[0], kind)

    x, out = np.zeros(1, np.float32), np.zeros(4, bool)
    run(classify, x, out)
    assert out.tolist() == [isinstance(x[0], kind) for kind in kinds]


def largest_of_nothing(x):
    x[0] = max(x[2:])


def unequal_lengths(x):
    for a, b in zip(x[1:], x, strict=True):
        x[0] = a + b


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize(
    ("function", "message", "line"),
    [(largest_of_nothing, "nothing to choose", "max("), (unequal_lengths, "lengths", "zip(")],
)
def test_what_python_raises_stops_the_kernel(function, message, line):
    with refused(message, line, nv.KernelError):
        run(function, np.zeros(2, np.int64))


def emptiness_of_a_range(x):
    x[0] = 1 if range(x[1]) else 2


def equality_of_ranges(x):
    x[0] = range(1) == range(x[1])


def modular_power(x):
    x[0] = pow(x[1], 5, 7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (emptiness_of_a_range, "is empty"),
        (equality_of_ranges, "cannot be compared"),
        (modular_power, "modulus"),
    ],
)
def test_is_refused_with_a_reason(function, message):
    with refused(message, "x[0] ="):
        run(function, np.zeros(2, np.int64))


def test_an_iterator_cannot_be_left_at_a_run_time_position():
    def resume(x):
        numbers = iter((1, 2, 3))
        for number in numbers:
            if number == x[0]:
                break
        x[1] = sum(numbers)

    with refused("changes `numbers`", "for number"):
        run(resume, np.zeros(2, np.int64))


def test_a_generator_that_cleans_up_is_not_left_at_run_time():
    def steps(out):
        try:
            yield from (1, 2, 3)
        finally:
            out[1] = 7

    def later(out):
        yield 0
        yield from steps(out)

    def until(out):
        for _, step in enumerate(later(out)):
            if step > out[0]:
                break

    def search(out):
        out[0] = any(step > out[0] for step in steps(out))

    def to_the_end(out):
        for step in steps(out):
            if step > out[0]:
                continue
            out[0] += step

    for kernel in until, search:
        with refused("may leave the generator `steps` at run time"):
            run(kernel, np.ones(2, np.int64))
    run(to_the_end, out := np.ones(2, np.int64))
    to_the_end(expected := np.ones(2, np.int64))
    assert out.tolist() == expected.tolist()
