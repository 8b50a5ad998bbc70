"""Allocates and frees the buffers that hold tensors.

They form a list, newest first. The end of a function or of a loop's iteration frees those that it
added, but for any that it returns or yields. MLIR's ownership-based deallocation would copy what a
function returns, even the file's own memrefs, and refuses a file that frees anything itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.host_program.lowering.host_code import HostCode
from nvdsl.host_program.lowering.support import define
from nvdsl.host_program.lowering.types import byte_size, llvm_type
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import aggregate, arith, cast, create, emit
from nvdsl.ir.rewriting import children, find_ops, replace
from nvdsl.runtime import abi

#: Marks a `memref.alloc` that bufferisation made.
TEMPORARY = "nvdsl.temporary"
#: The global that holds the address of the newest buffer's header.
NEWEST = "nvdsl.newest"
#: Takes nothing, and frees what a call that failed has left.
FREE_ALL = "nvdsl.free_all"
_ALLOCATE, _FREE_SINCE = "nvdsl.allocate", "nvdsl.free_since"
_LOOPS = ("scf.for", "scf.while", "scf.forall", "scf.parallel", "affine.for", "affine.parallel")
_CALLS = ("func.call", "func.call_indirect")

# A header is the address of the next one, and that of the buffer's end. Tensor cores and TMA need
# the data on a multiple of 256 bytes. A buffer starts as zeros, so `tensor.empty` is repeatable.
_LIBRARY = f"""
llvm.mlir.global internal @{NEWEST}(0 : i64) : i64
llvm.func @calloc(i64, i64) -> !llvm.ptr
llvm.func @free(!llvm.ptr)
!header = !llvm.array<2 x i64>

func.func private @{_ALLOCATE}(%nbytes: i64) -> i64 {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %room = arith.constant 271 : i64
  %mask = arith.constant -256 : i64
  %size = arith.addi %nbytes, %room : i64
  %header = llvm.call @calloc(%size, %one) : (i64, i64) -> !llvm.ptr
  %start = llvm.ptrtoint %header : !llvm.ptr to i64
  %failed = arith.cmpi eq, %start, %zero : i64
  cf.cond_br %failed, ^done(%zero : i64), ^link
^link:
  %newest = llvm.mlir.addressof @{NEWEST} : !llvm.ptr
  %next = llvm.load %newest : !llvm.ptr -> i64
  %end = arith.addi %start, %size : i64
  %end_field = llvm.getelementptr %header[1] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %next, %header : i64, !llvm.ptr
  llvm.store %end, %end_field : i64, !llvm.ptr
  llvm.store %start, %newest : i64, !llvm.ptr
  %past = arith.addi %start, %room : i64
  %aligned = arith.andi %past, %mask : i64
  cf.br ^done(%aligned : i64)
^done(%data: i64):
  return %data : i64
}}

func.func private @{_FREE_SINCE}(%mark: i64, %kept: !llvm.ptr, %count: i64) {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %false = arith.constant false
  %newest = llvm.mlir.addressof @{NEWEST} : !llvm.ptr
  cf.br ^next(%newest : !llvm.ptr)
^next(%link: !llvm.ptr):
  %start = llvm.load %link : !llvm.ptr -> i64
  %is_last = arith.cmpi eq, %start, %mark : i64
  cf.cond_br %is_last, ^done, ^test
^test:
  %header = llvm.inttoptr %start : i64 to !llvm.ptr
  %fields = llvm.load %header : !llvm.ptr -> !header
  %older = llvm.extractvalue %fields[0] : !header
  %end = llvm.extractvalue %fields[1] : !header
  %is_kept = scf.for %i = %zero to %count step %one iter_args(%found = %false) -> i1 : i64 {{
    %slot = llvm.getelementptr %kept[%i] : (!llvm.ptr, i64) -> !llvm.ptr, i64
    %address = llvm.load %slot : !llvm.ptr -> i64
    %above = arith.cmpi ugt, %address, %start : i64
    %below = arith.cmpi ule, %address, %end : i64
    %inside = arith.andi %above, %below : i1
    %any = arith.ori %found, %inside : i1
    scf.yield %any : i1
  }}
  cf.cond_br %is_kept, ^next(%header : !llvm.ptr), ^free
^free:
  UNREGISTER
  llvm.store %older, %link : i64, !llvm.ptr
  llvm.call @free(%header) : (!llvm.ptr) -> ()
  cf.br ^next(%link : !llvm.ptr)
^done:
  return
}}

