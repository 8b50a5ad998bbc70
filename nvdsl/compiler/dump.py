"""Writes every stage of a compile to the folder named by `NVDSL_DUMP`."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from nvdsl import config
from nvdsl.compiler.binary import Binary
from nvdsl.errors import ArgumentError


def dump(name: str, mlir_text: str, binary: Binary) -> None:
    """Writes `NAME.DIGEST.mlir`, `.ptx`, `.cubin`, `.sass` and `.log`, if a folder is set.

    The digest keeps the specialisations of one kernel apart, and is the same from run to run.
    """
    folder = config.dump_folder()
    if not folder:
        return
    digest = hashlib.sha256(mlir_text.encode() + binary.ptx.encode() + binary.cubin).hexdigest()
    stem = re.sub(r"[^\w.-]", "_", name)[:64]
    stages = {
        "mlir": mlir_text.encode(),
        "ptx": binary.ptx.encode(),
        "cubin": binary.cubin,
        "sass": binary.sass.encode(),
        "log": binary.log.encode(),
    }
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for suffix, content in stages.items():
            Path(folder, f"{stem}.{digest[:8]}.{suffix}").write_bytes(content)
    except OSError as error:
        raise ArgumentError(
            f"NVDSL_DUMP is {folder!r}, which cannot be written: {error.strerror}",
            "Set it to a folder that you may write to, or unset it.",
        ) from None
