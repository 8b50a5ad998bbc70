"""Dense tensors: their ops, their loops and calls, and kernels beside them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl.runner import reading
from tests.compiler.mlir_text import PROGRAMS, launch, line_of, run, run_main
from tests.sweeps import all_but_first
from tests.tensors.tensor_text import compiled, function, generic, numbers

TYPES = {"e": "f64", "v": "tensor<?xf64>", "m": "tensor<?x?xf64>", "f": "tensor<4x6xf64>"}
A = numbers(4, 6)


def dense_function(parameters, returns, body, before=""):
    return function(parameters, returns, body, before, **TYPES)


def softmax(a):
    return np.exp(a) / np.exp(a).sum(1, keepdims=True)


def with_row(a):
    return np.concatenate([a[:1], a[3:], a[2:]])


# Each makes `%r` of `%a`, with the type and the value of that.
OPS = {
    "identity": ("%r = tensor.cast %a : !f to !m", "!m", lambda a: a),
    "arith": ("%s = arith.mulf %a, %a : !f %r = math.sqrt %s : !f", "!f", lambda a: a),
    "select": (
        """%four = arith.constant dense<4.0> : !f
        %big = arith.cmpf ogt, %a, %four : !f
        %r = arith.select %big, %a, %four : tensor<4x6xi1>, !f""",
        "!f",
        lambda a: np.maximum(a, 4),
    ),
    "bool": ("%r = arith.cmpf oeq, %a, %a : !f", "tensor<4x6xi1>", lambda a: a == a),
    "transpose and matmul": (
        """%e = tensor.empty() : tensor<6x4xf64>
        %t = linalg.transpose ins(%a : !f) outs(%e : tensor<6x4xf64>) permutation = [1, 0]
        %one = arith.constant dense<1.0> : tensor<4x4xf64>
        %r = linalg.matmul ins(%a, %t : !f, tensor<6x4xf64>) outs(%one : tensor<4x4xf64>)
            -> tensor<4x4xf64>""",
        "tensor<4x4xf64>",
        lambda a: 1 + a @ a.T,
    ),
    "reduce, broadcast and map": (
        """%z = arith.constant dense<0.0> : tensor<4xf64>
        %s = linalg.reduce { arith.addf } ins(%a : !f) outs(%z : tensor<4xf64>) dimensions = [1]
        %b = linalg.broadcast ins(%s : tensor<4xf64>) outs(%a : !f) dimensions = [1]
        %r = linalg.map { arith.subf } ins(%b, %a : !f, !f) outs(%a : !f)""",
        "!f",
        lambda a: a.sum(1, keepdims=True) - a,
    ),
    "softmax": ("%r = linalg.softmax dimension(1) ins(%a : !f) outs(%a : !f) -> !f", "!f", softmax),
    "convolution": (
        """%k = arith.constant dense<[[1.0, 2.0]]> : tensor<1x2xf64>
        %z = arith.constant dense<0.0> : tensor<4x5xf64>
        %r = linalg.conv_2d ins(%a, %k : !f, tensor<1x2xf64>) outs(%z : tensor<4x5xf64>)
            -> tensor<4x5xf64>""",
        "tensor<4x5xf64>",
        lambda a: a[:, :-1] + 2 * a[:, 1:],
    ),
    "pack": (
        """%e = tensor.empty() : tensor<2x2x2x3xf64>
        %p = linalg.pack %a inner_dims_pos = [0, 1] inner_tiles = [2, 3] into %e
            : !f -> tensor<2x2x2x3xf64>
        %n = arith.negf %p : tensor<2x2x2x3xf64>
        %r = linalg.unpack %n inner_dims_pos = [0, 1] inner_tiles = [2, 3] into %a
            : tensor<2x2x2x3xf64> -> !f""",
        "!f",
        lambda a: -a,
    ),
    "strided slice": (
        "%r = tensor.extract_slice %a[1, 0] [2, 3] [2, 2] : !f to tensor<2x3xf64>",
        "tensor<2x3xf64>",
        lambda a: a[1::2, ::2],
    ),
    "insert_slice": (
        """%row = tensor.extract_slice %a[3, 0] [1, 6] [1, 1] : !f to tensor<6xf64>
        %r = tensor.insert_slice %row into %a[1, 0] [1, 6] [1, 1] : tensor<6xf64> into !f""",
        "!f",
        with_row,
    ),
    "reshapes": (
        """%flat = tensor.collapse_shape %a [[0, 1]] : !f into tensor<24xf64>
        %shape = tensor.from_elements %c3, %c8 : tensor<2xindex>
        %r = tensor.reshape %flat(%shape) : (tensor<24xf64>, tensor<2xindex>) -> !m""",
        "!m",
        lambda a: a.reshape(3, 8),
    ),
    "pad and concat": (
        """%nine = arith.constant 9.0 : f64
        %p = tensor.pad %a low[1, 0] high[0, 0] {
          ^bb0(%i: index, %j: index): tensor.yield %nine : f64
        } : !f to tensor<5x6xf64>
        %r = tensor.concat dim(0) %p, %a : (tensor<5x6xf64>, !f) -> tensor<9x6xf64>""",
        "tensor<9x6xf64>",
        lambda a: np.concatenate([np.full((1, 6), 9), a, a]),
    ),
    "generate": (
        """%r = tensor.generate %c4 {
          ^bb0(%i: index):
            %x = tensor.extract %a[%i, %i] : !f
            tensor.yield %x : f64
        } : !v""",
        "!v",
        np.diag,
    ),
    "vectors": (
        """%zero = arith.constant 0.0 : f64
        %row = vector.transfer_read %a[%c3, %c0], %zero : !f, vector<6xf64>
        %r = vector.transfer_write %row, %a[%c1, %c0] : vector<6xf64>, !f""",
        "!f",
        with_row,
    ),
    "forall": (
        """%r = scf.forall (%i) in (4) shared_outs(%out = %a) -> !f {
          %j = arith.subi %c3, %i : index
          %row = tensor.extract_slice %a[%j, 0] [1, 6] [1, 1] : !f to tensor<6xf64>
          %twice = arith.addf %row, %row : tensor<6xf64>
          scf.forall.in_parallel {
            tensor.parallel_insert_slice %twice into %out[%i, 0] [1, 6] [1, 1]
                : tensor<6xf64> into !f
          }
        }""",
        "!f",
        lambda a: 2 * a[::-1],
    ),
    "affine": (
        """%r = affine.for %i = 0 to 3 iter_args(%t = %a) -> !f {
          %twice = arith.addf %t, %t : !f
          affine.yield %twice : !f
        }""",
        "!f",
        lambda a: 8 * a,
    ),
    "f16": (
        """%tie = arith.constant dense<1.00048828125000022> : !f
        %near = arith.mulf %a, %tie : !f
        %r = arith.truncf %near : !f to tensor<4x6xf16>""",
        "tensor<4x6xf16>",
        lambda a: (a * 1.00048828125000022).astype(np.float16),
    ),
    "branches": (
        """cf.br ^loop(%a, %c0 : !f, index)
      ^loop(%r: !f, %i: index):
        %twice = arith.addf %r, %r : !f
        %next = arith.addi %i, %c1 : index
        %again = arith.cmpi ult, %i, %c3 : index
        cf.cond_br %again, ^loop(%twice, %next : !f, index), ^done
      ^done:""",
        "!f",
        lambda a: 8 * a,
    ),
}


@pytest.mark.parametrize("name", all_but_first(OPS, 3))
def test_an_op(name):
    body, kind, expected = OPS[name]
    result = compiled(dense_function("%a: !f", kind, f"{body}\nreturn %r : {kind}"))(A)
    assert result.shape == expected(A).shape
    assert_allclose(result, expected(A))


def test_a_tensor_is_a_value_across_calls_and_recursion():
    helpers = """func.func private @bump(%v: !v, %n: index) -> !v {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %done = arith.cmpi eq, %n, %c0 : index
      %r = scf.if %done -> !v { scf.yield %v : !v } else {
        %m = arith.subi %n, %c1 : index
        %zero = arith.constant 0.0 : f64
        %w = tensor.insert %zero into %v[%m] : !v
        %inner = func.call @bump(%w, %m) : (!v, index) -> !v
        scf.yield %inner : !v
      }
      return %r : !v
    }"""
    body = """%own = arith.negf %x : !v
        %two = call @bump(%own, %c2) : (!v, index) -> !v
        %one = call @bump(%x, %c1) : (!v, index) -> !v
        return %two, %one, %own, %x, %x : !v, !v, !v, !v, !v"""
    results = compiled(dense_function("%x: !v", "!v, !v, !v, !v, !v", body, helpers))(np.ones(3))
    assert_array_equal(results, [[0, 0, -1], [0, 1, 1], [-1] * 3, [1] * 3, [1] * 3])


TWICE = """func.func private @twice(%v: !v, %other: !v) -> (!v, !v) {
  %minus = arith.negf %v : !v
  return %minus, %minus : !v, !v
}"""
# Each gives `-%x` twice, in one buffer unless that is prevented.
SHARED = {
    "call": "%p, %q = call @twice(%x, %x) : (!v, !v) -> (!v, !v)",
    "loop": """%p, %q = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %x, %b = %x) -> (!v, !v) {
          %minus = arith.negf %b : !v
          scf.yield %minus, %minus : !v, !v
        }""",
}


@pytest.mark.parametrize("name", SHARED)
def test_two_results_share_no_buffer(name):
    body = f"""{SHARED[name]}
        %nine = arith.constant 9.0 : f64
        %r = tensor.insert %nine into %p[%c0] : !v
        return %r, %q : !v, !v"""
    results = compiled(dense_function("%x: !v", "!v, !v", body, TWICE))(np.ones(2))
    assert_array_equal(results, [[9, -1], [-1, -1]])


LOOPS = {
    "for": """%r:2 = scf.for %i = %c0 to %c20 step %c1 iter_args(%a = %x, %b = %x) -> (!v, !v) {
          %sum = func.call @add(%a, %b) : (!v, !v) -> !v
          bufferization.dealloc_tensor %a : !v
          scf.yield %b, %sum : !v, !v
        }""",
    "while": """%r:3 = scf.while (%a = %x, %b = %x, %i = %c0) : (!v, !v, index) -> (!v, !v, index) {
          %again = arith.cmpi ult, %i, %c20 : index
          %fresh = arith.maximumf %b, %b : !v
          scf.condition(%again) %a, %fresh, %i : !v, !v, index
        } do {
        ^bb0(%a: !v, %b: !v, %i: index):
          %sum = func.call @add(%a, %b) : (!v, !v) -> !v
          %next = arith.addi %i, %c1 : index
          scf.yield %b, %sum, %next : !v, !v, index
        }""",
    "cf": """cf.br ^loop(%x, %x, %c0 : !v, !v, index)
      ^loop(%a: !v, %b: !v, %i: index):
        %again = arith.cmpi ult, %i, %c20 : index
        cf.cond_br %again, ^body, ^done(%b : !v)
      ^body:
        %sum = func.call @add(%a, %b) : (!v, !v) -> !v
        %next = arith.addi %i, %c1 : index
        cf.br ^loop(%b, %sum, %next : !v, !v, index)
      ^done(%last: !v):
        %r:2 = scf.execute_region -> (!v, !v) { scf.yield %last, %last : !v, !v }""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_frees_what_it_no_longer_carries(loop, held_bytes):
    add = """func.func private @add(%a: !v, %b: !v) -> !v {
      %minus = arith.negf %b : !v
      %sum = arith.subf %a, %minus : !v
      vector.print str "turn\\n"
      return %sum : !v
    }"""
    text = dense_function("%x: !v", "!v", f"{LOOPS[loop]}\nreturn %r#1 : !v", add)
    fibonacci, x = compiled(text), numbers(1 << 15)
    for _ in range(3):
        assert_array_equal(fibonacci(x), 17711 * x)
    # Each call's argument stays on the device.
    assert len(held_bytes) == 60 and max(held_bytes) - held_bytes[4] < 8 * x.nbytes


