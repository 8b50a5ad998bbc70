"""The corpus and our own kernels, on the GPU and on the simulator."""

import pytest

from tests.conformance import hardware
from tests.conformance.corpus import CASES


@pytest.mark.parametrize("name", CASES)
def test_case(name, record_property, monkeypatch):
    case = CASES[name]
    raw = hardware.raw_outputs(case.run())
    if sum(map(len, raw)) <= hardware.MOST_BYTES_PER_CASE:
        record_property("fingerprint", hardware.fingerprint(case.trial()))
        record_property("outputs", [hardware.as_text(data) for data in raw])
    # Each verdict stands if the step after it fails.
    record_property("verdict", "failed on the simulator")
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    trial = case.run()
    record_property("verdict", "differ between the simulator (got) and the GPU (want)")
    hardware.check_against(trial, raw)
    record_property("verdict", "agree with each other but not with NumPy")
    trial.check()
    identical = list(map(bytes, raw)) == list(map(bytes, hardware.raw_outputs(trial)))
    record_property("verdict", "are identical" if identical else "differ only where PTX allows")
