"""Every case whose PTX a compiler made and ptx/ keeps."""

from tests.conformance.case import COMPILED
from tests.conformance.cases import cooperation, copies, cub, cutlass, tensor_cores, threads, triton

__all__ = [
    "COMPILED",
    "cooperation",
    "copies",
    "cub",
    "cutlass",
    "tensor_cores",
    "threads",
    "triton",
]
