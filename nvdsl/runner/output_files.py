"""Writes what a command made."""

from __future__ import annotations

import os
from pathlib import Path

from nvdsl.errors import ArgumentError


def write_file(path: Path, content: bytes, is_program: bool = False) -> None:
    try:
        # Writing into a library that a process has loaded would crash that process.
        if is_program and path.is_file():
            path.unlink()
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(os.open(path, flags, 0o777 if is_program else 0o666), "wb") as file:
            file.write(content)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None
