"""The ops of an MLIR file's kernels, run strictly against NumPy."""

import numpy as np
import pytest

import nvdsl as nv
from tests.compiler.mlir_text import MLIR_TYPES, PROGRAMS, launch, main, run, run_main
from tests.compiler.op_cases.case import small_integers

INTEGER_OPERATORS = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": np.minimum,
    "maxui": np.maximum,
}
FLOAT_OPERATORS = {
    "add": np.add,
    "mul": np.multiply,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "minimumf": np.minimum,
    "maximumf": np.maximum,
}


def each_thread(x, operations, block=None):
    """Row i of the result has what each thread gets from operation i, which makes %r of %v."""
    y = np.zeros((len(operations), len(x)), x.dtype)
    steps = "".join(
        f"scf.execute_region {{ {text}\n memref.store %r, %y[%c{row}, %i] : !y scf.yield }}\n"
        for row, text in enumerate(operations)
    )
    position = "%i = affine.apply affine_map<()[x, y, n] -> (x + y * n)>()[%tx, %ty, %nx]"
    body = f"{position}\n%v = memref.load %x[%i] : !x\n{steps}"
    run_main(launch(body, block or [len(x)]), x=x, y=y)
    return y


def reduction_input(dtype, count, rng):
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return INTEGER_OPERATORS, rng.integers(limits.min, limits.max, count, dtype) | 0x11
    # Powers of two, so that every order of summing and multiplying is exact.
    return FLOAT_OPERATORS, rng.choice([-2, -1, -0.5, 0.5, 1, 2], count).astype(dtype)


def reduced(name, function, x):
    values = x.view(f"u{x.itemsize}") if name.endswith("ui") else x
    return function.reduce(values, dtype=values.dtype).astype(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "block"),
    [(np.int32, (13, 5)), (np.float32, (96, 1)), (np.int64, (6, 1)), (np.float64, (33, 1))],
)
def test_all_reduce_with_each_operator(dtype, block, rng):
    operators, x = reduction_input(dtype, np.prod(block), rng)
    kind = MLIR_TYPES[x.dtype.name]
    texts = [f"%r = gpu.all_reduce {name} %v {{}} : ({kind}) -> {kind}" for name in operators]
    for row, (name, function) in zip(each_thread(x, texts, block), operators.items(), strict=True):
        np.testing.assert_array_equal(row, reduced(name, function, x), name)


def test_all_reduce_with_a_region_of_several_blocks(rng):
    x = rng.permutation(70).astype(np.int32)
    text = """%r = gpu.all_reduce %v uniform {
        ^entry(%a: i32, %b: i32):
          %larger = arith.cmpi sgt, %a, %b : i32
          cf.cond_br %larger, ^first, ^second
        ^first:
          gpu.yield %a : i32
        ^second:
          gpu.yield %b : i32
        } : (i32) -> i32"""
    np.testing.assert_array_equal(each_thread(x, [text]), x.max())


@pytest.mark.parametrize(
    ("dtype", "uniform"), [(np.int32, "uniform"), (np.int8, ""), (np.float64, "uniform")]
)
def test_subgroup_reduce_in_a_whole_and_a_partial_warp(dtype, uniform, rng):
    operators, x = reduction_input(dtype, 43, rng)
    kind = MLIR_TYPES[x.dtype.name]
    texts = [
        f"%r = gpu.subgroup_reduce {name} %v {uniform} : ({kind}) -> {kind}" for name in operators
    ]
    for row, (name, function) in zip(each_thread(x, texts), operators.items(), strict=True):
        for warp in slice(0, 32), slice(32, 43):
            np.testing.assert_array_equal(row[warp], reduced(name, function, x[warp]), name)


def test_bit_counts(rng):
    x = rng.integers(1, 2**20, 70, np.int32)
    y = each_thread(x, ["%r = math.ctpop %v : i32", "%r = math.ctlz %v : i32"])
    zeros = [32 - number.bit_length() for number in x.tolist()]
    np.testing.assert_array_equal(y, [np.bitwise_count(x), zeros])


def test_math_that_libdevice_does_not_cover(rng):
    x = rng.uniform(-3, 3, 8).astype(np.float32)
    texts = [
        "%r = math.trunc %v : f32",
        "%z = complex.create %v, %v : complex<f32> %r = complex.abs %z : complex<f32>",
    ]
    expected = [np.trunc(x), abs(x + 1j * x)]
    np.testing.assert_allclose(each_thread(x, texts), expected, rtol=1e-6)


def test_raw_nvvm_ops_and_a_device_function(rng):
    x, y = rng.random(32, np.float32), np.zeros(32, np.float32)
    body = """%lane = nvvm.read.ptx.sreg.laneid : i32
        %i = arith.index_cast %lane : i32 to index
        %v = memref.load %x[%i] : !x
        %r = func.call @helper(%v) : (f32) -> f32
        nvvm.barrier0
        memref.store %r, %y[%i] : !y"""
    helper = "func.func private @helper(%v: f32) -> f32 { %r = math.sin %v : f32 return %r : f32 }"
    run_main(launch(body, [32]), helper, x=x, y=y)
    np.testing.assert_allclose(y, np.sin(x), rtol=1e-6)


def test_printf_widens_narrow_arguments(capfd):
    body = r"""%small = arith.constant -2 : i8
        %half = arith.constant 1.5 : f16
        gpu.printf "%lld %d %d %.1f\n", %tx, %small, %small, %half : index, i8, i8, f16"""
    run_main(launch(body, [2]))
    assert sorted(capfd.readouterr().out.splitlines()) == ["0 -2 -2 1.5", "1 -2 -2 1.5"]