def test_memrefs_keep_their_meaning_beside_tensors():
    half = """func.func private @half(%m: memref<4xf64>) -> memref<2xf64> {
      %view = memref.subview %m[0] [2] [1] : memref<4xf64> to memref<2xf64, strided<[1]>>
      %plain = memref.cast %view : memref<2xf64, strided<[1]>> to memref<2xf64>
      return %plain : memref<2xf64>
    }"""
    body = """%nine = arith.constant 9.0 : f64
        %own = memref.alloc() : memref<4xf64>
        memref.copy %m, %own : memref<4xf64> to memref<4xf64>
        %before = bufferization.to_tensor %own : memref<4xf64> to !t
        %view = call @half(%own) : (memref<4xf64>) -> memref<2xf64>
        memref.store %nine, %view[%c0] : memref<2xf64>
        %after = bufferization.to_tensor %own : memref<4xf64> to !t
        memref.dealloc %own : memref<4xf64>
        %buffer = bufferization.to_buffer %before : !t to memref<4xf64>
        memref.store %nine, %buffer[%c1] : memref<4xf64>
        memref.dealloc %buffer : memref<4xf64>
        bufferization.materialize_in_destination %after in writable %m : (!t, memref<4xf64>) -> ()
        return %before : !t"""
    m = np.arange(4.0)
    (before,) = run(function("%m: memref<4xf64>", "!t", body, half, t="tensor<4xf64>"), m)
    assert (before.tolist(), m.tolist()) == ([0, 1, 2, 3], [9, 1, 2, 3])


