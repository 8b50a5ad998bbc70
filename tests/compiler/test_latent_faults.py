"""Faults that a GPU lets pass are warnings at their line, or errors when the run is strict."""

import numpy as np
import pytest

import nvdsl as nv
from tests.compiler.mlir_text import launch, line_of, main, run

pytestmark = pytest.mark.nvdsl_sim

TILE = "memref<64xi32, 3>"
BARRIER = "!nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>"
MAP = (
    f"!nvgpu.tensormap.descriptor<tensor = {TILE}, swizzle = none, l2promo = none, oob = zero, "
    "interleave = none>"
)
X = np.arange(100, 164, dtype=np.int32)

# Each has the kind, the kernel with its faulty line marked, and what a GPU would most likely give.
FAULTS = {
    "missing barrier": (
        "race",
        f"""memref.store %v, %tile[%tx] : {TILE}
        %mirror = arith.subi %c63, %tx : index
        %r = memref.load %tile[%mirror] : {TILE} // here""",
        X[::-1],
    ),
    "unwritten memory": (
        "uninitialized",
        f"""%unset = memref.load %tile[%tx] : {TILE} // here
        %r = arith.addi %v, %unset : i32""",
        X,
    ),
    "just past the end": (
        "out-of-bounds",
        """%next = arith.addi %tx, %c1 : index
        %r = memref.load %x[%next] : !x // here""",
        [*X[1:], 0],
    ),
    "wrong mask": (
        "illegal",
        """%mask = arith.constant 1 : i32
        %clamp = arith.constant 31 : i32
        %r = nvvm.shfl.sync bfly %mask, %v, %mask, %clamp : i32 -> i32 // here""",
        X[np.arange(64) ^ 1],
    ),
    "too few bytes expected": (
        None,
        f"""%full = nvgpu.mbarrier.create -> {BARRIER}
        %leads = arith.cmpi eq, %tx, %c0 : index
        nvgpu.mbarrier.init %full[%c0], %c1, predicate = %leads : {BARRIER}
        gpu.barrier
        scf.if %leads {{
          nvgpu.tma.async.load %map[%c0], %full[%c0] to %tile : {MAP}, {BARRIER} -> {TILE}
          nvgpu.mbarrier.arrive.expect_tx %full[%c0], %c128 : {BARRIER}
        }}
        %parity = arith.constant false
        nvgpu.mbarrier.try_wait.parity %full[%c0], %parity, %c128 : {BARRIER} // here
        %r = memref.load %tile[%tx] : {TILE}""",
        X,
    ),
}


def program(body):
    kernel = f"""%tile = memref.get_global @tile : {TILE}
        %v = memref.load %x[%tx] : !x
        {body}
        memref.store %r, %y[%tx] : !y"""
    host = f"""%any = memref.cast %x : !x to memref<*xi32>
        %map = nvgpu.tma.create.descriptor %any box[%c64] : memref<*xi32> -> {MAP}\n"""
    return main(host + launch(kernel, [64]), f'memref.global "private" @tile : {TILE}', x=X, y=X)


@pytest.mark.parametrize("name", FAULTS)
def test_the_run_carries_on_unless_it_is_strict(name):
    kind, body, expected = FAULTS[name]
    text, faults, y = program(body), [], np.zeros_like(X)
    run(text, X, y, on_fault=faults.append)
    np.testing.assert_array_equal(y, expected)
    first = faults[0]
    assert first.kind == (kind or first.kind)
    places = [first.place, *(place for _, place in first.related)]
    assert ("t.mlir", line_of(text, "// here")) in [place[:2] for place in places]
    with pytest.raises(nv.KernelError) as raised:
        run(text, X, y)
    assert raised.value.kind == first.kind


def test_a_known_size_that_the_launch_contradicts(capfd):
    text = r"""module attributes {gpu.container_module} {
      gpu.module @m {
        gpu.func @k() kernel attributes {known_grid_size = array<i32: 2, 1, 1>} {
          %block = gpu.block_id x
          %three = arith.constant 3 : index
          %is_last = arith.cmpi eq, %block, %three : index
          scf.if %is_last { gpu.printf "last\n" }
          gpu.return
        }
      }
      func.func @main() {
        %one = arith.constant 1 : index
        %four = arith.constant 4 : index
        gpu.launch_func @m::@k blocks in (%four, %one, %one) threads in (%one, %one, %one)
        return
      }
    }"""
    faults = []
    run(text, on_fault=faults.append)
    assert capfd.readouterr().out == "last\n"
    assert [fault.place.line for fault in faults] == [line_of(text, "launch_func")]
    with pytest.raises(nv.KernelError, match=r"the grid is \(4, 1, 1\), but .* is \(2, 1, 1\)"):
        run(text)
