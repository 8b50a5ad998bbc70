"""Measures the model's quantities, and then sets estimates beside times, at the measured clock."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.arch import native_target
from nvdsl.estimator.gpus import GPUS
from tests.hardware import clock, microbenchmarks, workloads
from tests.hardware.quantities import FEWEST_STEPS, QUANTITIES


def model_of(info):
    return workloads.model_of(info.name, native_target(info.compute_capability), info.sm_count)


def pytest_generate_tests(metafunc):
    if "workload" in metafunc.fixturenames:
        small, model = metafunc.config.getoption("--small"), model_of(nv.device_info())
        known = workloads.workloads(small, model)
        metafunc.parametrize("workload", known.items(), ids=[n.replace(" ", "-") for n in known])


@pytest.fixture
def model(nvdsl_device):
    return model_of(nvdsl_device)


@pytest.fixture
def timed(small):
    return lambda work: clock.timed(work, 1 if small else clock.ROUNDS)


@pytest.fixture
def record(record_property, nvdsl_device):
    """A later row replaces an earlier one, so a measurement stands if its estimate fails."""
    return lambda kind, **row: record_property(kind, row | {"gpu": nvdsl_device.name})


@pytest.mark.parametrize("name", QUANTITIES, ids=lambda name: name.replace(" ", "-"))
def test_quantity(name, small, model, timed, record, nvdsl_device):
    def time(probe):
        result = timed(probe.work)
        probe.check()
        return result

    quantity = QUANTITIES[name]
    if quantity.needs and not nv.Architecture.of(nvdsl_device.compute_capability).has(
        quantity.needs
    ):
        pytest.skip(f"the GPU has no {quantity.needs}")
    size = (FEWEST_STEPS, 1) if small else (quantity.steps, nvdsl_device.sm_count)
    row = {"name": name, "unit": quantity.unit, "measured": quantity.of(time, *size)}
    record("quantity", **row)
    if model:
        row["table"] = quantity.in_table(GPUS[model])
        record("quantity", **row, estimated=quantity.estimated(model, *size))


@pytest.mark.parametrize("load", ["light", "tensor"])
def test_clock(load, small, model, record):
    if load == "light":
        work = microbenchmarks.ex2(FEWEST_STEPS if small else 2**16, 1).work
    else:
        work = workloads.matmul(*[64 if small else 8192] * 3)
    row = {"name": f"clock under a {load} load", "unit": "MHz"}
    row["measured"] = clock.sustained(work, 1e-6 if small else 2)
    record("quantity", **row)
    if model:
        record("quantity", **row, estimated=nv.estimate(work, gpu=model).launches[0].clock_mhz)


def test_time(workload, on_hardware, model, timed, record):
    name, prepare = workload
    try:
        work = prepare()
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    ms, mhz = timed(work)
    record("time", name=name, ms=ms, mhz=mhz)
    if model:
        estimate = nv.estimate(work, gpu=model, clock_mhz=mhz)
        record("time", name=name, ms=ms, mhz=mhz, estimated_ms=estimate.ms)
        if on_hardware:
            np.testing.assert_allclose(estimate.ms, ms, rtol=workloads.WORST_ERROR)
