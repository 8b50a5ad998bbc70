"""Turns a Python object of the trace into notes, and a function that rebuilds it at a stop."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Container, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from nvdsl.device import Stop
from nvdsl.errors import CompileError
from nvdsl.frontend.debugger import arrays, markers
from nvdsl.frontend.debugger.arrays import Array, Registers, Unavailable
from nvdsl.ir import memrefs
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import emit, named_type
from nvdsl.ir.tensor_cores import words
from nvdsl.ir.trace import WARP, Scope, current
from nvdsl.language.copy.tma import TensorMap
from nvdsl.language.core import kinds
from nvdsl.language.core.pytrees import PytreeNode, flatten_node, is_node
from nvdsl.language.core.ranges import Range
from nvdsl.language.core.values import Value, Vector, check_in_scope
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Accumulator
from nvdsl.language.mma.scale_layout import InterleavedScales
from nvdsl.language.mma.scaled import Scaled
from nvdsl.language.pipelines import Pipeline, Slot
from nvdsl.language.tmem.allocation import COLUMN_BITS, COLUMNS, LANES
from nvdsl.language.tmem.pipelines import AccumulatorPipeline, AccumulatorSlot
from nvdsl.language.tmem.tensors import TensorMemory
from nvdsl.layout.shared import SharedLayout
from nvdsl.runtime.tensor_maps import BoxLayout

#: Takes the stop, and a mask of the threads that have the variable.
Reader = Callable[[Stop, Array], Any]

_MAX_DEPTH = 32
#: What is shown of the language's other objects.
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    Slot: ("stage", "tiles"),
    Pipeline: ("stages", "tiles"),
    AccumulatorSlot: ("stage", "acc"),
    AccumulatorPipeline: ("stages", "accumulators"),
    Scaled: ("_matrix", "_scales"),
    InterleavedScales: ("atoms", "origin"),
    Range: ("start", "stop", "step"),
}


class Notes:
    """Emits the notes of one place in the code.

    `numbers` counts through the whole kernel. `uniform` is filled once all of it is traced.
    """

    def __init__(self, numbers: Iterator[int], uniform: Container[int]) -> None:
        self._numbers, self._uniform = numbers, uniform
        #: By id. Each object is kept, so that no other gets its id.
        self._readers: dict[int, tuple[Any, Reader]] = {}
        self._count = 0

    def time(self) -> int:
        """A note that only says when each thread last came by."""
        markers.note(number := next(self._numbers))
        return number

    def reader(self, value: Any, depth: int = 0) -> Reader:
        if id(value) not in self._readers:
            # An object that holds itself does so as it is.
            self._readers[id(value)] = value, _constant(value)
            try:
                if depth < _MAX_DEPTH:
                    self._readers[id(value)] = value, self._reader(value, depth)
            except CompileError as error:
                self._readers[id(value)] = value, _constant(Unavailable(f"no value: {error.cause}"))
        else:
            self._count += not kinds.is_value(value)
        return self._readers[id(value)][1]

    def _reader(self, value: Any, depth: int) -> Reader:
        if isinstance(value, Accumulator):
            return self._fragment(value._sum, is_in_flight=True)
        if isinstance(value, Fragment):
            return self._fragment(value)
        if isinstance(value, Vector):
            return functools.partial(arrays.vector, self._registers(value))
        if isinstance(value, Value):
            return functools.partial(arrays.scalar, self._registers(value), self._uniform)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, TensorMemory):
            return self._tensor_memory(value)
        if isinstance(value, TensorMap) and value._descriptor:
            address = emit("llvm.ptrtoint", [value._descriptor.pointer()], named_type("i64"))
            integers = [*self._integers(*value.shape), self._note(address, np.int64)]
            gather = functools.partial(_gather_mapped, value._layout)
            return functools.partial(arrays.view, integers, len(value.shape), gather, False)
        if (taken := _taken_apart(value)) is None:
            is_mutable = isinstance(value, set | bytearray | np.ndarray)
            return _constant(copy.copy(value) if is_mutable else value)
        (make, parts), before = taken, self._count
        readers = [self.reader(part, depth + 1) for part in parts]
        if self._count == before and id(value) in current().python_state.captured.objects:
            return _constant(value)
        return lambda stop, here: make([read(stop, here) for read in readers])

    def _note(self, mlir: Any, dtype: Any, is_packed: bool = False) -> Registers:
        markers.note(number := next(self._numbers), words(mlir) if is_packed else mlir)
        self._count += 1
        return Registers(number, np.dtype(dtype), is_packed)

    def _registers(self, value: Value, is_packed: bool = False) -> Registers:
        # Not `raw`, which would count as a use of the value.
        check_in_scope(value._scope)
        return self._note(value._mlir, value.dtype._numpy, is_packed)

    def _integers(self, *numbers: Any) -> list[Registers | int]:
        return [self._registers(each) if isinstance(each, Value) else each for each in numbers]

    def _fragment(self, fragment: Fragment, is_in_flight: bool = False) -> Reader:
        fragment._before_use()
        # Computing it would add a barrier.
        source = fragment if "_mlir" in vars(fragment) else fragment._in_owners
        with _outside_conditions(source._scope):
            # No instruction may unpack a register that a wgmma is writing.
            registers = self._registers(source, is_packed=is_in_flight)
        return functools.partial(arrays.fragment, registers, fragment._layout)

    def _tensor(self, tensor: Tensor) -> Reader:
        memory, ndim = tensor._memory, tensor.ndim
        numbers = *tensor.shape, *tensor.strides, *tensor._origin, tensor._start
        address = memrefs.base_address(memory.mlir)
        integers = [*self._integers(*numbers), self._note(address, np.int64)]
        gather = functools.partial(
            _gather_tensor, memory.space, tensor.dtype._numpy, tensor._shared_layout, ndim
        )
        return functools.partial(arrays.view, integers, ndim, gather, memory.space == "local")

    def _tensor_memory(self, tensor: TensorMemory) -> Reader:
        integers = self._integers(*tensor.shape, tensor._address())
        gather = functools.partial(
            _gather_tensor_memory, tensor.dtype._numpy, tensor._stage_columns
        )
        return functools.partial(arrays.view, integers, tensor.ndim, gather, False)


def _constant(value: Any) -> Reader:
    return lambda stop, here: value


def _taken_apart(value: Any) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
    """How to make an object again, and its parts as they are now. None for a leaf."""
    if names := _ATTRIBUTES.get(type(value)):
        keys = [name.lstrip("_") for name in names]
        parts = [getattr(value, name) for name in names]
        return lambda new: SimpleNamespace(**dict(zip(keys, new, strict=True))), parts
    if isinstance(value, PytreeNode):
        return None
    if is_node(value):
        node, children = flatten_node(value)
        return node.unflatten, list(children)
    if type(value) is slice:
        return lambda new: slice(*new), [value.start, value.stop, value.step]
    if type(value) is deque:
        return deque, list(value)
    if isinstance(value, dict):
        keys = list(value)
        return lambda new: dict(zip(keys, new, strict=True)), list(value.values())
    return None


@contextlib.contextmanager
def _outside_conditions(home: Scope) -> Iterator[None]:
    """Goes back to the scope that made a fragment, so that all its threads note their parts."""
    trace = check_in_scope(home)
    inner = list(itertools.takewhile(lambda s: s.parent and s is not home, trace.scope.outwards()))
    if not inner:
        yield
        return
    position = ir.InsertionPoint(inner[-1].insertion_point.block.owner)
    with trace.inside(Scope(trace, inner[-1].parent, position)):
        yield


def _gather_tensor(
    space: str,
    dtype: np.dtype[Any],
    layout: SharedLayout | None,
    ndim: int,
    stop: Stop,
    thread: int,
    integers: list[int],
) -> tuple[Array, Array]:
    shape, strides, origin = (integers[part * ndim :][:ndim] for part in range(3))
    (start, address), indices = integers[3 * ndim :], np.indices(shape, sparse=True)
    if layout:
        coordinates = [a + b for a, b in zip(origin, indices, strict=True)]
        start += layout.view(strides, layout.contiguous_axis).offset(coordinates)
        offsets = np.broadcast_to(layout.swizzle(start), shape)
    else:
        offsets = np.asarray(start + sum(a * b for a, b in zip(indices, strides, strict=True)))
    return arrays.elements_at(stop, space, address, thread, offsets, dtype)


def _gather_mapped(
    layout: BoxLayout, stop: Stop, thread: int, integers: list[int]
) -> tuple[Array, Array]:
    """The array that a tensor map describes."""
    (*shape, address), dtype, ndim = integers, layout.dtype, len(layout.box)
    if (fields := stop.tensor_map(address, thread)) is None:
        return np.zeros(shape, dtype), np.ones(shape, np.bool_)
    # A ragged map has one more axis, the outermost, and starts before its array.
    strides = [1, *(stride // dtype.itemsize for stride in fields.strides)][:ndim][::-1]
    address = fields.address + layout.encoded_axes(shape, strides)[2]
    integers = [*shape, *strides, *[0] * ndim, 0, address]
    return _gather_tensor("global", dtype, None, ndim, stop, thread, integers)


def _gather_tensor_memory(
    dtype: np.dtype[Any], stage_columns: int, stop: Stop, thread: int, integers: list[int]
) -> tuple[Array, Array]:
    *shape, address = integers
    *stages, rows, columns = np.indices(shape, sparse=True)
    # Each warp's 32 lanes start with a quarter of the rows.
    quarter = shape[-2] * WARP // LANES
    cells = (rows // quarter * WARP + rows % quarter) * COLUMNS + sum(stages) * stage_columns
    offsets = cells * (COLUMN_BITS // 8 // dtype.itemsize) + columns
    return arrays.elements_at(stop, "tensor", address, thread, offsets, dtype)
