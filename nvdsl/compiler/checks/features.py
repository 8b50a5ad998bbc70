"""Which feature of a GPU each `gpu` and `nvgpu` op needs. LLVM aborts where it is missing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nvdsl.arch import Feature, architecture, where_found
from nvdsl.compiler.passes import mma_sync, wmma
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import find_ops

#: By the start of an op's name. The first row that fits counts.
_NEEDS: dict[str, Feature] = {
    "gpu.cluster_": "clusters",
    "nvgpu.device_async_": "cp.async",
    "nvgpu.mbarrier.arrive.expect_tx": "mbarrier.expect_tx",
    "nvgpu.mbarrier.try_wait": "mbarrier.try_wait",
    "nvgpu.mbarrier.": "mbarrier",
    "nvgpu.mma.": "mma.sync",
    "nvgpu.tma.": "tma",
    "nvgpu.warpgroup.": "wgmma",
    wmma.PREFIX: "mma.sync",
}


def _feature_of(op: Any, feature: Feature) -> Feature | None:
    """Turing has a few products, and "mma.sync" stands for Ampere's."""
    if op.name.startswith(wmma.PREFIX):
        forms = {(each.element, each.role) for each in wmma.fragments_of(op)} - {("f32", "C")}
        return feature if any(element in ("f32", "f64") for element, _ in forms) else None
    if op.name == mma_sync.DENSE:
        inputs, (m, _, k) = mma_sync.input_of(op), mma_sync.shape_of(op)
        if inputs == "f64":
            return "mma.f64" if m == 16 else feature
        return None if m == 8 or (inputs, k) == ("f16", 8) else feature
    return feature


def needs(module: Any, names: set[str]) -> Iterator[tuple[Any, Feature]]:
    """Each op that not every GPU has. `names` are those of the module's ops."""
    for name in sorted(names):
        if start := next(filter(name.startswith, _NEEDS), None):
            for op in find_ops(module, name):
                if feature := _feature_of(op, _NEEDS[start]):
                    yield op, feature


def refuse_missing(module: Any, names: set[str], arch: str) -> None:
    for op, feature in needs(module, names):
        if not architecture(arch).has(feature):
            raise error_at(
                op,
                f"'{op.name}' needs {where_found(feature)} here, and the target is {arch}",
                f"Compile for a target with the feature {feature!r}, or name none.",
            )
