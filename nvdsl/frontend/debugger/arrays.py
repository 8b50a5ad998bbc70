"""NumPy arrays from the registers and the memory of a block that has stopped.

`here` is a mask of the block's threads, by rank: those whose values are wanted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.device import Stop
from nvdsl.ir.trace import WARP, WARPGROUP
from nvdsl.layout.registers import RegisterLayout

Array = NDArray[Any]
#: Takes the stop, a thread and its integers. Gives the elements of a view, and a mask for them.
Gather = Callable[[Stop, int, list[int]], tuple[Array, Array]]

#: Each stop copies every view, and an element takes an 8-byte offset on the way.
MAX_ELEMENTS = 1 << 26
_PYTHONS_TYPES = np.bool_, np.int64, np.float64


class Unavailable(NamedTuple):
    """Stands for a variable that has no value to show."""

    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"


class Registers(NamedTuple):
    """What one note holds for each thread."""

    number: int
    dtype: np.dtype[Any]
    #: Whether narrow elements share a word.
    is_packed: bool = False

    def read(self, stop: Stop) -> tuple[Array, Array]:
        """A row of elements for each thread, and which of them are undefined."""
        note, size = stop.note(self.number), self.dtype.itemsize
        step = 1 if self.is_packed else max(4 // size, 1)
        data = note.words.view(f"u{size}")[:, ::step].view(self.dtype)
        return data, note.undefined.view(f"u{size}")[:, ::step] != 0


def shown(data: Array, mask: Array) -> Array:
    """It is read-only, since a change would not reach the kernel."""
    data = np.array(data)
    data.view(f"u{data.itemsize}")[mask] = 0
    data.flags.writeable = False
    if not mask.any():
        return data
    from nvdsl.frontend.debugger.masked import Masked  # numpy.ma is slow to import.

    # Packed fp4 is a record, and so is its mask. NumPy has no default fill for ml_dtypes.
    mask = np.array(mask).view(np.ma.make_mask_descr(data.dtype))
    return Masked(data, mask, fill_value=np.zeros(1, data.dtype)[0])


def thread_axes(stop: Stop) -> tuple[int, ...]:
    """The block's shape with x last, so that the flat index is the thread's rank."""
    x, y, z = stop.shape.block
    return (z, y, x) if z > 1 else (y, x) if y > 1 else (x,)


def by_thread(data: Array, mask: Array, stop: Stop) -> Array:
    shape = *thread_axes(stop), *data.shape[1:]
    return shown(data.reshape(shape), mask.reshape(shape))


def scalar(registers: Registers, uniform: Container[int], stop: Stop, here: Array) -> Any:
    """One number, if its note is among the `uniform` and the threads bear that out."""
    data, undefined = registers.read(stop)
    bits = data[here, 0].view(f"u{data.itemsize}")
    if registers.number in uniform and len(np.unique(bits)) == 1 and not undefined[here, 0].any():
        number = data[here, 0][0]
        return number.item() if data.dtype in _PYTHONS_TYPES else number
    return by_thread(data[:, 0], undefined[:, 0] | ~here, stop)


def vector(registers: Registers, stop: Stop, here: Array) -> Array:
    data, undefined = registers.read(stop)
    return by_thread(data, undefined | ~here[:, None], stop)


def fragment(registers: Registers, layout: RegisterLayout, stop: Stop, here: Array) -> Array:
    """Threads that are not here give their parts too, if they are in the same iteration."""
    (data, undefined), passes = registers.read(stop), stop.note(registers.number).passes
    size, ranks = layout.threads, np.arange(len(here))
    whole = np.zeros((-(-len(here) // size), *layout.shape), data.dtype)
    mask, present = np.ones(whole.shape, np.bool_), np.unique(ranks[here] // size)
    # Of the threads that hold copies of an element, the first may be alone in having its value.
    _, owners = np.unique(layout.coordinates[:, 0], axis=0, return_index=True)
    for group in present:
        members = ranks // size == group
        current = ranks[members & (passes == passes[members & here][0])]
        for threads in current, current[np.isin(current % size, owners)]:
            at = (group, *np.moveaxis(layout.coordinates[threads % size], -1, 0))
            whole[at], mask[at] = data[threads], undefined[threads]
    only = present[0] if len(present) == 1 else slice(None)
    return shown(whole[only], mask[only])


def view(
    integers: Sequence[Registers | int],
    ndim: int,
    gather: Gather,
    is_private: bool,
    stop: Stop,
    here: Array,
) -> Array | Unavailable:
    """A view of memory. `integers` start with its shape, and may differ between threads."""
    table = np.zeros((len(here), len(integers)), np.int64)
    for column, integer in enumerate(integers):
        if isinstance(integer, Registers):
            data, undefined = integer.read(stop)
            table[:, column], here = data[:, 0], here & ~undefined[:, 0]
        else:
            table[:, column] = integer
    if not len(ranks := np.flatnonzero(here)):
        return Unavailable("a view whose place is undefined")
    for size in (1,) if is_private else (len(here), WARPGROUP, WARP, 1):
        groups, firsts, inverse = np.unique(ranks // size, return_index=True, return_inverse=True)
        if (table[ranks] == table[ranks[firsts]][inverse]).all():
            break
    table[:, :ndim] = table[:, :ndim].clip(0)
    shape = -(-len(here) // size), *table[ranks, :ndim].max(0).tolist()
    if math.prod(shape) > MAX_ELEMENTS:
        return Unavailable(f"{math.prod(shape):,} elements, and {MAX_ELEMENTS:,} can be shown")
    parts = [gather(stop, rank, table[rank].tolist()) for rank in ranks[firsts].tolist()]
    if size == len(here) and not is_private:
        return shown(*parts[0])
    whole, mask = np.zeros(shape, parts[0][0].dtype), np.ones(shape, np.bool_)
    for group, (data, missing) in zip(groups, parts, strict=True):
        at = (group, *map(slice, data.shape))
        whole[at], mask[at] = data, missing
    return by_thread(whole, mask, stop) if size == 1 else shown(whole, mask)


def elements_at(
    stop: Stop, space: str, address: int, thread: int, offsets: Any, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """`offsets` count elements from `address`. What is unwritten or out of bounds is masked."""
    data, written, position = stop.memory(space, address, thread)
    unit, size = f"u{dtype.itemsize}", dtype.itemsize
    count, offsets = (len(data) - position % size) // size, np.asarray(offsets + position // size)
    mask = (offsets < 0) | (offsets >= count)
    if count <= 0:
        return np.zeros(offsets.shape, dtype), np.asarray(mask)

    def take(source: Array) -> Array:
        units = source[position % size :][: count * size].view(unit)
        return np.asarray(units.take(offsets, mode="clip"))

    if written is not None:
        mask = mask | (take(written) != np.ones(size, np.uint8).view(unit)[0])
    return take(data).view(dtype), np.asarray(mask)
