"""PTX to cubin. nvdsl runs ptxas itself: nvJitLink drops `setmaxnreg`, and MLIR hides the log."""

from __future__ import annotations

import codecs
import os
import re
import tempfile
from pathlib import Path

from nvdsl.arch import architecture
from nvdsl.compiler import toolchain
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.options import Options
from nvdsl.errors import CompileError, Place

_VERSION = re.compile(r"^\.version \d+\.\d+", re.MULTILINE)
_NEEDS_VERSION = re.compile(r"requires PTX ISA (?:\.?version )?(\d+)\.(\d+)")
_COMPLAINT = re.compile(r"^ptxas (?:\S+, line (\d+); )?\s*(?:error|fatal)\s*: (.*)", re.MULTILINE)
_LOC = re.compile(r"\s*\.loc\s+(\d+) ([1-9]\d*)")
_QUOTE = (r"\"", r"\042")
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+) "(.*)"', re.MULTILINE)


def assemble(ptx: str, options: Options, place: Place | None = None) -> Binary:
    """Assembles `ptx` under the lowest PTX version that serves, so that old drivers load it.

    Only ptxas knows what each instruction needs, inline PTX included. So the version starts at
    the target's first and rises to what ptxas asks for, which it says before it optimises.
    `place` is blamed for an error that has no line of its own.
    """
    version = architecture(options.arch).ptx_version
    # ptxas misreads \" in a path, so a quote is written in octal.
    ptx = _FILE.sub(lambda file: f'\t.file\t{file[1]} "{file[2].replace(*_QUOTE)}"', ptx)
    with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
        while True:
            ptx = _VERSION.sub(".version {}.{}".format(*version), ptx, count=1)
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            status, log = toolchain.run(
                toolchain.ptxas(),
                *(f"--gpu-name={options.arch}", "--verbose", "--generate-line-info"),
                *options.ptxas_options,
                *("kernel.ptx", "--output-file=kernel.cubin"),
                folder=folder,
            )
            cubin = Path(folder, "kernel.cubin")
            if status == 0 and cubin.exists():
                return Binary(ptx, cubin.read_bytes(), log)
            asked = [(int(major), int(minor)) for major, minor in _NEEDS_VERSION.findall(log)]
            if max(asked, default=version) <= version:
                raise _error(ptx, log, status, options, place)
            version = max(asked)


def _error(ptx: str, log: str, status: int, options: Options, place: Place | None) -> CompileError:
    complaint = _COMPLAINT.search(log)
    if not complaint:
        return CompileError(f"ptxas made no cubin (status {status}):\n{log.strip()}", place=place)
    number, message = complaint.groups()
    cause = f"ptxas refuses this for {options.arch}: {message}"
    if not number:
        return CompileError(cause, place=place)
    lines = ptx.split("\n")[: int(number)]
    instruction = " ".join(lines[-1].split())
    return CompileError(cause, f"The PTX is: {instruction}", _source_of(lines, ptx) or place)


def _source_of(lines: list[str], ptx: str) -> Place | None:
    """The source line of the last of `lines`, by the `.loc` directive before it."""
    loc = next(filter(None, map(_LOC.match, reversed(lines))), None)
    escaped = dict(_FILE.findall(ptx)).get(loc[1]) if loc else None
    if not loc or escaped is None:
        return None
    # LLVM writes each byte outside ASCII as an octal escape.
    path = codecs.decode(escaped, "unicode_escape").encode("latin-1")
    return Place(os.fsdecode(path), int(loc[2]))
