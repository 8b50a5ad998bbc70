"""Kernels, helpers and host programs pickle and copy as functions and methods do."""

import copy
import pickle

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused


@nv.func
def tripled(value):
    return 3 * value


@nv.kernel
def triple(x):
    x[0] = tripled(x[0])


@nv.host
def triple_twice(x):
    triple[1, 1](x)
    triple[1, 1](x)


def plain(x):
    x[0] = 5


class Layer:
    def __init__(self, gain):
        self.gain = gain
        self.launch = self.apply

    @nv.func
    def amplified(self, value):
        return self.gain * value

    @nv.kernel
    def apply(self, x):
        x[0] = self.amplified(x[0])

    @nv.host
    def program(self, x):
        self.apply[1, 1](x)


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])
def test_what_a_module_names_stays_itself(duplicate):
    triple_twice(np.ones(1))
    for thing in tripled, triple, triple_twice, Layer.apply:
        assert duplicate(thing) is thing


def test_a_kernel_made_by_a_call_keeps_its_options():
    kernel, x = through_pickle(nv.kernel(plain, max_registers=40)), np.zeros(1)
    kernel[1, 1](x)
    assert x[0] == 5
    assert ".maxnreg 40" in kernel.compile(x).ptx


@pytest.mark.parametrize("duplicate", [through_pickle, copy.deepcopy])
def test_a_method_follows_its_instance(duplicate):
    layer, x = Layer(2), np.ones(1)
    layer.launch[1, 1](x)
    other, program, helper = duplicate((layer, layer.program, layer.amplified))
    other.gain = 10
    other.launch[1, 1](x)
    program(x)
    assert (x[0], helper(1), layer.gain) == (200, 10, 2)


def test_a_prepared_launch_is_refused_when_it_is_dumped():
    x = nv.to_device(np.ones(1))
    triple[1, 1](x)
    with refused("Pickle the kernel itself", error=nv.ArgumentError):
        pickle.dumps(triple[1, 1])
    through_pickle(triple)[1, 1](x)
    assert x.numpy()[0] == 9
