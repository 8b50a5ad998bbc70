import itertools
import math
import operator

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

INTEGERS = [nv.i8, nv.i16, nv.i32, nv.i64, nv.u8, nv.u16, nv.u32, nv.u64]
FLOATS = [nv.f8e4m3, nv.f8e5m2, nv.f16, nv.bf16, nv.f32, nv.f64]
SPECIALS = [0.0, -0.0, 0.25, -1.5, 2.5, 4.0, 515.0, 2047.9, -7e4, 1e-7, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def elementwise(functions, result_types, *inputs):
    """Each function of the inputs' elements, loaded from memory so that nothing folds."""

    def apply(inputs, outputs):
        i = nv.thread_idx.x
        for function, output in zip(functions, outputs, strict=True):
            output[i] = function(*[x[i] for x in inputs])

    outputs = tuple(nv.empty(len(inputs[0]), dtype) for dtype in result_types)
    run(apply, tuple(map(nv.to_device, inputs)), outputs, block=len(inputs[0]))
    return [output.numpy() for output in outputs]


def one(function, result_type, *inputs):
    return elementwise([function], [result_type], *inputs)[0]


def all_pairs(items, dtype):
    return [
        np.array(side).astype(dtype)
        for side in zip(*itertools.product(items, repeat=2), strict=True)
    ]


def assert_same(actual, expected, message=""):
    """Equal as numbers, with zeros of the same sign."""
    if np.dtype(actual.dtype).kind not in "biu":
        actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
        np.testing.assert_array_equal(
            np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]), message
        )
    np.testing.assert_array_equal(actual, expected, message)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operators(dtype):
    least, most = np.iinfo(dtype.dtype).min, np.iinfo(dtype.dtype).max
    items = np.array([least, most, 0, 1, 4, 9, 70, *([-1, -4, -9] if least else [])], dtype)
    a, b = all_pairs(items, dtype)
    functions = [
        *(
            getattr(operator, name)
            for name in ("add", "sub", "mul", "and_", "or_", "xor", "lt", "ge")
        ),
        lambda a, b: a // (b | (b == 0)),
        lambda a, b: a % (b | (b == 0)),
        lambda a, b: (a << (b & 127)) ^ (a >> (b & 127)),
        lambda a, b: a ** (b & 127) + a**3,
        lambda a, b: a // 4 + a % 4 + a // 3 + a % 3,
        lambda a, b: abs(a) + ~b + -a,
    ]
    for number, actual in enumerate(elementwise(functions, [dtype] * len(functions), a, b)):
        assert_same(actual, functions[number](a, b), f"function {number}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_operators(dtype):
    a, b = all_pairs(SPECIALS, dtype)
    names = "add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ne"
    functions = [getattr(operator, name) for name in names]
    for name, actual in zip(names, elementwise(functions, [dtype] * len(names), a, b), strict=True):
        assert_same(actual, getattr(operator, name)(a, b).astype(dtype), name)


@pytest.mark.parametrize("source", [nv.bool_, *INTEGERS[::2], nv.u64, *FLOATS], ids=str)
def test_conversions(source):
    whole = [0, 1, 3, 100, 127, 515, 2**24 + 1, 2**31 + 5, -1, -100]
    x = np.array(SPECIALS if source.is_float else whole).astype(source)
    targets = [nv.bool_, *INTEGERS, *FLOATS]
    for target, actual in zip(targets, elementwise(targets, targets, x), strict=True):
        if source.is_float and target.is_integer:
            bounds = np.iinfo(target.dtype)
            finite = np.nan_to_num(x.astype(np.float64)).tolist()
            expected = np.array([min(max(int(v), bounds.min), bounds.max) for v in finite], target)
        else:
            expected = (x.astype(np.float64) if source.is_float else x).astype(target)
        assert_same(actual, expected, str(target))


def test_rounding_to_halves():
    nan = np.array([0x7FFFFFFF], np.uint32).view(np.float32)[0]
    rounded = one(nv.bf16, nv.f32, np.array([515, nan], np.float32))
    assert rounded[0] == 516
    assert np.isnan(rounded[1])
    functions = [nv.floor, lambda _: nv.floor(nv.f16(2047.9))]
    assert elementwise(functions, [nv.f32] * 2, np.array([2047.9], np.float16)) == [2048, 2048]


def test_flags_count_and_floats_have_truth():
    x = np.array([4.0, 0.25, np.nan, 0.0, -0.0], np.float32)
    count = nv.func(lambda v: int(bool(v)) + nv.i32(v != 0) + (1 if v else 0))
    assert one(count, nv.i64, x).tolist() == [3, 3, 3, 0, 0]


def test_minimum_and_maximum_with_nan():
    a, b = all_pairs([1.0, -2.0, np.nan], np.float32)
    cases = {getattr(nv, f.__name__): f for f in (np.minimum, np.maximum, np.fmin, np.fmax)}
    cases[nv.func(lambda a, b: min(a, b))] = np.vectorize(min)
    cases[nv.func(lambda a, b: max(a, b))] = np.vectorize(max)
    results = elementwise(list(cases), [nv.f32] * len(cases), a, b)
    for actual, expected in zip(results, cases.values(), strict=True):
        assert_same(actual, expected(a, b))


MATHS = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
asinh atanh erf erfc floor ceil trunc"""


@pytest.mark.parametrize(("dtype", "tolerance"), [(nv.f16, 1e-3), (nv.f32, 5e-7), (nv.f64, 1e-15)])
def test_precise_math(rng, dtype, tolerance):
    x, y = rng.uniform(0.01, 0.99, (2, 32)).astype(dtype)
    pairs = [
        (getattr(nv, name), getattr(math, name, None) or getattr(np, name))
        for name in MATHS.split()
    ]
    cases = [(lambda a, b, f=f: f(a), lambda a, b, g=g: g(a)) for f, g in pairs]
    cases += [
        (nv.atan2, math.atan2),
        (nv.hypot, math.hypot),
        (operator.pow, math.pow),
        (nv.fmod, math.fmod),
    ]
    results = elementwise([ours for ours, _ in cases], [dtype] * len(cases), x, y)
    for actual, (_, python) in zip(results, cases, strict=True):
        expected = list(map(python, x.tolist(), y.tolist()))
        np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_fast_math(rng):
    x = rng.uniform(0.1, 3, 32).astype(np.float32)
    names = ["exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "reciprocal"]
    results = elementwise([getattr(nv, f"fast_{name}") for name in names], [nv.f32] * len(names), x)
    for name, actual in zip(names, results, strict=True):
        np.testing.assert_allclose(actual, getattr(np, name)(x), rtol=1e-3, atol=1e-5)


def test_pythons_own_math_functions_work(rng):
    def formula(v):
        return math.sqrt(abs(v)) + np.exp(v) + math.floor(v) + round(v) + float(int(v))

    x = rng.uniform(-3, 3, 32)
    np.testing.assert_allclose(one(nv.func(formula), nv.f64, x), list(map(formula, x)), atol=1e-12)


def test_bits():
    words = [0, 1, 0x80000000, 0x12345678, 0xFFFFFFFF]
    cases = {
        nv.popcount: int.bit_count,
        nv.leading_zeros: lambda v: 32 - v.bit_length(),
        nv.trailing_zeros: lambda v: (v & -v).bit_length() - 1 if v else 32,
        nv.reverse_bits: lambda v: int(f"{v:032b}"[::-1], 2),
        (lambda v: nv.funnel_shift(v, v, 8)): lambda v: (v << 8 | v >> 24) & 0xFFFFFFFF,
        (lambda v: nv.multiply_high(v, v)): lambda v: v * v >> 32,
        (lambda v: nv.permute_bytes(v, 0, 0x0123)): lambda v: int.from_bytes(
            v.to_bytes(4, "big"), "little"
        ),
        (lambda v: nv.saturate(v, nv.i8)): lambda v: min(v, 127),
        (lambda v: nv.ptx("bfe.u32 $0, $1, $2, 8;", v, 4, returns=nv.u32)): lambda v: v >> 4 & 255,
    }
    results = elementwise(list(cases), [nv.u32] * len(cases), np.array(words, np.uint32))
    assert [r.tolist() for r in results] == [list(map(python, words)) for python in cases.values()]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda alpha: nv.f16(1) * 0.5, nv.f16),
        (lambda alpha: nv.f16(1) * alpha, nv.f16),
        (lambda alpha: nv.bf16(1) * 2, nv.bf16),
        (lambda alpha: nv.i8(1) + 1, nv.i8),
        (lambda alpha: nv.i64(1) * 0.5, nv.f64),
        (lambda alpha: nv.i32(1) / nv.i32(2), nv.f64),
        (lambda alpha: nv.i32(1) / 3 * nv.f16(1), nv.f16),
        (lambda alpha: nv.f16(1) + nv.bf16(1), nv.f32),
        (lambda alpha: nv.thread_idx.x * nv.f16(1), nv.f32),
        (lambda alpha: nv.thread_idx.x * nv.f64(1), nv.f64),
        (lambda alpha: nv.u32(1) + nv.i32(1), nv.i64),
    ],
)
def test_result_types(expression, expected):
    def probe(alpha):
        assert expression(alpha).dtype is expected

    nv.kernel(probe).compile(1.0)


def test_types_compare_equal_to_numpys():
    def kinds(x):
        x[0], x[1], x[2] = (
            x.dtype == np.float32,
            x.dtype != "float32",
            x.dtype in (nv.f16, np.float64),
        )

    x = np.full(3, 9, np.float32)
    run(kinds, x)
    assert x.tolist() == [1, 0, 0]


def test_a_vector_of_bf16_widens():
    def widen(x, out):
        out[0:4] = x[0:4]

    x, out = np.array([1.5, -3, np.inf, 1e-20], nv.bf16), np.zeros(4, np.float32)
    run(widen, x, out)
    np.testing.assert_array_equal(out, x.astype(np.float32))


def test_an_f32_kernel_has_no_f64_and_a_python_float_loses_nothing():
    @nv.kernel
    def scale(x, alpha):
        x[0] = x[0] * 0.5 * alpha + 0.1

    assert "f64" not in scale.compile(np.ones(1, np.float32), 0.1).ptx
    x = np.zeros(1) + 2
    run(scale, x, 0.1)
    assert x[0] == 0.2


def test_a_sum_of_bf16_is_kept_in_f32():
    def total(x, out):
        s = 0.0
        for value in x:
            s += value
        out[0] = s

    out = np.zeros(1, np.float32)
    run(total, np.ones(300, nv.bf16), out)
    assert out[0] == 300


def test_vectors_move_16_bytes_and_pair_halves(rng):
    @nv.kernel
    def axpy(x, y, sums):
        i = nv.thread_idx.x * 8
        v = x[i : i + 8].load(cache="streaming") * 2 + y[i : i + 8].load()
        y[i : i + 8] = nv.where(v > 0, v, 0)
        sums.at(nv.thread_idx.x).store(v.astype(nv.f32).sum(), cache="write_through")

    x, y = (rng.integers(-9, 9, 64).astype(np.float16) for _ in "xy")
    v, sums = x * 2 + y, np.zeros(8, np.float32)
    ptx = axpy.compile(x, y, sums).ptx
    assert all(text in ptx for text in ("ld.global.cs.v4", "st.global.v4", "f16x2", "st.global.wt"))
    run(axpy, x, y, sums, block=8)
    np.testing.assert_array_equal(y, np.maximum(v, 0))
    np.testing.assert_array_equal(sums, v.reshape(8, 8).sum(1))


@pytest.mark.parametrize("dtype", [nv.f16, nv.bf16, nv.i16], ids=str)
def test_pairs_of_halves_cross_loops_and_branches(dtype):
    def double_or_add(x, rounds):
        six = x[0:6].load()
        for i in range(rounds):
            six = six * 2 if i % 2 else six + 1
        x[0:6] = six

    x = np.arange(6).astype(dtype)
    run(double_or_add, x, 3)
    assert x.tolist() == [(i + 1) * 2 + 1 for i in range(6)]


def test_register_arrays_stay_in_registers():
    @nv.kernel
    def powers(x):
        table = nv.local(4, x.dtype)
        for i in nv.unroll(range(4)):
            table[i] += x[0] ** i
        x[0] = table[-1] + table[1]

    x = np.array([3], np.int32)
    assert powers.compile(x).resources.stack_bytes == 0
    run(powers, x)
    assert x[0] == 30


VIEWS = [
    lambda x: x[1],
    lambda x: x[-1, :, 2:5],
    lambda x: x[:, ::2, 1],
    lambda x: x[..., ::-1][0],
    lambda x: x.T[2],
    lambda x: x.transpose(1, 0, 2)[1],
    lambda x: x.reshape(-1, 12),
    lambda x: x[1, 1:-1, None, 3],
    lambda x: x.view(nv.u16)[1],
]


@pytest.mark.parametrize("view", VIEWS)
def test_views(view):
    def gather(x, out):
        part = view(x)
        assert part.shape[0] == out.shape[0] and len(part[0]) == out.shape[1]
        for i, row in enumerate(part):
            for j in range(len(row)):
                out[i, j] = row[j]

    x = np.arange(96, dtype=np.int32).reshape(3, 4, 8)
    out = np.zeros(view(x).shape, np.int32)
    run(gather, x, out)
    np.testing.assert_array_equal(out, view(x))


@pytest.mark.parametrize("static", [False, True])
def test_offsets_past_32_bits(static):
    def distance(x, row, out):
        x = x.reshape(-1)[:16].reshape(1, 16) if static else x
        far, near = (nv.ptx("mov.u64 $0, $1;", x[r], returns=nv.i64) for r in (row, 0))
        out[0] = (far - near) // 4

    out = np.zeros(1, np.int64)
    run(nv.kernel(distance, check_bounds=False), np.zeros((2, 16), np.float32), nv.i32(2**28), out)
    assert out[0] == 2**32


@pytest.mark.nvdsl_sim
def test_checked_bounds_are_those_of_each_axis():
    def read(x, column):
        x[0, 0] = x[0, column]

    x = np.arange(8).reshape(2, 4)
    run(nv.kernel(read, check_bounds=False), x, 5)
    assert x[0, 0] == 5
    with refused("axis 1", "x[0, column]", nv.KernelError) as caught:
        run(nv.kernel(read, check_bounds=True), x, 5)
    assert caught.value.kind == "out-of-bounds"


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("length", [32, 8192])
def test_an_overrun_names_its_shared_tensor(length):
    def overrun(x):
        i, first, second = x[0], nv.shared((1, length), nv.f32), nv.shared(length, nv.f32)
        second[0] = first[0, i] = 1

    with refused("first", "first[0, i]", nv.KernelError) as caught:
        run(overrun, np.array([length]))
    assert (caught.value.kind, caught.value.buffer) == ("out-of-bounds", "first")


@pytest.mark.nvdsl_sim
def test_division_by_zero_is_reported():
    with refused("zero", "a // b", nv.KernelError):
        one(lambda a, b: a // b, nv.i64, np.array([1]), np.array([0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: nv.i8(v) + 300, "300 does not fit i8"),
        (lambda v: nv.u64(v) + v, "no integer type holds both"),
        (lambda v: nv.local(1, nv.i32).store(v * 0.5), "stores a float in an array of i32"),
        (lambda v: v // 0, "divides an integer by zero"),
        (lambda v: nv.f32(v) & 1, "bit operations need integers"),
        (lambda v: nv.shared(v, nv.f32)[0], "must be known at compile time"),
        (lambda v: nv.shared(4, nv.i32)[4], "index 4 is out of range"),
        (lambda v: nv.shared(4, nv.i32)[v / 2], "must be an integer"),
        (lambda v: nv.shared((300, 256), nv.i32)[v, v], "307200 bytes .* 232448"),
        (lambda v: nv.ptx("nonsense.u32 $0;", returns=nv.i32), "nonsense"),
        (lambda v: math.gamma(v), "compile-time number"),
    ],
)
def test_is_refused_with_a_reason(function, message):
    with refused(message, "lambda v"):
        one(function, nv.i32, np.ones(1, np.int32))


def test_an_integer_compares_with_any_literal():
    x = np.array([0, 7, 255], np.uint8)
    functions = [lambda x: x < 300, lambda x: x <= -1, lambda x: x == 256 + 7, lambda x: x != -1]
    for actual, function in zip(elementwise(functions, [nv.bool_] * 4, x), functions, strict=True):
        assert_same(actual, function(x))


def test_an_update_in_place_that_would_be_lost_is_refused():
    def rescale(values):
        values *= 2
        values += 1

    def through_a_helper(x):
        f = nv.load_fragment(x, (0, 0), (16, 8), scope="warp")
        rescale(f)
        f.store(x)

    def through_a_list(x):
        rows = [x[0, 0:4].load(), x[1, 0:4].load()]
        for row in rows:
            row += 1
        x[0, 0:4] = rows[0]

    def by_name(x):
        row = x[0, 0:4].load()
        for i in range(len(x)):
            if i % 2:
                row += 1
        x[0, 0:4] = row
        row *= 2

    x = np.ones((16, 8), np.float32)
    for function, line in (through_a_helper, "values += 1"), (through_a_list, "row += 1"):
        with refused("in place", line):
            run(function, x, block=32)
    run(by_name, x)
    assert x[0].tolist() == [9] * 4 + [1] * 4


def test_numpy_makes_no_array_of_run_time_values():
    def total(x):
        x[0] = np.sum([x[0], x[1]])

    with refused("cannot hold run-time values", "np.sum"):
        run(total, np.ones(2, np.uint8))


@pytest.mark.parametrize("decorate", [nv.kernel, nv.host])
def test_six_halves_are_carried_round_a_loop(decorate):
    @decorate
    def doubled(x, times):
        v = x[:6].load()
        for _ in range(times):
            v += v
        x[:6] = v

    x = np.arange(6, dtype=np.float16)
    (doubled[1, 1] if decorate is nv.kernel else doubled)(x, 3)
    assert x.tolist() == [8 * i for i in range(6)]
