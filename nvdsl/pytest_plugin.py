"""The pytest plugin: which device tests run on, and markers for tests that need a certain one."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from nvdsl.arch import ptx_runs_on
from nvdsl.config import DEVICE_CHOICES, DEVICE_VARIABLE
from nvdsl.config import device as device_setting
from nvdsl.device import DeviceInfo
from nvdsl.errors import Error
from nvdsl.runtime import devices

_MARKERS = [
    "nvdsl_gpu(arch=None): needs a real GPU, one that runs `arch` if given; skipped otherwise",
    "nvdsl_sim: expects what only the simulator reports, so it always runs there",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nvdsl").addoption(
        "--nvdsl-device",
        choices=DEVICE_CHOICES,
        help="where kernels run; cuda fails if there is no GPU (default: $NVDSL_DEVICE, or auto)",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if setting := config.getoption("--nvdsl-device"):
        environment = pytest.MonkeyPatch()
        environment.setenv(DEVICE_VARIABLE, setting)
        config.add_cleanup(environment.undo)
    try:
        # A job that was meant for a GPU must not pass by skipping all that needs one.
        if device_setting() == "cuda":
            devices.default_device()
    except Error as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with pytest.MonkeyPatch.context() as environment:
        if item.get_closest_marker("nvdsl_sim"):
            environment.setenv(DEVICE_VARIABLE, "sim")
        return (yield)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if marker := item.get_closest_marker("nvdsl_gpu"):
        _require_gpu(*marker.args, **marker.kwargs)


def _require_gpu(arch: str | None = None) -> None:
    info = devices.device_info()
    if info.kind != "cuda":
        pytest.skip("needs a real GPU")
    if arch and not ptx_runs_on(arch, info.compute_capability):
        pytest.skip(f"needs a GPU that runs {arch}, and this is the {info.name}")


@pytest.fixture
def nvdsl_device() -> DeviceInfo:
    """The device that this test's kernels run on: its `kind`, `name`, `sm_count` and limits."""
    return devices.device_info()


@pytest.fixture
def nvdsl_torch_device(nvdsl_device: DeviceInfo) -> str:
    """Where this test's PyTorch tensors belong: "cuda" on a GPU, "cpu" on the simulator."""
    return "cuda" if nvdsl_device.kind == "cuda" else "cpu"
