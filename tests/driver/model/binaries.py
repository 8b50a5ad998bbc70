"""Reads what a driver is handed: PTX, a cubin or a fatbin.

The simulator cannot run machine code. It gets the PTX that ptxas embeds in a cubin along with
line information, which is the very text that the machine code was made from.
"""

import ctypes
import functools
import io
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from nvdsl.compiler import toolchain
from tests.driver.model.state import Refusal, require

ELF_MAGIC, FATBIN_MAGIC = b"\x7fELF", struct.pack("<I", 0xBA55ED50)
REGISTER_COUNT_RECORD = b"\x04\x2f\x08\x00"


@dataclass
class Kernel:
    parameter_sizes: list
    registers: int
    static_shared_bytes: int
    #: The sides given by .reqntid, .maxntid and .reqnctapercluster, where it has them.
    directives: dict


def unpack(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def images_at(address):
    """The cubins and PTX texts at an address. Each format states or marks its own end."""
    magic = ctypes.string_at(address, 4)
    if magic == ELF_MAGIC:
        programs, sections, program_size, program_count, size, count = unpack("<32xQQ6x4H", address)
        end = max(programs + program_size * program_count, sections + size * count)
        return [ctypes.string_at(address, end)]
    if magic != FATBIN_MAGIC:
        return [ctypes.string_at(address)]
    header_bytes, total = unpack("<6xHQ", address)
    images, entry = [], address + header_bytes
    while entry < address + header_bytes + total:
        header, payload, compressed = unpack("<4xIQI", entry)
        if not compressed:
            images += images_at(entry + header)
        entry += header + payload
    require(images, "the stand-in reads only uncompressed fatbins", "NOT_SUPPORTED")
    return images


@functools.cache
def assemble(ptx, capability, driver_version):
    """What the driver's own compiler does. A refusal carries the log."""
    version = re.search(rb"\.version\s+(\d+)\.(\d+)", ptx)
    require(version, "", "INVALID_IMAGE")
    # CUDA 13.n reads PTX up to 9.n.
    newest = (driver_version // 1000 - 4, driver_version % 1000 // 10)
    require(tuple(map(int, version.groups())) <= newest, "", "UNSUPPORTED_PTX_VERSION")
    arch = f"sm_{capability}{'a' if f'sm_{capability}a'.encode() in ptx else ''}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(ptx)
        command = [toolchain.ptxas(), f"-arch={arch}", "input", "-o", "cubin"]
        ptxas = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if ptxas.returncode:
            raise Refusal("INVALID_PTX", ptxas.stderr.strip())
        return Path(folder, "cubin").read_bytes()


class Binary:
    def __init__(self, address, capability, driver_version):
        """Takes a cubin that the GPU can run, or else compiles PTX."""
        images = images_at(address)
        for image in images:
            if image.startswith(ELF_MAGIC):
                self._open(image)
                text = self.elf.get_section_by_name(".nv_debug_ptx_txt")
                require(text, "the stand-in needs a cubin with line information", "NOT_SUPPORTED")
                self.ptx = text.data().replace(b"\0", b"\n").decode()
                specific = f".target sm_{self.arch}a" in self.ptx
                newest = self.arch if specific else self.arch // 10 * 10 + 9
                if self.arch <= capability <= newest:
                    return
        texts = [image for image in images if not image.startswith(ELF_MAGIC)]
        require(texts, "", "NO_BINARY_FOR_GPU")
        self._open(assemble(texts[-1], capability, driver_version))
        self.ptx = texts[-1].decode()

    def _open(self, cubin):
        self.elf = ELFFile(io.BytesIO(cubin))
        self.arch = self.elf["e_flags"] >> 8 & 0xFF

    def kernel(self, name):
        code = re.sub(r"//.*", "", self.ptx)
        entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\(([^)]*)\)([^{{]*)", code)
        require(entry, "", "NOT_FOUND")
        parameters = re.findall(r"\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?", entry[1])
        directives = {
            word: (*map(int, sides.split(",")), 1, 1)[:3]
            for word, sides in re.findall(r"\.(\w+)\s+(\d+(?:\s*,\s*\d+)*)", entry[2])
        }
        symbols = self.elf.get_section_by_name(".symtab").iter_symbols()
        symbol = next(number for number, each in enumerate(symbols) if each.name == name)
        records = self.elf.get_section_by_name(".nv.info").data()
        registers = records.partition(REGISTER_COUNT_RECORD + struct.pack("<I", symbol))[2][0]
        shared = self.elf.get_section_by_name(f".nv.shared.{name}")
        # From sm_90 on, the section includes the kilobyte that the system keeps for itself.
        static = max(shared["sh_size"] - 1024 * (self.arch >= 90), 0) if shared else 0
        sizes = [int(bits) // 8 * int(count or 1) for bits, count in parameters]
        return Kernel(sizes, registers, static, directives)
