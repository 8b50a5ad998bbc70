"""A captured tensor or device array gives a kernel its layout, but not its data."""

import collections
import functools
import types

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused


def first(array):
    return array[0]


@pytest.fixture(params=["torch", "nvdsl"])
def ones(request):
    if request.param == "torch":
        return pytest.importorskip("torch").ones
    return lambda size: nv.to_device(np.ones(size, np.float32))


@pytest.mark.parametrize(
    "read",
    [
        lambda layer: float(layer.weight[0]),
        lambda layer: int(first(layer.weight)),
        lambda layer: layer.weight.numpy()[0],
        lambda layer: np.asarray(layer.weight)[0],
        lambda layer: bool(layer.weight),
        lambda layer: 1 in layer.weight,
        lambda layer: sum(map(float, vars(layer)["weight"])),
        lambda layer: len(nv.to_device(layer.weight)),
    ],
)
def test_the_data_of_a_captured_array_is_refused(ones, read):
    layer = types.SimpleNamespace(weight=ones(1))

    @nv.kernel
    def kernel(out):
        out[0] = read(layer)

    with refused("`layer.weight` is an array from outside"):
        kernel[1, 1](np.zeros(1))


def test_parameters_are_refused_under_other_names_and_inside_layers():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))

    @nv.kernel
    def calls(out):
        out[0] = model(torch.ones(1)).item()

    @nv.kernel
    def aliases(out):
        out[0] = torch.nn.Parameter(model[0].weight).item()

    for kernel in calls, aliases:
        with refused("`model.0.weight` is an array from outside"):
            kernel[1, 1](np.zeros(1))


def test_a_host_program_cannot_launch_on_a_captured_array(ones):
    layer = types.SimpleNamespace(weight=ones(1))

    @nv.kernel
    def copy(out, x):
        out[0] = x[0]

    @nv.host
    def program(out):
        copy[1, 1](out, layer.weight)

    with pytest.raises(nv.Error, match=r"from outside|did not receive"):
        program(np.zeros(1))


@pytest.mark.parametrize("is_cached_before", [False, True])
def test_an_array_in_a_cache_gives_only_its_layout(ones, is_cached_before):
    tables, out = functools.cache(lambda: {"gains": ones(3)}), nv.zeros(1, nv.f32)

    @nv.kernel
    def first(out):
        out[0] = float(tables()["gains"][0])

    @nv.kernel
    def length(out):
        out[0] = len(tables()["gains"])

    if is_cached_before:
        tables()
    with refused("is an array from outside the kernel"):
        first[1, 1](out)
    length[1, 1](out)
    assert out.numpy()[0] == 3


def test_what_a_trace_stores_for_later_is_held_to_the_same_kinds(ones):
    class Tables:
        @functools.cached_property
        def gains(self):
            return ones(3)

    tables, settings = Tables(), functools.cache(lambda: collections.UserDict(gain=1))

    @nv.kernel
    def by_property(out):
        out[0] = float(tables.gains[0])

    @nv.kernel
    def by_cache(out):
        out[0] = settings()["gain"]

    with refused("`tables.gains` is an array from outside the kernel"):
        by_property[1, 1](np.zeros(1))
    with refused("is or holds a UserDict"):
        by_cache[1, 1](np.zeros(1))
