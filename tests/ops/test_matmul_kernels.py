"""`matmul`'s kernels on each GPU. The default run has a few cases, and `--sweeps` has them all."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from benchmarks import launches
from nvdsl import ops
from nvdsl.ops.gemm import dispatch
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from tests.ops.support import (
    BOTH_SIZES,
    biased_relu,
    check,
    configurations,
    exact,
    opcodes,
    poisoned,
    slices_of,
    target,
    wide,
)

EVERY_GPU = pytest.mark.nvdsl_on()
WITH_FP8 = pytest.mark.nvdsl_on("rtx4090", "h100", "b200", "rtx5090")
#: What the kernel of a large product has: its products, its loads and its stores.
STEPS = {
    "sm_80": ("HMMA.16816", "LDGSTS.E.BYPASS", "LDSM", "STG.E.128"),
    "sm_89": ("HMMA.16816", "LDGSTS.E.BYPASS", "LDSM", "STG.E.128"),
    "sm_90a": ("HGMMA.64x256x16", "USETMAXREG", "MULTICAST", "STSM", "UTMASTG"),
    "sm_100a": ("UTCHMMA", "UTMALDG", "UTMASTG"),
    "sm_120a": ("HMMA.16816", "UTMALDG", "USETMAXREG", "LDSM", "STSM", "UTMASTG"),
}
#: The tensor cores' own instruction, for 16 bits and for fp8.
NATIVE = {
    "sm_80": ("HMMA", None),
    "sm_89": ("HMMA", "QMMA"),
    "sm_90a": ("HGMMA", "QGMMA"),
    "sm_100a": ("UTCHMMA", "UTCQMMA"),
    "sm_120a": ("HMMA", "QMMA"),
}


def products_in(binaries):
    used = {op.partition(".")[0] for binary in binaries for op in opcodes(binary)}
    return {op for op in used if op.endswith("MMA")}


@EVERY_GPU
def test_a_large_products_kernel_has_every_step(rng, force, launched):
    force("large")
    check(exact(rng, (261, 328), nv.bf16), exact(rng, (264, 328), nv.bf16).T, nv.bf16)
    (binary,) = launched
    used = " ".join(opcodes(binary))
    assert [step for step in STEPS[target().name] if step not in used] == []
    assert "MEMBAR.ALL.GPU" not in used and "CALL.ABS" not in used
    assert ("MULTICAST" in used) <= (target() != "sm_120a")


@EVERY_GPU
def test_a_skinny_product_splits_k_and_takes_any_out(rng, force, launched):
    force("skinny")
    a, b, bias = (exact(rng, shape, nv.f16) for shape in ((2, 5, 1096), (2, 1096, 40), 40))
    whole = poisoned((2, 5, 81), nv.f32)
    ops.matmul(a, b, out=whole[..., 1::2], epilogue=biased_relu, operands=(bias, 0.25))
    sums = wide(a) @ wide(b) + bias
    assert_array_equal(whole[..., 1::2], np.where(sums > 0, sums, sums / 4))
    assert np.isnan(whole[..., ::2]).all()
    assert products_in(launched) == {NATIVE[target().name][0]}


@EVERY_GPU
@pytest.mark.parametrize("op", ["matmul", "attention"])
def test_the_products_are_native_with_no_spill_or_note(op):
    shape = (8192, 8192) if op == "matmul" else (1, 1, 1024, 128)
    a, b, c = (nv.empty(shape, nv.bf16) for _ in range(3))
    calls = {
        "matmul": lambda: ops.matmul(a, b.T),
        "attention": lambda: ops.attention(a, b, c, True),
    }
    (binary,) = launches.binaries(calls[op])
    assert products_in([binary]) == {NATIVE[target().name][0]}
    assert not binary.performance_notes
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in binary.log


@pytest.mark.nvdsl_on("rtx4090", "h100")
def test_fp8_is_promoted_unless_the_call_says_otherwise(launched):
    """These tensor cores keep 13 bits of a sum, and so lose a 1 beside 65,536."""
    a = np.zeros((16, 512), nv.f8e4m3)
    a[:, 0], a[:, 128:] = 256, 1
    assert_array_equal(ops.matmul(a, a.T, dtype=nv.f32), 65536 + 384)
    assert (ops.matmul(a, a.T, dtype=nv.f32, fast_accumulation=True) < 65536 + 384).all()
    assert products_in(launched) == {NATIVE[target().name][1]}


@pytest.mark.sweep
@EVERY_GPU
def test_every_configuration_at_odd_sizes(rng, force):
    for config in configurations():
        force(config)
        depth = 64 * (config.stages * slices_of(config) + 1) + 8
        rows, columns = 2 * config.tile_m + 5, config.tile_n + 8
        check(exact(rng, (rows, depth), nv.bf16), exact(rng, (columns, depth), nv.bf16).T, nv.bf16)


@pytest.mark.sweep
@EVERY_GPU
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
def test_either_operand_transposed(rng, force, orders):
    a, b = exact(rng, (136, 72), nv.f16), exact(rng, (72, 200), nv.f16)
    for config in configurations(split=False):
        force(config)
        check(np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1]))


@pytest.mark.sweep
@EVERY_GPU
@BOTH_SIZES
@pytest.mark.parametrize("order", "CF")
def test_rows_that_end_within_16_bytes_are_not_read_past(rng, force, size, order):
    force(size)
    a, b = (poisoned(shape, nv.f16).copy(order) for shape in ((72, 136), (136, 80)))
    a[:67, :131], b[:131, :77] = exact(rng, (67, 131), nv.f16), exact(rng, (131, 77), nv.f16)
    check(a[:67, :131], b[:131, :77])


@pytest.mark.sweep
@WITH_FP8
@pytest.mark.parametrize("fast", [False, True])
def test_fp8_with_scales(rng, force, launched, fast):
    a, b = exact(rng, (131, 400), nv.f8e4m3), exact(rng, (144, 400), nv.f8e5m2).T
    by_row, by_column = (2.0 ** rng.integers(-2, 3, shape) for shape in ((131, 1), (1, 144)))
    scales = {"scale_a": by_row.astype(np.float32), "scale_b": by_column.astype(np.float32)}
    for config in configurations(split=False, itemsize=1, promotes=not fast):
        force(config)
        got = ops.matmul(a, b, dtype=nv.f32, fast_accumulation=fast, **scales)
        assert_array_equal(got, wide(a) @ wide(b) * by_row * by_column)
    assert products_in(launched) == {NATIVE[target().name][1]}


@pytest.mark.sweep
@EVERY_GPU
def test_a_bias_and_a_residual_do_not_spill(rng, force):
    a, b = exact(rng, (70, 40), nv.f16), exact(rng, (40, 200), nv.f16)
    operands = exact(rng, 200, nv.f16), exact(rng, (70, 200), nv.f16)
    for config in configurations(split=False, has_epilogue_function=True, epilogue_reads=6):
        force(config)
        got = ops.matmul(a, b, epilogue=lambda x, bias, skip: x + bias + skip, operands=operands)
        assert_array_equal(got, wide(a) @ wide(b) + sum(operands))


@pytest.mark.sweep
@pytest.mark.nvdsl_on("h100")
@pytest.mark.parametrize(
    ("arch", "native"),
    [("sm_86", "HMMA"), ("sm_87", "HMMA"), ("sm_103a", "UTCHMMA"), ("sm_121a", "HMMA")],
)
@pytest.mark.parametrize("rows", [16, 8192])
def test_the_chips_that_are_not_simulated_compile(arch, native, rows):
    problem = Problem(nv.Architecture.of(arch), 84, 1, rows, 8192, 16384)
    config = dispatch.ranked(problem)[0]
    backend = dispatch.backend_of(config)
    result = nv.f32 if backend.workspace_slices(config) > 1 else nv.bf16
    views = (nv.view(np.zeros((1, 256, 256), dtype)) for dtype in (nv.bf16, nv.bf16, result))
    gemm = Gemm(None, *views, None, Traits(True, True, False))
    kernel = backend.launch(gemm, problem, config).compile(arch)
    assert products_in([kernel]) == {native}
    assert kernel.resources.stack_bytes == 0 and "Performance Loss" not in kernel.log


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize("count", [3, 5])
def test_tensor_memory_keeps_many_operands_from_spilling(rng, force, count):
    force("large")
    a, b = exact(rng, (70, 40), nv.f16), exact(rng, (40, 200), nv.f16)
    operands = list(exact(rng, (count, 70, 200), nv.f16))
    got = ops.matmul(a, b, epilogue=lambda x, *rest: x + sum(rest), operands=operands)
    assert_array_equal(got, wide(a) @ wide(b) + sum(operands))
