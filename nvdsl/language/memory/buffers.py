"""The buffers that tensors look into, addressed in bytes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    assembly,
    emit,
    enum_attribute,
    gpu,
    llvm,
    memref,
    named_type,
    pack_struct,
    pointer_type,
    struct_type,
    unpack_struct,
)
from nvdsl.ir.trace import current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import bitcast, choice, convert, raw_index
from nvdsl.language.core.treedefs import Mismatch, Static, TreeDef
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, VectorLayout, raw, wrap

Space = Literal["global", "shared", "remote", "local"]

# A global pointer is left generic: LLVM sees for itself that it comes from a parameter.
ADDRESS_SPACES = {"global": 0, "local": 0, "shared": 3, "remote": 7}
_DYNAMIC_INDEX = -(2**31)

_LOAD_HINTS = {
    "all": ".ca",
    "global": ".cg",
    "streaming": ".cs",
    "last_use": ".lu",
    "volatile": ".cv",
    "read_only": ".nc",
}
_STORE_HINTS = {"write_back": ".wb", "global": ".cg", "streaming": ".cs", "write_through": ".wt"}


class Storage:
    """What a kernel does to one argument's memory."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self._marks: set[Hashable] = set()
        self._group = [self]

    def mark(self, use: Hashable) -> None:
        self._marks.add(use)

    def is_marked(self, use: Hashable) -> bool:
        return any(use in member._marks for member in self._group)

    def merge(self, other: Storage) -> None:
        """Once a variable may hold either of two arrays, what it does is done to both."""
        if other._group is not self._group:
            self._group.extend(other._group)
            for member in list(other._group):
                member._group = self._group


def workgroup_space() -> Any:
    return enum_attribute("GPU_AddressSpaceAttr", gpu.AddressSpace.Workgroup)


def cast(mlir: Any, result: Any) -> Any:
    """Names a value by another type that lowers to the same thing."""
    return emit("builtin.unrealized_conversion_cast", [mlir], result)


