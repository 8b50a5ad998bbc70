"""What only a GPU shows of the ops in PyTorch: CUDA graphs, Inductor, and CUDA's autocast."""

import pytest

torch = pytest.importorskip("torch")
CASES = pytest.importorskip("tests.interop.op_cases").CASES

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU"),
    pytest.mark.parametrize("case", CASES.values(), ids=CASES),
]
LENGTH = 300


def test_a_training_step_in_a_graph(case):
    inputs = case.inputs("cuda", LENGTH)
    floats = [x for x in inputs if x.requires_grad]
    with torch.no_grad():
        grad = torch.randn_like(case.call(*inputs))

    def step():
        result = case.call(*inputs)
        return result.detach(), torch.autograd.grad(result, floats, grad)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    # The first capture records the plans, and the second replays them.
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result, gradients = step()
        for _ in range(2):
            for x in floats:
                x.detach().normal_()
            graph.replay()
            case.check(inputs, result, grad, gradients)


def test_inductor_and_its_graphs(case):
    torch.compiler.reset()
    call = torch.compile(case.call, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = case.inputs("cuda", LENGTH)
        case.check(inputs, call(*inputs))


def test_autocast(case):
    halves = case.inputs("cuda", LENGTH)
    singles = [x.detach().float().requires_grad_() if x.requires_grad else x for x in halves]
    for inputs in halves, singles:
        with torch.autocast("cuda", torch.float16):
            result = case.call(*inputs)
            assert result.dtype == case.autocast_type("cuda", inputs)
        case.check(inputs, result)
