"""Choices on disk: a small file for each, so that processes never have to merge theirs."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from nvdsl import config
from nvdsl.compiler import cache, toolchain

VERSION = 1


class TuningKey(NamedTuple):
    """What a choice is stored under. The fields' names are part of the format."""

    function: str
    #: A digest of the function's source and of its kernels'.
    source: str
    gpu: str
    shape_class: str
    configurations: tuple[str, ...]

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps(self).encode()).hexdigest()
        return config.cache_folder() / "tuning" / f"v{VERSION}" / f"{digest[:32]}.json"


def read_choice(key: TuningKey) -> int | None:
    """The position of the fastest configuration. A damaged file is tuned anew."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(key.path.read_bytes())
        if stored["version"] == VERSION:
            return range(len(key.configurations)).index(stored["choice"])
    return None


def write_choice(key: TuningKey, choice: int, outcomes: list[Any]) -> None:
    """`outcomes` has each configuration's milliseconds, or why it was dropped."""
    ptxas = ".".join(map(str, toolchain.ptxas_version()))
    stored = {"version": VERSION, **key._asdict(), "ptxas": ptxas}
    text = json.dumps(stored | {"outcomes": outcomes, "choice": choice}, indent=1)
    # A folder that is full or read-only costs time, never a result.
    with contextlib.suppress(OSError):
        cache.write_atomically(key.path, text.encode())
