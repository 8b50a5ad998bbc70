"""What differs between versions of Python. A test's text is compiled only where it can be."""

import runpy
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import assert_agrees_on_pairs, refused, run

HEADER = "import copy, dataclasses, functools, typing\nimport nvdsl as nv\n"
PAIRS = np.array([[0, 1], [5, 2], [-3, 4], [7, 7]])


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"new in Python 3.{minor}")


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "program.py"
        path.write_text(HEADER + textwrap.dedent(text))
        return runpy.run_path(str(path))

    return load


def program(name, minor, text):
    return pytest.param(text, id=name, marks=since(minor))


PROGRAMS = [
    program(
        "nested comprehensions",
        10,
        """
        def f(a, b):
            rows = [[i * a if a > j else b for j in range(2)] for i in (1, 2)]
            table = {k: (last := v if v < b else -v) for k, v in enumerate(rows[1])}
            return rows[0][1] + table[0] + last + sum([a for a in (b, b)]) + a
        """,
    ),
    program(
        "except*",
        11,
        """
        def f(a, b):
            try:
                raise ExceptionGroup("both", [KeyError(), ValueError()])
            except* KeyError:
                a = a + 1 if a > b else a
            except* ValueError:
                if b > 1:
                    b *= 3
            return a - b
        """,
    ),
    program(
        "generics and type statements",
        12,
        """
        type Pair[T] = tuple[T, T]

        @dataclasses.dataclass
        class Box[T]:
            held: T

            @nv.func
            def at_least[U](self, least: U) -> T | U:
                return self.held if self.held > least else least

        def f[T: int, *Ts, **P](a: T, b: T) -> T:
            type Local = list[T]

            def larger[U](pair: Pair[U]) -> U:
                if pair[0] > pair[1]:
                    return pair[0]
                return pair[1]

            if a > 0:
                kept: Local = [larger((a, b))]
                a = kept[0] + len(T.__name__) + len(Local.__name__) + len(Pair[int].__args__)
            return a + Box[int](a).at_least(b)
        """,
    ),
    program(
        "copy.replace",
        13,
        """
        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int
            y: int

        def f(a, b):
            point = Point(a, 0)
            if a < b:
                point = copy.replace(point, y=b)
            return point.x + 10 * point.y
        """,
    ),
    program(
        "partial with a placeholder",
        14,
        """
        less_two = functools.partial(lambda x, y: x - y, functools.Placeholder, 2)

        def f(a, b):
            return less_two(a) if a > b else b
        """,
    ),
    program(
        "annotations that are never evaluated",
        14,
        """
        unread = iter([1])

        @dataclasses.dataclass
        class Box:
            held: Missing
            spare: unread = 0

        BOX = Box(3)

        def f(a: Missing, b: Missing[int]) -> Missing:
            def twice(x: Missing) -> Missing:
                return 2 * x

            box = Box(a)
            if a > b:
                box = Box(twice(b) + dataclasses.astuple(BOX)[0])
            return box.held
        """,
    ),
    program(
        "template strings",
        14,
        """
        def f(a, b):
            first, second = t"{a if a > b else b:>{2 + 2}} and {b!r}".interpolations
            if a > 0:
                a = sum(t"{a}{b}".values)
            return a + first.value + int(first.format_spec[1]) * len(second.expression)
        """,
    ),
]


@pytest.mark.parametrize("text", PROGRAMS)
def test_gives_pythons_answer(load, text):
    assert_agrees_on_pairs(load(text)["f"], PAIRS)


SHADOWING = """
class Count:
    n = 0
    def add(self, step):
        self.n += step
        return self.n
{module}
def make():
    {closure}
    def f(a, b):
        {function}
        made = [(p.add(3) if a > 0 else 0, {read})[1] for p in (Count(), Count())]
        if b > 1:
            made[0] += {{0: p.add(1) if a > b else {read} for p in (Count(),)}}[0]
        return sum(made) + {after}
    return f
"""


@pytest.mark.parametrize(
    ("scope", "read"),
    [(scope, "p.n") for scope in ("module", "closure", "function", "nowhere")]
    + [("function", "(lambda: p.n)()")],
)
def test_a_comprehensions_variable_hides_another(load, scope, read):
    """From 3.12, a comprehension runs in its function's frame."""
    outer = {"module": "", "closure": "", "function": "", scope: "p = 100"}
    text = SHADOWING.format(**outer, read=read, after="0" if scope == "nowhere" else "p")
    assert_agrees_on_pairs(load(text)["make"](), PAIRS)


@since(12)
def test_f_strings_nest(load, capfd):
    show = load("""
        def show(x):
            print(f"{f"{x[0]:{"0"}{3}d}"} {x[1]=} {"\\n".join(["a", "b"])}")
        """)["show"]
    run(show, np.array([7, 8]))
    assert capfd.readouterr().out == "007 x[1]=8 a\nb\n"


@since(14)
def test_a_template_is_not_printed(load):
    with refused("f-string", "print("):
        run(load("def show(x):\n    print(t'{x[0]}')")["show"], np.ones(1))


