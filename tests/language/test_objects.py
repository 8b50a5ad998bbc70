"""Lists, dicts and objects under run-time control flow. Plain Python gives each expected value."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import io
import itertools
import operator
import random
import types

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import assert_agrees_on_pairs, refused, run

PAIRS = np.array(list(itertools.product([-2, 0, 1, 3], repeat=2)))
AGREE, REFUSED = [], []


def agrees(function):
    AGREE.append(function)
    return function


def is_refused(message):
    return lambda function: REFUSED.append(pytest.param(function, message, id=function.__name__))


@dataclasses.dataclass
class Span:
    low: int
    high: int


class Meter:
    reading = 10

    def tick(self, by):
        self.reading += by


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


@nv.func
def widened(span, value):
    if value > span.high:
        return Span(span.low, value)
    return span


@agrees
def two_names_for_one_new_object(a, b):
    if a > 0:
        first = second = Span(a, b)
    else:
        first = second = Span(b, a)
    for _ in range(b):
        first = second = Span(first.high, second.low + 1)
        second.high += 2
    first.low += 100
    return second.low * 1000 + first.high + (first is second)


@agrees
def a_chosen_list_changes_once_the_others_are_dead(a, b):
    ones, twos = [1, a], [2, b]
    chosen = ones if a > b else twos
    before = ones[1] + twos[1]
    chosen[1] += 7
    return before * 1000 + chosen[0] * 100 + chosen[1]


@agrees
def originals_change_once_the_choice_is_dead(a, b):
    ones, twos = [1], [2]
    seen = (ones if a > b else twos)[0]
    ones[0] += 5
    return seen * 100 + ones[0] * 10 + twos[0] + (ones is twos)


@agrees
def double_buffering(a, b):
    front, back = [a, 1], [0, 0]
    for _ in range(b):
        back[0], back[1] = front[1], front[0] + front[1]
        front, back = back, front
    if a > 0:
        front, back = back, front
    front[0] += 50
    return front[0] * 100 + back[0]


@agrees
def a_helper_gives_the_old_object_or_a_new_one(a, b):
    span = Span(0, 0)
    for value in range(a + b):
        span = widened(span, value % 3)
        span.low -= 1
    return span.low * 10 + span.high


@agrees
def a_shared_member_stays_one_object(a, b):
    counts = [0]
    state = counts, 0
    for i in range(a):
        state[0][0] += b
        state = state[0], state[1] + i
        counts[0] += 1
    return counts[0] * 100 + state[1] + (state[0] is counts)


@agrees
def changed_on_the_path_that_keeps_it(a, b):
    items = [1]
    if a > 0:
        items = [2]
    else:
        items[0] = b
    return items[0]


@agrees
def a_default_of_the_class(a, b):
    meter = Meter()
    for i in range(a):
        if i != b:
            meter.tick(i + 1)
    return meter.reading * 100 + Meter.reading


@agrees
def plain_objects_are_replaced(a, b):
    meter, space = Meter(), types.SimpleNamespace(total=0)
    meter.tick(a)
    for i in range(b):
        newer = Meter()
        newer.reading = meter.reading * 2
        meter, space = newer, types.SimpleNamespace(total=space.total + i)
    return meter.reading * 100 + space.total


@agrees
def attributes_of_functions_and_classes(a, b):
    class Tally:
        count = 0

        @classmethod
        def add(cls):
            cls.count += 2

    @nv.func
    def note():
        note.last += 1

    note.last = 0
    for i in range(a):
        Tally.add()
        if i < b:
            note()
    return Tally().count * 10 + note.last


@agrees
def kinds_of_dict(a, b):
    ordered, counter = collections.OrderedDict(x=1), collections.Counter("aab")
    groups = collections.defaultdict(list, k=[0])
    for _ in range(a):
        ordered["x"] *= 2
        counter["a"] += b
        groups["k"][0] += 1
    return ordered["x"] * 1000 + counter["a"] * 10 + groups["k"][0]


@agrees
def a_comprehensions_own_variable(a, b):
    def bump(items):
        items[0] += 1
        return 1

    return sum([(bump(items) if a > b else 0) * 10 + items[0] for items in ([1], [5])])


@agrees
def what_a_region_does_not_use(a, b):
    text, numbers, side = io.StringIO("7"), itertools.count(4), Side.LEFT
    add = functools.partial(operator.add, next(numbers))
    if next(numbers) > a:
        b = add(b) + side.value
    return next(numbers) + (b if a else 3) + int(text.read())


@agrees
def a_temporary_attribute(a, b):
    span = Span(a, 0)
    for i in range(b):
        span.step = i * 2
        span.high += span.step
    return span.high


@agrees
def an_exception_cuts_a_block_short(a, b):
    first = second = 0
    try:
        if a > 0:
            first = 1
        first = {}["absent"]
    except KeyError:
        pass
    with contextlib.suppress(IndexError):
        for i in range(b):
            second = i
        second = ()[0]
    return first * 10 + second


@agrees
def patterns_of_every_form(a, b):
    match {"span": Span(a, b), "rest": [b, a, 5]}:
        case {"span": Span(0, high)} | {"other": high}:
            return high
        case {"span": Span(low=1 | 3 as low), "rest": [first, *_, 5]} if first > low - 1:
            return 100 + first + low
        case {"rest": (_, 3, *tail), **others}:
            return 200 + tail[0] + len(others)
        case None | str() | Meter():
            return -1
    match a:
        case None | Span() | [_] | str():
            return -2
        case Side.LEFT.value:
            return -3
    return 999


def kind_of(value):
    try:
        return len(value)
    except TypeError:
        return 10 * isinstance(value, int | np.integer) + 100 * (value is None)


@agrees
def an_undecorated_helper_inspects(a, b):
    return kind_of(a) + kind_of((a, b))


@agrees
def state_in_wrappers(a, b):
    @contextlib.contextmanager
    def counted(by=1):
        counted.entries += by
        yield

    counted.entries, scaled = 0, functools.partial(lambda by: 100 * by, by=1)
    for _ in range(a):
        with counted():
            scaled.keywords["by"] += b
    return scaled() + counted.entries


@pytest.mark.parametrize("function", AGREE, ids=lambda function: function.__name__)
def test_gives_pythons_answer(function):
    assert_agrees_on_pairs(function, PAIRS)


@is_refused("this changes a list")
def the_original_changes(x):
    ones, twos = [1], [2]
    chosen = ones if x[0] else twos
    twos[0] = 3
    x[0] = chosen[0]


def peek(changed, other):
    changed.reverse()
    seen = other[0]
    changed.reverse()
    return seen


@is_refused("this changes a list")
def changed_and_restored_by_an_undecorated_helper(x):
    ones = [1, 2]
    x[0] = peek(ones if x[0] else [3, 4], ones)


@is_refused("this changes a Span")
def the_caller_keeps_the_original(x):
    span = Span(0, 1)
    widened(span, x[0]).low = 5
    x[0] = span.low


@is_refused("this changes a dict")
def an_alias_from_the_round_before(x):
    total, current = {"n": 0}, {"n": 5}
    for _ in range(x[0]):
        current["n"] += 1
        current = total
    x[0] = total["n"]


@is_refused("this changes a list")
def two_names_that_part_in_a_loop(x):
    older = newer = [0]
    for i in range(x[0]):
        newer[0] += 1
        x[i] = older[0]
        older, newer = [older[0]], [newer[0]]


@is_refused("this changes a list")
def an_item_that_a_loop_has_yet_to_give(x):
    first = [1]
    for position, items in enumerate(iter([[0], first])):
        if position == 0:
            first = first if x[0] else [2]
            first[0] = 9
        x[1] = items[0]


@is_refused("identity of a Span")
def identity_by_a_function(x):
    span = Span(0, 1)
    x[0] = operator.is_(widened(span, x[0]), span)


@is_refused("identity of a tuple")
def identity_by_id(x):
    pair = 1, 2
    x[0] = id(pair if x[0] else (3, 4)) == id(pair)


@is_refused("still used under another name")
def a_plain_object_as_a_key(x):
    one, other = Meter(), Meter()
    chosen = one if x[0] else other
    x[0] = {one: 1}.get(chosen, 0)


@is_refused("the attribute `extra` is set only inside")
def an_attribute_that_may_be_missing(x):
    meter = Meter()
    for _ in range(x[0]):
        meter.extra = 1
    x[0] = hasattr(meter, "extra")


@is_refused("`Gauge.level` is changed")
def a_default_that_changes_later(x):
    class Gauge:
        level = 0

    gauge = Gauge()
    if x[0]:
        gauge.level = 1
    Gauge.level = 2
    x[0] = gauge.level


@is_refused("`table`, an OrderedDict whose size and order")
def the_order_of_a_dict(x):
    table = collections.OrderedDict(a=1, b=2)
    if x[0]:
        table.move_to_end("a")


@is_refused("`draw`, which is or holds a Random")
def a_hidden_state(x):
    draw = random.Random(0).random
    for i in range(x[0]):
        x[i] = int(draw())


@is_refused("changes `np.random.rand`, which lives outside")
def random_numbers_in_a_loop(x):
    for i in range(x[0]):
        x[i] = int(9 * np.random.rand())


@is_refused("`once`, which is or holds a _lru_cache_wrapper")
def a_cache_of_the_kernels_own(x):
    once = functools.cache(lambda: x[0])
    for _ in range(3):
        x[0] = once() + 1


@is_refused("changes `Meter.spare`, which lives outside")
def a_class_from_outside(x):
    if x[0]:
        Meter.spare = None


@is_refused("changes `written`, which lives outside")
def a_global(x):
    global written
    while x[0]:
        written = 1


def or_zero(compute):
    try:
        return compute()
    except BaseException:
        return 0


@is_refused("compile-time integer")
def a_refusal_caught_by_an_undecorated_helper(x):
    x[0] = or_zero(lambda: (5, 6)[x[1]])


@is_refused("cannot be a key")
def a_refusal_suppressed_and_followed_by_another_error(x):
    with contextlib.suppress(nv.Error):
        found = {1: 2}[x[0]]
    x[0] = found


@is_refused("bit_count")
def an_error_that_python_would_not_raise(x):
    x[0] = or_zero(lambda: int(x[1]).bit_count())


@is_refused("`value` is set on only some paths")
def a_missing_variable_caught(x):
    if x[0]:
        value = 1
    x[0] = or_zero(lambda: value)


@is_refused("Python's ndarray has `trace`")
def an_attribute_that_numpy_has(x):
    x[0] = hasattr(x, "trace")


def describe(value):
    match value:
        case [True, _] | [_, float()]:
            return 1
    return 0


@is_refused("`case True` asks which Python object")
def a_pattern_in_an_undecorated_helper(x):
    x[0] = describe([bool(x[1]), 0])


@is_refused("`case float")
def a_class_pattern_in_a_generator(x):
    def kinds(value):
        match Span(value, 0):
            case Span(float()):
                yield 1

    x[0] = len(list(kinds(x[1] / 2)))


@is_refused("jumps out of a `finally`")
def a_return_in_finally(x):
    try:
        return
    finally:
        if x[0]:
            return  # noqa: B012


@is_refused("raised on the way out of a `return`")
def a_jump_that_an_exception_cancels(x):
    with contextlib.suppress(KeyError):
        try:
            return
        finally:
            {}.pop("absent")
    x[0] = 1


@is_refused("the attribute `__class__`")
def a_change_of_class(x):
    meter = Meter()
    if x[0]:
        meter.__class__ = type("Other", (), {})


@is_refused("`eval` hides which variables")
def names_that_are_computed(x):
    x[0] = eval("x[1]")


@is_refused(r"`vars\(\)` hides which variables")
def all_the_variables(x):
    x[0] = len(vars())


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_is_refused_by_name(function, message):
    with refused(message) as caught:
        nv.kernel(function).compile(np.zeros(2, np.int64))
    assert caught.value.place.file == __file__
    assert caught.value.remedy


def test_the_remedy_of_copying_the_choice_works():
    def bump(x):
        ones, twos = [1], [2]
        chosen = copy.copy(ones if x[0] else twos)
        chosen[0] += 10
        x[0], x[1] = chosen[0], ones[0] + twos[0]

    x = np.array([1, 0])
    run(bump, x)
    assert x.tolist() == [11, 3]


def test_a_branch_is_blamed_only_where_there_is_one():
    def outside(x):
        x[0] = {}["absent"]

    def inside(x):
        x[0] = {}["absent"] if x[1] else 0

    for function, has_branch in (outside, False), (inside, True):
        with refused("KeyError") as caught:
            run(function, np.zeros(2))
        assert ("branch" in caught.value.remedy) == has_branch
