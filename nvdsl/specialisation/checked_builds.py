"""The checked build of a kernel, which the simulator tries before it runs the code that ships.

One trace gives both. The range analysis first tries to prove every check from the launch's own
grid, sizes and integers, and most launches end there: the build is compiled only when one cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nvdsl.compiler import Options
from nvdsl.compiler.kernels import compile_to_ptx
from nvdsl.device import Dim3, Image, SharedRegion
from nvdsl.errors import KernelError
from nvdsl.ir.bindings import ir
from nvdsl.ir.rewriting import find_ops, module_of
from nvdsl.ir.target import Target
from nvdsl.language.core.bounds import Region
from nvdsl.language.core.checks import CHECK_FUNCTION, Check, is_check
from nvdsl.language.core.indices import index_bounds
from nvdsl.language.core.range_analysis import Bounds
from nvdsl.language.core.values import expr_of

_CACHED_LAUNCHES = 256
_DEFINITIONS = f"""
llvm.func @__check_failed(i64, i64, i64) attributes {{passthrough = ["noreturn"]}}
llvm.func internal @"{CHECK_FUNCTION}"(%holds: i1, %number: i64, %first: i64, %second: i64)
    attributes {{always_inline}} {{
  llvm.cond_br %holds, ^passed, ^failed
^failed:
  llvm.call @__check_failed(%number, %first, %second) : (i64, i64, i64) -> ()
  llvm.unreachable
^passed:
  llvm.return
}}
"""


class CheckedKernel:
    def __init__(
        self,
        gpu_module: Any,
        target: Target,
        checks: Sequence[Check],
        inputs: Sequence[Any],
        regions: Mapping[str, tuple[SharedRegion, ...]],
    ) -> None:
        """Takes the checks out of `gpu_module`. `inputs` has each parameter's integer, or None."""
        self._module = module_of([gpu_module], gpu_module.location)
        for call in filter(is_check, find_ops(gpu_module, "llvm.call")):
            call.erase()
        self._target, self._checks, self._regions = target, checks, regions
        self._inputs = {
            position: (unknown, value.dtype.is_signed)
            for position, value in enumerate(inputs)
            if value is not None
            for unknown, _ in expr_of(value).terms
        }
        self._is_safe = functools.lru_cache(_CACHED_LAUNCHES)(self._prove)

    def image_for(self, grid: Dim3, parameters: Sequence[bytes]) -> Image | None:
        integers = tuple(
            int.from_bytes(parameters[position], "little", signed=is_signed)
            for position, (_, is_signed) in self._inputs.items()
        )
        return None if self._is_safe(grid, integers) else self._image

    def error(self, number: int, first: int, second: int) -> KernelError:
        return self._checks[number].error(first, second)

    def _prove(self, grid: Dim3, integers: tuple[int, ...]) -> bool:
        given = {u: (n, n) for (u, _), n in zip(self._inputs.values(), integers, strict=True)}
        at_entry = Bounds(index_bounds(self._target, grid) | given, chain=2)
        #: None for a region that no thread enters.
        known: dict[Region, Bounds | None] = {}
        for check in self._checks:
            bounds: Bounds | None = at_entry
            for region in check.regions:
                if bounds and region not in known:
                    is_taken = bounds.truth(region.condition) in (None, region.holds)
                    known[region] = (
                        bounds.given(region.condition, region.holds) if is_taken else None
                    )
                bounds = bounds and known[region]
            if bounds and not bounds.truth(check.condition):
                return False
        return True

    @functools.cached_property
    def _image(self) -> Image:
        module = module_of(self._module.body.operations, self._module.operation.location)
        unit = module.body.operations[0].operation
        definitions = ir.Module.parse(_DEFINITIONS, module.context)
        for definition in definitions.body.operations:
            definition.operation.clone(ir.InsertionPoint(unit.regions[0].blocks[0]))
        return Image(compile_to_ptx(unit, Options(self._target.arch.name)), None, self._regions)
