"""Show any stage of compiling an MLIR file or a Python kernel."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

from nvdsl.cli.inputs import add_input_arguments, read_targets
from nvdsl.errors import ArgumentError
from nvdsl.runner import stages
from nvdsl.runner.isolation import Job, isolated
from nvdsl.runner.output_files import write_file

_BY_SUFFIX = {".ll": "llvm"} | {f".{stage}": stage for stage in stages.STAGES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="the file to write (default: stdout)")
    parser.add_argument(
        "--emit",
        choices=stages.STAGES,
        help="default: by the output's suffix; else ptx, or fatbin for several architectures",
    )
    parser.add_argument(
        "--after",
        choices=stages.PASSES,
        metavar="PASS",
        help=f"emit MLIR as it is after one of: {', '.join(stages.PASSES)}",
    )
    parser.add_argument("--module", help="the gpu.module to compile, if there are several")


def main(arguments: argparse.Namespace) -> None:
    output, stage = arguments.output, _stage(arguments)
    targets = read_targets(arguments)
    if (
        output
        and output.exists()
        and Path(arguments.input).exists()
        and output.samefile(arguments.input)
    ):
        raise ArgumentError(f"the output would replace the input, {output}")
    if stage == "mlir":
        job = Job(partial(stages.mlir_after, targets[0].source, arguments.after))
    else:
        options = tuple(arguments.ptxas_options)
        job = Job(partial(stages.compiled, targets, stage, arguments.module, options))
    content = isolated(arguments.input, job)
    if output:
        write_file(output, content)
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()


def _stage(arguments: argparse.Namespace) -> str:
    output, several = arguments.output, len(set(arguments.arch)) > 1
    implied = "mlir" if arguments.after else _BY_SUFFIX.get(output and output.suffix)
    stage: str = arguments.emit or implied or ("fatbin" if several else "ptx")
    if arguments.after and stage != "mlir":
        raise ArgumentError(f"--after gives MLIR, and --emit asks for {stage}")
    if several and stage in ("mlir", "cubin"):
        raise ArgumentError(f"{stage} is for one architecture", "Name one, or emit a fatbin.")
    if stage in stages.BINARY_STAGES and not output and sys.stdout.isatty():
        raise ArgumentError(f"a {stage} is not text", "Name a file with -o.")
    return stage
