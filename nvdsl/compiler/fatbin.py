"""One file with a cubin for each architecture, from which the driver picks."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from nvdsl.arch import architecture
from nvdsl.compiler import toolchain
from nvdsl.compiler.binary import Binary


def ptx_arch(archs: list[str]) -> str:
    """The architecture whose PTX goes along: the newest that later GPUs can run, if any."""
    targets = map(architecture, archs)
    return max(targets, key=lambda arch: (not arch.suffix, arch.compute_capability)).name


def fatbin(binaries: Mapping[str, Binary]) -> bytes:
    newest = ptx_arch(list(binaries))
    images = [("elf", arch, binary.cubin) for arch, binary in binaries.items()]
    images.append(("ptx", newest, binaries[newest].ptx.encode()))
    with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
        for kind, arch, content in images:
            Path(folder, f"{arch}.{kind}").write_bytes(content)
        toolchain.output_of(
            toolchain.tool("fatbinary"),
            *("--64", "--compress=false", "--create=kernels.fatbin"),
            *(
                f"--image3=kind={kind},sm={arch.removeprefix('sm_')},file={arch}.{kind}"
                for kind, arch, _ in images
            ),
            folder=folder,
        )
        return Path(folder, "kernels.fatbin").read_bytes()
