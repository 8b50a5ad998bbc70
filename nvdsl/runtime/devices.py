"""Choosing the device that a call runs on."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from nvdsl import config
from nvdsl.arch import OLDEST, native_target, ptx_runs_on
from nvdsl.device import Device, DeviceInfo
from nvdsl.errors import DeviceError, MissingFeature
from nvdsl.runtime import printing

T = TypeVar("T")

_opening = threading.Lock()
#: GPUs by their index, and simulators by their name.
_opened: dict[int | str, Device] = {}
_stand_in: ContextVar[Callable[[Device], Device] | None] = ContextVar(
    "nvdsl_stand_in", default=None
)


def simulator(name: str | None = None) -> Device:
    """Each simulated GPU is a device of its own, with its own memory and streams."""
    name = name or config.sim_gpu()
    return _opened.get(name) or _open(name)


def gpu(index: int) -> Device:
    return _opened.get(index) or _open(index)


def _open(index: int | str) -> Device:
    with _opening:
        if index not in _opened:
            if isinstance(index, str):
                from nvdsl.sim import GPUS, Simulator

                _opened[index] = Simulator(GPUS[index], open_output=printing.open_output)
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
        return _simulator_instead("no GPU was found")
    if gpu(0).info.compute_capability < OLDEST.compute_capability:
        return _simulator_instead(f"the {gpu(0).info.name} is older than {OLDEST}")
    return gpu(0)


@contextlib.contextmanager
def compiling_for(stand_in: Callable[[Device], Device]) -> Iterator[None]:
    """For an estimate, which runs nothing: code is for another GPU, and arrays stay put."""
    token = _stand_in.set(stand_in)
    try:
        yield
    finally:
        _stand_in.reset(token)


def compiled_for(device: Device) -> Device:
    """The device whose target, limits and SMs count for a call on `device`."""
    return stand_in(device) if (stand_in := _stand_in.get()) else device


def choose(prepare: Callable[[str], T], fixed: Device | None = None) -> tuple[Device, T]:
    """The device for a call, and what `prepare` compiles for that device's target.

    `fixed` is the device that the arguments are on, if any.
    """
    device = fixed or default_device()
    try:
        return device, prepare(target_of(device))
    except MissingFeature as missing:
        if fixed or not _may_fall_back(device):
            raise
        try:
            prepared = prepare(target_of(simulator()))
        except MissingFeature:
            raise missing from None
        return _simulator_instead(missing.cause), prepared


def choose_for_target(name: str, target: str | None) -> Device:
    """The device for code whose target is settled. It may still be one that cannot run it."""
    device = default_device()
    if target and (reason := mismatch(name, target, device)) and _may_fall_back(device):
        return _simulator_instead(reason)
    return device


def mismatch(name: str, target: str, device: Device) -> str | None:
    """Why a device cannot run the code `name`, if it cannot."""
    device = compiled_for(device)
    if ptx_runs_on(target, device.info.compute_capability):
        return None
    which = describe(device) if device.info.kind == "sim" else f"the {device.info.name}"
    return f"{name} needs {target}, and {which} is {target_of(device)}"


def _may_fall_back(device: Device) -> bool:
    return device.info.kind == "cuda" and config.device() == "auto"


def _simulator_instead(reason: str) -> Device:
    _say_once(f"nvdsl: {reason}, so running on the simulator")
    return simulator()


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr)


def target_of(device: Device) -> str:
    return native_target(compiled_for(device).info.compute_capability)


def describe(device: Device) -> str:
    info = device.info
    if info.kind == "sim":
        return info.name.replace("Simulated NVIDIA", "the simulated")
    return f"GPU {info.index}"


def device_info() -> DeviceInfo:
    """Describes the device that calls run on by default, as `cudaGetDeviceProperties` does.

    Returns:
        An `nv.DeviceInfo`. Within `nv.estimate` it is that of the estimated GPU.
    """
    return compiled_for(default_device()).info


def synchronize() -> None:
    """Waits for all the work that is queued on any device in use, as `cudaDeviceSynchronize`."""
    for device in list(_opened.values()):
        device.synchronize()
