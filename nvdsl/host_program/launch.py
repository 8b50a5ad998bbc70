"""A launch inside a host program: `gpu.launch_func`, on views and tensor maps made there."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.host_program.memory import Buffer, queue
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import emit, integer_attribute, memref, named_type, only_if, segments
from nvdsl.ir.trace import current
from nvdsl.language.copy.descriptors import descriptor_type
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import logical_not, require, where
from nvdsl.language.core.conversion import convert, raw_index, raw_integer
from nvdsl.language.core.values import raw
from nvdsl.language.memory.tensors import Tensor
from nvdsl.runtime import abi, region_records
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import ArraySpec, MapSpec, Spec


def _symbol(build: Build) -> Any:
    known, traced = current().launched, build.traced
    if build not in known:
        namesakes = sum(other.traced.name == traced.name for other in known)
        known[build] = f"{traced.name}_module{namesakes or ''}"
        copy = traced.gpu_module.clone(ir.InsertionPoint(current().symbols))
        copy.attributes["sym_name"] = ir.StringAttr.get(known[build])
    return ir.SymbolRefAttr.get([known[build], traced.name])


def by_alignment(arguments: Arguments, launch: Callable[[Arguments], None]) -> None:
    """Launches an aligned and an unaligned variant, chosen at run time, if a slice needs it.

    A start that may be negative loses its known alignment, and with it the vector accesses.
    """
    usual, tests = copy.copy(arguments), []
    usual.specs = list(arguments.specs)
    for position, (spec, tensor) in enumerate(zip(arguments.specs, arguments.values, strict=True)):
        if not isinstance(spec, ArraySpec) or spec.aligned:
            continue
        if tensor._as_usually_aligned()._alignment() == VECTOR_BYTES:
            usual.specs[position] = spec._replace(aligned=True)
            tests.append(tensor._offset % VECTOR_BYTES == 0)
    if not tests:
        launch(arguments)
        return
    usual.key = usual.structure, tuple(usual.specs)
    is_aligned = functools.reduce(operator.and_, tests)
    for variant, condition in (usual, is_aligned), (arguments, logical_not(is_aligned)):
        with only_if(raw(condition)):
            launch(variant)


def emit_launch(build: Build, grid: Sequence[Any], given: Sequence[Any], shared_bytes: int) -> None:
    """`given` holds the kernel's run-time arguments, as the host program's own values."""
    traced = build.traced
    for position in traced.written:
        getattr(given[position], "_source", given[position])._memory.storage.mark("written")
    for mapped in (given[position] for position in traced.stored_by_tma):
        whole = mapped.shape[-1] * mapped.dtype.itemsize % TMA_ALIGNMENT == 0
        require(whole, f"a TMA store needs rows that are a multiple of {TMA_ALIGNMENT} bytes long")
    operands = [mlir for pair in zip(traced.specs, given, strict=True) for mlir in _operands(*pair)]
    if traced.recorded_regions:
        # Their values are given only as it is launched.
        operands += [raw(convert(0, types.i64)) for _ in region_records.PARAMETERS]
    cluster = () if traced.target.cluster == (1, 1, 1) else traced.target.cluster
    shape = [raw_index(side) for side in (*grid, *traced.target.block, *cluster)]
    dynamic = max(shared_bytes, traced.dynamic_shared_bytes)
    shared = [raw_integer(dynamic, "shared_bytes")] if dynamic else []
    queue().add(
        "gpu.launch_func",
        [*shape, *shared, *operands],
        kernel=_symbol(build),
        **segments(*[1] * 7, *[int(bool(cluster))] * 3, len(shared), len(operands), 0),
    )


def _operands(spec: Spec, value: Any) -> list[Any]:
    if isinstance(spec, ArraySpec):
        return [_view(spec, value, value._offset, value.shape, value.strides)]
    if isinstance(spec, MapSpec):
        descriptor = _descriptor(spec, value._source)
        sizes = [raw_integer(side, "a side") for side in value.shape]
        return abi.fill(spec.fields, descriptor=descriptor, map_size=sizes)
    return [raw(convert(value, spec.dtype))]


def _view(spec: ArraySpec, tensor: Tensor, offset: Any, shape: Any, strides: Any) -> Any:
    assert isinstance(tensor._memory, Buffer)
    result, dynamic = spec.memref_type(), ir.ShapedType.get_dynamic_size()
    first = tensor._memory.view(ir.MemRefType.get([], result.element_type), offset)
    varying = [multiple is not None for multiple in spec.stride_multiples()]
    return memref.reinterpret_cast(
        result,
        first,
        [],
        [raw_index(side) for side in shape],
        [raw_index(stride) for stride, varies in zip(strides, varying, strict=True) if varies],
        [0],
        [dynamic] * spec.rank,
        [dynamic if varies else 1 for varies in varying],
    )


def _descriptor(spec: MapSpec, tensor: Tensor) -> Any:
    # The driver checks even the stride of an axis of one element.
    neutral = TMA_ALIGNMENT // tensor.dtype.itemsize
    outer = zip(tensor.shape[:-1], tensor.strides, strict=False)
    strides = [*(where(side > 1, stride, neutral) for side, stride in outer), tensor.strides[-1]]
    shape, strides, shift = spec.layout.encoded_axes(tensor.shape, strides)
    offset = tensor._offset if spec.layout.ragged_axis is None else tensor._offset - shift
    view = _view(spec.array._replace(rank=len(shape)), tensor, offset, shape, strides)
    element = types.register_type(types.storage_dtype(tensor.dtype))
    unranked = emit("memref.cast", [view], ir.UnrankedMemRefType.get(element, None))
    return emit(
        "nvgpu.tma.create.descriptor",
        [unranked, *map(raw_index, spec.layout.encoded_box)],
        named_type(descriptor_type(spec.layout)),
        **{"nvdsl.data_type": integer_attribute(spec.layout.data_type, 32)},
    )
