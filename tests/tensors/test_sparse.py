"""Sparse tensors. Every run is strict, so a race or a stray access in a kernel fails it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from tests.compiler.mlir_text import launch, line_of
from tests.sweeps import all_but_first
from tests.tensors.tensor_text import FORMATS, compiled, function, generic, matrices, numbers

sweep = pytest.mark.sweep
PRODUCT = "%p = arith.mulf %e0, %e1 : !e %new = arith.addf %old, %p : !e"
ADD = "%new = arith.addf %e0, %e1 : !e"
SUM = "%new = arith.addf %old, %e0 : !e"


def formats(*default, only=FORMATS):
    cases = [pytest.param(name, marks=() if name in default else sweep) for name in only]
    return pytest.mark.parametrize("form", cases)


def sparse_function(form, parameters, returns, body, element="f64", before=""):
    """`!s` is a sparse matrix, `!m` a dense one and `!v` a vector."""
    kinds = {"s": f"?x?x{element}, #{form}", "m": f"?x?x{element}", "v": f"?x{element}"}
    aliases = {name: f"tensor<{kind}>" for name, kind in kinds.items()}
    return function(parameters, returns, body, before, e=element, **aliases)


@formats("CSR32", "CSC", "COO", "BSR")
def test_spmv_is_a_kernel(form, launches):
    body = "%r = linalg.matvec ins(%a, %x : !s, !v) outs(%y : !v) -> !v return %r : !v"
    spmv = compiled(sparse_function(form, "%a: !s, %x: !v, %y: !v", "!v", body))
    x, y = numbers(6), numbers(8)
    for a in matrices(8, 6):
        assert_array_equal(spmv(a, x, y), y + a @ x)
    assert len(launches) == 3


def test_rows_are_spread_over_blocks(launches):
    body = generic("ij->i", "%a : !s", "%y : !v", SUM) + "return %r : !v"
    sums = compiled(sparse_function("DCSR", "%a: !s, %y: !v", "!v", body))
    a, y = numbers(300, 2), numbers(300)
    a[:20] = 0
    assert_array_equal(sums(a, y), y + a.sum(1))
    assert launches == [3]
    assert sums(a[:0], y[:0]).shape == (0,)


@formats()
@pytest.mark.parametrize("indices", ["ik,kj->ij", "ki,kj->ij", "kj,ik->ij", "jk,ik->ij"])
def test_spmm_is_a_kernel(form, indices, launches):
    body = generic(indices, "%a, %b : !s, !m", "%c : !m", PRODUCT) + "return %r : !m"
    spmm = compiled(sparse_function(form, "%a: !s, %b: !m, %c: !m", "!m", body, "f32"))
    b, c = numbers(6, 6, dtype="f4"), numbers(6, 6, dtype="f4", seed=3)
    for a in matrices(6, 6, "f4"):
        assert_array_equal(spmm(a, b, c), c + np.einsum(indices, a, b), strict=True)
    assert len(launches) == 3


@formats()
def test_sddmm_is_a_kernel(form, launches):
    product = """%q = arith.mulf %e1, %e2 : !e
        %p = arith.mulf %e0, %q : !e
        %new = arith.addf %old, %p : !e"""
    body = generic("ij,ik,kj->ij", "%s, %a, %b : !s, !m, !m", "%c : !m", product)
    text = sparse_function(form, "%s: !s, %a: !m, %b: !m, %c: !m", "!m", body + "return %r : !m")
    sddmm, a, b, c = compiled(text), numbers(6, 3), numbers(3, 4), numbers(6, 4)
    for s in matrices(6, 4):
        assert_array_equal(sddmm(s, a, b, c), c + s * (a @ b))
    assert len(launches) == 3


@formats("CSR", only=["CSR", "CSC", "DCSR"])
def test_sddmm_into_the_pattern_leaves_its_operand(form, launches):
    product = """%zero = arith.constant 0.0 : !e
        %p = sparse_tensor.unary %old : !e to !e present = {
          ^bb0(%unused: !e):
            %q = arith.mulf %e0, %e1 : !e
            sparse_tensor.yield %q : !e
        } absent = {}
        %new = sparse_tensor.reduce %old, %p, %zero : !e {
          ^bb0(%left: !e, %right: !e):
            %sum = arith.addf %left, %right : !e
            sparse_tensor.yield %sum : !e
        }"""
    body = generic("ik,kj->ij", "%a, %b : !m, !m", "%s : !s", product) + "return %r, %s : !s, !s"
    sddmm = compiled(sparse_function(form, "%s: !s, %a: !m, %b: !m", "!s, !s", body))
    a, b = numbers(6, 3), numbers(3, 4)
    for s in matrices(6, 4):
        assert_array_equal(sddmm(s, a, b), (s + (s != 0) * (a @ b), s))
    assert len(launches) == 3


@formats("CSR")
def test_elementwise_ops(form, launches):
    """In the first, the output is not the first buffer that the loop uses."""
    body = generic("ij,ij->ij", "%s, %d : !s, !m", "%d : !m", "%new = arith.mulf %e0, %e1 : !e")
    body += generic("->ij", "", "%s : !s", "%new = arith.addf %old, %old : !e", "%twice")
    body += generic("->ij", "", "%s : !s", "%new = arith.negf %old : !e", "%minus")
    body += "%sum = arith.addf %s, %t : !s return %r, %twice, %minus, %sum, %s : !m, !s, !s, !s, !s"
    ops = compiled(sparse_function(form, "%s: !s, %t: !s, %d: !m", "!m, !s, !s, !s, !s", body))
    d = numbers(6, 4)
    for s in matrices(6, 4):
        t = matrices(6, 4)[0][::-1]
        assert_array_equal(ops(s, t, d), (s * d, 2 * s, -s, s + t, s))
    assert bool(launches) == (form not in ("COO", "SOA"))


@formats("CSR")
def test_reductions(form, launches):
    body = generic("ij->i", "%s : !s", "%x : !v", SUM, "%rows")
    body += generic("ij->j", "%s : !s", "%y : !v", SUM, "%columns")
    body += generic("ij->", "%s : !s", "%z : tensor<f64>", SUM, "%all")
    body += generic("ij->i", "%s : !s", "%x : !v", "%new = arith.minimumf %old, %e0 : !e", "%min")
    body += "return %rows, %columns, %all, %min : !v, !v, tensor<f64>, !v"
    parameters = "%s: !s, %x: !v, %y: !v, %z: tensor<f64>"
    reduce = compiled(sparse_function(form, parameters, "!v, !v, tensor<f64>, !v", body))
    x, y, z = numbers(6), numbers(4), np.array(2.0)
    for s in matrices(6, 4):
        expected = x + s.sum(1), y + s.sum(0), z + s.sum(), np.minimum(x, s.min(1))
        for got, want in zip(reduce(s, x, y, z), expected, strict=True):
            assert_array_equal(got, want)
    assert len(launches) >= 6


def test_zeros_count_where_they_are_not_neutral():
    body = generic("ij->ij", "%s : !s", "%d : !m", "%new = arith.mulf %old, %e0 : !e", "%times")
    body += generic("ij->ij", "%s : !s", "%d : !m", "%new = arith.subf %e0, %old : !e", "%minus")
    body += generic("ij->i", "%s : !s", "%x : !v", "%new = arith.mulf %old, %e0 : !e", "%product")
    body += "return %times, %minus, %product : !m, !m, !v"
    run = compiled(sparse_function("CSR", "%s: !s, %d: !m, %x: !v", "!m, !m, !v", body))
    d, x = numbers(6, 4), numbers(6)
    for s in matrices(6, 4):
        for got, want in zip(run(s, d, x), (d * s, s - d, x * s.prod(1)), strict=True):
            assert_array_equal(got, want)


@formats("CSR")
def test_a_sparse_result(form):
    body = """%rows = tensor.dim %a, %c0 : !s
        %empty = tensor.empty(%rows, %rows) : !s
        %r = linalg.matmul ins(%a, %a : !s, !s) outs(%empty : !s) -> !s
        %again = linalg.matmul ins(%r, %a : !s, !s) outs(%empty : !s) -> !s
        %more = linalg.matmul ins(%a, %a : !s, !s) outs(%a : !s) -> !s
        return %r, %again, %more : !s, !s, !s"""
    powers = compiled(sparse_function(form, "%a: !s", "!s, !s, !s", body))
    for a in matrices(8, 8):
        assert_array_equal(powers(a), (a @ a, a @ a @ a, a + a @ a))


@formats()
def test_conversions_and_counts(form):
    body = f"""%b = sparse_tensor.convert %a : !s to tensor<?x?xf64, #DCSC>
        %c = sparse_tensor.convert %a : !s to tensor<?x?xf32, #COO>
        %count = sparse_tensor.number_of_entries %a : !s
        return %b, %c, %count : tensor<?x?xf64, #DCSC>, tensor<?x?xf32, #COO>, index // {form}"""
    returns = "tensor<?x?xf64, #DCSC>, tensor<?x?xf32, #COO>, index"
    convert = compiled(sparse_function(form, "%a: !s", returns, body))
    for a in matrices(8, 6):
        b, c, count = convert(a)
        assert_array_equal([b, c], [a, a])
        blocks = a.reshape(4, 2, 3, 2).any((1, 3))
        assert count == (4 * blocks.sum() if form.startswith("B") else np.count_nonzero(a))


