"""CUTLASS's Hopper GEMMs as a peer, built from the headers that `nvidia-cutlass` ships.

The first use of each takes about a minute, and needs the `corpus` extra and a C++ compiler.
"""

import ctypes
import functools
import hashlib
import re
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import nvdsl as nv
from nvdsl import config
from nvdsl.ops.common.arrays import flattened
from nvdsl.runtime.foreign_ptx import PtxKernel

_SOURCE = Path(__file__).with_suffix(".cu")
_MAP_REQUEST = re.compile(rb"map (\d+) (\d+) (\d+) (\d+);")
_MAX_PARAMETER_BYTES = 4096


class CutlassGemm(NamedTuple):
    pingpong: bool
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int

    def __str__(self) -> str:
        schedule = "ping-pong" if self.pingpong else "cooperative"
        return f"{schedule} {self.tile_m}x{self.tile_n}"

    def __call__(self, a, b, out, swizzle: int = 8, sms: int = 132) -> None:
        """`out = a @ b.mT`, in contiguous bf16 batches. Tiles go in bands up to `swizzle` wide."""
        kernel, library = _loaded(self)
        arrays = [flattened(nv.view(each), 2) for each in (a, b, out)]
        launch, buffer = (ctypes.c_uint * 5)(), ctypes.create_string_buffer(_MAX_PARAMETER_BYTES)
        size = library.describe(*arrays[2].shape, a.shape[-1], sms, swizzle, launch, buffer)
        fields = {0: buffer.raw[:size]}
        for request in _MAP_REQUEST.finditer(fields[0]):
            number, rows, columns, span = map(int, request.groups())
            fields[request.start()] = nv.TensorMap(arrays[number], (1, rows, columns), span or None)
        *grid, threads, shared_bytes = launch
        cluster = self.cluster_m, self.cluster_n
        kernel.configure(
            grid=tuple(grid), block=threads, cluster=cluster, shared_bytes=shared_bytes
        )(fields)


#: The usual choices for large products, and smaller tiles that reach every SM with few rows.
GEMMS = (
    CutlassGemm(False, 128, 256, 64, 2, 1),
    CutlassGemm(True, 64, 256, 64, 2, 1),
    CutlassGemm(True, 128, 192, 64, 2, 1),
    CutlassGemm(False, 256, 128, 64, 1, 2),
    CutlassGemm(True, 128, 128, 64, 2, 1),
    CutlassGemm(True, 64, 128, 64, 1, 1),
    CutlassGemm(True, 64, 32, 128, 1, 1),
)


@functools.cache
def _loaded(gemm: CutlassGemm) -> tuple[PtxKernel, ctypes.CDLL]:
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr(gemm).encode()).hexdigest()
    folder = config.cache_folder() / "cutlass" / digest[:16]
    if not folder.exists():
        _build(gemm, folder)
    module = nv.load_ptx((folder / "gemm.ptx").read_text(), dependent_launch=True)
    return module["cutlass_gemm"], ctypes.CDLL(str(folder / "host.so"))


def _build(gemm: CutlassGemm, folder: Path) -> None:
    from tests.conformance.regenerate import nvcc

    runtime = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/lib")
    flags = [f"-D{name.upper()}={value:d}" for name, value in gemm._asdict().items()]
    flags += ["-DCUTLASS_ENABLE_GDC_FOR_SM90", "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL"]
    flags += ["-shared", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic", f"-L{runtime}"]
    # One run gives both halves: the library, and the PTX among the files that it keeps.
    flags += ["-arch=compute_90a", "-code=compute_90a", "-keep"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        (built := Path(name, "built")).mkdir()
        nvcc(_SOURCE, built / "host.so", *flags, f"-keep-dir={name}")
        next(Path(name).glob("*.ptx")).rename(built / "gemm.ptx")
        built.rename(folder)