@pytest.mark.parametrize("register", ["", "gpu.host_register %any : memref<*xf64>"])
def test_a_kernel_reads_a_tensor_and_writes_a_buffer(register, launches):
    kernel = """%v = tensor.extract %squares[%tx] : !v
        %old = memref.load %tail[%tx] : !tail
        %new = arith.addf %old, %v : f64
        memref.store %new, %tail[%tx] : !tail"""
    body = f"""%r = scf.for %i = %c0 to %c2 step %c1 iter_args(%y = %x) -> !v {{
          %squares = arith.mulf %x, %x : !v
          %buffer = bufferization.to_buffer %y : !v to memref<?xf64>
          %any = memref.cast %buffer : memref<?xf64> to memref<*xf64>
          {register}
          %tail = memref.subview %buffer[1] [3] [1] : memref<?xf64> to !tail
          {launch(kernel, [3])}
          %next = bufferization.to_tensor %buffer restrict : memref<?xf64> to !v
          scf.yield %next : !v
        }}
        return %r : !v"""
    text = dense_function("%x: !v", "!v", body, "!tail = memref<3xf64, strided<[1], offset: 1>>")
    x = numbers(4)
    assert_array_equal(compiled(text)(x), x + np.append(0, 2 * x[:3] ** 2))
    assert launches == [1, 1]


