"""Ops that no stock conversion lowers, in a kernel and on the host, against NumPy."""

import numpy as np
import pytest

import nvdsl as nv
from tests.compiler.mlir_text import MLIR_TYPES, launch, line_of, main, run, run_main

ROW, TILE = "vector<4xf32>", "vector<4x4xf32>"
INPUTS = f"""%tile = vector.load %x[%c0, %c0] : !x, {TILE}
    %row = vector.load %x[%c3, %c0] : !x, {ROW}
    %first = memref.load %x[%c0, %c0] : !x
    %two = vector.create_mask %c2 : vector<4xi1>
"""
#: Each makes the row %r, as its function makes it of x.
ROWS = {
    "multi_reduction": (
        f"%r = vector.multi_reduction <maximumf>, %tile, %row [1] : {TILE} to {ROW}",
        lambda x: np.maximum(x.max(axis=1), x[3]),
    ),
    "scan": (
        f"""%start = vector.broadcast %first : f32 to vector<f32>
        %r, %last = vector.scan <add>, %row, %start {{inclusive = true, reduction_dim = 0}}
            : {ROW}, vector<f32>""",
        lambda x: x[3].cumsum(),
    ),
    "mask": (
        f"""%r = vector.mask %two {{ vector.transfer_read %x[%c1, %c0], %first : !x, {ROW} }}
            : vector<4xi1> -> {ROW}""",
        lambda x: [*x[1, :2], x[0, 0], x[0, 0]],
    ),
    "store": (
        f"""%spare = memref.alloca() : memref<5x4xf32>
        vector.store %tile, %spare[%c1, %c0] : memref<5x4xf32>, {TILE}
        %r = vector.load %spare[%c3, %c0] : memref<5x4xf32>, {ROW}""",
        lambda x: x[2],
    ),
    "clampf": (
        f"""%high = arith.constant dense<2.0> : {ROW}
        %low = arith.constant dense<-1.0> : {ROW}
        %r = math.clampf %row to [%low, %high] : {ROW}""",
        lambda x: x[3].clip(-1, 2),
    ),
    "copy": (
        f"""%column = memref.subview %x[0, 2][4, 1][1, 1]
            : !x to memref<4xf32, strided<[4], offset: 2>>
        %spare = memref.alloca() : memref<4xf32>
        memref.copy %column, %spare : memref<4xf32, strided<[4], offset: 2>> to memref<4xf32>
        %r = vector.load %spare[%c0] : memref<4xf32>, {ROW}""",
        lambda x: x[:, 2],
    ),
    "reshape": (
        f"""%shape = memref.alloca() : memref<1xindex>
        memref.store %c16, %shape[%c0] : memref<1xindex>
        %flat = memref.reshape %x(%shape) : (!x, memref<1xindex>) -> memref<?xf32>
        %r = vector.load %flat[%c6] : memref<?xf32>, {ROW}""",
        lambda x: x.ravel()[6:10],
    ),
    "realloc": (
        f"""%small = memref.alloc() : memref<4xf32>
        vector.store %row, %small[%c0] : memref<4xf32>, {ROW}
        %large = memref.realloc %small : memref<4xf32> to memref<9xf32>
        %r = vector.load %large[%c0] : memref<9xf32>, {ROW}
        memref.dealloc %large : memref<9xf32>""",
        lambda x: x[3],
    ),
}


@pytest.fixture(params=[launch, str], ids=["kernel", "host"])
def side(request):
    return request.param


@pytest.mark.parametrize("name", ROWS)
def test_rows(name, side, rng):
    text, expected = ROWS[name]
    x, y = (
        rng.permutation(np.arange(-8, 8, dtype=np.float32)).reshape(4, 4),
        np.zeros(4, np.float32),
    )
    run_main(side(f"{INPUTS}{text}\nvector.store %r, %y[%c0] : !y, {ROW}"), x=x, y=y)
    np.testing.assert_array_equal(y, expected(x))


