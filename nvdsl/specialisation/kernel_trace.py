"""Tracing a kernel into a `gpu.module`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nvdsl.compiler.pipeline import tidy
from nvdsl.device import NamedRegion, SharedRegion
from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.guards import Guards
from nvdsl.frontend.debugger import breakpoints, markers
from nvdsl.frontend.functions import Traceable
from nvdsl.frontend.tracer import (
    Tracer,
    add_parameter,
    add_symbol,
    new_module,
    set_signature,
    symbol_for,
)
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, emit, integer_attribute, named_type
from nvdsl.ir.target import Target
from nvdsl.ir.trace import current
from nvdsl.language.copy.descriptors import Descriptor, descriptor_type
from nvdsl.language.copy.tma import TensorMap
from nvdsl.language.core import types
from nvdsl.language.core.bounds import MAX_SIZE, within
from nvdsl.language.core.conversion import convert, from_index, raw_index
from nvdsl.language.core.indices import Deferred
from nvdsl.language.core.values import Value, describe, raw, wrap
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.memory.shared_plan import shared_plan
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.memory.views import COLUMN
from nvdsl.language.regions import finish_regions
from nvdsl.language.target import device_target
from nvdsl.language.threads.grids import wait_before_exit
from nvdsl.runtime import abi
from nvdsl.specialisation import limits
from nvdsl.specialisation.arguments import Arguments, Parameters
from nvdsl.specialisation.checked_builds import CheckedKernel
from nvdsl.specialisation.debug_builds import DebugKernel
from nvdsl.specialisation.specs import (
    ArraySpec,
    MapSpec,
    NumberSpec,
    Spec,
    compile_time_objects,
    rebuild,
)
from nvdsl.specialisation.traits import traits


@dataclass(eq=False)
class TracedKernel:
    """One specialisation. Arguments are numbered by their position among the run-time ones."""

    name: str
    place: Place
    target: Target
    #: The `builtin.module` that owns the `gpu.module`.
    module: Any
    #: As the kernel takes them, which for a Python float may be narrower than as they were given.
    specs: tuple[Spec, ...]
    written: tuple[int, ...]
    stored_by_tma: tuple[int, ...]
    dynamic_shared_bytes: int
    shared_regions: tuple[SharedRegion, ...]
    guards: Guards
    #: None if the trace left nothing to check.
    checked: CheckedKernel | None
    #: None if the trace met no `breakpoint()`.
    debug: DebugKernel | None
    line_regions: dict[Place, tuple[NamedRegion, ...]]
    recorded_regions: tuple[NamedRegion, ...]
    traits: Callable[[], Iterable[str]]

    @property
    def gpu_module(self) -> Any:
        return self.module.body.operations[0].operation


def trace_kernel(
    kernel: Traceable, parameters: Parameters, arguments: Arguments, target: Target
) -> TracedKernel:
    name, place = symbol_for(kernel.__name__), kernel._source.place
    tracer = Tracer(place, [kernel.__wrapped__, *compile_time_objects(arguments.structure)])
    with new_module(place) as module:
        _, symbols = add_symbol("gpu.module", f"{name}_module", module.body)
        function, entry = add_symbol("gpu.func", name, symbols)
        with tracer.tracing(target, symbols, entry) as trace:
            limits.check_target(target)
            limits.check_parameter_bytes(arguments.specs)
            plan = shared_plan()
            trace.finishers.append(lambda: limits.check_shared_bytes(plan, target))
            storages = list(map(Storage, arguments.names))
            received = list(map(_receive, arguments.names, arguments.specs, storages))
            given = rebuild(arguments.structure, iter(received))
            with breakpoints.recorded(function) as stops:
                _refuse_result(parameters.call(kernel._traceable(), given))
            wait_before_exit()
            for finish in trace.before_exit:
                finish()
            recorded = finish_regions()
            create("gpu.return", [])
            checks, inputs = trace.checks, _integer_inputs(arguments.specs, received)
        specs = tuple(map(_narrowed, arguments.specs, received))
        set_signature(function)
        # The previous kernel may still be writing what a dependent one only reads.
        if not trace.dependency_waits:
            _mark_noalias(function, specs, received, storages)
        for key, value in (_launch_attributes(target) | trace.attributes).items():
            function.attributes[key] = value
        if stops:
            markers.keep_threads_together(module.body.operations[0])
        checked = None
        if checks:
            regions = {name: plan.regions}
            checked = CheckedKernel(module.body.operations[0], target, checks, inputs, regions)
        debug = DebugKernel(name, module.body.operations[0], target, stops) if stops else None
        if trace.python_state.breakpoints:
            markers.strip(module.body.operations[0])
        tidy(module)
    written, stored_by_tma = (
        tuple(position for position, storage in enumerate(storages) if storage.is_marked(use))
        for use in ("written", "stored by TMA")
    )
    # The kernel itself checks the maps that it makes of arrays.
    stored_by_tma = tuple(at for at in stored_by_tma if isinstance(specs[at], MapSpec))
    return TracedKernel(
        *(name, place, target, module, specs, written, stored_by_tma),
        *(plan.dynamic_bytes, plan.regions, tracer.guards(), checked, debug),
        *(trace.line_regions(), recorded),
        functools.partial(traits, arguments.structure, arguments.names, specs, target),
    )


def _refuse_result(result: Any) -> None:
    if result is not None:
        raise CompileError(
            f"a kernel cannot return a value, and this one returns {describe(result)}",
            "Store it in an array that the kernel is given.",
        )


def _receive(name: str, spec: Spec, storage: Storage) -> Any:
    if isinstance(spec, NumberSpec):
        return wrap(
            add_parameter(types.register_type(spec.dtype), name), spec.dtype, weak=spec.weak
        )
    if isinstance(spec, MapSpec):
        device_target("a tensor map", "tma")
        own = abi.declare(spec.fields, functools.partial(_map_parameter, name, spec))
        (descriptor,), sizes = own["descriptor"], own["map_size"]
        with current().prologue():
            shape = [within(_not_negative(convert(s, types.i64)), 0, 2**31 - 1) for s in sizes]
        return TensorMap._in_kernel(spec.layout, Descriptor(descriptor, storage), shape)
    array = add_parameter(spec.memref_type(), name)
    shape = [
        Deferred(functools.partial(_size, array, axis), bounds=(0, MAX_SIZE))
        for axis in range(spec.rank)
    ]
    strides = [
        1
        if multiple is None
        else Deferred(functools.partial(_stride, array, axis), multiple=multiple)
        for axis, multiple in enumerate(spec.stride_multiples())
    ]
    if spec.overlaps:
        storage.mark("overlapping")
    if spec.is_column:
        storage.mark(COLUMN)
    memory = Memory(array, "global", spec.alignment, storage)
    return Tensor(memory, spec.element, shape, strides, whole=True)


def _map_parameter(name: str, spec: MapSpec, field: abi.Field) -> Any:
    if field.role == "descriptor":
        return add_parameter(named_type(descriptor_type(spec.layout)), name)
    dtype = types.as_dtype(field.dtype)
    return wrap(add_parameter(types.register_type(dtype), f"{name}.size{field.axis}"), dtype)


def _integer_inputs(specs: list[Spec], received: list[Any]) -> list[Any]:
    """For each of the kernel's `.param`s, the run-time integer that it holds, or None."""
    inputs: list[Any] = []
    for spec, value in zip(specs, received, strict=True):
        if isinstance(spec, ArraySpec):
            inputs += abi.fill(spec.fields, size=value.shape, stride=value.strides)
        elif isinstance(spec, MapSpec):
            inputs += abi.fill(spec.fields, map_size=value.shape)
        else:
            inputs.append(value)
    return [v if isinstance(v, Value) and not v.dtype.is_float else None for v in inputs]


