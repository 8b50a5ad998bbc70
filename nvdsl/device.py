"""The interface that a GPU and the simulator share. It follows the CUDA driver API closely.

Addresses are plain integers in one unified space, as in CUDA. Streams and events are integer
handles, and stream 0 is the default stream.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from nvdsl.errors import ArgumentError, KernelError, Place

Dim3 = tuple[int, int, int]

TENSOR_MAP_BYTES = 128

#: Only a cooperative launch sets %envreg1 and %envreg2: to the address of the grid's barrier.
_GRID_BARRIER, _DEPENDENCY_WAIT = "%envreg1", "griddepcontrol.wait"
_COMMENT_OR_STRING = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\([^)]*\)\s*)?([\w$%]+)")


@dataclass(frozen=True)
class DeviceInfo:
    """What a device is, and its limits, as in `cudaDeviceProp`. `nv.device_info` gives it."""

    #: "cuda" for a GPU, and "sim" for the simulator.
    kind: Literal["cuda", "sim"]
    #: Its number among the devices of that kind.
    index: int
    #: The model's name.
    name: str
    #: The major and the minor version, such as (9, 0).
    compute_capability: tuple[int, int]
    #: How many streaming multiprocessors it has.
    sm_count: int
    #: The size of its global memory.
    memory_bytes: int
    #: The size of its L2 cache.
    l2_bytes: int
    #: The most threads in one block.
    max_threads_per_block: int
    #: How many threads can be resident on an SM.
    max_threads_per_sm: int
    #: The largest block along x, y and z.
    max_block: Dim3
    #: The largest grid along x, y and z.
    max_grid: Dim3
    #: The most shared memory for one block, with the opt-in past 48 KiB, which nvdsl makes.
    max_shared_bytes_per_block: int
    #: The shared memory that an SM's blocks divide.
    shared_bytes_per_sm: int
    #: The 32-bit registers that an SM's threads divide.
    registers_per_sm: int


class SharedRegion(NamedTuple):
    """A named part of a kernel's dynamic shared memory."""

    name: str
    offset: int
    nbytes: int


class NamedRegion(NamedTuple):
    """One `with nv.region(name):`."""

    name: str
    place: Place


class CheckedBuild(Protocol):
    """A kernel again, with the same parameters, and with calls of `__check_failed` added."""

    def image_for(self, grid: Dim3, parameters: Sequence[bytes]) -> Image | None:
        """None if no check can fail in this launch."""

    def error(self, number: int, first: int, second: int) -> KernelError:
        """What a call with these arguments means."""


class Note(NamedTuple):
    """What each of a block's threads had when it last passed one `// nvdsl.debug.note`."""

    #: A row of 32-bit words for each thread, and which of their bytes are undefined.
    words: NDArray[Any]
    undefined: NDArray[Any]
    #: How often each thread has passed it, and when it last did. Both are 0 for never.
    passes: NDArray[Any]
    times: NDArray[Any]


class Stop(Protocol):
    """A block at a `// nvdsl.debug.stop`. It is valid until the call that gets it returns."""

    number: int
    block: Dim3
    shape: LaunchShape
    #: By rank, which of its threads are there.
    threads: NDArray[Any]

    def note(self, number: int) -> Note: ...

    def memory(
        self, space: str, address: int, thread: int
    ) -> tuple[NDArray[Any], NDArray[Any] | None, int]:
        """The bytes around an address; 1 for each that is defined, or None for all; its position.

        `space` is "global", "local", "tensor", or else the cluster's shared memory.
        """

    def tensor_map(self, address: int, thread: int) -> TensorMapFields | None:
        """None if that generic address holds none."""


class DebugBuild(Protocol):
    """A kernel again, with the same parameters, and with its breakpoints."""

    def is_wanted(self) -> bool:
        """Whether a launch that is made now is to stop."""

    def ptx(self, marks_floats: bool) -> str: ...
    def stop(self, stop: Stop) -> None: ...


class LaunchAttributes(NamedTuple):
    """How a kernel's code asks to be launched."""

    #: All its blocks are resident at once, as a grid barrier needs.
    cooperative: bool = False
    #: Programmatic dependent launch: it may start before the previous kernel on its stream ends.
    dependent: bool = False


