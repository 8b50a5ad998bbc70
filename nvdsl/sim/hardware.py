"""The GPUs that the simulator can stand for, and their address map."""

from dataclasses import dataclass
from typing import NamedTuple

from nvdsl.device import DeviceInfo


class Target(NamedTuple):
    """What PTX is written for (PTX manual, "PTX Module Directives: .target")."""

    #: 90 for sm_90a.
    number: int
    #: "a" is architecture-specific, "f" family-specific, and "" the baseline.
    suffix: str = ""

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    def includes(self, other: "Target") -> bool:
        """Whether it has all the instructions that `other` has."""
        if not other.suffix:
            return self.number >= other.number
        in_family = self.number // 10 == other.number // 10 and self.number >= other.number
        return self == other or (other.suffix == "f" and bool(self.suffix) and in_family)


@dataclass(frozen=True)
class Gpu:
    info: DeviceInfo
    max_blocks_per_sm: int
    max_cluster_size: int

    @property
    def target(self) -> Target:
        major, minor = self.info.compute_capability
        return Target(10 * major + minor, "a" if major >= 9 else "")

    def runs(self, target: Target) -> bool:
        return self.target.includes(target)


def _gpu(
    name: str,
    capability: tuple[int, int],
    *,
    sms: int,
    memory_gib: int,
    l2_mib: int,
    threads: int,
    blocks: int,
    shared_kib: int,
    cluster: int,
) -> Gpu:
    """`threads`, `blocks` and `shared_kib` are those of one SM."""
    info = DeviceInfo(
        kind="sim",
        index=0,
        name=f"Simulated NVIDIA {name}",
        compute_capability=capability,
        sm_count=sms,
        memory_bytes=memory_gib << 30,
        l2_bytes=l2_mib << 20,
        max_threads_per_block=1024,
        max_threads_per_sm=threads,
        max_block=(1024, 1024, 64),
        max_grid=(2**31 - 1, 65535, 65535),
        max_shared_bytes_per_block=(shared_kib - 1) << 10,
        shared_bytes_per_sm=shared_kib << 10,
        registers_per_sm=65536,
    )
    return Gpu(info, blocks, cluster)


_DATA_CENTRE = {"threads": 2048, "blocks": 32}
_GEFORCE = {"threads": 1536, "blocks": 24, "shared_kib": 100}

#: By the value of NVDSL_SIM_GPU.
GPUS = {
    "a100": _gpu(
        "A100 SXM", (8, 0), sms=108, memory_gib=80, l2_mib=40, shared_kib=164, cluster=1,
        **_DATA_CENTRE,
    ),
    "rtx4090": _gpu(
        "GeForce RTX 4090", (8, 9), sms=128, memory_gib=24, l2_mib=72, cluster=1, **_GEFORCE
    ),
    "h100": _gpu(
        "H100 SXM", (9, 0), sms=132, memory_gib=80, l2_mib=50, shared_kib=228, cluster=16,
        **_DATA_CENTRE,
    ),
    "b200": _gpu(
        "B200", (10, 0), sms=148, memory_gib=180, l2_mib=126, shared_kib=228, cluster=16,
        **_DATA_CENTRE,
    ),
    "rtx5090": _gpu(
        "GeForce RTX 5090", (12, 0), sms=170, memory_gib=32, l2_mib=96, cluster=8, **_GEFORCE
    ),
}  # fmt: skip
MAX_STACK_BYTES = 512 << 10

#: The system keeps the first kilobyte of each block's shared memory.
SHARED_START = 1024
#: A matrix descriptor has 18 bits for a shared address.
SHARED_END = 1 << 18
#: From this bit up, every shared address has its block's rank in the cluster. Compilers count on
#: it: they reach the first block of a pair by clearing this bit.
RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
PARAM_START = 0x200
CONST_START = 0x100

#: Device addresses lie above all that a host process can have, so the two cannot be confused.
DEVICE_START = 1 << 48
WINDOW_BYTES = 1 << 32
#: Each state space's window among generic addresses (PTX manual, "Generic Addressing").
WINDOWS = {
    space: DEVICE_START + WINDOW_BYTES * index
    for index, space in enumerate(("shared", "local", "param", "const"), 1)
}
FUNCTIONS_START = DEVICE_START + 8 * WINDOW_BYTES
HEAP_START = DEVICE_START + 16 * WINDOW_BYTES