def test_assemble_and_disassemble(launches):
    body = generic("->ij", "", "%a : !s", "%new = arith.mulf %old, %old : !e")
    body = f"""%a = sparse_tensor.assemble (%pos, %crd), %values : (!i, !i), !v to !s
        {body}
        %p, %c, %v, %np, %nc, %nv = sparse_tensor.disassemble %r : !s
            out_lvls(%pos, %crd : !i, !i) out_vals(%values : !v)
            -> (!i, !i), !v, (index, index), index
        return %p, %c, %v, %nv, %a : !i, !i, !v, index, !s"""
    kinds = {"i": "tensor<?xi32>", "v": "tensor<?xf32>", "s": "tensor<3x4xf32, #CSR32>", "e": "f32"}
    square = compiled(
        function("%pos: !i, %crd: !i, %values: !v", "!i, !i, !v, index, !s", body, **kinds)
    )
    arrays = np.int32([0, 2, 2, 3]), np.int32([0, 3, 1]), np.float32([2, 3, 4])
    *stored, count, a = square(*arrays)
    assert [each.tolist() for each in stored] == [[0, 2, 2, 3], [0, 3, 1], [4, 9, 16]]
    assert a.tolist() == [[2, 0, 0, 3], [0, 0, 0, 0], [0, 4, 0, 0]]
    assert (count, launches) == (3, [1])


