"""Where an instruction came from, in the terms that the programmer would use."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from nvdsl.errors import Place
from nvdsl.sim.ptx.syntax import Module, Statement

_FOREIGN_SUFFIXES = {".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".inl"}


@dataclass(eq=False)
class Site:
    module: Module
    statement: Statement
    #: Floating-point operations for each lane that runs it.
    flops: int = 0
    #: For a thread's strong access, the words in an element. Less than a word counts as one, since
    #: compilers make the narrower atomics out of a word's.
    words: int = 0
    #: Whether it can load, or write, a flag.
    polls: bool = False
    signals: bool = False

    @property
    def opcode(self) -> str:
        return ".".join(self.statement.words)

    @cached_property
    def ptx(self) -> Place:
        return self.module.place(self.statement.line)

    @cached_property
    def sources(self) -> list[Place]:
        """The Python or MLIR line, then the lines that called it. Libraries' lines come last."""
        places = []
        location = self.statement.location
        while location:
            file = self.module.files.get(location.file, "")
            suffix = PurePath(file).suffix
            readable = suffix not in _FOREIGN_SUFFIXES and linecache.getline(file, location.line)
            if location.line and (readable or suffix in (".py", ".mlir")):
                places.append(Place(file, location.line, "" if readable else self.ptx.text))
            location = location.inlined_at
        return sorted(places, key=lambda place: "site-packages" in place.file)

    @property
    def place(self) -> Place:
        return self.sources[0] if self.sources else self.ptx
