"""The host side of an MLIR file: memory, tokens, async regions and output."""

import re
import time

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from tests.compiler.mlir_text import PROGRAMS, launch, line_of, main, run, run_main


def test_two_modules_with_static_shared_memory(capfd):
    run(PROGRAMS / "squares.mlir")
    first, _, data = capfd.readouterr().out.splitlines()
    assert first == f"the sum is {sum(i * i for i in range(6))}"
    assert data == "[25,  16,  9,  4,  1,  0]"


def test_token_chains_fills_and_host_memory(capfd):
    run(PROGRAMS / "streams.mlir")
    assert capfd.readouterr().out == f"( {', '.join([str(2**32 + 6)] * 4)} )\n-3\n7\n"


@pytest.mark.parametrize("space", ["", ", 1", ", #gpu.address_space<global>"])
@pytest.mark.parametrize("is_async", [False, True])
def test_allocation_in_each_space(space, is_async, rng):
    x = rng.integers(-99, 99, 5, np.int32)
    expected, kind = x * x, f"memref<?xi32{space}>"
    kernel = f"""%v = memref.load %d[%tx] : {kind}
        %w = arith.muli %v, %v : i32
        memref.store %w, %d[%tx] : {kind}"""
    if is_async:
        before = f"""%t0 = gpu.wait async
            %d, %t1 = gpu.alloc async [%t0] (%c5) : {kind}
            %t2 = gpu.memcpy async [%t1] %d, %x : {kind}, !x
            gpu.wait [%t2]"""
        after = f"""%t3 = gpu.wait async
            %t4 = gpu.memcpy async [%t3] %x, %d : !x, {kind}
            %t5 = gpu.dealloc async [%t4] %d : {kind}
            gpu.wait [%t5]"""
    else:
        before = f"%d = gpu.alloc(%c5) : {kind} gpu.memcpy %d, %x : {kind}, !x"
        after = f"gpu.memcpy %x, %d : !x, {kind} gpu.dealloc %d : {kind}"
    run_main(f"{before}\n{launch(kernel, [5])}\n{after}", x=x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_memset_of_a_view_leaves_its_neighbours(dtype):
    x = np.zeros((4, 6), dtype)
    element, value = ("i8", "-3") if dtype is np.int8 else (f"f{x.itemsize * 8}", "-3.0")
    view = f"memref<2x3x{element}, strided<[6, 1], offset: 7>>"
    run_main(
        f"""%v = arith.constant {value} : {element}
        %part = memref.subview %x[1, 1] [2, 3] [1, 1] : !x to {view}
        gpu.memset %part, %v : {view}, {element}""",
        x=x,
    )
    expected = np.zeros_like(x)
    expected[1:3, 1:4] = -3
    np.testing.assert_array_equal(x, expected)


def test_strided_memcpy(rng):
    x, y = rng.random((4, 6), np.float32), np.zeros((2, 3), np.float32)
    view = "memref<2x3xf32, strided<[12, 2], offset: 1>>"
    run_main(
        f"""%part = memref.subview %x[0, 1] [2, 3] [2, 2] : !x to {view}
        gpu.memcpy %y, %part : !y, {view}""",
        x=x,
        y=y,
    )
    np.testing.assert_array_equal(y, x[::2, 1::2])


def test_a_negative_stride_on_both_sides(rng):
    x, y, z = rng.random(8, np.float32), np.zeros(8, np.float32), np.zeros(8, np.float32)
    view = "memref<8xf32, strided<[-1], offset: 7>>"
    copy = f"%v = memref.load %back[%tx] : {view} memref.store %v, %OUT[%tx] : !x"
    run_main(
        f"""%back = memref.reinterpret_cast %x to offset: [7], sizes: [8], strides: [-1]
            : !x to {view}
        {launch(copy.replace("OUT", "y"), [8])}
        scf.for %tx = %c0 to %c8 step %c1 {{ {copy.replace("OUT", "z")} }}""",
        x=x,
        y=y,
        z=z,
    )
    np.testing.assert_array_equal([y, z], [x[::-1]] * 2)


def test_async_execute_passes_device_memory_on(rng):
    x = rng.integers(0, 99, 3, np.int32)
    expected = 2 * x
    kernel = """%v = memref.load %given[%tx] : !x
        %w = arith.addi %v, %v : i32
        memref.store %w, %x[%tx] : !x"""
    run_main(
        f"""%copied, %future = async.execute -> !async.value<!x> {{
          %d = gpu.alloc() : !x
          gpu.memcpy %d, %x : !x, !x
          async.yield %d : !x
        }}
        %done = async.execute [%copied] (%future as %given: !async.value<!x>) {{
          {launch(kernel, [3])}
          async.yield
        }}
        async.await %done : !async.token
        %again = async.await %future : !async.value<!x>
        gpu.dealloc %again : !x""",
        x=x,
    )
    np.testing.assert_array_equal(x, expected)


@pytest.mark.nvdsl_sim
def test_kernels_on_two_streams_wait_for_each_other():
    """A GPU need not run two kernels at once, and would then spin for ever."""

    def handshake(own, other):
        body = f"""%one = arith.constant 1 : i32
            %old = memref.atomic_rmw assign %one, %flags[%c{own}] : (i32, !flags) -> i32
            scf.while : () -> () {{
              %seen = memref.atomic_rmw andi %one, %flags[%c{other}] : (i32, !flags) -> i32
              %waits = arith.cmpi ne, %seen, %one : i32
              scf.condition(%waits)
            }} do {{ scf.yield }}
            memref.store %one, %flags[%c{own + 2}] : !flags"""
        started = launch(body).replace("gpu.launch", f"gpu.launch async [%s{own}]")
        return f"%s{own} = gpu.wait async %t{own} = {started}\n"

    flags = np.zeros(4, np.int32)
    run_main(handshake(0, 1) + handshake(1, 0) + "gpu.wait [%t0, %t1]", flags=flags)
    assert flags.tolist() == [1, 1, 1, 1]


def test_vector_print(capfd):
    run_main(
        """%m = arith.constant dense<[[1.5, -2.0], [1.0e10, 0.0]]> : vector<2x2xf32>
        vector.print %m : vector<2x2xf32>
        vector.print str "half "
        %h = arith.constant 0.25 : f16
        vector.print %h : f16
        %b = arith.constant 3.0 : bf16
        vector.print %b : bf16
        %yes = arith.constant true
        vector.print %yes : i1
        vector.print %c7 : index"""
    )
    assert capfd.readouterr().out == "( ( 1.5, -2 ), ( 1e+10, 0 ) )\nhalf 0.25\n3\n1\n7\n"


@pytest.mark.parametrize("suffix", ["F16", "BF16", "F32", "F64", "I16", "I32", "I64"])
def test_print_memref(suffix, capfd):
    element = suffix.lower()
    name = element.replace("f", "float").replace("i", "int")
    x = np.arange(-2, 4).reshape(2, 3).astype(name)
    run_main(
        f"""%any = memref.cast %x : !x to memref<*x{element}>
        call @printMemref{suffix}(%any) : (memref<*x{element}>) -> ()""",
        f"func.func private @printMemref{suffix}(memref<*x{element}>)",
        x=x,
    )
    assert re.sub("0x[0-9a-f]+", "ADDRESS", capfd.readouterr().out) == (
        "Unranked Memref base@ = ADDRESS rank = 2 offset = 0 sizes = [2, 3] strides = [3, 1] "
        "data = \n[[-2,   -1,   0], \n [1,   2,   3]]\n"
    )


def test_narrow_floats_and_math_on_the_host(rng):
    x = rng.random(4, np.float32)
    y, z = np.zeros(4, ml_dtypes.bfloat16), np.zeros(4, np.float16)
    run_main(
        """scf.for %i = %c0 to %c4 step %c1 {
          %v = memref.load %x[%i] : !x
          %b = arith.truncf %v : f32 to bf16
          %twice = arith.addf %b, %b : bf16
          memref.store %twice, %y[%i] : !y
          %t = math.asinh %v : f32
          %h = arith.truncf %t : f32 to f16
          memref.store %h, %z[%i] : !z
        }""",
        x=x,
        y=y,
        z=z,
    )
    np.testing.assert_array_equal(y, x.astype(y.dtype) * 2)
    np.testing.assert_allclose(z, np.arcsinh(x), rtol=1e-3)


def test_f64_is_rounded_to_bf16_once():
    # The first lies just above a tie, which rounding to f32 first would lose.
    x, y = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, -np.inf, np.nan]), np.zeros(4, "bfloat16")
    run_main(
        """scf.for %i = %c0 to %c4 step %c1 {
          %v = memref.load %x[%i] : !x
          %b = arith.truncf %v : f64 to bf16
          memref.store %b, %y[%i] : !y
        }""",
        x=x,
        y=y,
    )
    np.testing.assert_array_equal(y.astype("f8"), [1 + 2**-7, 1, -np.inf, np.nan])


