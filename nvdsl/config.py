"""The settings. Each is an environment variable, read when it is needed; an empty one is unset."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Literal, get_args

from nvdsl.errors import ArgumentError

DeviceChoice = Literal["auto", "cuda", "sim"]
DEVICE_CHOICES: tuple[DeviceChoice, ...] = get_args(DeviceChoice)
DEVICE_VARIABLE = "NVDSL_DEVICE"
#: The GPUs that can be simulated, with their compute capabilities.
SIM_GPUS = {"a100": (8, 0), "rtx4090": (8, 9), "h100": (9, 0), "b200": (10, 0), "rtx5090": (12, 0)}
SIM_GPU_VARIABLE = "NVDSL_SIM_GPU"

#: A variable's unchecked value by its name, both in bytes, for the keys of the launch fast path.
#: `os.environ.get` would take a fifth of a launch.
raw = os.environ._data.get  # type: ignore[attr-defined]
#: The variables that decide which code a launch runs, and where.
LAUNCH_VARIABLES = (b"NVDSL_CHECK_BOUNDS", b"NVDSL_DEVICE", b"NVDSL_SIM_GPU")


def _text(name: str) -> str | None:
    value = raw(name.encode())
    return os.fsdecode(value) if value else None


def _flag(name: str, default: bool) -> bool:
    text = _text(name)
    if text not in (None, "0", "1"):
        raise ArgumentError(f"{name} is {text!r}", "Set it to 0 or 1.")
    return default if text is None else text == "1"


def _integer(name: str, least: int) -> int | None:
    text = _text(name)
    if text and not (text.isdecimal() and len(text) < 100 and int(text) >= least):
        raise ArgumentError(f"{name} is {text!r}", f"Set it to an integer, {least} or more.")
    return int(text) if text else None


def device() -> DeviceChoice:
    choice = _text(DEVICE_VARIABLE) or "auto"
    if choice not in DEVICE_CHOICES:
        raise ArgumentError(f"{DEVICE_VARIABLE} is {choice!r}", "Set it to cuda, sim or auto.")
    return choice


def set_device(choice: DeviceChoice) -> None:
    """For this process, and those that it starts."""
    os.environ[DEVICE_VARIABLE] = choice


def check_bounds() -> bool:
    return _flag("NVDSL_CHECK_BOUNDS", False)


def cache_folder() -> Path:
    if chosen := _text("NVDSL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # Slow to import.

    return platformdirs.user_cache_path("nvdsl")


def dump_folder() -> str | None:
    return _text("NVDSL_DUMP")


def ptxas() -> str | None:
    return _text("NVDSL_PTXAS")


def cuda_toolkits() -> list[Path]:
    named = map(_text, ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"))
    return [Path(folder) for folder in named if folder]


def c_compiler() -> list[str]:
    """The program, and any options that go with it."""
    text = _text("CC") or ""
    try:
        return shlex.split(text) or ["cc"]
    except ValueError:
        raise ArgumentError(f"CC is {text!r}", "Set it to a command, such as gcc.") from None


def sim_gpu() -> str:
    name = _text(SIM_GPU_VARIABLE) or "h100"
    if name not in SIM_GPUS:
        raise ArgumentError(
            f"{SIM_GPU_VARIABLE} is {name!r}", f"Set it to one of {', '.join(SIM_GPUS)}."
        )
    return name


def set_sim_gpu(name: str) -> None:
    """For this process, and those that it starts."""
    os.environ[SIM_GPU_VARIABLE] = name


def sim_exact() -> bool:
    return _flag("NVDSL_SIM_EXACT", False)


def sim_checks() -> bool:
    return _flag("NVDSL_SIM_CHECKS", True)


def sim_traps() -> frozenset[str]:
    text = _text("NVDSL_SIM_TRAP")
    kinds = frozenset(each.strip().lower() for each in text.split(",")) if text else frozenset()
    if not kinds <= {"nan", "inf"}:
        raise ArgumentError(f"NVDSL_SIM_TRAP is {text!r}", "Set it to nan, inf or nan,inf.")
    return kinds


def sim_seed() -> int | None:
    return _integer("NVDSL_SIM_SEED", 0)


def sim_step_limit() -> int:
    return _integer("NVDSL_SIM_STEP_LIMIT", 1) or 5_000_000
