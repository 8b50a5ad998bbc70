"""These files are not named test_*.py, so only `python -m tests.hardware` runs them."""

import pytest

from tests.hardware.results import is_stand_in


@pytest.fixture
def small(request):
    return request.config.getoption("--small")


@pytest.fixture
def on_hardware(nvdsl_device):
    return not is_stand_in(nvdsl_device.name)