def test_the_runners_clock():
    before = time.monotonic()
    body = "%t = call @rtclock() : () -> f64 return %t : f64"
    (now,) = run_main(body, "func.func private @rtclock() -> f64", "f64")
    assert before <= now <= time.monotonic()


def test_several_results():
    body = """%a = arith.constant -3 : i8
        %b = arith.constant 0.5 : f64
        %q = arith.ceildivsi %c7, %c2 : index
        %three = arith.constant 3 : i32
        %p = math.fpowi %b, %three : f64, i32
        return %a, %p, %q : i8, f64, index"""
    assert run_main(body, returns="i8, f64, index") == (-3, 0.5**3, 4)


def test_a_failed_host_assertion_stops_the_callers_too(capfd):
    text = main(
        """call @inner() : () -> ()
        vector.print str "too far" """,
        """func.func private @inner() {
          %no = arith.constant false
          cf.assert %no, "it went wrong"
          return
        }""",
    )
    with pytest.raises(nv.KernelError, match=f"t.mlir:{line_of(text, 'cf.assert')}: it went wrong"):
        run(text)
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%d = gpu.alloc() : memref<4xf32>\n%v = memref.load %d[%c0] : memref<4xf32>", "the host "),
        ("%t = nvvm.read.ptx.sreg.tid.x : i32 vector.print %t : i32", "lowered for the host"),
    ],
)
def test_what_cannot_run_is_named_at_its_line(body, message):
    text = main(body)
    with pytest.raises(nv.CompileError, match=message) as raised:
        run(text)
    assert raised.value.place[:2] == ("t.mlir", line_of(text, body.splitlines()[-1]))


def test_an_undefined_function_is_named():
    with pytest.raises(nv.CompileError, match=r"t.mlir:1: @missing is called"):
        run_main("call @missing() : () -> ()", "func.func private @missing()")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), r"main\(arg0: int8, arg1: float32\[2, \?\]\) takes 2 arguments, and got 0"),
        ((300, np.zeros((2, 1), np.float32)), "arg0 must be int8, and is 300"),
        ((1.5, np.zeros((2, 1), np.float32)), "arg0 must be int8, and is 1.5"),
        ((1, np.zeros((3, 1), np.float32)), r"and is float32\[3, 1\]"),
        ((1, np.zeros((2, 1), np.int32)), r"and is int32\[2, 1\]"),
        ((1, [[0.0], [0.0]]), r"and is \[\[0.0\], \[0.0\]\]"),
    ],
)
def test_wrong_arguments(args, message):
    with pytest.raises(nv.ArgumentError, match=message):
        run("func.func @main(%n: i8, %x: memref<2x?xf32>) { return }", *args)