def test_constants_print_and_extract(capsys):
    body = """%a = arith.constant sparse<[[0, 2], [2, 0], [0, 1]], [2.5, 3.0, 1.0]> : !m
        %s = sparse_tensor.convert %a : !m to !s
        sparse_tensor.print %s : !s
        %t = arith.constant dense<[[0.0, 0.0, 7.0], [0.0, 0.0, 0.0], [8.0, 0.0, 0.0]]> : !s
        %seven = tensor.extract %t[%c0, %c2] : !s
        bufferization.dealloc_tensor %s : !s
        return %a, %seven : !m, f64"""
    text = function("", "!m, f64", body, m="tensor<3x3xf64>", s="tensor<3x3xf64, #CSR>")
    a, seven = compiled(text)()
    assert (a.tolist(), seven) == ([[0, 1, 2.5], [0, 0, 0], [3, 0, 0]], 7)
    assert capsys.readouterr().out.splitlines()[1:7] == [
        *("nse = 3", "dim = ( 3, 3 )", "lvl = ( 3, 3 )"),
        *("pos[1] : ( 0, 2, 2, 3 )", "crd[1] : ( 1, 2, 0 )", "values : ( 1, 2.5, 3 )"),
    ]


@formats("CSR", only=["CSR", "COO", "BSR"])
def test_what_the_sparse_compiler_leaves_runs_on_dense_copies(form):
    body = """%r = math.exp %a : !s
        %part = tensor.extract_slice %a[2, 0] [2, 2] [1, 2] : !s to tensor<2x2xf64>
        return %r, %part : !s, tensor<2x2xf64>"""
    run = compiled(sparse_function(form, "%a: !s", "!s, tensor<2x2xf64>", body))
    for a in matrices(6, 4):
        powers, part = run(a)
        assert_allclose(powers, np.exp(a))
        assert_array_equal(part, a[2:4, ::2])


