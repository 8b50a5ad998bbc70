"""The instructions, a file for each family. Importing one registers its handlers."""

from nvdsl.sim.instructions import (  # noqa: F401
    access,
    async_copy,
    atomic,
    barrier,
    bits,
    bulk,
    compare,
    control,
    convert,
    floating,
    integer,
    mbarrier,
    mma,
    registers,
    stack,
    tma,
    video,
    warp,
    wgmma,
    wmma,
)
