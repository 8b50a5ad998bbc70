"""An op's plan is replayed on new arrays, and must do what the op itself would."""

import functools
import gc
import os

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.jit.fast_path import planned
from tests.conformance.cases.triton import row_softmax
from tests.driver.bindings import captured, ok
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, new_stream, pytorch_on_the_stand_in
from tests.ops.support import exact, wide
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim
RNG = np.random.default_rng(0)
SHIFT = 1


def is_replayed(call):
    """Gives the result too. Only an op's own code asks for `nv.view`."""
    with pytest.MonkeyPatch.context() as patch:
        views, view = [], nv.view
        patch.setattr(nv, "view", lambda *args: views.append(args) or view(*args))
        return call(), not views


def shifted(x, bias):
    return x + bias + SHIFT


def in_place(a, b):
    ops.matmul(a, b, out=a)
    return a


#: The shapes, the call on device arrays, and the same in NumPy.
CALLS = {
    "product": ([(24, 40), (40, 16)], ops.matmul, np.matmul),
    "copied factors": ([(2, 9, 7), (5, 7)], lambda a, b: ops.matmul(a, b.T), lambda a, b: a @ b.T),
    "in place": ([(16, 16), (16, 16)], in_place, np.matmul),
    "epilogue": (
        [(8, 16), (16, 8), (8,)],
        lambda a, b, c: ops.matmul(a, b, scale_a=0.5, epilogue=shifted, operands=[c], dtype=nv.f32),
        lambda a, b, c: 0.5 * a @ b + c + SHIFT,
    ),
    "interleaved heads": (
        [(1, 2, 5, 3, 16)],
        lambda x: ops.attention(*(x[:, :, :, part] for part in range(3)), scale=0.1),
        lambda x: row_softmax(0.1 * x[:, :, :, 0] @ x[:, :, :, 1].mT) @ x[:, :, :, 2],
    ),
    "rows": ([(3, 4, 20)], lambda x: ops.softmax(x[:, :3]), lambda x: row_softmax(x[:, :3])),
    "weights": (
        [(5, 24), (24,)],
        lambda x, w: ops.rms_norm(x, w, np.float32(2)),
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 2) * w,
    ),
}


@pytest.mark.parametrize("name", CALLS)
@on_stand_in()
def test_a_plan_serves_new_arrays(driver, name):
    shapes, call, reference = CALLS[name]
    for turn in range(4):
        inputs = [exact(RNG, shape, np.float16) for shape in shapes]
        arrays = list(map(nv.to_device, inputs))
        driver.calls.clear()
        result, replayed = is_replayed(lambda arrays=arrays: call(*arrays))
        assert replayed == (turn >= 2)
        assert turn == 0 or "cuTensorMapEncodeTiled" not in driver.calls
        assert_allclose(wide(result), reference(*map(wide, inputs)), rtol=2e-3, atol=2e-3)
    del arrays, result
    gc.collect()
    assert not driver.leaks()


@nv.kernel
def add_one(x, y):
    y[nv.thread_idx.x] = x[nv.thread_idx.x] + 1


def through_parts(x, *, out=None):
    """Launches on views that start inside an argument, a temporary and a result."""
    nv.view(x)
    workspace, other, result = (nv.empty_like(x) for _ in range(3))
    add_one[1, 8](x, workspace)
    add_one[1, 4](workspace[4:], other[1:5])
    add_one[1, 4](other[1:5], result[4:])
    add_one[1, 4](x[3:7], result[:4])
    add_one[1, 8](result, last := nv.empty_like(x) if out is None else out)
    return last, None, result


@pytest.mark.parametrize("has_out", [False, True])
def test_a_plan_keeps_tuples_and_views_that_start_inside_an_array(has_out):
    op = planned(through_parts)
    for turn in range(4):
        x = np.arange(8) + 10 * turn
        call = functools.partial(op, nv.to_device(x), out=nv.to_device(x) if has_out else None)
        (last, nothing, result), replayed = is_replayed(call)
        assert replayed == (turn >= 2) and nothing is None
        assert (last is call.keywords["out"]) == has_out
        assert_array_equal(result, [*x[3:7] + 1, *x[4:] + 3])
        assert_array_equal(last, result.numpy() + 1)