@formats("CSR", only=["CSR", "CSC"])
def test_a_solver_yields_new_tensors(form, launches):
    body = """%n = tensor.dim %x, %c0 : !v
        %zero = arith.constant 0.0 : f64
        %empty = tensor.empty(%n) : !v
        %r:2 = scf.for %i = %c0 to %c6 step %c1 iter_args(%b = %a, %v = %x) -> (!s, !v) {
          %zeros = linalg.fill ins(%zero : f64) outs(%empty : !v) -> !v
          %next = linalg.matvec ins(%b, %v : !s, !v) outs(%zeros : !v) -> !v
          %more = arith.addf %b, %a : !s
          scf.yield %more, %next : !s, !v
        }
        return %r#1 : !v"""
    a, x = matrices(8, 8)[0], numbers(8)
    result = compiled(sparse_function(form, "%a: !s, %x: !v", "!v", body))(a, x)
    assert_array_equal(result, 720 * np.linalg.matrix_power(a, 6) @ x)
    assert len(launches) == 6


def test_a_loop_frees_the_sparse_tensors_that_it_made(held_bytes):
    body = """%r = scf.for %i = %c0 to %c20 step %c1 iter_args(%b = %a) -> !s {
          %more = arith.addf %b, %a : !s
          vector.print %i : index
          scf.yield %more : !s
        }
        return %r : !s"""
    a = numbers(128, 128)
    assert_array_equal(compiled(sparse_function("CSR", "%a: !s", "!s", body))(a), 21 * a)
    assert len(held_bytes) == 20 and max(held_bytes) - held_bytes[2] < 2 * a.nbytes


@sweep
def test_beside_a_module_of_the_files_own(launches):
    own = """gpu.module @own { gpu.func @kernel0(%m: memref<?xf64>) kernel {
      %i = gpu.thread_id x
      %v = memref.load %m[%i] : memref<?xf64>
      %minus = arith.negf %v : f64
      memref.store %minus, %m[%i] : memref<?xf64>
      gpu.return
    } }"""
    body = """%p = linalg.matvec ins(%a, %x : !s, !v) outs(%x : !v) -> !v
        %m = bufferization.to_buffer %p : !v to memref<?xf64>
        gpu.launch_func @own::@kernel0 blocks in (%c1, %c1, %c1) threads in (%c4, %c1, %c1)
            args(%m : memref<?xf64>)
        %r = bufferization.to_tensor %m : memref<?xf64> to !v
        return %r : !v }"""
    opening = f"module attributes {{gpu.container_module}} {{ {own}"
    text = sparse_function("CSR", "%a: !s, %x: !v", "!v", body, before=opening)
    a, x = matrices(4, 4)[0], numbers(4)
    assert_array_equal(compiled(text)(a, x), -(x + a @ x))
    assert launches == [1, 1]


def test_a_hand_written_kernel_on_the_stored_values(launches):
    kernel = (
        "%v = memref.load %values[%tx] : memref<?xf64> memref.store %v, %out[%tx] : memref<2xf64>"
    )
    body = f"""%values = sparse_tensor.values %a : !s to memref<?xf64>
        %blank = tensor.empty() : tensor<2xf64>
        %out = bufferization.to_buffer %blank : tensor<2xf64> to memref<2xf64>
        {launch(kernel, [2])}
        %r = bufferization.to_tensor %out : memref<2xf64> to tensor<2xf64>
        return %r : tensor<2xf64>"""
    first = compiled(sparse_function("CSC", "%a: !s", "tensor<2xf64>", body))
    assert first(np.array([[0, 5.0], [6, 7]])).tolist() == [6, 5] and launches == [1]


FIT = {"pos": [0, 2, 2, 3], "crd": [0, 3, 1], "values": [2, 3, 4]}


def test_assembled_arrays_are_checked():
    body = "%a = sparse_tensor.assemble (%pos, %crd), %values : (!i, !i), !i to !s return %a : !s"
    kinds = {"i": "tensor<?xi32>", "s": "tensor<3x4xi32, #CSR32>"}
    assemble = compiled(function("%pos: !i, %crd: !i, %values: !i", "!s", body, **kinds))
    for change, message in [
        ({"pos": [0, 2, 3]}, "too few positions"),
        ({"pos": [0, 2, 1, 3]}, "positions of level 1 decrease"),
        ({"pos": [0, 2, 2, 4]}, "past its coordinates"),
        ({"crd": [0, 4, 1]}, "not below its size, 4"),
        ({"crd": [0, 3, -1]}, "not below its size, 4"),
        ({"crd": [3, 0, 1]}, "unsorted or repeated"),
        ({"crd": [3, 3, 1]}, "unsorted or repeated"),
        ({"values": [2, 3]}, "fewer values"),
    ]:
        with pytest.raises(nv.KernelError, match=message):
            assemble(*map(np.int32, (FIT | change).values()))


