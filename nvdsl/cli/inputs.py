"""What `compile` and `export` take: an MLIR file, or a Python kernel with a signature."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from nvdsl.aot.exporting import target_of
from nvdsl.cli.signatures import example_arguments
from nvdsl.compiler.options import Options
from nvdsl.errors import ArgumentError, Error
from nvdsl.jit.hosts import Host
from nvdsl.jit.kernels import Kernel
from nvdsl.runner.reading import Source, Target


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="FILE.mlir, FILE.py:NAME or MODULE:NAME")
    parser.add_argument(
        "--arch",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        help="such as sm_80; repeat it, or use commas, for several",
    )
    parser.add_argument(
        "--ptxas-options",
        action="extend",
        type=shlex.split,
        default=[],
        metavar="OPTIONS",
        help="passed on, as in --ptxas-options='-O2 --maxrregcount=64'",
    )
    python = parser.add_argument_group("for a Python kernel or host program")
    python.add_argument("--signature", help="the arguments, as in 'f32, f32[:, :], stages=3'")
    python.add_argument("--block", type=dim3, help="threads, as in 256 or 16,16 (default: 128)")
    python.add_argument("--cluster", type=dim3, help="blocks in a cluster, as in 2 or 2,2")


def dim3(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def read_targets(arguments: argparse.Namespace) -> list[Target]:
    place, _, name = arguments.input.rpartition(":")
    launch = {key: value for key in ("block", "cluster") if (value := getattr(arguments, key))}
    if arguments.input.endswith(".py"):
        raise ArgumentError("which kernel is meant?", f"Write {arguments.input}:NAME.")
    if not (place and name.isidentifier()) or Path(arguments.input).exists():
        if launch or arguments.signature:
            raise ArgumentError("--signature, --block and --cluster are only for Python")
        return Source.read(arguments.input).targets(arguments.arch)
    names = vars(_import(place))
    entry = names.get(name)
    if not isinstance(entry, Kernel | Host):
        known = [key for key, value in names.items() if isinstance(value, Kernel | Host)]
        raise ArgumentError(
            f"{place} has no kernel or host program named {name}",
            f"It has {', '.join(known) or 'none'}.",
        )
    if launch and isinstance(entry, Host):
        raise ArgumentError(f"{name} is a host program, which chooses its own blocks and clusters")
    try:
        args, kwargs = example_arguments(arguments.signature or "", names)
        return [
            target_of(entry.compile(*args, **kwargs | launch, arch=arch))
            for arch in dict.fromkeys(arguments.arch or [Options().arch])
        ]
    except Error as error:
        # The error's place is the caller's line, which here would be nvdsl's own.
        if error.place and Path(error.place.file).parent == Path(__file__).parent:
            error.place = None
        if isinstance(error, ArgumentError) and arguments.signature is None:
            error.remedy = f"{error.remedy} Describe the arguments with --signature.".lstrip()
        raise


def _import(place: str) -> Any:
    path = Path(place)
    is_file = path.suffix == ".py"
    sys.path.insert(0, str(path.absolute().parent if is_file else Path.cwd()))
    if not is_file:
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            raise ArgumentError(f"{place} cannot be imported: {error}") from None
    if not path.is_file():
        raise ArgumentError(f"there is no file {place}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