def test_an_entry_that_returns_nothing(capsys):
    run(
        dense_function("%x: !v", "", "%a = tensor.extract %x[%c1] : !v vector.print %a : f64"), A[0]
    )
    assert capsys.readouterr().out == f"{A[0, 1]:g}\n"


def test_a_size_that_cannot_be_allocated():
    empty = compiled(
        dense_function("%n: index", "!m", "%r = tensor.empty(%n, %n) : !m return %r : !m")
    )
    assert empty(3).shape == (3, 3)
    for size, message in (-1, "negative size"), (2**28, "out of memory"), (2**32, "out of memory"):
        with pytest.raises(nv.KernelError, match=message):
            empty(size)


def test_print_memref_takes_a_tensor(capsys):
    body = """%a = arith.constant dense<[1.5, 2.0]> : tensor<2xf32>
        %any = tensor.cast %a : tensor<2xf32> to tensor<*xf32>
        call @printMemrefF32(%any) : (tensor<*xf32>) -> ()"""
    run(function("", "", body, "func.func private @printMemrefF32(tensor<*xf32>)"))
    assert capsys.readouterr().out.splitlines()[-1] == "[1.5,  2]"


def test_sizes_and_indices_are_checked():
    body = """%r = linalg.matvec ins(%a, %x : !m, !v) outs(%y : !v) -> !v
        %one = tensor.extract %r[%i] : !v
        return %one : f64"""
    text = dense_function("%a: !m, %x: !v, %y: !v, %i: index", "f64", body)
    pick, x, y = compiled(text), numbers(6), numbers(4)
    assert pick(A, x, y, 3) == y[3] + A[3] @ x
    for args, culprit, message in [
        ((A, y, y, 0), "matvec", "axis 0 of operand 1 and axis 1 of operand 0 differ in size"),
        ((A, x, y, 4), "extract", "tensor.extract is out of bounds on axis 0"),
    ]:
        with pytest.raises(nv.KernelError, match=message) as caught:
            pick(*args)
        assert caught.value.place.line == line_of(text, culprit)