@sweep
def test_assembled_coo_is_checked():
    body = """%pos = arith.constant dense<[0, 3]> : tensor<2xindex>
        %values = arith.constant dense<[1, 2, 3]> : tensor<3xi64>
        %a = sparse_tensor.assemble (%pos, %crd), %values
            : (tensor<2xindex>, !c), tensor<3xi64> to !s
        return %a : !s"""
    kinds = {"c": "tensor<3x2xindex>", "s": "tensor<2x3xi64, #COO>"}
    assemble = compiled(function("%crd: !c", "!s", body, **kinds))
    assert assemble(np.array([[0, 1], [0, 2], [1, 0]])).tolist() == [[0, 1, 2], [3, 0, 0]]
    for entries in [[0, 2], [0, 1], [1, 0]], [[1, 0], [0, 1], [1, 2]], [[0, 1], [0, 2], [2, 0]]:
        with pytest.raises(nv.KernelError, match="coordinate"):
            assemble(np.array(entries))


def test_a_coordinate_must_fit_its_width():
    same = compiled(sparse_function("DCSC", "%a: !s", "!s", "return %a : !s"))
    assert_array_equal(same(numbers(1, 256)), numbers(1, 256))
    with pytest.raises(nv.KernelError, match="more than the encoding's 8 bits"):
        same(numbers(1, 257))


@sweep
def test_two_of_four(launches):
    levels = "(i : dense, j floordiv 4 : dense, j mod 4 : structured[2, 4]), crdWidth = 8"
    encoding = f"#NV = #sparse_tensor.encoding<{{map = (i, j) -> {levels}}}>"
    body = "%r = linalg.matvec ins(%a, %x : !s, !v) outs(%y : !v) -> !v return %r : !v"
    kinds = "!s = tensor<?x?xf64, #NV> !v = tensor<?xf64>"
    spmv = compiled(function("%a: !s, %x: !v, %y: !v", "!v", body, f"{encoding} {kinds}"))
    a, x, y = numbers(2, 8) * [1, 0, 0, 1, 0, 1, 1, 0], numbers(8), numbers(2)
    assert_array_equal(spmv(a, x, y), y + a @ x)
    assert launches == [1]
    with pytest.raises(nv.KernelError, match="exactly 2 nonzeros in each group of 4"):
        spmv(a * (np.arange(8) > 0), x, y)


