"""What is particular to attention's main loops on the two Blackwells."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.ops.fmha.backward import sm100
from tests.ops.attention_support import check, normal
from tests.ops.support import opcodes
from tests.sweeps import sweep


@pytest.fixture
def backward():
    pytest.importorskip("torch")
    return pytest.importorskip("tests.ops.test_attention_backward")


@pytest.fixture
def two_blocks(monkeypatch):
    """So that each persistent block of the backward kernel takes several tiles."""
    kernel = sm100.flash_attention_backward

    class Narrowed:
        def __getitem__(self, shape):
            return kernel[2, shape[1]]

    monkeypatch.setattr(sm100, "flash_attention_backward", Narrowed())


def falling(rng, queries, fall, dtype):
    """q, k and v whose exponents fall by `fall` with each tile of keys, at a scale of ln 2."""
    q, (k, v) = normal(rng, 1, 1, queries, 64) / 4, normal(rng, 2, 1, 1, 384, 64)
    q[..., 0], k[..., 0] = 1, -fall * (1 + np.arange(384) // 128)
    return [x.astype(dtype) for x in (q, k, v)]


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(("dim", "heads"), [(64, 1), sweep(128, 2)])
def test_backward_blocks_take_several_tiles_and_no_query_sees_some(
    backward, two_blocks, launched, dim, heads
):
    backward.check(*backward.inputs(140, 520, dim, heads=(heads, heads)), causal=True)
    (main_loop,) = (each for each in launched if "flash_attention_backward" in each.log)
    assert {op.partition(".")[0] for op in opcodes(main_loop) if "MMA" in op} == {"UTCHMMA"}


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200")
def test_gradients_where_the_row_max_in_use_is_below_the_true_one(backward, rng):
    q, k, v = falling(rng, 384, 3, nv.bf16)
    backward.check(q, k, v, normal(rng, *q.shape, dtype=nv.bf16), causal=True, scale=np.log(2))


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
@pytest.mark.parametrize(("fall", "scale"), [(3, np.log(2)), (40, np.log(2)), (3, 0.0)])
def test_rows_whose_first_step_is_masked_whole(rng, fall, scale):
    """The diagonal crosses two tiles of keys, and the later rows' windows end a tile early."""
    arrays = falling(rng, 290, fall, nv.f16)
    check(*arrays, causal="lower_right", window=140, scale=scale, return_lse=True)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200", "rtx5090")
def test_packed_sequences_that_leave_some_blocks_no_tile(rng):
    check(*normal(rng, 3, 1, 1, 9, 64), ends=np.array([0, 0, 0, 9, 9]))
