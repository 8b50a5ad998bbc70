"""The architectures that nvdsl compiles for, with their features and limits.

Features follow the PTX ISA's "Target ISA Notes", and limits the CUDA programming guide's
"Technical Specifications per Compute Capability". The simulator keeps its own facts.
"""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from nvdsl.errors import ArgumentError

Feature = Literal[
    "cp.async",
    "mbarrier",
    "redux",
    "mma.sync",
    "bf16",
    "fp8",
    "clusters",
    "tma",
    "mbarrier.try_wait",
    "mbarrier.expect_tx",
    "st.async",
    "elect",
    "stmatrix",
    "mma.f64",
    "atom.bf16",
    "atom.vector",
    "griddepcontrol",
    "wgmma",
    "setmaxnreg",
    "tensormap.replace",
    "clusterlaunchcontrol",
    "st.bulk",
    "tma.gather",
    "tma.scatter",
    "clusterlaunchcontrol.multicast",
    "fp4",
    "tcgen05",
    "tcgen05.i8",
    "mma.block_scale",
]
FEATURES: tuple[Feature, ...] = get_args(Feature)

Capability = tuple[int, int]
_NAME = re.compile(r"sm_(\d+)(\d)([af]?)")

# The limits that every architecture shares.
_WARP, _SCHEDULERS, _REGISTER_STEP = 32, 4, 8
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_BLOCKS = 16
MAX_PARAMETER_BYTES = 4096


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Architecture:
    """What a kernel is compiled for, such as sm_90a: its features, and the limits of one SM.

    `nv.target` gives the current one. It compares equal to its name.
    """

    #: The major and the minor version, such as (9, 0).
    compute_capability: Capability
    #: "a" is architecture-specific, "f" family-specific, and "" the baseline.
    suffix: Literal["", "f", "a"] = ""
    #: The names for which `nv.Architecture.has` is true.
    features: frozenset[Feature]
    #: The first PTX ISA version that has this target.
    ptx_version: tuple[int, int]
    #: How many threads can be resident on an SM.
    max_threads_per_sm: int
    #: How many blocks can be resident on an SM.
    max_blocks_per_sm: int
    #: The shared memory that an SM's blocks divide.
    shared_bytes_per_sm: int
    #: What the system takes of an SM's shared memory for each block.
    reserved_shared_bytes: int
    #: A block's shared memory is allocated in multiples of this.
    shared_granularity: int
    #: The 32-bit registers that an SM's threads divide.
    registers_per_sm: int = 65536

    @staticmethod
    def of(target: str | Capability) -> Architecture:
        """Looks an architecture up.

        Args:
            target: A name from "sm_75" to "sm_121a". Or a compute capability such as (9, 0), for
                what a launch compiles for on such a GPU.
        """
        match target:
            case (int(major), int(minor)):
                return architecture(native_target((major, minor)))
        return architecture(target)

    @property
    def name(self) -> str:
        """As ptxas takes it, such as "sm_90a"."""
        return "sm_{}{}".format(*self.compute_capability) + self.suffix

    @property
    def max_shared_bytes_per_block(self) -> int:
        """The most shared memory that one block can have."""
        return self.shared_bytes_per_sm - self.reserved_shared_bytes

    def has(self, feature: Feature) -> bool:
        """Whether code for this architecture may use a feature. It replaces `__CUDA_ARCH__`.

        Args:
            feature: A name such as "cp.async", "tma", "wgmma" or "tcgen05". An unknown one is an
                `nv.ArgumentError`.
        """
        if feature not in FEATURES:
            close = difflib.get_close_matches(str(feature).lower(), FEATURES, 1)
            raise ArgumentError(
                f"{feature!r} is not a feature that nvdsl knows",
                f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(FEATURES)}.",
            )
        return feature in self.features

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Architecture {self}>"

    def __eq__(self, other: object) -> bool:
        """Also equal to its name, or `nv.target() == "sm_90a"` would quietly be false."""
        return isinstance(other, Architecture | str) and self.name == str(other)

    def __hash__(self) -> int:
        return hash(self.name)


def _after(last: Architecture, *added: Feature, **changes: Any) -> Architecture:
    return replace(last, features=last.features | set(added), **changes)


def _chip(
    last: Architecture, capability: Capability, ptx: tuple[int, int], *added: Feature, **sm: int
) -> Architecture:
    return _after(last, *added, compute_capability=capability, ptx_version=ptx, **sm)


def _sm(threads: int, blocks: int, shared_kib: int) -> dict[str, Any]:
    return {
        "max_threads_per_sm": threads,
        "max_blocks_per_sm": blocks,
        "shared_bytes_per_sm": shared_kib << 10,
    }


def _blackwell(
    baseline: Architecture, family: tuple[Feature, ...], *own: Feature
) -> Iterator[Architecture]:
    """A chip's three targets. `own` features are `a`'s, and not its family's."""
    specific = _after(
        *(baseline, "setmaxnreg", "tensormap.replace", "clusterlaunchcontrol.multicast"),
        *("fp4", *family),
        suffix="a",
    )
    yield baseline
    yield replace(specific, suffix="f", ptx_version=max(baseline.ptx_version, (8, 8)))
    yield _after(specific, *own)


