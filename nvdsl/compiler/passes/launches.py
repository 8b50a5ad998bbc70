"""Prepares a `gpu.launch` for outlining."""

from __future__ import annotations

import itertools
from typing import Any

from nvdsl.compiler.checks import sides
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, gpu
from nvdsl.ir.rewriting import children, find_ops, operand_groups, symbol_name

# The body's arguments: block and thread IDs, grid and block sizes, cluster IDs, and then these.
_CLUSTER_SIZES = slice(15, 18)
_CLUSTER_SIZE_X = 7


def prepare_launches(module: Any) -> None:
    launches = find_ops(module, "gpu.launch")
    for kernel in (*launches, *children(module, "gpu.module")):
        sides.check_kernel(kernel)
    _hide_device_functions(module, launches)
    for launch in launches:
        if operand_groups(launch)[_CLUSTER_SIZE_X]:
            _bind_cluster_sizes(launch)


def _hide_device_functions(module: Any, launches: list[Any]) -> None:
    """Outlining leaves a kernel's helpers on the host as well, which drops only private ones."""
    functions = {symbol_name(op): op for op in children(module, "func.func")}
    helpers: list[Any] = []
    for caller in itertools.chain(launches, helpers):
        called = {call.attributes["callee"].value for call in find_ops(caller, "func.call")}
        helpers += [functions.pop(name) for name in sorted(called & functions.keys())]
    if any(map(sides.kernel_ops, helpers)):
        for helper in helpers:
            helper.attributes["sym_visibility"] = ir.StringAttr.get("private")


def _bind_cluster_sizes(launch: Any) -> None:
    """In `clusters(...) in (%x = %size, ...)`, outlining would make %x the count of clusters."""
    body = launch.regions[0].blocks[0]
    with at(ir.InsertionPoint.at_block_begin(body), launch.location):
        for size, axis in zip(body.arguments[_CLUSTER_SIZES], gpu.Dimension, strict=True):
            size.replace_all_uses_with(gpu.cluster_dim_blocks(axis))
