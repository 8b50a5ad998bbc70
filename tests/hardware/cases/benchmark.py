"""Checks chapter 5 and the forward passes of nvdsl.ops, and times each beside its peers."""

import pytest

pytest.importorskip("torch")
timing = pytest.importorskip("tests.hardware.timing")


def pytest_generate_tests(metafunc):
    from benchmarks.gpu_cases import forward_cases

    timing.parametrize(metafunc, forward_cases)


def test_case(case, small, on_hardware, nvdsl_device, record_property):
    record_property("figures", timing.figures_of(case, small, on_hardware, nvdsl_device))