func.func private @{FREE_ALL}() {{
  %zero = arith.constant 0 : i64
  %newest = llvm.mlir.addressof @{NEWEST} : !llvm.ptr
  cf.br ^next
^next:
  %start = llvm.load %newest : !llvm.ptr -> i64
  %is_last = arith.cmpi eq, %start, %zero : i64
  cf.cond_br %is_last, ^done, ^free
^free:
  %header = llvm.inttoptr %start : i64 to !llvm.ptr
  %older = llvm.load %header : !llvm.ptr -> i64
  llvm.store %older, %newest : i64, !llvm.ptr
  llvm.call @free(%header) : (!llvm.ptr) -> ()
  cf.br ^next
^done:
  return
}}
"""
# The driver would keep the old pages for the next buffer at this address.
_UNREGISTER = """
  %room = arith.constant 271 : i64
  %mask = arith.constant -256 : i64
  %past = arith.addi %start, %room : i64
  %aligned = arith.andi %past, %mask : i64
  %data = llvm.inttoptr %aligned : i64 to !llvm.ptr
  %blank = llvm.mlir.zero : !llvm.struct<(ptr, ptr, i64)>
  %whole = llvm.insertvalue %data, %blank[1] : !llvm.struct<(ptr, ptr, i64)>
  %byte = builtin.unrealized_conversion_cast %whole : !llvm.struct<(ptr, ptr, i64)> to memref<i8>
  %unranked = memref.cast %byte : memref<i8> to memref<*xi8>
  gpu.host_unregister %unranked : memref<*xi8>
"""


def lower_temporaries(module: Any) -> None:
    if not (allocations := _temporaries(module)):
        return
    code = _Lowering(module)
    scopes = find_ops(module, "func.func", *_LOOPS)
    for scope in [op for op in scopes if find_ops(op, *_CALLS) or _temporaries(op)]:
        code.free_at_the_end(scope)
    for op in allocations:
        with code.before(op):
            replace(op, code.allocate(op.result.type, list(op.operands)))
    registers = bool(find_ops(module, "gpu.host_register"))
    define(module, _LIBRARY.replace("UNREGISTER", _UNREGISTER * registers))


def _temporaries(root: Any) -> list[Any]:
    return [op for op in find_ops(root, "memref.alloc") if TEMPORARY in op.attributes]


class _Lowering(HostCode):
    def _call(self, name: str, operands: Sequence[Any], *results: Any) -> Any:
        return create("func.call", operands, results, callee=ir.FlatSymbolRefAttr.get(name))

    def allocate(self, kind: Any, dynamic_sizes: list[Any]) -> Any:
        sizes = [
            dynamic_sizes.pop(0) if kind.is_dynamic_dim(axis) else self.as_index(size)
            for axis, size in enumerate(kind.shape)
        ]
        if not kind.has_static_shape:
            is_valid = self.compare(self.fold("minsi", *sizes), ">=", 0)
            self._assert(is_valid, "a tensor cannot have a negative size")
        nbytes = self.as_index(byte_size(kind.element_type))
        for size in sizes:
            # A product that would wrap stays at a size that no host has.
            low, high = create("arith.mului_extended", [nbytes, size], [self.index] * 2).results
            nbytes = arith.select(self.compare(high, "==", 0), low, self.as_index(-1))
        nbytes = self.as_i64(self.fold("minui", nbytes, 1 << 62))
        address = self._call(_ALLOCATE, [nbytes], self.i64).result
        self._assert(self.compare(address, "!=", self.as_i64(0)), "the host is out of memory")
        strides = [self.fold("muli", 1, *sizes[axis + 1 :]) for axis in range(kind.rank)]
        data = emit("llvm.inttoptr", [address], self.pointer)
        # With no allocated pointer, a `memref.dealloc` of this buffer frees nothing.
        values = [
            emit("llvm.mlir.zero", [], self.pointer),
            data,
            *map(self.as_i64, (0, *sizes, *strides)),
        ]
        fields = dict(zip(abi.memref_struct(kind.rank)[1], values, strict=True))
        return cast(aggregate(llvm_type(kind), fields), kind)

    def _assert(self, condition: Any, message: str) -> None:
        create("cf.assert", [condition], msg=ir.StringAttr.get(message))

    def free_at_the_end(self, scope: Any) -> None:
        ends = [block.operations[-1].operation for block in scope.regions[-1].blocks]
        is_function = scope.name == "func.func"
        with self.before(children(scope)[0] if is_function else scope):
            name = ir.FlatSymbolRefAttr.get(NEWEST)
            newest = emit("llvm.mlir.addressof", [], self.pointer, global_name=name)
            mark = emit("llvm.load", [newest], self.i64)
        for end in ends:
            if not len(end.successors):
                with self.before(end):
                    kept = [
                        emit("memref.extract_aligned_pointer_as_index", [value], self.index)
                        for value in end.operands
                        if isinstance(value.type, ir.MemRefType | ir.UnrankedMemRefType)
                    ]
                    self._call(_FREE_SINCE, [mark, self.array(kept), self.as_i64(len(kept))])