# Each makes `%r` of the static matrices `%a` and `%b`, with the type and the value of that.
OPS = {
    "equal zeros": ("%r = arith.cmpf ole, %a, %b : !s", "tensor<6x4xi1, #CSR>", np.less_equal),
    "cast": (
        "%r = arith.fptosi %a : !s to tensor<6x4xi8, #CSR>",
        "tensor<6x4xi8, #CSR>",
        lambda a, b: a,
    ),
    "choice": (
        "%no = arith.constant false %r = arith.select %no, %a, %b : !s",
        "!s",
        lambda a, b: b,
    ),
    "insert": (
        "%two = arith.constant 2.0 : f64 %r = tensor.insert %two into %a[%c0, %c0] : !s",
        "!s",
        lambda a, b: a + np.pad([[2]], [(0, 5), (0, 3)]),
    ),
    "insert after a series": (
        """%two = arith.constant 2.0 : f64
        %empty = tensor.empty() : !s
        %series = scf.for %i = %c1 to %c4 step %c1 iter_args(%t = %empty) -> !s {
          %more = tensor.insert %two into %t[%i, %i] : !s
          scf.yield %more : !s
        }
        %built = sparse_tensor.load %series hasInserts : !s
        %first = tensor.insert %two into %built[%c0, %c0] : !s
        %r = sparse_tensor.load %first hasInserts : !s""",
        "!s",
        lambda a, b: 2 * np.eye(6, 4),
    ),
    "copy": (
        """%c = sparse_tensor.convert %a : !s to tensor<6x4xf64, #CSC>
        %r = bufferization.alloc_tensor() copy(%c) : tensor<6x4xf64, #CSC>""",
        "tensor<6x4xf64, #CSC>",
        lambda a, b: a,
    ),
    "reshape": (
        """%shape = arith.constant dense<[3, 8]> : tensor<2xi32>
        %r = tensor.reshape %a(%shape) : (!s, tensor<2xi32>) -> tensor<3x8xf64>""",
        "tensor<3x8xf64>",
        lambda a, b: a.reshape(3, 8),
    ),
    "concatenate": (
        """%r = sparse_tensor.concatenate %a, %b {dimension = 1 : index}
            : !s, !s to tensor<6x8xf64, #COO>""",
        "tensor<6x8xf64, #COO>",
        lambda a, b: np.hstack([a, b]),
    ),
    "convolution": (
        """%k = arith.constant dense<1.0> : tensor<2x2xf64>
        %z = arith.constant dense<0.0> : tensor<5x3xf64>
        %r = linalg.conv_2d ins(%a, %k : !s, tensor<2x2xf64>) outs(%z : tensor<5x3xf64>)
            -> tensor<5x3xf64>""",
        "tensor<5x3xf64>",
        lambda a, b: a[1:, 1:] + a[1:, :-1] + a[:-1, 1:] + a[:-1, :-1],
    ),
    "bias": (
        """%bias = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf64>
        %out = tensor.empty() : tensor<6x4xf64>"""
        + generic("ij,j->ij", "%a, %bias : !s, tensor<4xf64>", "%out : tensor<6x4xf64>", ADD),
        "tensor<6x4xf64>",
        lambda a, b: a + np.arange(1, 5),
    ),
    "blocks and rows": (
        "%c = sparse_tensor.convert %a : !s to tensor<6x4xf64, #BSR>"
        + generic("ij,ij->ij", "%c, %b : tensor<6x4xf64, #BSR>, !s", "%a : !s", ADD),
        "!s",
        np.add,
    ),
    "one block high": (
        """%top = tensor.extract_slice %a[2, 0] [2, 4] [1, 1] : !s to tensor<2x4xf64>
        %blocks = sparse_tensor.convert %top : tensor<2x4xf64> to tensor<2x4xf64, #BSR>
        %x = arith.constant dense<1.0> : tensor<4xf64>
        %y = arith.constant dense<0.0> : tensor<2xf64>
        %r = linalg.matvec ins(%blocks, %x : tensor<2x4xf64, #BSR>, tensor<4xf64>)
            outs(%y : tensor<2xf64>) -> tensor<2xf64>""",
        "tensor<2xf64>",
        lambda a, b: a[2:4].sum(1),
    ),
    "softmax": (
        """%out = tensor.empty() : tensor<6x4xf64>
        %r = linalg.softmax dimension(1) ins(%a : !s) outs(%out : tensor<6x4xf64>)
            -> tensor<6x4xf64>""",
        "tensor<6x4xf64>",
        lambda a, b: np.exp(a) / np.exp(a).sum(1, keepdims=True),
    ),
    "converted result": (
        """%d = sparse_tensor.convert %a : !s to tensor<6x4xf64>
        %out = tensor.empty() : tensor<6x4xf64>
        %cos = linalg.map {math.cos} ins(%d : tensor<6x4xf64>) outs(%out : tensor<6x4xf64>)
        %r = sparse_tensor.convert %cos : tensor<6x4xf64> to !s""",
        "!s",
        lambda a, b: np.cos(a),
    ),
    "reshaped columns": (
        """%c = sparse_tensor.convert %a : !s to tensor<6x4xf64, #CSC>
        %shape = arith.constant dense<[4, 6]> : tensor<2xindex>
        %r = tensor.reshape %c(%shape)
            : (tensor<6x4xf64, #CSC>, tensor<2xindex>) -> tensor<4x6xf64, #BSR>""",
        "tensor<4x6xf64, #BSR>",
        lambda a, b: a.reshape(4, 6),
    ),
}


@pytest.mark.parametrize("name", all_but_first(OPS))
def test_an_op(name):
    body, kind, expected = OPS[name]
    text = function(
        "%a: !s, %b: !s", kind, f"{body}\nreturn %r : {kind}", s="tensor<6x4xf64, #CSR>", e="f64"
    )
    a = matrices(6, 4)[0]
    assert_allclose(compiled(text)(a, a[::-1]), expected(a, a[::-1]), rtol=1e-14)


