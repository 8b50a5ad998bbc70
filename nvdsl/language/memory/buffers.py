"""The buffers that tensors look into: memrefs, with what is known of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir import memrefs
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    cast,
    create,
    emit,
    inside,
    integer_attribute,
    memref,
    named_type,
    pack_struct,
    pointer_type,
)
from nvdsl.ir.trace import current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import choice, convert, raw_index
from nvdsl.language.core.treedefs import Mismatch, Static, TreeDef
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, VectorLayout, raw, wrap

Space = Literal["global", "shared", "remote", "local"]
LoadHint = Literal["all", "global", "streaming", "last_use", "volatile", "read_only"]
StoreHint = Literal["write_back", "global", "streaming", "write_through"]

# The PTX manual, "Cache Operators".
_LOAD_OPERATORS: dict[LoadHint, str] = {
    "all": "ca",
    "global": "cg",
    "streaming": "cs",
    "last_use": "lu",
    "volatile": "cv",
    "read_only": "nc",
}
_STORE_OPERATORS: dict[StoreHint, str] = {
    "write_back": "wb",
    "global": "cg",
    "streaming": "cs",
    "write_through": "wt",
}


class Storage:
    """What a kernel does to one argument's memory."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._marks: set[Hashable] = set()
        self._group = [self]
        #: Set once the memory is freed. It raises, unless this path has not freed it.
        self.on_use: Callable[[], None] | None = None

    def note_use(self) -> None:
        for member in self._group:
            if member.on_use:
                member.on_use()

    def mark(self, use: Hashable) -> None:
        self._marks.add(use)

    def is_marked(self, use: Hashable) -> bool:
        return any(use in member._marks for member in self._group)

    def may_be(self, other: Storage) -> bool:
        return self._group is other._group

    def merge(self, other: Storage) -> None:
        """Once a variable may hold either of two arrays, what it does is done to both."""
        if other._group is not self._group:
            self._group.extend(other._group)
            for member in list(other._group):
                member._group = self._group


class Position(NamedTuple):
    """Where an element lies in a buffer."""

    dtype: DType
    #: In elements of that type, from the start of the buffer.
    start: Any
    #: The same place along the axes of the buffer's own memref, if that is known.
    coordinates: Sequence[Any] | None = None

    @property
    def offset(self) -> Any:
        """In bytes."""
        return self.start * self.dtype.itemsize