PADDING = "{ ^bb0(%i: index): %0 = arith.constant 0.0 : f64 tensor.yield %0 : f64 }"
MISFITS = {
    "tensor.extract_slice %x[%c2] [%c2] [2] : !v to !v": "extract_slice is out of bounds on axis 0",
    "tensor.insert_slice %x into %x[1] [%c4] [1] : !v into !v": "insert_slice is out of bounds",
    "linalg.conv_1d ins(%x, %x : !v, !v) outs(%x : !v) -> !v": "axis 0 of operand 0 is too short",
    "tensor.reshape %x(%shape) : (!v, tensor<2xindex>) -> !m": "number of elements",
    "tensor.cast %x : !v to tensor<5xf64>": "axis 0 must have size 5",
    "tensor.concat dim(0) %a, %b : (!m, !m) -> !m": "differ in size on axis 1",
    "tensor.expand_shape %x [[0, 1]] output_shape [%c3, 2] : !v into tensor<?x2xf64>": "number of",
    "tensor.insert_slice %x into %x[0] [%c2] [1] : !v into !v": "source and the slice differ",
    "vector.transfer_write %four, %x[%c1] {in_bounds = [true]} : vector<4xf64>, !v": "bounds",
    "bufferization.materialize_in_destination %a in %b : (!m, !m) -> !m": "differ in size",
    "linalg.generic {indexing_maps = [affine_map<(i) -> (4 - i)>, affine_map<(i) -> (i)>], "
    'iterator_types = ["parallel"]} ins(%x : !v) outs(%x : !v) '
    "{ ^bb0(%p: f64, %q: f64): linalg.yield %p : f64 } -> !v": "axis 0 of operand 0 is too short",
    "tensor.concat dim(0) %x, %x : (!v, !v) -> tensor<9xf64>": "axis 0 must have size 9",
    f"tensor.pad %x low[%c2] high[-1] {PADDING} : !v to !v": "padding of axis 0 is negative",
    f"tensor.pad %x low[1] high[%c2] {PADDING} : !v to tensor<6xf64>": "axis 0 must have size 6",
    "scf.forall (%i) in (2) shared_outs(%y = %x) -> !v { scf.forall.in_parallel { "
    "tensor.parallel_insert_slice %x into %y[%i] [%c4] [1] : !v into !v } } // !v": "out of bounds",
}


@pytest.mark.parametrize("op", all_but_first(MISFITS))
def test_a_size_that_does_not_fit(op):
    kind = op.split()[-1]
    shape = """%shape = tensor.from_elements %c2, %c3 : tensor<2xindex>
        %four = arith.constant dense<1.0> : vector<4xf64>"""
    text = dense_function("%x: !v, %a: !m, %b: !m", kind, f"{shape}\n%r = {op}\nreturn %r : {kind}")
    with pytest.raises(nv.KernelError, match=MISFITS[op]) as caught:
        compiled(text)(numbers(4), A, A.T)
    assert caught.value.place.line == line_of(text, op)


def test_the_sizes_of_memrefs_are_checked():
    body = "linalg.add ins(%x, %x : !b, !b) outs(%y : !b)"
    text, y = function("%x: !b, %y: !b", "", body, b="memref<?xf64>"), np.zeros(6)
    run(text, A[0], y)
    assert_array_equal(y, 2 * A[0])
    with pytest.raises(nv.KernelError, match="differ in size"):
        run(text, A[0], np.zeros(2))


def test_a_store_to_a_global_leaves_an_earlier_load():
    weights = """ml_program.global private @scale(dense<3.0> : !f) : !f
        ml_program.global private mutable @state(dense<2.0> : !f) : !f"""
    body = """%scale = ml_program.global_load_const @scale : !f
        %old = ml_program.global_load @state : !f
        %scaled = arith.mulf %a, %scale : !f
        ml_program.global_store @state = %scaled : !f
        %new = ml_program.global_load @state : !f
        %r = arith.subf %new, %old : !f
        return %r : !f"""
    assert_array_equal(compiled(dense_function("%a: !f", "!f", body, weights))(A), 3 * A - 2)


def test_an_index_in_a_body_is_checked():
    lookup = """%at = arith.fptosi %e0 : f64 to i64
        %i = arith.index_cast %at : i64 to index
        %new = tensor.extract %table[%i] : !v"""
    body = generic("i->i", "%x : !v", "%x : !v", lookup) + "return %r : !v"
    text = dense_function("%table: !v, %x: !v", "!v", body)
    take = compiled(text)
    assert_array_equal(take(A[0], np.array([5.0, 0.0])), A[0, [5, 0]])
    with pytest.raises(nv.KernelError, match="out of bounds on axis 0") as caught:
        take(A[0], np.array([6.0]))
    assert caught.value.place.line == line_of(text, "tensor.extract")