def test_overlap_alignment_and_numbers_each_have_their_own_plan():
    values = exact(RNG, 2048, np.float16)
    for start, scale in [(1024, 1.0), (0, 1.0), (64, 1.0), (1025, 1.0), (1024, 2), (1024, 0.0)] * 3:
        memory = nv.to_device(values)
        a, out = (memory[at : at + 256].reshape(16, 16) for at in (0, start))
        ops.matmul(a, a.T, out=out, scale_a=scale)
        square = wide(values[:256]).reshape(16, 16)
        assert_array_equal(out, scale * square @ square.T)
    ones = nv.to_device(np.ones((8, 8), np.float16))
    for zero in [0.0, -0.0] * 3:
        assert np.signbit(ops.matmul(ones, ones, scale_a=zero).numpy()).all() == np.signbit(zero)


def test_what_an_epilogue_reads_is_checked_in_each_call(monkeypatch):
    ones = nv.to_device(np.ones((8, 8), np.float16))
    for shift in 1, 2:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        for _ in range(4):
            result, replayed = is_replayed(
                lambda: ops.matmul(ones, ones, epilogue=shifted, operands=(3,))
            )
            assert_array_equal(result, 11 + shift)
        assert replayed


def test_refusals_outlast_a_plan():
    x = nv.zeros((4, 8), nv.f32)
    locked = nv.view(nv.zeros((4, 8), nv.f32))
    for _ in range(3):
        ops.softmax(x, out=locked)
    locked.writable = False
    with pytest.raises(nv.ArgumentError, match="read-only"):
        ops.softmax(x, out=locked)
    with pytest.raises(TypeError, match="dim"):
        ops.softmax(x, dim=1)


@on_stand_in()
def test_a_plan_keeps_stream_order_and_can_be_captured(driver):
    a, b = exact(RNG, (9, 7), np.float16), exact(RNG, (7, 8), np.float16)
    theirs, ours, side = ByInterface(a), nv.empty(b.shape, b.dtype), nv.Stream()
    for factor in range(4):
        theirs.stream = new_stream()
        ours.copy_from(factor * b, side)
        assert_array_equal(ops.matmul(theirs, ours).numpy(side), factor * a @ b)
    theirs.stream = new_stream()
    with captured(theirs.stream) as graph:
        result, replayed = is_replayed(lambda: ops.matmul(theirs, ours))
    ours.copy_from(b, theirs.stream)
    ok(cu.cuGraphLaunch(graph[0], theirs.stream))
    assert replayed
    assert_array_equal(result, a @ b)


@on_stand_in()
def test_launches_on_temporaries_alone_stay_on_the_ops_stream(driver):
    a, b = exact(RNG, (9, 7), np.float16), exact(RNG, (7, 5), np.float16)
    x, y = ByInterface(a), ByInterface(b)
    for _ in range(4):
        x.stream = y.stream = new_stream()
        with captured(x.stream) as graph:
            result = ops.matmul(x, y)
        ok(cu.cuGraphLaunch(graph[0], x.stream))
        assert_array_equal(result, a @ b)
    for _ in range(2):
        ops.matmul(nv.to_device(a), nv.to_device(b))
    with captured(x.stream) as graph:
        result = ops.matmul(nv.view(x), y)
    ok(cu.cuGraphLaunch(graph[0], x.stream))
    assert_array_equal(result, a @ b)


