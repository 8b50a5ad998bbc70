"""The `nvdsl` command.

Each name in `COMMANDS` is a module of this package. Its docstring is the command's help, and it has
`add_arguments(parser)` and `main(arguments)`, which returns the exit status or None. An
`nvdsl.Error` that it raises is printed, and the status is then 1.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from nvdsl.errors import Error

COMMANDS = ("run", "compile", "export", "profile", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("nvdsl", description="NVIDIA GPU kernels in Python and MLIR.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        command.set_defaults(main=module.main)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return arguments.main(arguments) or 0
    except Error as error:
        report("error", error)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def report(severity: str, error: Error) -> None:
    """Prints an error as compilers do, so that editors find its line."""
    where = f"{error.place}: " if error.place else ""
    print(f"{where or 'nvdsl: '}{severity}: {str(error).removeprefix(where)}", file=sys.stderr)