@dataclass(frozen=True, eq=False)
class Image:
    """Code to load. A GPU takes the cubin if there is one; the simulator always takes the PTX."""

    ptx: str
    cubin: bytes | None = None
    #: By kernel name, so that a report can say which tensor an address falls in.
    shared_regions: Mapping[str, tuple[SharedRegion, ...]] = field(default_factory=dict)
    #: The simulator tries each launch with it first.
    checked: CheckedBuild | None = None
    #: By kernel name, each thread's registers, which PTX does not state and occupancy needs.
    registers: Mapping[str, int] = field(default_factory=dict)
    #: Whether a kernel that has `griddepcontrol.wait` may start early.
    dependent_launch: bool = True
    #: The regions around each line of source, outermost first. It is empty if there are none, and
    #: lacks a line that was traced in different ones, as a helper's may be.
    line_regions: Mapping[Place, tuple[NamedRegion, ...]] = field(default_factory=dict)
    #: If it was compiled to record them, its regions by the numbers in its records.
    recorded_regions: tuple[NamedRegion, ...] = ()
    #: The simulator runs it in place of this code.
    debug: DebugBuild | None = None
    #: Compiles the PTX that the simulator takes under NVDSL_SIM_TRAP.
    marked_ptx: Callable[[], str] | None = None
    #: Says what it was compiled for, such as "stages=3", so that a profile can tell two apart.
    traits: Callable[[], Iterable[str]] = tuple

    def launch_attributes(self, name: str) -> LaunchAttributes:
        """They are read from the code, so that no path to a launch can lose them."""
        if _GRID_BARRIER not in self.ptx and _DEPENDENCY_WAIT not in self.ptx:
            return LaunchAttributes()
        _, *parts = _FUNCTION.split(_COMMENT_OR_STRING.sub(" ", self.ptx))
        bodies: dict[str, str] = {}
        for function, body in zip(parts[::2], parts[1::2], strict=True):
            bodies[function] = bodies.get(function, "") + body
        words: set[str] = set()
        reached = {name}
        while reached:
            words.update(re.findall(r"[\w$%.]+", bodies.pop(reached.pop(), "")))
            reached = words & bodies.keys()
        # The driver API does not say that the two combine, and the wait is right without overlap.
        cooperative = _GRID_BARRIER in words
        waits = self.dependent_launch and _DEPENDENCY_WAIT in words
        return LaunchAttributes(cooperative, waits and not cooperative)


class LaunchShape(NamedTuple):
    grid: Dim3
    block: Dim3
    cluster: Dim3 = (1, 1, 1)
    dynamic_shared_bytes: int = 0


#: By `CUtensorMapDataType`, in global memory. The last three are the packed sub-byte types.
ELEMENT_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)


class Im2col(NamedTuple):
    """An im2col tensor map's bounding box: its corners' offsets along W, H and D."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    #: A `CUtensorMapIm2ColWideMode`, if the map is a wide one, whose corners have only W.
    wide_mode: int | None = None


class TensorMapFields(NamedTuple):
    """The arguments of a `cuTensorMapEncode` function, with axes innermost first as it has them."""

    #: A `CUtensorMapDataType`.
    data_type: int
    address: int
    sizes: tuple[int, ...]
    #: In bytes, for every axis but the innermost.
    strides: tuple[int, ...]
    #: For im2col, the channels of a pixel and the pixels of a column.
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    #: The remaining fields are the driver's enumerations of the same names.
    interleave: int = 0
    swizzle: int = 0
    l2_promotion: int = 0
    oob_fill: int = 0
    im2col: Im2col | None = None

    @property
    def extent(self) -> int:
        """The bytes from the tensor's start to its end."""
        outer = zip(self.sizes[1:], self.strides, strict=True)
        row = self.sizes[0] * ELEMENT_BITS[self.data_type] // 8
        return row + sum((size - 1) * stride for size, stride in outer)


class Worker(Protocol):
    """The part of a `Device` that changes memory, which an observer may replace."""

    def alloc(self, nbytes: int, name: str = "", stream: int | None = None) -> int: ...
    def free(self, address: int, stream: int | None = None) -> None: ...
    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None: ...
    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None: ...
    def launch(
        self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0
    ) -> None: ...