@on_stand_in(counts_instructions=True)
def test_a_plan_holds_the_tuned_choice_and_not_the_trials(driver, tmp_path):
    os.environ["NVDSL_CACHE_DIR"] = str(tmp_path)
    x = ByInterface(np.ones((16, 16), np.float16))
    x.stream = new_stream()
    for _ in range(3):
        with captured(x.stream):
            ops.matmul(x, x, tune=True)
    launches = []
    for _ in range(4):
        driver.calls.clear()
        result, replayed = is_replayed(lambda: ops.matmul(x, x, tune=True))
        launches.append(driver.calls.count("cuLaunchKernelEx"))
        assert_array_equal(result, 16)
    assert launches[0] > 1 and launches[1:] == [1, 1, 1] and replayed


@on_stand_in()
def test_the_fast_path_tells_autograd(driver):
    pytest.importorskip("torch")
    torch = pytorch_on_the_stand_in()

    @nv.kernel
    def copy(x, y):
        y[0, 0] = x[0, 0]

    x, out = (torch.on_gpu(torch.randn(4, 8)) for _ in range(2))
    writers = [copy[1, 1], lambda x, y: ops.softmax(x, out=y)]
    for write in writers * 4:
        for target, stream in (out, 0), (nv.view(out), new_stream()):
            torch.current_stream, before = stream, (x._version, out._version)
            write(x, target)
            nv.synchronize()
            assert x._version == before[0] and out._version > before[1]

    @nv.host
    def fails(y):
        y[0, 0] = 9
        assert y[0, 0] == 0

    before = out._version
    with pytest.raises(nv.KernelError):
        fails(out)
    assert out[0, 0] == 9 and out._version > before
    for wants_gradient in [False] * 3 + [True] * 3:
        result, replayed = is_replayed(lambda w=wants_gradient: ops.softmax(x.requires_grad_(w)))
        nv.synchronize()
        assert result.requires_grad == wants_gradient and torch.allclose(result, x.softmax(1))
    assert replayed
    copy[1, 1](x, made := torch.on_gpu(x))
    with pytest.raises(NotImplementedError, match="kernel wrote"):
        made.sum().backward()
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        ops.softmax(torch.autograd.forward_ad.make_dual(x.detach(), out))


@pytest.mark.parametrize(
    "name", [sweep("matmul"), sweep("grouped_matmul"), "rms_norm", sweep("attention")]
)
@on_stand_in()
def test_a_backward_pass_is_planned_and_can_be_captured(driver, name):
    """PyTorch's own kernels cannot run here, and these cases launch none."""
    case = pytest.importorskip("tests.interop.op_cases").CASES[name]
    torch = pytorch_on_the_stand_in(pool_bytes=2**22)
    inputs = [torch.on_gpu(x.detach()).requires_grad_(x.requires_grad) for x in case.inputs("cpu")]
    floats = [x for x in inputs if x.requires_grad]
    with torch.no_grad():
        grad = torch.on_gpu(torch.randn_like(case.reference(*inputs)))

    def step():
        return (result := case.call(*inputs)), torch.autograd.grad(result, floats, grad)

    torch.current_stream = new_stream()
    step()
    for turn in range(2):
        with captured(torch.current_stream) as graph:
            (result, gradients), replayed = is_replayed(step)
        assert replayed == (turn == 1)
        ok(cu.cuCtxSynchronize())
        for x in floats:
            x.data.normal_()
        ok(cu.cuGraphLaunch(graph[0], torch.current_stream))
        ok(cu.cuCtxSynchronize())
        case.check(inputs, result, grad, gradients)


@pytest.mark.sweep
@on_stand_in()
def test_a_plan_gives_way_to_autocast_and_to_a_trace(driver):
    pytest.importorskip("torch")
    torch = pytorch_on_the_stand_in()
    x = torch.on_gpu(torch.ones(8, 8, dtype=torch.float16))
    for _ in range(3):
        _, replayed = is_replayed(lambda: ops.matmul(x, x))
    assert replayed
    with pytest.importorskip("tests.interop.op_cases").Operators() as seen:
        ops.matmul(x, x)
    assert [function for function, _ in seen.calls] == [torch.ops.nvdsl.matmul.default]
    torch.Tensor.to = lambda x, dtype: torch.on_gpu(x.type(dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.matmul(x, x).dtype == torch.bfloat16
