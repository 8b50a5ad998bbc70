"""The simulator's counts, gathered by kernel and by source line, and what stands out in them."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nvdsl.arch import architecture
from nvdsl.compiler import Binary, Options
from nvdsl.compiler.ptxas import assemble
from nvdsl.device import Image, LaunchShape
from nvdsl.errors import Error, Place
from nvdsl.language.fragments.conversion import CONVERSION_MARK
from nvdsl.reports import resources
from nvdsl.sim import LaunchProfile, LineCounts
from nvdsl.sim.profile import SECTOR_BYTES
from nvdsl.sim.ptx.parser import parse
from nvdsl.sim.ptx.sites import Site
from nvdsl.sim.ptx.syntax import Function

#: Where code that has no source line is gathered.
NO_LINE = Place("", 0, "(no source line)")

_COUNTS = [field.name for field in dataclasses.fields(LineCounts) if field.default == 0]
#: An access is pointed out if it costs so many times the least that it could.
_WASTEFUL = 2
#: A line is hot if it runs so many f64 instructions for each warp of the launch.
_HOT_F64 = 8
_F64 = re.compile(r"(?!ld|st|mov|\.)\S+\.f64\b")
_ACCESS = re.compile(r"(ld|st|atom|red)\.(?!param|local|const)")
_CONVERSION = re.compile(rf"// {CONVERSION_MARK}: (\d+) bytes")
_BARRIER = re.compile(r"bar|mbarrier\.arrive")
_SASS_LINE = re.compile(
    r'//## File "(?P<file>.*?)", line (?P<line>\d+)|\*/\s+(?P<code>[^;\n]+?)\s*;'
    r"|^\s*\.section\s+\.text\.(?P<section>[^,]+)",
    re.MULTILINE,
)


def total(parts: Iterable[LineCounts]) -> LineCounts:
    result = LineCounts(NO_LINE, ())
    for part in parts:
        for name in _COUNTS:
            setattr(result, name, getattr(result, name) + getattr(part, name))
    return result


@dataclasses.dataclass
class Line:
    """A line of source, and the code that was made from it."""

    ptx: list[tuple[str, LineCounts]] = dataclasses.field(default_factory=list)
    sass: list[str] = dataclasses.field(default_factory=list)
    #: How many f64 instructions it runs for each warp, in a kernel that has no f64 data.
    stray_f64: float = 0
    #: The bytes of each fragment that changes its layout through shared memory here.
    conversions: list[int] = dataclasses.field(default_factory=list)

    @property
    def counts(self) -> LineCounts:
        return total(counts for _, counts in self.ptx)

    @property
    def findings(self) -> list[str]:
        """Each instruction is judged alone, so that a good load cannot hide a bad store."""
        scattered: dict[str, list[LineCounts]] = defaultdict(list)
        conflicting: dict[str, list[LineCounts]] = defaultdict(list)
        for text, each in self.ptx:
            kind = {"ld": "loads", "st": "stores"}.get(_unguarded(text)[:2], "accesses")
            least = max(each.warp_instructions, each.global_bytes / SECTOR_BYTES)
            if each.global_sectors >= _WASTEFUL * least > 0:
                scattered[kind].append(each)
            if each.shared_wavefronts >= _WASTEFUL * each.ideal_shared_wavefronts > 0:
                conflicting[kind].append(each)
        return [
            *(_uncoalesced(kind, total(parts)) for kind, parts in scattered.items()),
            *(_conflict(kind, total(parts)) for kind, parts in conflicting.items()),
            *([_converted(self.conversions)] if self.conversions else []),
            *([_doubles(self.stray_f64)] if self.stray_f64 >= _HOT_F64 else []),
        ]


def _unguarded(instruction: str) -> str:
    return re.sub(r"^@\S+\s+", "", instruction)


def _has_f64_data(instructions: list[str]) -> bool:
    """Whether a register that holds an f64 is loaded or stored. PTX moves it as plain bits."""
    moved, doubles = set[str](), set[str]()
    for text in instructions:
        opcode, registers = text.split()[0], re.findall(r"%\w+", re.sub(r"\[.*?\]", "", text))
        if _ACCESS.match(opcode):
            moved.update(registers)
        elif _F64.match(opcode):
            is_conversion = opcode.startswith("cvt")
            kinds = opcode.split(".")[-2:] if is_conversion else ["f64"] * len(registers)
            doubles.update(r for r, kind in zip(registers, kinds, strict=False) if kind == "f64")
    return not moved.isdisjoint(doubles)


def _doubles(count: float) -> str:
    return (
        f"f64 in a hot loop: {count:,.0f} instructions a warp, in a kernel with no f64 data. "
        "Python's floats are f64 until they meet a sized one, so convert with nv.f32(...) first."
    )


def _converted(sizes: list[int]) -> str:
    return (
        f"{CONVERSION_MARK}: {sum(sizes):,} bytes of fragments, and {2 * len(sizes)} barriers or "
        "more. Read an operand with like=, or slice where threads and warps need not exchange."
    )


def sectors_used(counts: LineCounts) -> int:
    return math.ceil(counts.global_bytes / SECTOR_BYTES)


def _uncoalesced(kind: str, counts: LineCounts) -> str:
    return (
        f"uncoalesced {kind}: {counts.global_sectors:,} sectors moved for {sectors_used(counts):,} "
        "used. Let neighbouring threads take neighbouring elements."
    )


def _conflict(kind: str, counts: LineCounts) -> str:
    ways = counts.shared_wavefronts / counts.ideal_shared_wavefronts
    return f"{ways:.0f}-way bank conflict in shared {kind}. Pad the rows, or swizzle the tile."


class Specialisation(NamedTuple):
    """One compiled kernel with one block."""

    kernel: str
    ptx: str
    shape: tuple[object, ...]

    @classmethod
    def of(cls, kernel: str, image: Image, shape: LaunchShape) -> Specialisation:
        return cls(kernel, image.ptx, shape[1:])


class KernelReport:
    """All launches of one specialisation."""

    def __init__(self, launches: list[LaunchProfile], target: str) -> None:
        self._arch = architecture(target)
        self._first = first = launches[0]
        self.name = first.kernel
        self.launches = len(launches)
        self._blocks = sum(math.prod(launch.shape.grid) for launch in launches)
        self.lines: dict[Place, Line] = defaultdict(Line)
        marks = [
            (n, _CONVERSION.search(text)) for n, text in enumerate(first.image.ptx.split("\n"), 1)
        ]
        conversions = {number: int(match[1]) for number, match in marks if match}
        start = 0
        for site in self._sites(launches):
            number = site.statement.line
            counts = total(launch.lines[number] for launch in launches if number in launch.lines)
            text = " ".join(site.ptx.text.split())
            place = site.sources[0]._replace(text="") if site.sources else NO_LINE
            self.lines[place].ptx.append((text, counts))
            # A conversion's mark is a comment, and the next barrier is its own.
            if _BARRIER.match(_unguarded(text)):
                passed = [size for at, size in conversions.items() if start < at < number]
                self.lines[place].conversions += passed * bool(counts.warp_instructions)
                start = number
        self.total = total(line.counts for line in self.lines.values())
        self._count_stray_f64()
        self._binary = self._assembled()
        if isinstance(self._binary, Binary):
            self._add_sass(self._binary.sass)
        self.lines = dict(sorted(self.lines.items(), key=lambda item: (not item[0].file, item[0])))

    def _sites(self, launches: list[LaunchProfile]) -> Iterable[Site]:
        """One for each line of PTX in the kernel, and in the functions that it ran."""
        module, ran = parse(self._first.image.ptx), {n for each in launches for n in each.lines}
        return {
            statement.line: Site(module, statement)
            for function in module.scope.names.values()
            if isinstance(function, Function)
            for statement in function.body or ()
            if function.name == self.name or statement.line in ran
        }.values()

    def _count_stray_f64(self) -> None:
        if _has_f64_data(
            [_unguarded(text) for line in self.lines.values() for text, _ in line.ptx]
        ):
            return
        warps = self._blocks * math.ceil(math.prod(self._first.shape.block) / 32)
        for line in self.lines.values():
            counts = total(each for text, each in line.ptx if _F64.match(_unguarded(text)))
            line.stray_f64 = counts.warp_instructions / warps

    def _assembled(self) -> Binary | Error:
        """An image keeps no log, and foreign PTX has no cubin."""
        ptx = self._first.image.ptx
        try:
            return assemble(ptx, Options(self._arch.name))
        except Error as error:
            return error

    def _add_sass(self, sass: str) -> None:
        place, section = NO_LINE, ""
        for match in _SASS_LINE.finditer(sass):
            if match["section"]:
                place, section = NO_LINE, match["section"]
            elif match["file"]:
                place = Place(match["file"], int(match["line"]))
            elif match["code"] and section == self.name:
                self.lines[place if place in self.lines else NO_LINE].sass.append(match["code"])

    def facts(self) -> list[tuple[str, str]]:
        shape, counts = self._first.shape, self.total
        if isinstance(self._binary, Binary):
            used, threads = self._binary.resources[self.name], math.prod(shape.block)
            taken = resources.describe(used, shape.dynamic_shared_bytes, threads, self._arch)
        else:
            taken = [("Resources", f"unknown, as {self._binary.cause}")]
        moved = counts.global_sectors * SECTOR_BYTES
        per_byte = f", or {counts.flops / moved:.3g} for each byte moved" if moved else ""
        blocks = f"{self._blocks:,} block{'s' * (self._blocks != 1)}"
        return [
            ("Launches", f"{self.launches:,}, of {blocks} in all"),
            *taken,
            ("Warp instructions", f"{counts.warp_instructions:,} of PTX"),
            ("Global sectors", f"{sectors_used(counts):,} used of {counts.global_sectors:,} moved"),
            ("Float operations", f"{counts.flops:,}{per_byte}"),
        ]

    def findings(self) -> Iterator[tuple[Place, str]]:
        return ((place, text) for place, line in self.lines.items() for text in line.findings)