@pytest.mark.nvdsl_sim
def test_a_failed_assertion_prints_cudas_message(capfd):
    body = """%fine = arith.cmpi ne, %tx, %c1 : index
        cf.assert %fine, "not one" loc("check"("user.cu":9:2))"""
    with pytest.raises(nv.KernelError) as raised:
        run_main(launch(body, [3]))
    assert raised.value.kind == "assert"
    assert capfd.readouterr().err.endswith(
        "user.cu:9: check: block: [0,0,0], thread: [1,0,0] Assertion `not one` failed.\n"
    )


def script(op, rewrite):
    return f"""module attributes {{transform.with_named_sequence}} {{
      transform.named_sequence @__transform_main(%root: !transform.any_op {{transform.readonly}}) {{
        %found = transform.structured.match ops{{["{op}"]}} in %root
            : (!transform.any_op) -> !transform.any_op
        transform.nvgpu.{rewrite} %found : (!transform.any_op) -> ()
        transform.yield
      }}
    }}"""


@pytest.mark.parametrize(("dtype", "depth"), [(np.float16, 16), (np.float32, 4)])
def test_a_script_makes_mma_sync_of_a_matmul(dtype, depth, rng):
    a, b, c = (small_integers(rng, s, dtype) for s in [(16, depth), (depth, 8), (16, 8)])
    expected = a @ b + c
    # Left to become loops in every thread, this would be a race.
    body = launch("linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c)", [32])
    run_main(body, script("linalg.matmul", "rewrite_matmul_as_mma_sync"), a=a, b=b, c=c)
    np.testing.assert_array_equal(c, expected)


def test_a_script_makes_tma_of_a_copy(rng):
    x, y = rng.random((32, 8), np.float32), np.zeros(32, np.float32)
    tile = "memref<32x8xf32, 3>"
    body = f"""%tile = memref.get_global @tile : {tile}
        linalg.copy ins(%x : !x) outs(%tile : {tile})
        %v = memref.load %tile[%tx, %c5] : {tile}
        memref.store %v, %y[%tx] : !y"""
    before = f'memref.global "private" @tile : {tile}\n'
    run_main(launch(body, [32]), before + script("linalg.copy", "rewrite_copy_as_tma"), x=x, y=y)
    np.testing.assert_array_equal(y, x[:, 5])


def test_linalg_becomes_loops_on_both_sides(rng):
    a, b = small_integers(rng, (3, 4), "f4"), small_integers(rng, (4, 4), "f4")
    c, d = np.zeros_like(a), np.zeros_like(a)
    on_host = "\nlinalg.matmul ins(%c, %b : !c, !b) outs(%d : !d)"
    run_main(
        launch("linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c)") + on_host, a=a, b=b, c=c, d=d
    )
    np.testing.assert_array_equal(d, a @ b @ b)


def test_tma_mbarriers_and_warpgroup_mma(rng):
    a, b = small_integers(rng, (64, 128), "f2"), small_integers(rng, (128, 128), "f2")
    c = np.zeros((64, 128), np.float32)
    run(PROGRAMS / "gemm_hopper.mlir", a, b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b)


@pytest.mark.nvdsl_sim
def test_a_newer_architecture_than_the_simulators_is_refused():
    with pytest.raises(nv.DeviceError, match=r"t.mlir needs sm_120, and the simulated H100 SXM is"):
        run(main(launch("")), arch="sm_120")


def test_a_loop_carries_a_wmma_sum_beside_async_copies(rng):
    kinds = "!tile = memref<16x16xf16, 3> " + " ".join(
        f'!{role} = !gpu.mma_matrix<16x16x{element}, "{role}Op">'
        for role, element in (("A", "f16"), ("B", "f16"), ("C", "f32"))
    )
    body = """%tile = memref.alloc() : !tile
        %row = arith.divui %tx, %c2 : index
        %half = arith.remui %tx, %c2 : index
        %column = arith.muli %half, %c8 : index
        %zero = arith.constant 0.0 : f32
        %start = gpu.subgroup_mma_constant_matrix %zero : !C
        %sum = scf.for %k = %c0 to %c3 step %c1 iter_args(%so_far = %start) -> !C {
          %copy = nvgpu.device_async_copy %x[%k, %row, %column], %tile[%row, %column], 8
              : !x to !tile
          %group = nvgpu.device_async_create_group %copy
          nvgpu.device_async_wait %group
          gpu.barrier
          %a = gpu.subgroup_mma_load_matrix %tile[%c0, %c0] {leadDimension = 16 : index}
              : !tile -> !A
          %b = gpu.subgroup_mma_load_matrix %tile[%c0, %c0] {leadDimension = 16 : index}
              : !tile -> !B
          %is_used = arith.cmpi ne, %k, %c1 : index
          %next = scf.if %is_used -> !C {
            %more = gpu.subgroup_mma_compute %a, %b, %so_far : !A, !B -> !C
            scf.yield %more : !C
          } else {
            scf.yield %so_far : !C
          }
          gpu.barrier
          scf.yield %next : !C
        }
        gpu.subgroup_mma_store_matrix %sum, %y[%c0, %c0] {leadDimension = 16 : index} : !C, !y"""
    x, y = rng.integers(-4, 5, (3, 16, 16)).astype(np.float16), np.zeros((16, 16), np.float32)
    run_main(launch(body, [32]), kinds, x=x, y=y)
    np.testing.assert_array_equal(y, x[0] @ x[0] + x[2] @ x[2])
