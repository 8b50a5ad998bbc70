"""Every case whose PTX a compiler made and ptx/ keeps."""

from tests.conformance.case import COMPILED
from tests.conformance.cases import (
    cooperation,
    copies,
    cub,
    cutlass,
    gluon_blackwell,
    tensor_cores,
    threads,
    tma_modes,
    triton,
    triton_targets,
)

__all__ = [
    "COMPILED",
    "cooperation",
    "copies",
    "cub",
    "cutlass",
    "gluon_blackwell",
    "tensor_cores",
    "threads",
    "tma_modes",
    "triton",
    "triton_targets",
]
