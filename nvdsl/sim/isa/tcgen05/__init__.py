"""Blackwell's tensor cores and tensor memory (PTX manual, 9.7.16)."""

from nvdsl.sim.isa.tcgen05 import allocation, copies, mma, pipeline, transfers  # noqa: F401