def _not_negative(size: Any) -> Any:
    """With this, LLVM drops the corrections for negative numbers from `//` and `%`."""
    no_bundles = ir.DenseI32ArrayAttr.get([])
    create("llvm.intr.assume", [raw(size >= 0)], op_bundle_sizes=no_bundles)
    return size


def _size(array: Any, axis: int) -> Any:
    return _not_negative(
        from_index(emit("memref.dim", [array, raw_index(axis)], named_type("index")))
    )


def _stride(array: Any, axis: int) -> Any:
    rank = array.type.rank
    results = [
        ir.MemRefType.get([], array.type.element_type),
        *[named_type("index")] * (1 + 2 * rank),
    ]
    return from_index(
        create("memref.extract_strided_metadata", [array], results).results[2 + rank + axis]
    )


def _narrowed(spec: Spec, received: Any) -> Spec:
    """A Python float that is only ever used as an f32 is passed as one."""
    if not (isinstance(spec, NumberSpec) and spec.weak):
        return spec
    parameter, single = received._mlir, ir.F32Type.get()
    _erase_unused_f64(parameter)
    users = [use.owner.operation for use in parameter.uses]
    if not all(user.name == "arith.truncf" and user.results[0].type == single for user in users):
        return spec
    parameter.set_type(single)
    for user in users:
        user.results[0].replace_all_uses_with(parameter)
        user.erase()
    return NumberSpec(types.f32)


def _erase_unused_f64(source: Any) -> None:
    """Python floats from narrow data are traced in f64 and in f32, and one goes unused."""
    pending, reached = [source], dict[Any, None]()
    while pending:
        for user in (use.owner.operation for use in pending.pop().uses):
            is_pure = user.name.startswith(("arith.", "math.", "vector.broadcast"))
            is_wide = is_pure and str(user.results[0].type).endswith(("f64", "xf64>"))
            if is_wide and user not in reached:
                reached[user] = None
                pending.append(user.result)
    while unused := [user for user in reached if next(iter(user.result.uses), None) is None]:
        for user in unused:
            del reached[user]
            user.erase()


def _mark_noalias(
    function: Any, specs: tuple[Spec, ...], received: list[Any], storages: list[Storage]
) -> None:
    """`noalias` lets loads move and use the read-only cache.

    It also lets them cross a barrier, so it goes only on what nothing writes. A kernel with atomics
    may be waiting for another kernel's writes, and gets none.
    """
    if any(storage.is_marked("volatile") for storage in storages):
        return
    attributes: list[dict[str, Any]] = [{} for _ in function.regions[0].blocks[0].arguments]
    for spec, tensor, storage in zip(specs, received, storages, strict=True):
        if isinstance(spec, ArraySpec) and not spec.overlaps and not storage.is_marked("written"):
            attributes[tensor._memory._mlir.arg_number]["llvm.noalias"] = ir.UnitAttr.get()
    if any(attributes):
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _launch_attributes(target: Target) -> dict[str, Any]:
    attributes = {
        "gpu.kernel": ir.UnitAttr.get(),
        "known_block_size": ir.DenseI32ArrayAttr.get(list(target.block)),
    }
    if target.cluster != (1, 1, 1):
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get(list(target.cluster))
    for key, value in ("minctasm", target.blocks_per_sm), ("maxnreg", target.max_registers):
        if value:
            attributes[f"nvvm.{key}"] = integer_attribute(value, 32)
    return attributes
