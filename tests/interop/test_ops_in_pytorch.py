"""Given tensors, the ops are PyTorch's own. `tests/ops` holds their kernels to finer bounds."""

import functools
import inspect
import operator
import subprocess
import sys

import pytest

import nvdsl as nv
from nvdsl import ops
from nvdsl.tuning.interception import launches_of
from tests.driver.stand_in import ROOT
from tests.sweeps import all_but_first, sweep

torch = pytest.importorskip("torch")
op_cases = pytest.importorskip("tests.interop.op_cases")
CASES = op_cases.CASES
EACH_OP = pytest.mark.parametrize("name", all_but_first(CASES))


@pytest.fixture
def device(nvdsl_torch_device):
    torch.manual_seed(0)
    return nvdsl_torch_device


@pytest.fixture
def compiled():
    torch.compiler.reset()
    defaults = {"fullgraph": True, "backend": "aot_eager"}
    return lambda function, **options: torch.compile(function, **defaults | options)


def halves(device, *shape):
    return torch.randint(-3, 4, shape, device=device, dtype=torch.float16)


@pytest.mark.parametrize("name", [sweep(n) if "attention" in n else n for n in CASES])
def test_gradients(name, device):
    inputs = CASES[name].inputs(device)
    CASES[name].check(inputs, CASES[name].call(*inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["grouped_matmul", "paged_attention", "rms_norm"])
def test_one_gradient_at_a_time(name, device):
    inputs = CASES[name].inputs(device)
    floats = [x for x in inputs if x.requires_grad]
    for wanted in floats:
        for x in floats:
            x.requires_grad_(x is wanted)
        CASES[name].check(inputs, CASES[name].call(*inputs))


@pytest.mark.parametrize("name", [name for name in CASES if name in ops.__all__])
def test_an_op_has_one_signature_with_and_without_pytorch(name):
    adapter = getattr(pytest.importorskip("nvdsl.ops.pytorch.calls"), name)
    plain, adapted = (
        inspect.signature(f).parameters.values() for f in (getattr(ops, name), adapter)
    )
    assert [(p.name, p.kind, p.default) for p in plain] == [
        (p.name, p.kind, p.default) for p in adapted
    ]


@EACH_OP
def test_opcheck(name, device):
    with op_cases.Operators() as seen:
        result = CASES[name].call(*CASES[name].inputs(device))
        result.backward(torch.randn_like(result))
    (forward, args), *backward = seen.calls
    assert forward.name() == f"nvdsl::{name.split()[-1]}"
    assert backward[-1][0].name() == f"{forward.name()}_backward"
    torch.library.opcheck(forward, args)
    for function, args in backward:
        torch.library.opcheck(function, [x.detach() if torch.is_tensor(x) else x for x in args])


@EACH_OP
def test_one_graph_serves_every_length(name, device, compiled):
    case = CASES[name]
    call = compiled(case.call, dynamic=True)
    for n, stance in (24, "default"), (56, "fail_on_recompile"):
        inputs = case.inputs(device, n)
        with torch.compiler.set_stance(stance):
            case.check(inputs, call(*inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["matmul", "grouped_matmul", "attention", "rms_norm"])
def test_inductor(name, device, compiled):
    """These graphs hold only our operators, so on the CPU it has no C++ to compile."""
    inputs = CASES[name].inputs(device)
    CASES[name].check(inputs, compiled(CASES[name].call, backend="inductor")(*inputs))


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "is_compiled"), [("matmul", True), *((n, False) for n in CASES)])
def test_autocast_gives_pytorchs_types(name, is_compiled, device, compiled):
    case = CASES[name]
    call = compiled(case.call) if is_compiled else case.call
    for dtype in torch.float32, torch.float16:
        inputs = case.inputs(device, dtype=torch.float16)
        inputs = [x.detach().to(dtype).requires_grad_() if x.requires_grad else x for x in inputs]
        with torch.autocast(device, torch.float16):
            result = call(*inputs)
            assert result.dtype == case.autocast_type(device, inputs)
        case.check(inputs, result)


def test_autocast_casts_every_product_but_one_into_out(device):
    a, b = halves(device, 2, 24, 32), halves(device, 16, 32).T
    with torch.autocast(device, torch.float16):
        assert torch.equal(ops.matmul(b=b.bfloat16(), a=a.float()), a @ b)
        assert ops.matmul(a.float(), b, epilogue=operator.neg).equal(-(a @ b))
        for refused in (
            lambda: ops.matmul(a.float(), b, out=a @ b),
            lambda: ops.matmul(a.double(), b),
        ):
            with pytest.raises(nv.ArgumentError, match="a has elements of float"):
                refused()


@pytest.mark.parametrize("name", ["matmul", "attention", "softmax", "rms_norm"])
def test_cudas_autocast_gives_pytorchs_types(name):
    """On fake tensors, which need no GPU."""
    case = CASES[name]
    with torch._subclasses.FakeTensorMode():
        inputs = [torch.empty(x, dtype=torch.bfloat16, device="cuda") for x in case.layout(8)]
        torch.set_autocast_enabled("cuda", True)
        try:
            found = case.call(*inputs).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    rule = {"attention": "scaled_dot_product_attention", "softmax": "softmax.int"}.get(name, name)
    has_rule = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{rule}")
    assert has_rule("AutocastCUDA") and has_rule("AutocastCPU") != case.is_row_op
    assert found == (torch.float32 if case.is_row_op else torch.float16)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["matmul", sweep("packed attention")])