class Memory:
    """A buffer: a memref or an LLVM pointer, with what is known of it."""

    def __init__(
        self, mlir: Any, space: Space, alignment: int, storage: Storage | None = None
    ) -> None:
        self._mlir, self._scope = mlir, current().scope
        self.space = space
        self.alignment = alignment
        self.storage = storage or Storage()

    @property
    def mlir(self) -> Any:
        values.check_in_scope(self._scope)
        return self._mlir

    def may_overlap(self, other: Memory) -> bool:
        return True

    def _treedef(self) -> TreeDef:
        return _MemoryDef(type(self), self.space, self.alignment, self.storage)

    @staticmethod
    def carried_type(space: Space) -> Any:
        return pointer_type(ADDRESS_SPACES[space])

    def carried(self) -> Any:
        return self.pointer(0)

    def _descriptor_members(self, rank: int) -> list[Any]:
        pointer = pointer_type(ADDRESS_SPACES[self.space])
        extents = [named_type(f"!llvm.array<{rank} x i64>")] * 2 if rank else []
        return [pointer, pointer, named_type("i64"), *extents]

    def pointer(self, offset: Any) -> Any:
        base = self.mlir
        if isinstance(base.type, ir.MemRefType):
            # Going by way of an integer would hide from LLVM which buffer this is.
            members = self._descriptor_members(base.type.rank)
            base = unpack_struct(cast(base, struct_type(members)), members[:2])[1]
        return advance(base, offset)

    def window(self, offset: Any, shape: tuple[int, ...], dtype: DType) -> Any:
        """A memref of static shape at a byte offset in shared memory, as nvgpu's ops take."""
        element = types.register_type(dtype)
        strides = [
            int(stride) for stride in ir.MemRefType.get(shape, element).get_strides_and_offset()[0]
        ]
        layout = ir.StridedLayoutAttr.get(ir.ShapedType.get_dynamic_size(), strides)
        result = ir.MemRefType.get(shape, element, layout, workgroup_space())
        source = self.mlir
        if not isinstance(source.type, ir.MemRefType) or source.type.element_type != element:
            start, zero = self.pointer(0), raw(values.constant(0, types.i64))
            whole = ir.MemRefType.get([], element, None, workgroup_space())
            source = cast(pack_struct([start, start, zero]), whole)
        first = [raw_index(offset // dtype.itemsize)]
        dynamic = [ir.ShapedType.get_dynamic_size()]
        return memref.reinterpret_cast(result, source, first, [], [], dynamic, shape, strides)

    def load(self, offset: Any, dtype: DType, count: int | None, alignment: int, cache: Any) -> Any:
        layout = VectorLayout(count) if count else None
        if cache is None:
            mlir = llvm.load(
                values.mlir_type(dtype, layout), self.pointer(offset), alignment=alignment
            )
            return wrap(mlir, dtype, layout)
        word, words, suffix = _words(dtype.itemsize * (count or 1))
        registers = ", ".join(f"${i}" for i in range(words))
        text = (
            f"ld.global{choice(cache, 'cache', _LOAD_HINTS)}{suffix} {{{registers}}}, [${words}];"
        )
        constraints = ",".join([f"={REGISTER_LETTERS[word.bits]}"] * words + ["l"])
        results = assembly(
            text, constraints, [self.global_pointer(offset)], [values.mlir_type(word, None)] * words
        )
        loaded = values.from_elements([wrap(m, word) for m in results], VectorLayout(words))
        loaded = convert(loaded, types.u8) if suffix == ".b8" else loaded
        return wrap(
            emit("llvm.bitcast", [raw(loaded)], values.mlir_type(dtype, layout)), dtype, layout
        )

    def store(self, offset: Any, value: Value, alignment: int, cache: Any) -> None:
        self.storage.mark("written")
        if cache is None:
            llvm.store(raw(value), self.pointer(offset), alignment=alignment)
            return
        word, words, suffix = _words(
            value.dtype.itemsize * (value._layout.length if value._layout else 1)
        )
        packed = (
            convert(bitcast(value, types.u8), word) if suffix == ".b8" else bitcast(value, word)
        )
        registers = ", ".join(f"${i + 1}" for i in range(words))
        text = f"st.global{choice(cache, 'cache', _STORE_HINTS)}{suffix} [$0], {{{registers}}};"
        operands = [self.global_pointer(offset), *map(raw, values.elements(packed))]
        assembly(text, ",".join(["l"] + [REGISTER_LETTERS[word.bits]] * words), operands, [])

    def global_pointer(self, offset: Any) -> Any:
        if self.space != "global":
            raise CompileError(
                f"this needs global memory, and the tensor is in {self.space} memory",
                "Use it on an array that the kernel was given.",
            )
        return emit("llvm.addrspacecast", [self.pointer(offset)], pointer_type(1))

    def shared_address(self, offset: Any) -> Any:
        """The 32-bit address in the shared window, as descriptors and inline PTX take it."""
        return wrap(emit("llvm.ptrtoint", [self.pointer(offset)], named_type("i32")), types.u32)


REGISTER_LETTERS = {16: "h", 32: "r", 64: "l"}


def _words(nbytes: int) -> tuple[DType, int, str]:
    """The registers in which PTX moves so many bytes, and the instruction's suffix."""
    if nbytes < 4:
        return types.u16, 1, f".b{8 * nbytes}"
    return types.u32, nbytes // 4, (f".v{nbytes // 4}" if nbytes > 4 else "") + ".b32"


def advance(pointer: Any, offset: Any) -> Any:
    if isinstance(offset, int) and offset == 0:
        return pointer
    return emit(
        "llvm.getelementptr",
        [pointer, raw(convert(offset, types.i64))],
        pointer.type,
        rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        elem_type=ir.TypeAttr.get(named_type("i8")),
    )


@dataclass(frozen=True)
class _MemoryDef(TreeDef):
    kind: type[Memory]
    space: Space
    alignment: int
    storage: Storage = field(compare=False)

    def mlir_types(self) -> list[Any]:
        return [self.kind.carried_type(self.space)]

    def storages(self) -> list[Any]:
        return [self.storage]

    def flatten(self, source: Static) -> list[Any]:
        return [source.value.carried()]

    def unflatten(self, mlir: Iterator[Any]) -> Memory:
        return self.kind(next(mlir), self.space, self.alignment, self.storage)

    def join(self, other: _MemoryDef) -> TreeDef:
        if self.space != other.space:
            raise Mismatch
        self.storage.merge(other.storage)
        return _MemoryDef(self.kind, self.space, min(self.alignment, other.alignment), self.storage)
