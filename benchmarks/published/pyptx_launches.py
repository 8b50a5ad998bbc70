"""Launches of the example kernels that the pyptx package ships."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nvdsl as nv
from benchmarks.published.points import Source, Work

SOURCE = Source(
    "patrick-toulme/pyptx", "docs/performance.md", "bc3b0cadb966fccaaf1576f59cd1e6a2bde3cc04"
)
AMPERE_SOURCE = SOURCE._replace(file="README.md")
AMPERE_CAVEAT = (
    "Its benchmark names an A100 SXM4, and its guide the slower PCIe card. Four of its six times "
    "lie from 145 to 159 µs, whatever the work, so they may be those of its Python."
)
_FOLDERS = {(8, 0): "ampere", (9, 0): "hopper", (10, 0): "blackwell"}


def example(
    builder: str, sizes: Sequence[int], *inputs: nv.DeviceArray, repair: Callable[[str], str] = str
) -> Work:
    """Work that launches an example, such as "swiglu.build_x", and returns its f32 result."""
    folder = _FOLDERS[nv.device_info().compute_capability]
    module, name = f"pyptx.examples.{folder}.{builder}".rsplit(".", 1)
    kernel: Any = getattr(importlib.import_module(module), name)(*sizes)
    (entry,) = nv.load_ptx(repair(kernel.ptx())).values()
    out = nv.empty(kernel.out_specs[0].shape, np.float32)
    # The addresses of tensor maps follow those of the arrays.
    boxes = zip(inputs, (spec.tma_box for spec in kernel.in_specs), strict=True)
    maps = [nv.TensorMap(array, box) for array, box in boxes if box]
    launch = entry.configure(
        grid=kernel.grid, block=kernel.block, shared_bytes=kernel._last_trace_smem or kernel.smem
    )

    def work() -> nv.DeviceArray:
        launch(*inputs, out, *maps)
        return out

    return work
