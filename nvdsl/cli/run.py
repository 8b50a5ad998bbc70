"""Run an MLIR file on a GPU or on the simulator."""

from __future__ import annotations

import argparse
import zipfile
from functools import partial
from typing import Any

import numpy as np

from nvdsl import config
from nvdsl.cli import report
from nvdsl.errors import ArgumentError
from nvdsl.runner.reading import Source
from nvdsl.runner.running import run_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="MLIR text or bytecode")
    parser.add_argument(
        "args", nargs="*", metavar="ARG", help="a number or a .npy file for each parameter"
    )
    parser.add_argument("--entry", help="the function to run (default: main, or the only one)")
    parser.add_argument("--arch", help="such as sm_80 (default: the device's, if it has the ops)")
    parser.add_argument("--device", choices=config.DEVICE_CHOICES, help="overrides NVDSL_DEVICE")
    parser.add_argument("--strict", action="store_true", help="make every fault an error")
    parser.add_argument(
        "--save",
        metavar="FILE.npz",
        help="save tensor results and changed arrays, instead of printing them",
    )


def main(arguments: argparse.Namespace) -> None:
    if arguments.device:
        config.set_device(arguments.device)
    outcome = run_source(
        Source.read(arguments.file),
        [value_of(text) for text in arguments.args],
        arguments.entry,
        arguments.arch,
        None if arguments.strict else partial(report, "warning"),
    )
    changed: dict[str, Any] = dict(outcome.changed.values())
    tensors = [result for result in outcome.results if isinstance(result, np.ndarray)]
    if arguments.save:
        try:
            _save(arguments.save, changed | {f"tensor{n}": each for n, each in enumerate(tensors)})
        except OSError as error:
            raise ArgumentError(f"{arguments.save} cannot be written: {error.strerror}") from None
    else:
        for name, array in changed.items():
            print(f"{name} =\n{array}")
    for result in outcome.results:
        if not (arguments.save and isinstance(result, np.ndarray)):
            print(result)


def _save(path: str, arrays: dict[str, Any]) -> None:
    """`np.savez` would take an array named `file` or `allow_pickle` for its own option."""
    with zipfile.ZipFile(path.removesuffix(".npz") + ".npz", "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def value_of(text: str) -> Any:
    try:
        if text.endswith(".npy"):
            return np.load(text)
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except (OSError, EOFError, ValueError) as error:
        raise ArgumentError(f"{text} is neither a number nor a .npy array: {error}") from None