def _table() -> Iterator[Architecture]:
    """Each chip has the baseline features of the one before it. Those of `a` and `f` end there."""
    turing = Architecture(
        compute_capability=(7, 5),
        features=frozenset(),
        ptx_version=(6, 3),
        reserved_shared_bytes=0,
        shared_granularity=256,
        **_sm(1024, 16, 64),
    )
    ampere = _chip(
        *(turing, (8, 0), (7, 0), "cp.async", "mbarrier", "redux", "mma.sync", "bf16"),
        reserved_shared_bytes=1024,
        shared_granularity=128,
        **_sm(2048, 32, 164),
    )
    ada = _chip(ampere, (8, 9), (7, 8), "fp8", **_sm(1536, 24, 100))
    hopper = _chip(
        *(ada, (9, 0), (7, 8), "clusters", "tma", "mbarrier.try_wait", "mbarrier.expect_tx"),
        *("st.async", "elect", "stmatrix", "atom.bf16", "atom.vector", "griddepcontrol"),
        "mma.f64",
        **_sm(2048, 32, 228),
    )
    blackwell = _chip(hopper, (10, 0), (8, 6), "clusterlaunchcontrol", "st.bulk", "tma.gather")
    geforce = _chip(blackwell, (12, 0), (8, 7), **_sm(1536, 24, 100))

    yield turing
    yield ampere
    yield _chip(ampere, (8, 6), (7, 1), **_sm(1536, 16, 100))
    yield _chip(ampere, (8, 7), (7, 4), **_sm(1536, 16, 164))
    yield _chip(ampere, (8, 8), (9, 0), **_sm(1536, 16, 100))
    yield ada
    yield hopper
    yield _after(hopper, "wgmma", "setmaxnreg", "tensormap.replace", suffix="a", ptx_version=(8, 0))
    tcgen05: tuple[Feature, ...] = "tcgen05", "tma.scatter"
    thor = _chip(blackwell, (11, 0), (9, 0), **_sm(1536, 24, 228))
    yield from _blackwell(blackwell, tcgen05, "tcgen05.i8")
    yield from _blackwell(_chip(blackwell, (10, 3), (8, 8)), tcgen05)
    yield from _blackwell(thor, tcgen05, "tcgen05.i8")
    yield from _blackwell(geforce, ("mma.block_scale",))
    yield from _blackwell(_chip(geforce, (12, 1), (8, 8)), ("mma.block_scale",))


#: By name, the oldest first; of one chip's targets, the most specific last.
ARCHITECTURES = {arch.name: arch for arch in _table()}
OLDEST = ARCHITECTURES["sm_75"]


def architecture(name: object) -> Architecture:
    if not isinstance(name, Architecture | str) or name not in ARCHITECTURES:
        raise ArgumentError(
            f"{name!r} is not an architecture that nvdsl compiles for",
            f"Choose one of {', '.join(ARCHITECTURES)}.",
        )
    return ARCHITECTURES[str(name)]


@functools.cache
def native_target(device: Capability) -> str:
    """The target that gives the most of a device. One that is too old gets its own name."""
    usable = [name for name in ARCHITECTURES if ptx_runs_on(name, device)]
    return usable[-1] if usable else "sm_{}{}".format(*device)


def first_version_after(older: Iterable[str], targets: Iterable[str]) -> int:
    """The oldest of `targets` whose chip is newer than all of `older`; 0 if there is none.

    It is numbered as by `CU_FUNC_ATTRIBUTE_PTX_VERSION`, where sm_90 and sm_90a are both 90.
    """
    last = max((_parse(name)[0] for name in older), default=(0, 0))
    major, minor = min((own for own, _ in map(_parse, targets) if own > last), default=(0, 0))
    return 10 * major + minor


def target_of_ptx(ptx: str) -> str | None:
    """What the `.target` directive names. Another compiler's may be missing from the table."""
    directive = re.search(rf"\.target\s+({_NAME.pattern})\b", ptx)
    return directive[1] if directive else None


def cubin_runs_on(target: str, device: Capability) -> bool:
    """A cubin runs on later chips of its major version, but one for `a` on its own alone."""
    own, suffix = _parse(target)
    return own == device or (suffix != "a" and own[0] == device[0] and own < device)


def ptx_runs_on(target: str, device: Capability) -> bool:
    """Baseline PTX runs on every later chip, and `a` and `f` only where their cubins do."""
    own, suffix = _parse(target)
    return cubin_runs_on(target, device) if suffix else own <= device


def _parse(target: str) -> tuple[Capability, str]:
    if not (parts := _NAME.fullmatch(str(target))):
        raise ArgumentError(f"{target!r} is not an architecture", "Write it as sm_80 or sm_90a.")
    return (int(parts[1]), int(parts[2])), parts[3]


def where_found(feature: Feature) -> str:
    """The architectures that have a feature, for a message: "sm_80 or later"."""
    having = [arch for arch in ARCHITECTURES.values() if arch.has(feature)]
    if not having[0].suffix:
        return f"{having[0]} or later"
    *others, last = (arch.name for arch in having if arch.suffix == "a")
    return f"{', '.join(others)} or {last}" if others else last


def occupancy(
    threads: int, registers: int, shared_bytes: int, arch: Architecture
) -> tuple[int, str]:
    """How many blocks are resident on an SM, and which resource limits that."""
    warps = math.ceil(threads / _WARP)
    warp_registers = math.ceil(max(registers, 1) / _REGISTER_STEP) * _REGISTER_STEP * _WARP
    # Each warp scheduler has its own quarter of the registers.
    most_warps = arch.registers_per_sm // _SCHEDULERS // warp_registers * _SCHEDULERS
    shared = (
        math.ceil(shared_bytes / arch.shared_granularity) * arch.shared_granularity
        + arch.reserved_shared_bytes
    )
    limits = {
        "threads": arch.max_threads_per_sm // _WARP // warps,
        "block slots": arch.max_blocks_per_sm,
        "registers": most_warps // warps,
        "shared bytes": arch.shared_bytes_per_sm // max(shared, 1),
    }
    limit = min(limits, key=limits.__getitem__)
    return limits[limit], limit
