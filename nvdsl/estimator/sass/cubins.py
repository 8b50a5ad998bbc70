"""Gets a kernel's code, constants and resources out of its cubin."""

from __future__ import annotations

import functools
import hashlib
import io
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Section, SymbolTableSection

from nvdsl.arch import Architecture, architecture
from nvdsl.compiler import cache, ptxas, toolchain
from nvdsl.compiler.binary import Binary
from nvdsl.compiler.options import Options
from nvdsl.device import Image
from nvdsl.estimator.sass import ampere
from nvdsl.estimator.sass.flow import Program
from nvdsl.estimator.sass.listing import parse
from nvdsl.sim.ptx.syntax import PTX_FILE

# Attributes in .nv.info, as nvdisasm names them after EIATTR_.
_PARAM_CBANK, _KPARAM_INFO, _KPARAM_INFO_V2 = 0x0A, 0x17, 0x45
_FRAME_SIZE, _REGCOUNT, _MBARRIER_INSTR_OFFSETS = 0x11, 0x2F, 0x39
_SIZED_FORMAT = 4


@dataclass(frozen=True)
class Kernel:
    program: Program
    arch: Architecture
    #: For each thread.
    registers: int
    stack_bytes: int
    #: From sm_90 on, with what the system reserves, if the kernel uses shared memory at all.
    static_shared_bytes: int
    #: By bank. Bank 0 is for a launch to fill.
    constants: Mapping[int, bytes]
    #: Where the parameters start in bank 0, and each one's offset from there.
    parameter_base: int
    parameter_offsets: tuple[int, ...]


def short_name(symbol: str) -> str:
    """A C++ kernel's name, less its template arguments and parameters. CUTLASS's fill a page."""
    parts, rest = [], symbol.removeprefix("_Z").lstrip("NL")
    while symbol.startswith("_Z") and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:] if symbol.startswith("_ZN") else ""
    return "::".join(parts) or symbol


def kernel_of(image: Image, name: str, target: str) -> Kernel:
    cubin = image.cubin
    if cubin is None:
        options = Options(target)
        key = cache.key(hashlib.sha256(image.ptx.encode()).digest(), options)
        cubin = cache.cached(key, lambda: ptxas.assemble(image.ptx, options)).cubin
    has_sources = bool(re.search(r"^\s*\.loc\s", image.ptx, re.MULTILINE))
    return _read(cubin, name, architecture(target), has_sources)


@functools.lru_cache(maxsize=4)
def _contents(cubin: bytes) -> tuple[dict[str, Section], list[str]]:
    """Its sections, and the names of its symbols."""
    sections = {section.name: section for section in ELFFile(io.BytesIO(cubin)).iter_sections()}
    symbols = cast(SymbolTableSection, sections[".symtab"]).iter_symbols()
    return sections, [each.name for each in symbols]


@functools.lru_cache(maxsize=64)
def _read(cubin: bytes, name: str, arch: Architecture, has_sources: bool) -> Kernel:
    sections, symbols = _contents(cubin)
    symbol = symbols.index(name)
    own = {
        attribute: struct.unpack("<II", value)[1]
        for attribute, value in _attributes(sections[".nv.info"].data())
        if attribute in (_FRAME_SIZE, _REGCOUNT) and value.startswith(struct.pack("<I", symbol))
    }
    base, offsets, mbarriers = 0, {}, b""
    for attribute, value in _attributes(sections[f".nv.info.{name}"].data()):
        if attribute == _PARAM_CBANK:
            (base,) = struct.unpack_from("<H", value, 4)
        elif attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
            ordinal, offsets[ordinal] = struct.unpack_from("<HH", value, 4)
        elif attribute == _MBARRIER_INSTR_OFFSETS:
            mbarriers += value
    instructions, labels = parse(_listing(cubin, symbol, has_sources))
    if not arch.has("mbarrier.try_wait"):
        instructions = ampere.with_syncs(instructions, mbarriers)
    # A kernel with no parameters does not say where they would start.
    base = base or sections[f".nv.constant0.{name}"].data_size
    constants = {
        bank: sections[section].data()
        for bank in range(1, 5)
        for section in (f".nv.constant{bank}", f".nv.constant{bank}.{name}")
        if section in sections
    }
    shared = sections.get(f".nv.shared.{name}")
    return Kernel(
        Program(instructions, labels),
        arch,
        own[_REGCOUNT],
        own.get(_FRAME_SIZE, 0),
        shared.data_size if shared else 0,
        constants,
        base,
        tuple(offsets[ordinal] for ordinal in sorted(offsets)),
    )


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        size = size if form == _SIZED_FORMAT else 0
        yield attribute, data[at + 4 : at + 4 + size]
        at += 4 + size


def _listing(cubin: bytes, symbol: int, has_sources: bool) -> str:
    """With the PTX's own lines if it names no others. Cached, since nvdisasm starts slowly."""
    lines = "--print-line-info-inline" if has_sources else "--print-line-info-ptx"
    flags = lines, "--print-code", "--print-instruction-encoding", f"--cuda-function-index={symbol}"

    def disassemble() -> Binary:
        with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
            return Binary("", b"", toolchain.output_of(toolchain.tool("nvdisasm"), *flags, path))

    key = cache.key(repr(flags).encode() + cubin, Options())
    return cache.cached(key, disassemble).log.replace('".nv_debug_ptx_txt"', f'"{PTX_FILE}"')