class Memory:
    """A memref whose offset is 0. A global one is left generic: LLVM sees where it comes from."""

    def __init__(
        self, mlir: Any, space: Space, alignment: int, storage: Storage | None = None
    ) -> None:
        self._mlir, self._scope = mlir, current().scope
        self.space = space
        self.alignment = alignment
        self.storage = storage or Storage()

    @classmethod
    def remote(cls, pointer: Any, like: Memory) -> Self:
        """Another block's copy of `like`. No op makes a memref of a pointer, so this is a cast."""
        space = integer_attribute(memrefs.SHARED_CLUSTER)
        kind = ir.MemRefType.get([], like.mlir.type.element_type, None, space)
        descriptor = pack_struct([pointer, pointer, raw(values.constant(0, types.i64))])
        return cls(cast(descriptor, kind), "remote", like.alignment)

    @property
    def mlir(self) -> Any:
        values.check_in_scope(self._scope)
        self.storage.note_use()
        return self._mlir

    def may_overlap(self, other: Memory) -> bool:
        return True

    # Through a branch or a loop

    def _treedef(self) -> TreeDef:
        return _MemoryDef(type(self), self.space, self.alignment, self.carried_type(), self.storage)

    def carried_type(self) -> Any:
        """It has no axes, so that a variable can hold views of arrays of any rank."""
        return _scalar_memref(self._mlir.type, self._mlir.type.element_type)

    def carried(self, kind: Any) -> Any:
        """MLIR has no op that changes a memref's element type, unless that is a byte."""
        # Passing through a branch is no use, so the memory may have been freed.
        values.check_in_scope(self._scope)
        source, own = self._mlir, self.carried_type()
        if source.type != own:
            source = memref.reinterpret_cast(own, source, [], [], [], [0], [], [])
        return cast(source, kind)

    # As memrefs

    def locate(self, position: Position, count: int | None = None) -> tuple[Any, list[Any]]:
        """A memref and indices. With a `count` of neighbours, the memref's last stride is 1."""
        buffer = self.mlir
        kind = buffer.type
        if kind.element_type == types.register_type(position.dtype):
            strides = kind.get_strides_and_offset()[0]
            if position.coordinates is not None and (count is None or strides[-1:] == [1]):
                return buffer, list(map(raw_index, position.coordinates))
            if kind.rank == 1 and kind.has_static_shape:
                return buffer, [raw_index(position.start)]
        return self.window(position, (count or 1,)), [raw_index(0)]

    def window(self, position: Position, shape: Sequence[int]) -> Any:
        """A row-major memref of static shape that starts at an element."""
        source, element = self.mlir, types.register_type(position.dtype)
        plain = ir.MemRefType.get(shape, element, None, source.type.memory_space)
        if source.type.element_type != element:
            if _is_bytes(source.type):
                return memref.view(plain, source, raw_index(position.offset), [])
            source = self.carried(_scalar_memref(plain, element))
        strides, dynamic = plain.get_strides_and_offset()[0], ir.ShapedType.get_dynamic_size()
        layout = ir.StridedLayoutAttr.get(dynamic, strides)
        result = ir.MemRefType.get(shape, element, layout, plain.memory_space)
        start = [raw_index(position.start)]
        return memref.reinterpret_cast(result, source, start, [], [], [dynamic], shape, strides)

    def read(
        self,
        position: Position,
        count: int | None = None,
        alignment: int = 1,
        cache: LoadHint | None = None,
    ) -> Any:
        """One element, or a vector of `count`."""
        dtype, layout = position.dtype, VectorLayout(count) if count else None
        attributes = self._attributes(dtype, count, alignment, cache, _LOAD_OPERATORS)
        buffer, indices = self.locate(position, count)
        name, kind = "vector.load" if count else "memref.load", values.mlir_type(dtype, layout)
        return wrap(emit(name, [buffer, *indices], kind, **attributes), dtype, layout)

    def write(
        self, position: Position, value: Value, alignment: int = 1, cache: StoreHint | None = None
    ) -> None:
        self.storage.mark("written")
        count = value._layout.length if value._layout else None
        attributes = self._attributes(position.dtype, count, alignment, cache, _STORE_OPERATORS)
        buffer, indices = self.locate(position, count)
        name = "vector.store" if count else "memref.store"
        create(name, [raw(value), buffer, *indices], **attributes)

    def zero(self, dtype: DType) -> None:
        """Fills a local array. By name, since importing `linalg`'s builders is slow."""
        zero = raw(values.constant(0, types.storage_dtype(dtype)))
        groups = ir.DenseI32ArrayAttr.get([1, 1])
        fill = create("linalg.fill", [zero, self.mlir], regions=1, operandSegmentSizes=groups)
        with inside(body := fill.regions[0].blocks.append(zero.type, zero.type)):
            create("linalg.yield", [body.arguments[0]])

    def _attributes(
        self, dtype: DType, count: int | None, alignment: int, cache: Any, operators: Any
    ) -> dict[str, Any]:
        attributes = {}
        # It lets LLVM merge neighbouring scalars. Without it, an i64 is taken to lie on 4 bytes.
        may_merge = alignment > dtype.itemsize and self.space != "local"
        if count or may_merge or dtype.bits == 64:
            attributes["alignment"] = integer_attribute(max(alignment, dtype.itemsize))
        if cache is not None:
            attributes["nvdsl.cache"] = ir.StringAttr.get(choice(cache, "cache", operators))
            self._require_global()
        return attributes

    # As addresses, for what only NVVM or PTX can say. Offsets are in bytes.

    def pointer(self, offset: Any) -> Any:
        base = memrefs.base_pointer(self.mlir)
        if isinstance(offset, int) and offset == 0:
            return base
        return memrefs.advance(base, raw(convert(offset, types.i64)), named_type("i8"))

    def global_pointer(self, offset: Any) -> Any:
        self._require_global()
        return emit("llvm.addrspacecast", [self.pointer(offset)], pointer_type(memrefs.GLOBAL))

    def shared_address(self, offset: Any) -> Any:
        """The 32-bit address in the shared window, as descriptors and inline PTX take it."""
        return convert(wrap(memrefs.base_address(self.mlir), types.i64) + offset, types.u32)

    def _require_global(self) -> None:
        if self.space != "global":
            raise CompileError(
                f"this needs global memory, and the tensor is in {self.space} memory",
                "Use it on an array that the kernel was given.",
            )


def _scalar_memref(like: Any, element: Any) -> Any:
    return ir.MemRefType.get([], element, None, like.memory_space)


def _is_bytes(kind: Any) -> bool:
    """Whether `memref.view` takes it."""
    is_plain = kind.rank == 1 and isinstance(kind.layout, ir.AffineMapAttr)
    return is_plain and kind.element_type == named_type("i8")


@dataclass(frozen=True)
class _MemoryDef(TreeDef):
    kind: type[Memory]
    space: Space
    alignment: int
    mlir_type: Any
    storage: Storage = field(compare=False)

    def mlir_types(self) -> list[Any]:
        return [self.mlir_type]

    def storages(self) -> list[Any]:
        return [self.storage]

    def flatten(self, source: Static) -> list[Any]:
        return [source.value.carried(self.mlir_type)]

    def unflatten(self, mlir: Iterator[Any]) -> Memory:
        return self.kind(next(mlir), self.space, self.alignment, self.storage)

    def join(self, other: _MemoryDef) -> TreeDef:
        if self.space != other.space:
            raise Mismatch
        self.storage.merge(other.storage)
        kind = self.mlir_type
        if kind != other.mlir_type:
            kind = _scalar_memref(kind, named_type("i8"))
        return replace(self, alignment=min(self.alignment, other.alignment), mlir_type=kind)