@formats("CSC", "BSR")
@pytest.mark.parametrize("indices", all_but_first(["ij->ij", "ji->ij", "ij->i", "ji->i"]))
def test_an_index_follows_its_loop(form, indices, launches):
    weighted = """%j = linalg.index 1 : index
        %n = arith.index_cast %j : index to i32
        %weight = arith.sitofp %n : i32 to f64
        %p = arith.mulf %e0, %weight : f64
        %new = arith.addf %old, %p : f64"""
    kind, y = ("!m", numbers(6, 6)) if indices.endswith("j") else ("!v", numbers(6))
    body = generic(indices, "%a : !s", f"%y : {kind}", weighted) + f"return %r : {kind}"
    a = matrices(6, 6)[0]
    result = compiled(sparse_function(form, f"%a: !s, %y: {kind}", kind, body))(a, y)
    assert_array_equal(result, y + np.einsum(f"j,{indices}", np.arange(6), a))
    assert launches or form in ("COO", "SOA")


def test_a_sampled_product_with_a_dense_result(launches):
    body = """%zero = arith.constant dense<0.0> : !f
        %product = linalg.matmul ins(%a, %a : !f, !f) outs(%zero : !f) -> !f
        %out = tensor.empty() : !f
        %r = linalg.mul ins(%product, %s : !f, !s) outs(%out : !f) -> !f
        return %r : !f"""
    text = function("%s: !s, %a: !f", "!f", body, f="tensor<6x6xf64>", s="tensor<6x6xf64, #CSR>")
    s, a = matrices(6, 6)[0], numbers(6, 6)
    assert_array_equal(compiled(text)(s, a), s * (a @ a))
    assert len(launches) == 1


def test_spgemm_in_a_loop():
    body = """%r = scf.for %i = %c0 to %c2 step %c1 iter_args(%p = %a) -> !s {
          %out = tensor.empty() : tensor<4x4xf64, #CSR>
          %next = linalg.matmul ins(%p, %a : !s, !s) outs(%out : tensor<4x4xf64, #CSR>)
              -> tensor<4x4xf64, #CSR>
          %any = tensor.cast %next : tensor<4x4xf64, #CSR> to !s
          scf.yield %any : !s
        }
        return %r : !s"""
    a = np.triu(numbers(4, 4))
    assert_array_equal(compiled(sparse_function("CSR", "%a: !s", "!s", body))(a), a @ a @ a)


def test_stored_values_must_be_the_explicit_one():
    ones = """#ONES = #sparse_tensor.encoding<{
        map = (i, j) -> (i : dense, j : compressed), explicitVal = 1.0}>"""
    body = generic("ij->i", "%a : !s", "%y : !v", SUM) + "return %r : !v"
    text = sparse_function("ONES", "%a: !s, %y: !v", "!v", body)
    degrees, a, y = compiled(f"{ones} {text}"), matrices(6, 4)[0], numbers(6)
    assert_array_equal(degrees(np.sign(a), y), y + np.count_nonzero(a, axis=1))
    with pytest.raises(nv.KernelError, match="not the encoding's explicitVal"):
        degrees(a, y)


def test_blocks_must_tile_the_matrix():
    text = sparse_function("BSR", "%a: !s", "!s", "return %a : !s")
    with pytest.raises(
        nv.KernelError, match="axis 0 of a block-sparse tensor must be a multiple of 2"
    ):
        compiled(text)(numbers(3, 4))
    with pytest.raises(nv.CompileError, match="multiple of 2, and is 5"):
        compiled(text.replace("?x?", "4x5"))


def test_files_of_matrices_are_refused():
    body = """%name = llvm.mlir.zero : !llvm.ptr
        %a = sparse_tensor.new %name : !llvm.ptr to !s
        return %a : !s"""
    text = sparse_function("CSR", "", "!s", body)
    with pytest.raises(
        nv.CompileError, match=r"'sparse_tensor\.new' needs MLIR's sparse runtime"
    ) as caught:
        compiled(text)
    assert caught.value.place[:2] == ("t.mlir", line_of(text, "tensor.new"))