def test_checkpointing(name, use_reentrant, device):
    inputs = CASES[name].inputs(device)
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    result = checkpoint(CASES[name].call, *inputs, use_reentrant=use_reentrant)
    result.backward(grad := torch.randn_like(result))
    CASES[name].check(inputs, result, grad, [x.grad for x in inputs if x.requires_grad])


@EACH_OP
def test_inference_mode_and_meta_tensors(name, device):
    inputs = CASES[name].inputs(device)
    with torch.inference_mode(), op_cases.Operators() as seen:
        result = CASES[name].call(*(x.clone() for x in inputs))
    CASES[name].check([x.detach() for x in inputs], result)
    meta = CASES[name].call(*(x.detach().to("meta") for x in inputs))
    assert seen.calls and (meta.shape, meta.dtype) == (result.shape, result.dtype)


def test_a_meta_tensor_among_others_is_refused(device):
    with pytest.raises(nv.ArgumentError, match="meta device"):
        ops.matmul(halves(device, 8, 8), halves("meta", 8, 8))


@EACH_OP
def test_second_and_forward_derivatives_raise(name, device):
    call, (first, *rest) = CASES[name].call, CASES[name].inputs(device)
    inputs = [x for x in (first, *rest) if x.requires_grad]
    found = torch.autograd.grad(call(first, *rest).square().sum(), inputs, create_graph=True)
    with pytest.raises(NotImplementedError, match="_backward has no backward pass"):
        (first.sum() + found[-1].sum()).backward()
    forward, rest = torch.autograd.forward_ad, [x.detach() for x in rest]
    with forward.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        call(forward.make_dual(first.detach(), torch.ones_like(first)), *rest)


@pytest.mark.parametrize("name", ["matmul", sweep("attention")])
def test_vmap_goes_through_the_batch(name, device):
    case, (first, *rest) = CASES[name], CASES[name].inputs(device)
    results = torch.vmap(lambda x: case.call(x, *rest))(torch.stack([2 * first.detach(), first]))
    case.check([first, *rest], results[1])


@pytest.mark.sweep
def test_fp8_compiles_and_has_no_gradient(device, compiled):
    if not nv.Architecture.of(nv.device_info().compute_capability).has("fp8"):
        pytest.skip("needs fp8")
    a = halves(device, 16, 16).to(torch.float8_e4m3fn).requires_grad_()
    for product in ops.matmul, torch.ops.nvdsl.matmul:
        with pytest.raises(NotImplementedError, match=r"fp8 .*has no backward pass"):
            product(a, a.T).sum().backward()
    scales = torch.full((16, 1), 2.0, device=device)
    scaled = functools.partial(ops.matmul, block_scales=(scales, scales.T), dtype=nv.f32)
    with pytest.raises(NotImplementedError, match="block_scales has no backward pass"):
        scaled(a, a.T).sum().backward()
    with torch.no_grad():
        assert compiled(lambda: scaled(a, a.T))().equal(4 * a.float() @ a.float().T)


@pytest.mark.sweep
def test_transposed_experts_get_a_gradient_in_their_own_layout(device):
    a, b, ends = CASES["grouped_matmul"].inputs(device)
    b = b.detach().mT.contiguous().mT.requires_grad_()
    result = ops.grouped_matmul(a, b, ends, dtype=torch.float32)
    found = torch.autograd.grad(result, (a, b), grad := torch.randn_like(result))
    CASES["grouped_matmul"].check([a, b, ends], result, grad, found)
    assert found[1].stride() == b.stride()


@pytest.mark.sweep
def test_the_log_sum_exp_alone_has_a_gradient(device):
    q, k, v = CASES["attention"].inputs(device)
    ops.attention(q, k, v, causal=True, return_lse=True)[1].sum().backward()
    scores = (wide := q.detach().double().requires_grad_()) @ k.detach().double().mT / 32**0.5
    scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf).logsumexp(
        -1
    ).sum().backward()
    op_cases.assert_close(q.grad, wide.grad)
    assert not v.grad.any()


@pytest.mark.sweep
@pytest.mark.parametrize("window", [None, 5])
def test_what_a_paged_query_does_not_see_has_no_effect(window, device):
    inputs = q, k_cache, v_cache, block_table, lengths = CASES["paged_attention"].inputs(device)
    reference = functools.partial(op_cases.paged_attention, window=window)
    (seen,) = torch.autograd.grad(
        reference(*(x.double() for x in inputs[:3]), *inputs[3:]).sum(), v_cache
    )
    k_cache.data[seen == 0] = v_cache.data[seen == 0] = torch.nan
    if window == 5:
        block_table[0, :2] = -1
    result = ops.paged_attention(q, k_cache, v_cache, block_table, lengths, window=window)
    CASES["paged_attention"]._replace(reference=reference).check(inputs, result)


