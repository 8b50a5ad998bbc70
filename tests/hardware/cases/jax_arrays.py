"""JAX's arrays, which are read-only, and whose work is on streams that nobody else sees."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.hardware.cases.kernels import LENGTH, OPS, double, ramp, repeated
from tests.hardware.cases.libraries import hold

jax = pytest.importorskip("jax")


@pytest.fixture(params=["cuda", "cpu"])
def device(request):
    try:
        return jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("JAX sees no GPU")


@jax.jit
def slowly_plus(x, count):
    return jax.lax.fori_loop(0, count, lambda _, x: x + 1, x)


@repeated
def test_a_launch_waits_for_the_array(device):
    x = jax.device_put(ramp(), device)
    y = nv.empty_like(x)
    double(slowly_plus(x, 5000), y)
    result = nv.same_kind(y, x)
    assert isinstance(result, jax.Array) and result.device == device
    assert_array_equal(result, 2 * ramp(5000))


@repeated
def test_an_array_is_not_reused_while_a_kernel_reads_it(device):
    y = nv.zeros(LENGTH, nv.f32)
    hold(stream := nv.Stream())
    double(jax.device_put(ramp(), device) + 1, y, stream)
    jax.block_until_ready([jax.device_put(ramp(), device) - 9 for _ in range(8)])
    assert_array_equal(y.numpy(stream), 2 * ramp(1))


def test_a_write_is_refused(device):
    y = jax.device_put(ramp(), device)
    with pytest.raises(nv.Error, match="read-only"):
        double(jax.device_put(ramp(3), device), y)
    assert_array_equal(y, ramp())


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_on_fresh_arrays(op, device, rng, small):
    inputs = [op.inputs(rng, small) for _ in range(5)]
    results = [op.call(*jax.device_put(values, device)) for values in inputs]
    for values, result in zip(inputs, results, strict=True):
        assert isinstance(result, jax.Array) and result.device == device
        op.check(np.asarray(result), values)
