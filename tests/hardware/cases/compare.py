"""The corpus and our own kernels, on the GPU and on the simulator."""

import pytest

from nvdsl import config
from tests.conformance import hardware
from tests.conformance.corpus import CASES
from tests.conformance.porting import CannotRun, ptx_for


@pytest.mark.parametrize("name", CASES)
def test_case(name, record_property, monkeypatch, nvdsl_device):
    case, capability = CASES[name], nvdsl_device.compute_capability
    on_gpu, trial = case.trial(), case.trial()
    try:
        ptx = ptx_for(case, trial, capability)
    except CannotRun as reason:
        pytest.skip(str(reason))
    on_gpu.launch(ptx)
    raw = hardware.raw_outputs(on_gpu)
    if sum(map(len, raw)) <= hardware.MOST_BYTES_PER_CASE:
        record_property("fingerprint", hardware.fingerprint(trial))
        record_property("outputs", [hardware.as_text(data) for data in raw])
    # Each verdict stands if the step after it fails.
    record_property("verdict", "failed on the simulator")
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    monkeypatch.setenv("NVDSL_SIM_EXACT", "1")
    twins = [gpu for gpu, number in config.SIM_GPUS.items() if number == capability]
    if twins:
        monkeypatch.setenv("NVDSL_SIM_GPU", twins[0])
    trial.launch(ptx if twins else case.ptx())
    record_property("verdict", "differ between the simulator (got) and the GPU (want)")
    hardware.check_against(trial, raw)
    record_property("verdict", "agree with each other but not with NumPy")
    trial.check()
    identical = list(map(bytes, raw)) == list(map(bytes, hardware.raw_outputs(trial)))
    record_property("verdict", "are identical" if identical else "differ only where PTX allows")
