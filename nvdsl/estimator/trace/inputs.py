"""What threads learn from their launch: constant banks and special registers."""

from __future__ import annotations

import math

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES, TensorMapFields
from nvdsl.estimator.launches import Array, KernelLaunch
from nvdsl.estimator.sass.cubins import Kernel, short_name
from nvdsl.estimator.sass.effects import RANK_SHIFT
from nvdsl.estimator.sass.operands import LANES, WORD, Value, narrow
from nvdsl.estimator.trace.constant_bank import BANK_BYTES, launch_constants

#: The upper words of the generic addresses that stand for other state spaces. No array is there.
_WINDOWS = {"shared": 0x7F000001, "local": 0x7F000002, "param": 0x7F000003, "module": 0x7F000004}
#: Holds the addresses of the module's variables, which the driver would fill in.
_ADDRESS_BANK = 4


class Unknown(Exception):
    """Raised by an operand that has no value here, such as the clock."""


class Inputs:
    """For a sample of a launch's blocks, which are numbered cluster by cluster.

    With `started`, only so many clusters start, and may take over the rest.
    """

    def __init__(
        self, kernel: Kernel, launch: KernelLaunch, numbers: Array, started: int | None = None
    ) -> None:
        self.launch, self.numbers, self._base = launch, numbers, kernel.parameter_base
        self.name = short_name(launch.name)
        grid, block, cluster, dynamic = launch.shape
        self.threads = math.prod(block)
        self.warps = -(-self.threads // 32)
        #: With the first KiB, which the system reserves, and the most that alignment may add.
        self.shared_bytes = (kernel.static_shared_bytes + dynamic + 3072) // 1024 * 1024
        self.cluster = math.prod(cluster)
        clusters = math.prod(grid) // self.cluster
        self.not_started = range(started or clusters, clusters)
        self.steals_work = kernel.program.steals_work
        outer, ranks = np.divmod(numbers.reshape(-1, 1, 1), self.cluster)
        threads = np.arange(self.warps).reshape(1, -1, 1) * 32 + LANES
        self.mask = narrow(threads < self.threads)
        self._special: dict[str, Value] = {
            "SR_CgaCtaId": ranks,
            # Whether the cluster has its preferred size, in place of the usual one.
            "SR_CgaSize": 0,
            "SR_LANEID": LANES,
            # Any SM may run a block.
            "SR_VIRTUALSMID": numbers.reshape(-1, 1, 1) % 64,
            "SR_SWINHI": _WINDOWS["shared"],
            "SR_EQMASK": 1 << LANES,
            "SR_LTMASK": (1 << LANES) - 1,
            "SR_LEMASK": (2 << LANES) - 1,
            "SR_GTMASK": -(2 << LANES) & WORD,
            "SR_GEMASK": -(1 << LANES) & WORD,
        }
        for at, (axis, first) in enumerate(zip("XYZ", self.first_block(outer), strict=True)):
            self._special[f"SR_TID.{axis}"] = _coordinate(threads, block, at)
            self._special[f"SR_CTAID.{axis}"] = first + _coordinate(ranks, cluster, at)

        bank = launch_constants(self._base, launch.shape, _WINDOWS)
        for offset, data in zip(kernel.parameter_offsets, launch.parameters, strict=True):
            bank[self._base + offset : self._base + offset + len(data)] = data
        variables = np.arange(BANK_BYTES // 8) + _WINDOWS["module"] + 1 << 32
        banks = {**kernel.constants, 0: bytes(bank), _ADDRESS_BANK: variables.tobytes()}
        self._banks = {number: data.ljust(BANK_BYTES, b"\0") for number, data in banks.items()}
        self._maps: dict[int, TensorMapFields | None] = {}

    def first_block(self, clusters: Array) -> list[Value]:
        """The x, y and z of each cluster's first block."""
        grid, _, size, _ = self.launch.shape
        counts = tuple(side // part for side, part in zip(grid, size, strict=True))
        return [_coordinate(clusters, counts, at) * size[at] for at in range(3)]

    def constant(self, bank: int, offset: Value, nbytes: int) -> Value:
        if bank not in self._banks:
            raise Unknown
        if isinstance(offset, int):
            return int.from_bytes(self._banks[bank][offset : offset + nbytes], "little")
        table = np.frombuffer(self._banks[bank], f"u{nbytes}")
        return narrow(table.take(offset // nbytes, mode="clip").astype(np.int64))

    def parameter(self, address: Value, nbytes: int) -> Value:
        """By its generic address."""
        return self.constant(0, self._base + (address & WORD), nbytes)

    def special_register(self, name: str, blocks: Array, warps: Array) -> Value:
        if name not in self._special:
            raise Unknown
        value = self._special[name]
        if np.ndim(value):
            value = value[blocks] if value.shape[0] > 1 else value
            value = value[:, warps] if value.shape[1] > 1 else value
        return narrow(value)

    def block_at(self, blocks: Array, address: Value) -> Array:
        """The block whose shared memory a shared::cluster address is in."""
        return np.asarray(blocks - blocks % self.cluster + (address >> RANK_SHIFT) % self.cluster)

    def is_in(self, space: str, address: Value) -> Value:
        if space == "global":
            return (self.is_in("shared", address) | self.is_in("local", address)) ^ True
        return narrow(address >> 32 == _WINDOWS[space])

    def tensor_map(self, address: int) -> TensorMapFields | None:
        if address not in self._maps:
            memory, start = self.launch.memory, self._base + (address & WORD)
            encoded = self._banks[0][start : start + TENSOR_MAP_BYTES]
            if not self.is_in("param", address):
                found = memory.read(np.array([address]), TENSOR_MAP_BYTES)
                encoded = b"" if found is None else found.tobytes()
            self._maps[address] = memory.tensor_map(encoded) if encoded else None
        return self._maps[address]


def _coordinate(numbers: Array, sizes: tuple[int, ...], axis: int) -> Value:
    return numbers // math.prod(sizes[:axis]) % sizes[axis]