def test_a_kernel_has_a_constant_tensor():
    kernel = """%table = arith.constant dense<[4.0, 5.0, 6.0]> : tensor<3xf64>
        %v = tensor.extract %table[%tx] : tensor<3xf64>
        memref.store %v, %y[%tx] : !y"""
    run_main(launch(kernel, [3]), y=(y := np.zeros(3)))
    assert y.tolist() == [4, 5, 6]


def test_a_constant_without_its_data_has_its_line():
    body = "%r = arith.constant dense_resource<__elided__> : !f\nreturn %r : !f"
    text = dense_function("", "!f", body)
    with pytest.raises(nv.CompileError, match="resource does not exist") as caught:
        compiled(text)()
    assert caught.value.place.line == line_of(text, "elided")


GATHER = """%i = arith.constant dense<0> : tensor<1x2xindex>
    %r = tensor.gather %a[%i] gather_dims([0, 1]) : (!f, tensor<1x2xindex>) -> tensor<1xf64>
    %x = tensor.extract %r[%c0] : tensor<1xf64> vector.print %x : f64"""
IN_KERNEL = """%r = arith.addf %a, %a : !f
    %x = tensor.extract %r[%c0, %tx] : !f gpu.printf "%f", %x : f64"""
INDIRECT = "%f = func.constant @main : (!f) -> ()\nfunc.call_indirect %f(%a) : (!f) -> ()"
TOSA = "%r = tosa.abs %a : (!f) -> !f\n%x = tensor.extract %r[%c0, %c0] : !f vector.print %x : f64"


@pytest.mark.parametrize(
    ("body", "culprit", "message"),
    [
        (GATHER, "gather", "'tensor.gather' on tensor<4x6xf64> cannot be bufferised"),
        (TOSA, "tosa", "'tosa.abs' on tensor<4x6xf64> cannot be bufferised"),
        (launch(IN_KERNEL), "addf", "a kernel cannot allocate one"),
        (INDIRECT, "func.constant", "'func.constant' cannot be bufferised"),
    ],
    ids=["gather", "tosa", "kernel", "indirect"],
)
def test_a_refusal_has_its_op_and_line(body, culprit, message):
    text = dense_function("%a: !f", "", body)
    with pytest.raises(nv.CompileError, match=message) as caught:
        compiled(text)
    assert caught.value.place[:2] == ("t.mlir", line_of(text, culprit))


def test_the_implicit_body_of_an_op_has_its_line():
    body = "linalg.add ins(%a, %a : !b, !b) outs(%a : !b)"
    text = function("%a: !b", "", body, b="memref<4xf8E4M3FN>")
    with pytest.raises(nv.CompileError, match="cannot be lowered for the host") as caught:
        compiled(text)
    assert caught.value.place[:2] == ("t.mlir", line_of(text, "linalg.add"))


def test_an_op_that_is_left_is_named_and_not_its_body():
    text = function("", "", "acc.serial {\n acc.yield\n}")
    with pytest.raises(nv.CompileError, match=r"'acc\.serial' cannot be lowered") as caught:
        compiled(text)
    assert caught.value.place.line == line_of(text, "acc.serial")


def test_memrefs_of_bits_on_the_host_and_in_a_kernel():
    kernel = """%bit = memref.load %b[%tx] : !b
        %not = arith.xori %bit, %true : i1
        memref.store %not, %b[%tx] : !b"""
    body = f"%true = arith.constant true memref.store %true, %b[%c0] : !b {launch(kernel, [3])}"
    bits = np.array([False, True, False])
    run(function("%b: !b", "", body, b="memref<3xi1>"), bits)
    assert bits.tolist() == [False, False, True]


def test_a_file_without_tensors_runs_none_of_their_steps(monkeypatch):
    ran, run_steps = [], reading.run_steps
    monkeypatch.setattr(
        reading, "run_steps", lambda m, steps: (ran.extend(steps), run_steps(m, steps))
    )
    reading.read_program(reading.Source.read(PROGRAMS / "squares.mlir"))
    assert ran and not set(ran) & set(reading.TENSOR_STEPS)
