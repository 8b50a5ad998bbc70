"""Each function runs as a kernel or a host program, and then as plain Python on NumPy's arrays."""

import collections

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

Pair = collections.namedtuple("Pair", "left right")

REALS = [
    0.0,
    -0.0,
    1.0,
    0.1,
    -1 / 3,
    2.5,
    0.125,
    99.96,
    100.0,
    1e-4,
    1e-5,
    1e15,
    1e16,
    1e23,
    5e-324,
]
REALS += [1.7976931348623157e308, 2.0**-44, 0.1 + 0.2, np.inf, -np.inf, np.nan, -np.nan]


def agree(capsys, function, *arguments, on_host=False):
    nv.host(function)(*arguments) if on_host else run(function, *arguments)
    ours = capsys.readouterr().out
    function(*arguments)
    assert ours.splitlines() == capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, nv.bf16.dtype], ids=str)
def test_any_float_shows_its_shortest_digits(capsys, rng, dtype):
    def show(x):
        for value in x:
            print(value, f"{value} {value!s} {value:.1} {value:.6} {value:.17}")

    size, limits = np.dtype(dtype).itemsize, np.finfo(np.float32 if dtype == nv.bf16 else dtype)
    powers = np.ldexp(1.0, np.arange(limits.minexp - limits.nmant, limits.maxexp))
    random = np.frombuffer(rng.bytes(1000 * size), dtype)
    with np.errstate(all="ignore"):
        x = np.concatenate([np.array([*REALS, *powers]).astype(dtype), random])
        agree(capsys, show, x, on_host=True)


@pytest.mark.parametrize(
    ("x", "specs"),
    [
        (np.array(REALS), ["", "<8", "+09.3", " .2f", "+010.1e", "#08G", ">9F"]),
        (np.array([0, 42, -255, -(2**63)]), ["", "+06d", "<5", "8x", "+#012X", "#o", " b", ".1f"]),
        (np.array([7, 2**64 - 1], np.uint64), ["", "+", "05d", "x", "e"]),
        (np.array([True, False]), ["", "5", "d", "#x", ".1f"]),
        (np.int32([65, 0xE9, 0x6570, 0x1F600]), ["c", "3c", "<3c"]),
    ],
    ids=["floats", "integers", "unsigned", "bools", "characters"],
)
def test_formats_are_pythons(capsys, x, specs):
    def show(x):
        for value in x:
            print(*(f"{value:{spec}}" for spec in specs), sep="|", end="%\n")

    agree(capsys, show, x)


def test_containers_and_text_that_is_kept(capsys):
    def show(x):
        previous = f"{float(x[0])}"
        for i in range(len(x)):
            text = f"{float(x[i])}"
            print(previous, text, (i,), [i, "a", (0.5, i > 0)], Pair(i, None), np.float32(0.1))
            previous = text

    agree(capsys, show, np.array([0.25, 1e-7, 3.0]))


@pytest.mark.parametrize(
    ("show", "words"),
    [
        (lambda x: print(f"{x[0]:<05.1f}"), "zeros and no alignment"),
        (lambda x: print(f"{x[0]:d}"), "Python refuses it too"),
        (lambda x: print(f"{x[0]:,}"), "cannot be used"),
        (lambda x: print(f"{x[0]!s:8}"), "formatted again"),
        (lambda x: print(format(f"{x[0]}", ">8")), "formatted again"),
        (lambda x: print({"first": x[0]}), "repr of a run-time value"),
        (lambda x: print(repr(x[0])), "repr of a run-time value"),
        (lambda x: print(" ".join(f"{x[0]}" for _ in "ab")), r"print\(\*texts"),
        (lambda x: print(str(x[0]).rjust(5)), "in its own format"),
        (lambda x: print("%d" % nv.lane_idx), "Use an f-string"),  # noqa: UP031
        (lambda x: print("%d %f" % (1, x[0])), "Use an f-string"),  # noqa: UP031
        (lambda x: print("%s" % x[0]), "Use an f-string"),  # noqa: UP031
    ],
)
def test_what_would_differ_is_refused(show, words):
    with refused(words, "print("):
        run(show, np.zeros(1), block=128)


def test_the_floats_of_one_print_share_their_code(capsys):
    def show(x, y):
        print(*(part for i in range(7) for part in (x[i], y[i], f"{x[i]:09.3}")))

    x, y = np.float32(REALS[:7]), np.float16(REALS[1:8])
    agree(capsys, show, x, y)
    agree(capsys, show, x, y, on_host=True)
    few = nv.kernel(lambda x: print(x[0])).compile(x, block=1).ptx
    many = nv.kernel(lambda x: print(*x[:7].load())).compile(x, block=1).ptx
    assert len(many) < 2 * len(few)
