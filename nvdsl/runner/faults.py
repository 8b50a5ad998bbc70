"""Faults that can be seen in a program's text, and that MLIR's verifier lets through."""

from __future__ import annotations

from typing import Any

from nvdsl.errors import KernelError
from nvdsl.ir.bindings import ir
from nvdsl.ir.diagnostics import error_at, place_of
from nvdsl.ir.rewriting import attribute, constant_of, find_ops, operand_groups

# The launch's operand groups that each launch bound constrains.
_PROMISES = {"grid": slice(1, 4), "block": slice(4, 7), "cluster": slice(7, 10)}
VIEWS = tuple(
    f"memref.{name}"
    for name in (
        *("cast", "collapse_shape", "expand_shape", "memory_space_cast", "reinterpret_cast"),
        *("subview", "transpose", "view"),
    )
)
_ACCESSES = ("memref.load", "memref.store", "memref.copy", "affine.load", "affine.store", "vector.")


def launched_kernel(module: Any, launch: Any) -> Any:
    """The function that a `gpu.launch_func` names, or the `gpu.binary` that holds it."""
    outer, *_, name = launch.attributes["kernel"].value
    unit = ir.SymbolTable(module.operation)[outer].operation
    return ir.SymbolTable(unit)[name].operation if unit.name == "gpu.module" else unit


def drop_wrong_launch_bounds(module: Any) -> list[KernelError]:
    """Removes each `known_*_size` that a launch contradicts, and returns the faults.

    LLVM folds comparisons by these sizes, so the kernel would not do what it reads like.
    """
    faults = []
    for launch in find_ops(module, "gpu.launch_func"):
        kernel = launched_kernel(module, launch)
        groups = operand_groups(launch)
        for what, axes in _PROMISES.items():
            actual = tuple(constant_of(size) for group in groups[axes] for size in group)
            for name in (f"known_{what}_size", f"gpu.known_{what}_size"):
                declared = tuple(attribute(kernel, name) or ())
                if any(a not in (None, p) for a, p in zip(actual, declared, strict=False)):
                    del kernel.attributes[name]
                    cause = f"the {what} is {actual}, but the kernel's {name} is {declared}"
                    remedy = "Correct the attribute, or remove it."
                    faults.append(KernelError("illegal", cause, remedy, place_of(launch.location)))
    return faults


def refuse_host_access(module: Any) -> None:
    """The host would crash on a load or store of device memory, with no line to show for it."""
    for allocation in find_ops(module, "gpu.alloc"):
        views = [] if "hostShared" in allocation.attributes else [allocation.results[0]]
        while views:
            for use in views.pop().uses:
                op = use.owner.operation
                prints = op.name == "func.call" and op.attributes["callee"].value.startswith(
                    "printMemref"
                )
                if op.name in VIEWS:
                    views.append(op.results[0])
                elif prints or op.name.startswith(_ACCESSES):
                    error = error_at(
                        op,
                        "the host cannot read or write device memory",
                        "Copy it with gpu.memcpy, or allocate it with gpu.alloc host_shared.",
                    )
                    if place := place_of(allocation.location):
                        error.related.append(("it is allocated here", place))
                    raise error
