"""Make a library, an object file or an executable that needs only the NVIDIA driver."""

from __future__ import annotations

import argparse
from pathlib import Path

from nvdsl.aot.writing import write_export
from nvdsl.cli.inputs import add_input_arguments, read_targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="libNAME.so or NAME.o, which get a NAME.h; with no suffix, an executable",
    )
    parser.add_argument("--name", help="starts the names of the C functions (default: NAME)")
    parser.add_argument(
        "--entry",
        action="append",
        default=[],
        help="a function of an MLIR file to export (default: each public one, or @main)",
    )


def main(arguments: argparse.Namespace) -> None:
    write_export(
        read_targets(arguments),
        arguments.output,
        arguments.name,
        arguments.entry,
        arguments.ptxas_options,
    )
