"""NVDSL_SIM_TRAP."""

import itertools
import math

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import ptx, reported, run_ptx
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim


@pytest.fixture(autouse=True)
def both_kinds(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_TRAP", "nan,inf")


def stops(line, cause, **where):
    return reported("non-finite", line, match=cause, **where)


@nv.kernel
def softmax(x, y):
    e = nv.exp(x[nv.block_idx.x, nv.thread_idx.x])
    y[nv.block_idx.x, nv.thread_idx.x] = e / nv.warp_reduce(e, "sum")


def test_each_kind_has_its_line_thread_and_operands(monkeypatch):
    x, y = np.zeros((3, 32), np.float32), np.zeros((3, 32), np.float32)
    x[2, 7] = 100.1
    with stops("nv.exp", r"expf\(100.1\) gives inf in float32", block=2, thread=7):
        softmax[3, 32](x, y)
    monkeypatch.setenv("NVDSL_SIM_TRAP", "NaN")
    with stops("e / nv", "inf / inf gives nan in float32", block=2, thread=7):
        softmax[3, 32](x, y)


def test_it_is_read_at_each_launch(monkeypatch):
    x, y = nv.to_device(np.full((1, 32), 100, np.float32)), nv.zeros((1, 32), nv.f32)
    monkeypatch.delenv("NVDSL_SIM_TRAP")
    for _ in range(3):
        softmax[1, 32](x, y)
    assert np.isnan(y.numpy()).all()
    monkeypatch.setenv("NVDSL_SIM_TRAP", "inf")
    with stops("nv.exp", "gives inf"):
        softmax[1, 32](x, y)
    monkeypatch.setenv("NVDSL_SIM_TRAP", "1")
    with pytest.raises(nv.ArgumentError, match="nan, inf or nan,inf"):
        softmax[1, 32](x, y)


@nv.kernel
def mapped(function: nv.Const, x, y):
    y[nv.thread_idx.x] = function(x[nv.thread_idx.x])


@pytest.mark.parametrize(
    ("function", "dtype", "bad", "cause"),
    [
        (lambda v: nv.log(v), np.float32, 0, r"logf\(0.0\) gives -inf"),
        (lambda v: v * v, np.float16, 300, r"300.0 \* 300.0 gives inf in float16"),
        (lambda v: nv.fast_rsqrt(v), np.float32, -4, r"rsqrt.approx.ftz.f32\(-4.0\) gives nan"),
        (lambda v: nv.f8e4m3(v), np.float32, 470, r"cvt\(470.0\) gives nan in float8_e4m3fn"),
        sweep(
            lambda v: nv.f8e5m2(nv.vector([1, 1, v]))[2],
            np.float32,
            -7e4,
            "gives -inf in float8_e5m2",
        ),
        sweep(lambda v: nv.f8e8m0(v), np.float32, 0, r"cvt\(0.0\) gives nan in float8_e8m0"),
        sweep(lambda v: nv.sqrt(v), np.float64, -2, r"sqrt\(-2.0\) gives nan in float64"),
        sweep(lambda v: nv.f16(v), np.float32, 7e4, r"cvt\(70000.0\) gives inf in float16"),
        sweep(lambda v: nv.f16(v), np.int32, -70000, r"cvt\(-70000\) gives -inf in float16"),
        sweep(lambda v: v - v, np.float32, np.inf, "inf - inf gives nan"),
        sweep(lambda v: v**1.5, np.float32, -1, r"\(-1.0, 1.5\) gives nan"),
        sweep(lambda v: 1 / (1 + nv.exp(v)), np.float32, 90, r"expf\(90.0\) gives inf"),
    ],
)
def test_what_makes_one(function, dtype, bad, cause):
    x = np.ones(40, dtype)
    x[33] = bad
    with stops("lambda v", cause, thread=33):
        mapped[1, 40](function, x, np.zeros(40))


@nv.func
def guarded(v):
    result = v
    if v > 0:
        result = nv.sqrt(v) / v
    return result + (1 / v if v else 0)


def test_what_a_branch_guards_and_what_libdevice_drops_pass():
    x, y = np.array([-100, -1, 0, 1e-30, 4, 100], np.float32), np.zeros(6, np.float32)
    mapped[1, 6](lambda v: guarded(v) + nv.tanh(v) + nv.atan(v) + nv.log(abs(v) + 1), x, y)
    expected = [
        (v**-0.5 if v > 0 else v) + (v and 1 / v) + math.tanh(v) + math.atan(v) + math.log1p(abs(v))
        for v in x.tolist()
    ]
    np.testing.assert_allclose(y, expected, rtol=1e-6)


UNARY = "sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh"
UNARY += " tanh asinh acosh atanh floor ceil trunc rint"
FUNCTIONS = {
    **{name: getattr(np, name.replace("a", "arc", name[0] == "a"), None) for name in UNARY.split()},
    "rsqrt": lambda v: 1 / np.sqrt(v),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_stops_only_where_numpy_leaves_the_finite_numbers(name, dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.tiny, 1e-9, 0.5, 1, 2, 50, 1e3, 1e9, limits.max], dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x := np.concatenate((sizes, -sizes)))
    for value, result in zip(x, expected, strict=True):
        given, y = np.array([value]), np.zeros(1, dtype)
        if np.isfinite(result):
            mapped[1, 1](getattr(nv, name), given, y)
            np.testing.assert_allclose(y, result, rtol=1e-5)
        else:
            with stops("function(", f"gives {result}"):
                mapped[1, 1](getattr(nv, name), given, y)


OF_TWO = {
    "pow": (lambda a, b: a**b, np.power),
    "floordiv": (lambda a, b: a // b, np.floor_divide),
    "mod": (lambda a, b: a % b, np.mod),
    "hypot": (nv.hypot, np.hypot),
    "atan2": (nv.atan2, np.arctan2),
    "cube": (lambda a, b: a**3, lambda a, b: a**3),
    "inverse square": (lambda a, b: a**-2, lambda a, b: a**-2),
    "root": (lambda a, b: a**0.25, lambda a, b: a**0.25),
    "fragment": (lambda a, b: (nv.fragment(4, a.dtype, a, scope="warp") ** b)[0], np.power),
}


@nv.kernel
def paired(function: nv.Const, x, y):
    i = nv.block_idx.x
    y[i] = function(x[i, 0], x[i, 1])


@pytest.mark.parametrize("dtype", [np.float32, sweep(np.float64), sweep(np.float16)])
@pytest.mark.parametrize("name", ["pow", *map(sweep, list(OF_TWO)[1:])])
def test_an_operation_of_several_steps_stops_only_for_its_result(name, dtype):
    (function, reference), limits = OF_TWO[name], np.finfo(dtype)
    sizes = np.array([0, limits.tiny, 0.5, 3, limits.max * 0.75, limits.max], dtype)
    x = np.array(list(itertools.product(np.concatenate((sizes, -sizes)), repeat=2)))
    with np.errstate(all="ignore"):
        expected = reference(x[:, 0], x[:, 1])
    is_finite, y = np.isfinite(expected), np.zeros(len(x), dtype)
    paired[is_finite.sum(), 32 if name == "fragment" else 1](function, x[is_finite], y)
    np.testing.assert_allclose(y[: is_finite.sum()], expected[is_finite], 1e-3, limits.tiny)
    for pair, result in zip(x[~is_finite], expected[~is_finite], strict=True):
        with stops("", f"gives {result}"):
            paired[1, 32 if name == "fragment" else 1](function, pair[None].copy(), y)


@pytest.mark.parametrize("threads", [96, sweep(32), sweep(70)])
@pytest.mark.parametrize("at", [-1, sweep(0)])
def test_a_scan_stops_only_for_what_it_keeps(threads, at):
    def both(v):
        return nv.block_scan(v, "product") - nv.block_reduce(v, "product")

    x, y = np.ones(threads, np.float32), np.zeros(threads, np.float32)
    x[at] = 1e30
    mapped[1, threads](both, x, y)
    np.testing.assert_array_equal(y, x.cumprod() - x.prod())
    x[20] = 1e10
    with stops("block_scan", r" \* .* gives inf"):
        mapped[1, threads](both, x, y)


def test_what_is_loaded_constant_or_undefined_passes():
    @nv.kernel
    def masked(x, y):
        t, partial = nv.thread_idx.x, nv.shared(4, nv.f32)
        if t < 2:
            partial[t] = 1.0
        nv.sync_threads()
        weight = nv.exp(nv.where(t == 3, -math.inf, x[t]) * 2)
        y[t] = weight + nv.where(t < 2, 1 / partial[t], 0)

    y = np.zeros(4, np.float32)
    masked[1, 4](np.array([np.nan, np.inf, 0, 0], np.float32), y)
    np.testing.assert_array_equal(y, [np.nan, np.inf, 1, 0])


def test_an_atomic_sum():
    @nv.kernel
    def total(x, y):
        nv.atomic_add(y, 0, x[nv.thread_idx.x])

    x = np.zeros(32, np.float16)
    x[[3, 20]] = 40000
    with stops("atomic_add", r"(4e\+04|40000\.0) \+ \1 gives inf in float16") as caught:
        total[1, 32](x, np.zeros(1, np.float16))
    assert caught.value.thread[0] in (3, 20)


@nv.kernel
def product(a, b, c):
    left, right = nv.shared((64, 16), a.dtype, swizzle=32), nv.shared((16, 32), b.dtype, swizzle=64)
    nv.copy(left, a)
    nv.copy(right, b)
    nv.fence_async_proxy()
    nv.sync_threads()
    acc = nv.accumulator((64, 32))
    acc += left @ right
    acc.wait().store(c)


@pytest.mark.nvdsl_on("a100", "h100")
def test_tensor_cores():
    a, b = np.ones((64, 16), np.float16), np.ones((16, 32), np.float16)
    c = np.zeros((64, 32), np.float32)
    a[41, 2] = np.inf
    product[1, 128](a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b)
    b[2, 21] = 0
    # Row 41 is warp 2's ninth, which is its second quad's; column 21 is a quad's third lane's.
    cause = r"dot\(\[ 1.  1. inf  1. .*\], \[1. 1. 0. 1. .*\]\) \+ 0.0 gives nan"
    with stops("left @ right", cause, thread=64 + 4 + 2):
        product[1, 128](a, b, c)


@pytest.mark.nvdsl_on("b200")
def test_tensor_memory():
    a, b = np.ones((128, 64), np.float16), np.ones((64, 128), np.float16)
    a[100, 2], b[2, 21] = np.inf, 0
    with stops("@", r"dot\(\[ 1.  1. inf .*\], \[1. 1. 0. .*gives nan"):
        nv.ops.matmul(a, b)


@pytest.mark.sweep
def test_the_ops_make_none_from_their_padding():
    x = np.random.default_rng(0).standard_normal((1, 1, 5, 64)).astype(np.float16)
    assert np.allclose(nv.ops.softmax(x).sum(axis=-1), 1, atol=1e-2)
    assert np.allclose(nv.ops.attention(x, x, x, causal=True, window=1), x, atol=1e-2)


@pytest.mark.parametrize(
    ("instruction", "cause"),
    [
        ("div.rn.f32 b, a, a;", "0.0 / 0.0 gives nan"),
        ("mov.b32 c, 0x7bff3c00; @p add.f16x2 b, c, c;", r"(6.55e\+04|65500.0) \+ \1 gives inf"),
        ("@p cvt.rn.f16x2.f32 b, 0f47C35000, a;", r"f16x2.f32\(100000.0\) gives inf"),
    ],
)
def test_foreign_ptx(instruction, cause):
    text = ptx(f"ld.global.b32 a, [own]; setp.eq.u32 p, t, 9;\n{instruction}\nst.b32 [own], b;")
    with stops(instruction, cause, thread=9):
        run_ptx(text, np.abs(np.arange(32, dtype=np.float32) - 9))


def test_an_mlir_file(tmp_path):
    path = tmp_path / "root.mlir"
    path.write_text("""func.func @main(%x: memref<4xf32>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %d = gpu.alloc () : memref<4xf32>
      gpu.memcpy %d, %x : memref<4xf32>, memref<4xf32>
      gpu.launch blocks(%i, %j, %k) in (%a = %c1, %b = %c1, %c = %c1)
                 threads(%u, %v, %w) in (%e = %c1, %f = %c1, %g = %c1) {
        %row = vector.load %d[%c0] : memref<4xf32>, vector<4xf32>
        %roots = math.sqrt %row : vector<4xf32>
        vector.store %roots, %d[%c0] : memref<4xf32>, vector<4xf32>
        gpu.terminator
      }
      return
    }""")
    with stops("math.sqrt", r"sqrtf?\(-3.0\) gives nan"):
        nv.run_mlir(path, np.array([1, 2, -3, 4], np.float32))
