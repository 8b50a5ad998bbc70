"""The pytest plugin: which devices tests run on, and markers for tests that need a certain one."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from nvdsl.arch import Architecture, ptx_runs_on
from nvdsl.config import DEVICE_CHOICES, DEVICE_VARIABLE, SIM_GPU_VARIABLE, SIM_GPUS
from nvdsl.config import device as device_setting
from nvdsl.device import DeviceInfo
from nvdsl.errors import Error
from nvdsl.runtime import devices

_MARKERS = [
    "nvdsl_gpu(arch=None): needs a real GPU, one that runs `arch` if given; skipped otherwise",
    "nvdsl_sim: expects what only the simulator reports, so it always runs there",
    "nvdsl_on(*gpus): runs once on each of these GPUs, or of all, simulated unless it is there",
    "nvdsl_needs(*features): skipped on a device that lacks one of these features",
]
_GPU_FIXTURE = "_nvdsl_sim_gpu"
_ENVIRONMENT = pytest.StashKey[pytest.MonkeyPatch]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nvdsl")
    group.addoption(
        "--nvdsl-device",
        choices=DEVICE_CHOICES,
        help="where kernels run; cuda fails if there is no GPU (default: $NVDSL_DEVICE, or auto)",
    )
    group.addoption(
        "--nvdsl-sim-gpu",
        metavar="GPUS",
        help=f"simulate each test on each of these: all, or some of {','.join(SIM_GPUS)}",
    )


def _checked(gpus: Sequence[str], where: str) -> list[str]:
    for name in gpus:
        if name not in SIM_GPUS:
            raise pytest.UsageError(f"{where} has {name!r}. Choose from {', '.join(SIM_GPUS)}.")
    return list(dict.fromkeys(gpus))


def _chosen_gpus(config: pytest.Config) -> list[str]:
    if (text := config.getoption("--nvdsl-sim-gpu")) is None:
        return []
    names = [name.strip() for name in text.split(",")]
    return list(SIM_GPUS) if text == "all" else _checked(names, "--nvdsl-sim-gpu")


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    setting, gpus = config.getoption("--nvdsl-device"), _chosen_gpus(config)
    if gpus and setting == "cuda":
        raise pytest.UsageError("--nvdsl-sim-gpu runs on the simulator. Drop --nvdsl-device=cuda.")
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    if gpus or setting:
        environment.setenv(DEVICE_VARIABLE, "sim" if gpus else setting)
    if gpus:
        environment.setenv(SIM_GPU_VARIABLE, gpus[0])
    try:
        # A job that was meant for a GPU must not pass by skipping all that needs one.
        if device_setting() == "cuda":
            devices.default_device()
    except Error as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    chosen = _chosen_gpus(metafunc.config)
    if gpus := _marked_gpus(metafunc.definition):
        gpus = [name for name in gpus if name in (chosen or gpus)] or gpus[:1]
    elif len(gpus := chosen) < 2:
        return
    metafunc.parametrize(_GPU_FIXTURE, gpus, indirect=True)


@pytest.fixture(name=_GPU_FIXTURE, autouse=True)
def _simulated_gpu() -> None:
    """Only carries the parameter. The setting is made earlier, so that every fixture sees it."""


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _gpu_of(item: pytest.Item) -> str | None:
    # A mark on one case is seen too late to make a test of it for each GPU.
    return _parameters(item).get(_GPU_FIXTURE) or next(iter(_marked_gpus(item)), None)


def _marked_gpus(node: pytest.Item) -> list[str]:
    marker = node.get_closest_marker("nvdsl_on")
    return _checked(marker.args or list(SIM_GPUS), f"nvdsl_on of {node.name}") if marker else []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with pytest.MonkeyPatch.context() as environment:
        item.stash[_ENVIRONMENT] = environment
        if item.get_closest_marker("nvdsl_sim"):
            environment.setenv(DEVICE_VARIABLE, "sim")
        if gpu := _gpu_of(item):
            environment.setenv(SIM_GPU_VARIABLE, gpu)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if gpu := _gpu_of(item):
        if gpu not in (_chosen_gpus(item.config) or [gpu]):
            pytest.skip("is for a GPU that --nvdsl-sim-gpu leaves out")
        if gpu not in (marked := _marked_gpus(item) or [gpu]):
            pytest.skip(f"is for {', '.join(marked)}")
        if len(marked) > 1 and _GPU_FIXTURE not in _parameters(item):
            raise pytest.UsageError("On one case, nvdsl_on takes one GPU. Mark the whole test.")
        if devices.device_info().compute_capability != SIM_GPUS[gpu]:
            item.stash[_ENVIRONMENT].setenv(DEVICE_VARIABLE, "sim")
    if marker := item.get_closest_marker("nvdsl_gpu"):
        _require_gpu(*marker.args, **marker.kwargs)
    for marker in item.iter_markers("nvdsl_needs"):
        arch = Architecture.of(devices.device_info().compute_capability)
        if lacking := [feature for feature in marker.args if not arch.has(feature)]:
            pytest.skip(f"needs {lacking[0]}, which {arch} lacks")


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
