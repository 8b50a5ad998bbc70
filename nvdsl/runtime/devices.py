"""Choosing the device that a call runs on."""

from __future__ import annotations

import functools
import sys
import threading

from nvdsl import config
from nvdsl.device import Device, DeviceInfo
from nvdsl.errors import DeviceError

OLDEST_GPU = (7, 5)

_opening = threading.Lock()
_opened: dict[int | None, Device] = {}


def simulator() -> Device:
    return _opened.get(None) or _open(None)


def gpu(index: int) -> Device:
    return _opened.get(index) or _open(index)


def _open(index: int | None) -> Device:
    with _opening:
        if index not in _opened:
            if index is None:
                from nvdsl.sim import Simulator

                _opened[index] = Simulator()
            else:
                from nvdsl.runtime.cuda import CudaDevice

                _opened[index] = CudaDevice(index)
        return _opened[index]


@functools.cache
def gpu_count() -> int:
    from nvdsl.runtime.cuda import device_count

    return device_count()


def default_device() -> Device:
    """Where a call runs when none of its arguments is on a device."""
    choice = config.device()
    if choice == "sim":
        return simulator()
    if choice == "cuda":
        if not gpu_count():
            raise DeviceError(
                "NVDSL_DEVICE is cuda, but no NVIDIA driver with a GPU was found",
                "Install the driver, or set NVDSL_DEVICE=sim to use the simulator.",
            )
        return gpu(0)
    if not gpu_count():
        return simulator_instead("no GPU was found")
    if gpu(0).info.compute_capability < OLDEST_GPU:
        return simulator_instead(f"the {gpu(0).info.name} is older than sm_75")
    return gpu(0)


@functools.cache
def simulator_instead(reason: str) -> Device:
    """The simulator, after saying once why it stands in."""
    print(f"nvdsl: {reason}, so running on the simulator", file=sys.stderr)
    return simulator()


def native_arch(info: DeviceInfo) -> str:
    major, minor = info.compute_capability
    # wgmma and setmaxnreg exist only in the architecture-specific target.
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


def describe(device: Device) -> str:
    return "the simulator" if device.info.kind == "sim" else f"GPU {device.info.index}"


def device_info() -> DeviceInfo:
    """The name, SM count and limits of the device that calls run on by default."""
    return default_device().info


def synchronize() -> None:
    """Waits for all the work that is queued on any device in use."""
    for device in list(_opened.values()):
        device.synchronize()
