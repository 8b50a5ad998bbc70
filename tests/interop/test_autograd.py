"""Autograd gives the right gradient or raises, and a view follows its tensor's storage."""

import operator

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import ops
from tests.conformance.corpus import COMPILED
from tests.driver.box_kernels import copy_box
from tests.driver.kernels import INCREMENT

torch = pytest.importorskip("torch")


@nv.kernel
def add(x, y):
    y[nv.thread_idx.x] += x[nv.thread_idx.x]


@nv.kernel
def by_tma(x, y: nv.TensorMap):
    tile = nv.shared(y.tile)
    tile[:] = x[0:8].load() + 1
    nv.fence_async_proxy()
    y.store(tile, (0,))
    nv.wait_stores()


@nv.host
def by_program(x, y):
    y[0] = x[0] + 1


WRITERS = {
    "launch": add[1, 8],
    "view": lambda x, y: add[1, 4](x, nv.view(y).as_strided((4,), (2,))),
    "slice": lambda x, y: add[1, 4](x, y[4:]),
    "tensor map": lambda x, y: by_tma[1, 1](x, nv.TensorMap(y, 8, None)),
    "host program": by_program,
    "foreign PTX": lambda x, y: nv.load_ptx(INCREMENT)["increment"][1, 8](x, y),
    "copy": lambda x, y: nv.to_device(x).copy_to(y),
    "op": lambda x, y: ops.softmax(x, out=y),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_is_seen_and_a_read_is_not(name):
    weight, read, written = torch.ones(8, requires_grad=True), torch.ones(8), torch.ones(8)
    sound, spoiled = (weight * read).sum(), (weight * written).sum()
    WRITERS[name](read, written)
    sound.backward()
    assert weight.grad.tolist() == [1] * 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


@pytest.mark.parametrize("name", WRITERS)
def test_a_written_result_loses_its_history(name):
    WRITERS[name](torch.ones(8), doubled := 2 * torch.ones(8, requires_grad=True))
    with pytest.raises(NotImplementedError, match=r"kernel wrote this tensor|no backward pass"):
        doubled.sum().backward()


def test_parameters_and_inference_tensors_can_be_written():
    weight = torch.nn.Parameter(torch.ones(8))
    add[1, 8](torch.ones(8), weight)
    (weight * weight).sum().backward()
    assert weight.grad.tolist() == [4] * 8
    with torch.inference_mode():
        add[1, 8](weight, total := torch.ones(8))
    assert total.tolist() == [3] * 8


@pytest.mark.parametrize("source", [0, 1], ids=["read", "written"])
def test_a_custom_op_that_mutates_does_not_cut_the_graph(source):
    tensors = [torch.ones(8), torch.ones(8)]
    op = nv.torch_op("tests::add_in_place", add, tensors, grid=1, block=8)
    tensors[source] = 3 * torch.ones(8, requires_grad=True)
    op(*tensors)
    assert tensors[1].tolist() == [4] * 8
    with pytest.raises(NotImplementedError, match="add_in_place has no backward pass"):
        tensors[1].sum().backward()


def test_a_kernel_does_not_leave_a_stale_tangent():
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        add[1, 8](torch.ones(8), forward.make_dual(torch.ones(8), torch.ones(8)))


def test_a_program_that_fails_leaves_a_cpu_tensor_as_it_was():
    @nv.host
    def fails(x):
        x[0] = 9
        assert x[0] == 0

    with pytest.raises(nv.KernelError):
        fails(x := torch.ones(8))
    assert (x[0], x._version) == (1, 0)


def halves(*shape, wanted=False):
    return torch.ones(shape, dtype=torch.float16, requires_grad=wanted)


#: By what the error says, the forms that have no gradient.
OPS = {
    "b of type TorchView": lambda x: ops.matmul(halves(8, 8), nv.view(x)),
    "b of type ndarray": lambda x: ops.matmul(x, np.ones((8, 8), np.float16)),
    "an epilogue": lambda x: ops.matmul(
        halves(8, 8), halves(8, 8), epilogue=operator.add, operands=(x,)
    ),
    "an array of scales": lambda x: ops.matmul(x, x, scale_b=x[0]),
    "out=": lambda x: ops.matmul(x, x, out=halves(2, 8, 8)[1]),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_does_not_cut_the_graph(name):
    x = halves(8, 8, wanted=True)
    with torch.no_grad():
        plain = OPS[name](x)
    result = OPS[name](x)
    assert torch.equal(result, plain) and not plain.requires_grad
    with pytest.raises(NotImplementedError, match=f"matmul with {name} has no backward pass"):
        (x + result).sum().backward()


def test_an_op_refuses_to_overwrite_a_leaf_before_it_runs():
    x = torch.ones(8, requires_grad=True)
    with pytest.raises(nv.ArgumentError, match="out is a leaf"):
        ops.softmax(x, out=x)
    assert x.tolist() == [1] * 8


def test_foreign_ptx_is_seen_to_write_all_that_it_does():
    arrays = flagged = 0
    for case in COMPILED:
        trial = case.trial()
        kernel = nv.load_ptx(case.ptx())[trial.kernel]
        names = kernel._entry.written
        for parameter, argument in zip(kernel._parameters, trial.args, strict=True):
            array = argument._source.owner if isinstance(argument, nv.TensorMap) else argument
            if not isinstance(array, np.ndarray):
                continue
            if any(np.shares_memory(array, output.array) for output in trial.outputs):
                assert parameter.name in names, (case.name, parameter.name)
            else:
                arrays, flagged = arrays + 1, flagged + (parameter.name in names)
    assert flagged < arrays / 10, (flagged, arrays)


@pytest.mark.parametrize("move", [lambda x: x.resize_(4096, 8), torch.Tensor.share_memory_])
def test_views_and_maps_follow_a_storage_that_moves(move):
    x, out = torch.ones(2, 8), np.zeros(1)
    view, mapped = nv.view(x[1]), nv.TensorMap(x[1], 8, None)
    part, before = view.as_strided((4,), (2,)), view.address
    move(x)
    assert view.address == x[1].data_ptr() != before
    add[1, 4](torch.ones(4), part)
    copy_box[1, 1](mapped, out)
    assert x[1].tolist() == [2, 1] * 4 and out[0] == 2


def test_a_storage_that_has_shrunk_is_refused():
    x = torch.ones(2, 8)
    view, row = nv.view(x[1]), x[1]
    x.untyped_storage().resize_(40)
    for array in view, row:
        with pytest.raises(nv.ArgumentError, match="no memory behind it"):
            add[1, 8](torch.ones(8), array)