@pytest.mark.sweep
def test_autocast_does_not_copy_a_cache(device):
    q, *rest = CASES["paged_attention"].inputs(device)
    with torch.autocast(device, torch.bfloat16):
        CASES["paged_attention"].check([q, *rest], ops.paged_attention(q.float(), *rest))


@pytest.mark.sweep
def test_deterministic_algorithms_reach_attentions_backward_pass(device):
    inputs = CASES["attention"].inputs(device)

    def kernels(**options):
        result = ops.attention(*inputs, **options)
        return [each.image.ptx for each in launches_of(lambda: result.backward(result.detach()))]

    usual, asked_for = kernels(), kernels(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        assert kernels() == asked_for != usual
    finally:
        torch.use_deterministic_algorithms(False)


#: By what the error says.
MISTAKES = {
    "a has shape": lambda x: ops.matmul(x, x[:3]),
    "b has elements of float32": lambda x: ops.matmul(x, x.float()),
    "w has shape": lambda x: ops.rms_norm(x, x[0, :3]),
    "ends has elements of float16": lambda x: ops.grouped_matmul(x, x[None], x[0, :1]),
    "q, k and v have shapes": lambda x: ops.attention(x, x, x),
    "window is 0": lambda x: ops.attention(*[x[None, None]] * 3, window=0),
    # No schema takes these.
    "scale_b is a str": lambda x: ops.matmul(x, x, scale_b="1"),
    "causal is not": lambda x: ops.attention(*[x[None, None]] * 3, "upper"),
    "window is a bool": lambda x: ops.attention(*[x[None, None]] * 3, window=True),
    "eps is a NoneType": lambda x: ops.rms_norm(x, eps=None),
    "out is ": lambda x: ops.softmax(x.detach(), out=x.detach()[0]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_bad_input_names_its_parameter(words, device):
    with pytest.raises(nv.ArgumentError, match=words):
        MISTAKES[words](halves(device, 8, 8).requires_grad_())


@pytest.mark.parametrize("words", all_but_first(MISTAKES))
def test_bad_input_names_its_parameter_when_compiled(words, device, compiled):
    x, has_schema = halves(device, 8, 8).requires_grad_(), list(MISTAKES).index(words) < 6
    with pytest.raises(nv.ArgumentError, match=words):
        compiled(MISTAKES[words], fullgraph=has_schema)(x)
    if not has_schema:
        torch.compiler.reset()
        with pytest.raises(Exception, match=rf"nvdsl\.ops\.\w+ with (an )?{words.split()[0]} "):
            compiled(MISTAKES[words])(x)


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("is_compiled", [False, sweep(True)])
def test_a_kernel_error_passes_through(is_compiled, compiled):
    a, b, ends = CASES["grouped_matmul"].inputs("cpu")
    with pytest.raises(nv.KernelError, match="ends"):
        (compiled(ops.grouped_matmul) if is_compiled else ops.grouped_matmul)(a, b, ends.flip(0))


def shifted_by(amount):
    return lambda x: x + amount


@pytest.mark.sweep
def test_forms_with_no_gradient_compile_for_inference(device, compiled):
    def layer(a, b, epilogue, out):
        rows = ops.matmul(a, b, scale_b=a[:, :1], dtype=nv.f32)
        rows += ops.matmul(a, b, epilogue=lambda x, y, z: x * y + z, operands=(2, b[0]))
        ops.matmul(a, b, epilogue=epilogue, out=out[:, 8:])
        return rows

    a, b, out, call = *halves(device, 2, 8, 8), halves(device, 8, 16), compiled(layer)
    for amount in 1, 2:
        rows = call(a, b, nv.func(shifted_by(amount)), out)
        assert rows.equal((a @ b * (a[:, :1] + 2) + b[0]).float())
        assert out[:, 8:].equal(a @ b + amount)
    with pytest.raises(Exception, match="array of scales, on a tensor that requires a gradient"):
        call(a.clone().requires_grad_(), b, nv.func(shifted_by(1)), out)


@pytest.mark.sweep
def test_a_graph_is_not_reused_for_another_closure(device, compiled):
    a, b = halves(device, 2, 8, 8)
    passed = compiled(lambda f: ops.matmul(a, b, epilogue=f), fullgraph=False)
    made = compiled(lambda n: ops.matmul(a, b, epilogue=lambda x: x + n), fullgraph=False)
    for amount in 1, 2:
        assert passed(shifted_by(amount)).equal(a @ b + amount)
        assert made(amount).equal(a @ b + amount)


SCRIPT = """
import sys
import numpy as np
from nvdsl import ops

assert ops.softmax(np.zeros(4, np.float32)).sum() == 1 and "torch" not in sys.modules
import torch

x = torch.zeros(4, requires_grad=True)
torch.compile(ops.softmax, fullgraph=True, backend="aot_eager")(x)[0].backward()
assert x.grad.tolist() == [3 / 16, -1 / 16, -1 / 16, -1 / 16]
"""


@pytest.mark.sweep
def test_pytorch_may_come_later_and_the_first_call_be_compiled():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