def test_float_classes(side):
    x = np.array([0, 1e-40, -1.5, 3e38, np.inf, -np.inf, np.nan, -0.0], np.float32)
    y = np.zeros((2, 8), np.int32)
    tests = "".join(
        f"""%{name} = math.{name} %v : vector<8xf32>
        %{name}32 = arith.extui %{name} : vector<8xi1> to vector<8xi32>
        vector.store %{name}32, %y[%c{row}, %c0] : !y, vector<8xi32>\n"""
        for row, name in enumerate(["isinf", "isnormal"])
    )
    run_main(side(f"%v = vector.load %x[%c0] : !x, vector<8xf32>\n{tests}"), x=x, y=y)
    normal = np.isfinite(x) & (abs(x) >= np.finfo(np.float32).smallest_normal)
    np.testing.assert_array_equal(y, [np.isinf(x), normal])


@pytest.mark.parametrize(
    "functions",
    [{"expm1": np.expm1, "log1p": np.log1p}, {"rsqrt": lambda x: x**-0.5, "cbrt": np.cbrt}],
    ids=["small", "rsqrt"],
)
def test_functions_without_an_intrinsic(functions, side):
    x, y = np.array([1e-10, 1e-5, 0.5, 4], np.float32), np.zeros((2, 4), np.float32)
    calls = "".join(
        f"%{name} = math.{name} %v : {ROW} vector.store %{name}, %y[%c{row}, %c0] : !y, {ROW}\n"
        for row, name in enumerate(functions)
    )
    run_main(side(f"%v = vector.load %x[%c0] : !x, {ROW}\n{calls}"), x=x, y=y)
    np.testing.assert_allclose(y, [function(x) for function in functions.values()], rtol=1e-6)


def test_allocations_in_shared_memory_belong_to_the_block():
    kinds = "!s = memref<40xi32, 3> !t = memref<40xi32, #gpu.address_space<workgroup>>"
    body = """%s = memref.alloca() : !s
        %t = memref.alloc() : !t
        %v = memref.load %x[%bx, %tx] : !x
        %square = arith.muli %v, %v : i32
        memref.store %v, %s[%tx] : !s
        memref.store %square, %t[%tx] : !t
        gpu.barrier
        %other = arith.subi %c39, %tx : index
        %left = memref.load %s[%other] : !s
        %right = memref.load %t[%other] : !t
        %sum = arith.addi %left, %right : i32
        memref.store %sum, %x[%bx, %tx] : !x
        memref.dealloc %t : !t"""
    x = np.arange(80, dtype=np.int32).reshape(2, 40)
    expected = (x + x * x)[:, ::-1]
    run_main(launch(body, [40], 2), kinds, x=x)
    np.testing.assert_array_equal(x, expected)
    with pytest.raises(nv.CompileError, match="Give it a static shape"):
        dynamic = body.replace("alloca()", "alloca(%nx)")
        run_main(launch(dynamic, [40], 2), kinds.replace("40", "?", 1), x=x)


def test_integer_powers(side):
    pairs = [(3, 5), (-2, 31), (7, 30), (0, 0), (-1, -3), (-1, -4), (1, -9), (5, -1)]
    x, y = np.array(pairs, np.int32), np.zeros(8, np.int32)
    body = """scf.for %i = %c0 to %c8 step %c1 {
      %base = memref.load %x[%i, %c0] : !x
      %exponent = memref.load %x[%i, %c1] : !x
      %r = math.ipowi %base, %exponent : i32
      memref.store %r, %y[%i] : !y
    }"""
    run_main(side(body), x=x, y=y)
    np.testing.assert_array_equal(y.view(np.uint32), [int(b**e) % 2**32 for b, e in pairs])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("on_host", [False, True])
def test_atomic_products(dtype, on_host, rng):
    x, y = rng.choice([-1, 1, 1, 2], 40).astype(dtype), np.full(2, 3, dtype)
    name, kind = "muli" if dtype is np.int32 else "mulf", MLIR_TYPES[x.dtype.name]
    body = f"""%v = memref.load %x[%tx] : !x
        %old = memref.atomic_rmw {name} %v, %y[%c1] : ({kind}, !y) -> {kind}"""
    loop = f"scf.for %tx = %c0 to %c40 step %c1 {{ {body} }}"
    run_main(loop if on_host else launch(body, [40]), x=x, y=y)
    np.testing.assert_array_equal(y, [3, 3 * x.prod()])


def test_a_kernel_cannot_print_vectors():
    text = main(launch("vector.print %tx : index"))
    with pytest.raises(nv.CompileError, match=r"use gpu\.printf") as error:
        run(text)
    assert error.value.place.line == line_of(text, "vector.print")