class Device(ABC):
    """Every method raises an `nvdsl.Error` on failure, and may be called from any thread."""

    info: DeviceInfo

    @abstractmethod
    def alloc(self, nbytes: int, name: str = "", stream: int | None = None) -> int:
        """Allocates memory aligned to 256 bytes. `name` is what reports call it.

        With a `stream` it comes from the pool, and only work that follows on there may use it.
        """

    @abstractmethod
    def free(self, address: int, stream: int | None = None) -> None:
        """Frees an allocation after the work that is queued on `stream`, or else after all work."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        """Queues a copy; either address may be the host's or the device's."""

    @abstractmethod
    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        """Queues a write of `count` copies of a pattern of 1, 2 or 4 bytes."""

    @abstractmethod
    def peek(self, addresses: NDArray[Any], nbytes: int) -> NDArray[Any] | None:
        """A row of bytes from each address of one allocation; None if one is known to be unwritten.

        It does not wait for queued work.
        """

    @abstractmethod
    def load(self, image: Image, name: str) -> Any:
        """Returns a handle to the kernel, which has its `name` and its `image`.

        An image is loaded once, however often asked.
        """

    @abstractmethod
    def encode_tensor_map(self, fields: TensorMapFields) -> bytes:
        """Returns the 128 opaque bytes that a kernel takes by value."""

    @abstractmethod
    def replace_map_address(self, encoded: bytes, address: int) -> bytes:
        """The same tensor map, of an array at another address."""

    @abstractmethod
    def launch(self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0) -> None:
        """Queues a kernel. `parameters` is the host address of one pointer per parameter."""

    @abstractmethod
    def max_resident_blocks(self, function: Any, shape: LaunchShape) -> int:
        """How many blocks of this shape the whole device holds at once, in whole clusters."""

    def require_resident(self, function: Any, shape: LaunchShape) -> None:
        """Refuses a cooperative grid whose first blocks would wait for ever for its last."""
        if (blocks := math.prod(shape.grid)) > (most := self.max_resident_blocks(function, shape)):
            raise ArgumentError(
                f"`{function.name}` has a grid barrier, so all its {blocks} blocks must be on the "
                f"GPU at once, and the {self.info.name} holds {most} of them",
                "Launch at most kernel.max_resident_blocks(*args, block=...) blocks, and let each "
                "loop over the work.",
            )

    def prepare(
        self, function: Any, shape: LaunchShape, parameters: int, stream: int
    ) -> Callable[[], None]:
        """`launch`, for many calls by one thread at a time. Only the parameters' values change."""
        return lambda: self.launch(function, shape, parameters, stream)

    @abstractmethod
    def synchronize(self, stream: int | None = None) -> None:
        """Waits for one stream, or for all of them."""

    @abstractmethod
    def create_stream(self) -> int: ...

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def create_event(self, timed: bool = False) -> int: ...

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record_event(self, event: int, stream: int = 0) -> None: ...

    @abstractmethod
    def wait_event(self, event: int, stream: int = 0) -> None:
        """Makes later work on `stream` wait for the event."""

    def order(self, stream: int, after: int) -> None:
        """Makes later work on `stream` wait for the work that is now on `after`."""
        if stream != after:
            event = self.create_event()
            try:
                self.record_event(event, after)
                self.wait_event(event, stream)
            finally:
                self.destroy_event(event)

    def is_capturing(self, stream: int) -> bool:
        """Whether a graph capture has the stream, so that work on it would not simply run."""
        return False

    @abstractmethod
    def synchronize_event(self, event: int) -> None: ...

    @abstractmethod
    def elapsed_ms(self, start: int, end: int) -> float:
        """The time between two recorded events. The simulator has no clock, and refuses."""

    @abstractmethod
    def alloc_managed(self, nbytes: int, name: str = "") -> int:
        """Allocates memory that the host can also read and write at the same address."""

    @abstractmethod
    def register_host(self, address: int, nbytes: int) -> None:
        """Pins host memory, and lets kernels reach it at its own address."""

    @abstractmethod
    def unregister_host(self, address: int) -> None:
        """Queued work must be done with the memory."""