ANNOTATED = [
    program("an alias", 12, "type Size = nv.Const[int]"),
    program("a generic alias", 12, "type Known[T] = nv.Const[T]\nSize = Known[int]"),
    program("an alias of an alias", 12, "type Size = Later\ntype Later = nv.Const[int]"),
]


@pytest.mark.parametrize("text", ANNOTATED)
def test_an_alias_stands_for_its_value(load, text):
    fill = load(text + "\ndef fill(x, n: Size):\n    x[0] = len([0] * n)")["fill"]
    run(fill, x := np.zeros(1), 3)
    assert x[0] == 3


@since(14)
def test_annotations_may_name_what_only_a_checker_imports(load):
    names = load("""
        class Options(typing.NamedTuple):
            size: nv.Const[Missing]
            scale: Missing

        @dataclasses.dataclass
        class More:
            size: nv.Const[Missing]

        @nv.kernel
        def fill(x: Missing, n: nv.Const[Missing], options: Options, more: More, small: nv.i8):
            x[0] = len([0] * (n + options.size + more.size)) * options.scale + small.dtype.bits
        """)
    run(names["fill"], x := np.zeros(1), 1, names["Options"](2, 0.5), names["More"](3), 0)
    assert x[0] == 11


def test_lambdas_that_share_a_line():
    n, cases = 3, {}

    class Private:
        __step = 5
        helpers = (lambda s, v: v + s.__step if v else 0), (lambda s, v: v - s.__step if v else 0)

    cases[1, 4], cases[2, 4] = (lambda v: v if v else 1), (lambda v: v if v else 2)
    cases[3, 7], cases[0, 12] = (lambda v: (lambda: v + n)()), (lambda v: (lambda: v * n)())
    cases[0, 9], cases[0, -1] = (h.__get__(Private()) for h in Private.helpers)
    for expected, function in cases.items():
        bound = getattr(function, "__self__", None)
        helper = nv.func(function.__func__).__get__(bound) if bound else nv.func(function)

        def kernel(x, helper: nv.Const[object]):
            x[nv.thread_idx.x] = helper(x[nv.thread_idx.x])

        run(kernel, x := np.array([0, 4]), helper, block=2)
        assert tuple(x) == expected


def test_what_python_warned_of_once_is_no_error_later(load):
    with pytest.warns((SyntaxWarning, DeprecationWarning), match="invalid escape"):
        fill = load('def fill(x):\n    x[0] = len("\\d")')["fill"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(fill, x := np.zeros(1))
    assert x[0] == 2


def test_a_change_behind_a_slice_or_a_fused_store_is_seen():
    steps, seen = [1, 2, 3], []

    @nv.kernel
    def total(x):
        first, rest = steps[0], steps[1:]
        x[0] = first + sum(step for step in rest)

    for steps[2] in 3, 30:
        run(total, x := np.zeros(1))
        seen.append(x[0])
    assert seen == [6, 33]


def test_numpys_scalars_are_numbers():
    """From NumPy 2.6 they offer DLPack, as arrays do."""
    half = np.float32(0.5)

    @nv.kernel
    def add(x, step):
        x[0] += half * step

    x = nv.zeros(1, nv.f32)
    for step in np.float32([2, 4, 8]):
        add[1, 1](x, step)
    assert x.numpy()[0] == 7


@pytest.mark.nvdsl_sim
def test_each_tensor_of_one_assignment_has_its_name():
    def kernel(x, which: nv.Const[int]):
        a, b = nv.shared(1, nv.i64), nv.shared(max(1, 1), nv.i64)
        c, _, d, e = nv.shared(1, nv.i64), (1, 2), nv.shared(1, nv.i64), nv.shared(1, nv.i64)
        (a, b, c, d, e)[which][x[0]] = 0

    for which, name in enumerate("abcde"):
        with pytest.raises(nv.KernelError) as caught:
            run(kernel, np.ones(1, np.int64), which)
        assert caught.value.buffer == name


SCRIPT = """
import numpy as np, nvdsl as nv
class Scale:
    def __call__(self, v): return v * by

scale = Scale()
up, down = nv.func(lambda v: v + 1 if v > 0 else v), nv.func(lambda v: v - 1 if v > 0 else v)
@nv.kernel
def step(x):
    "A docstring."
    if x[0] > 0:
        x[0] = scale(up(x[0]) * down(x[0]))

for by in 1, 2:
    step[1, 1](x := nv.to_device(np.array([5])))
    print(x.numpy()[0])

"""


@pytest.mark.parametrize(
    "options",
    [
        ["-OO", "-X", "no_debug_ranges", "script.py"],
        pytest.param(["-c", SCRIPT], marks=since(13)),
        pytest.param(["-i"], marks=since(13)),
    ],
    ids=["optimised", "command", "prompt"],
)
def test_however_python_is_started(tmp_path, options):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, *options], input=SCRIPT, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "24\n48\n", done.stderr
