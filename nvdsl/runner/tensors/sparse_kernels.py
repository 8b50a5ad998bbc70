"""Makes kernels of the sparse compiler's loops, with one thread for each turn of the outermost.

MLIR's own `parallelization-strategy` would also split a loop that sums into one element, as the
outermost of a CSC product does. So the loops are emitted in order, and chosen here.
"""

from __future__ import annotations

import re
from typing import Any

from nvdsl.compiler.pipeline import Step, run_steps
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, at, before, create, segments
from nvdsl.ir.rewriting import all_ops, children, defining_op, find_ops, operand_groups
from nvdsl.runner.expansions import ancestors
from nvdsl.runner.faults import launched_kernel
from nvdsl.runner.tensors.launches import captured_values, to_device
from nvdsl.runner.tensors.types import (
    by_rows,
    has_sparse,
    index,
    indices_of,
    is_sparse,
    levels,
)

THREADS = 128
# A location is all that an op hands down to its loops.
_PARALLEL = "nvdsl.parallel"
_EMITTED = "Emitted from"
_ON_THE_DEVICE = (
    "arith.",
    "math.",
    "complex.",
    "scf.",
    "affine.apply",
    "cf.assert",
    "memref.load",
    "memref.store",
)
_CODEGEN = Step(f"sparse-gpu-codegen{{num-threads={THREADS} enable-runtime-library=false}}")


def _sparse_generics(module: Any) -> list[Any]:
    return [
        op for op in find_ops(module, "linalg.generic") if has_sparse(op) and len(op.results) == 1
    ]


def _are_loops(indices: list[str]) -> bool:
    return all(re.fullmatch(r"d\d+", each) for each in indices)


def store_by_rows(module: Any) -> None:
    """Converts an operand of a sum, such as CSC or COO, whose order would make threads collide."""
    for op in _sparse_generics(module):
        *inputs, output = indices_of(op)
        is_sum = "reduction" in str(op.attributes["iterator_types"])
        if not (is_sum and output) or is_sparse(op.result.type):
            continue
        for position, indices in enumerate(inputs):
            kind = op.operands[position].type
            if is_sparse(kind) and output[0] in indices and _collides(kind, indices, output):
                with before(op):
                    op.operands[position] = by_rows(op.operands[position], indices.index(output[0]))


def _collides(kind: Any, indices: list[str], output: list[str]) -> bool:
    if "slice(" in str(kind) or not _are_loops(indices):
        return False
    (expression, first), *_, (_, last) = levels(kind) * 2
    # Only the format that it has can hold an entry twice.
    if "nonunique" in last:
        return False
    return "nonunique" in first or indices[int(expression.split()[0][1:])] not in output


def mark_parallel_ops(module: Any) -> None:
    """Marks the scheduled ops in which each turn of loop 0 has outputs of its own."""
    for op in _sparse_generics(module):
        *_, output = indices = indices_of(op)
        # A convolution's window over a sparse operand has loops that the schedule does not show.
        pairs = zip(op.operands, indices, strict=True)
        if not all(_are_loops(each) for value, each in pairs if is_sparse(value.type)):
            continue
        outermost, *_ = op.attributes["iterator_types"] or [""]
        is_own = any(re.fullmatch(r"d0( \* \d+ \+ d\d+)?", each) for each in output)
        if "sorted" in op.attributes and "parallel" in str(outermost) and is_own:
            op.location = ir.Location.name(_PARALLEL, op.location)


def _is_marked(op: Any) -> bool:
    return bool(op.location.is_a_name() and op.location.name_str == _PARALLEL)


def make_kernels(module: Any) -> None:
    loops = [
        loop
        for loop in find_ops(module, "scf.for")
        if _is_marked(loop) and not any(map(_is_marked, ancestors(loop))) and _is_kernel(loop)
    ]
    for op in filter(_is_marked, all_ops(module)):
        op.location = op.location.child_loc
    if not loops:
        return
    for loop in loops:
        _to_parallel(loop)
    known = {str(op.attributes["kernel"]) for op in find_ops(module, "gpu.launch_func")}
    run_steps(module, [_CODEGEN])
    for launch in find_ops(module, "gpu.launch_func"):
        if str(launch.attributes["kernel"]) not in known:
            _relaunch(launch, launched_kernel(module, launch))


def _is_kernel(loop: Any) -> bool:
    if _EMITTED not in loop.attributes or len(loop.results):
        return False
    # An insertion into a sparse result has results, or calls a function.
    if not all(op.name.startswith(_ON_THE_DEVICE) for op in all_ops(loop)):
        return False
    return all(_may_be_passed(value) for value in captured_values(loop))


def _may_be_passed(value: Any) -> bool:
    return isinstance(value.type, ir.MemRefType | ir.IntegerType | ir.IndexType | ir.FloatType)


def _to_parallel(loop: Any) -> None:
    """`sparse-gpu-codegen` takes only a loop that counts from 0, which DCSR's does not."""
    start, stop, step = loop.operands
    with before(loop):
        count = arith.ceildivsi(arith.subi(stop, start), step)
        attributes = {_EMITTED: loop.attributes[_EMITTED], **segments(1, 1, 1, 0)}
        parallel = create("scf.parallel", [index(0), count, index(1)], regions=1, **attributes)
    body = parallel.regions[0].blocks.append(start.type)
    with at(ir.InsertionPoint(body), loop.location):
        counter = arith.addi(start, arith.muli(body.arguments[0], step))
        end = create("scf.reduce", [])
    loop.regions[0].blocks[0].arguments[0].replace_all_uses_with(counter)
    for op in children(loop)[:-1]:
        op.move_before(end)
    loop.erase()


def _relaunch(old: Any, kernel: Any) -> None:
    """Replaces the launch that MLIR made, and its copies.

    That has one block, and copies back the first buffer that the loop uses, written or not.
    """
    chain = _token_chain(old)
    on_host = {op.operands[-2]: op.operands[-1] for op in chain if op.name == "gpu.memcpy"}
    arguments = [on_host.get(value, value) for value in operand_groups(old)[-2]]
    parameters = list(kernel.regions[0].blocks[0].arguments)
    (loop,) = children(kernel, "scf.for")
    for op in all_ops(kernel):
        if op.location == old.location:
            op.location = chain[0].location
    with at(ir.InsertionPoint(chain[0]), chain[0].location):
        stop, one = loop.operands[1], index(1)
        if stop in parameters:
            count = arguments[parameters.index(stop)]
        else:
            count = index(defining_op(stop).attributes["value"].value)
        shape = [arith.ceildivsi(count, index(THREADS)), one, one, index(THREADS), one, one]
        attributes = segments(0, *[1] * 6, 0, 0, 0, 0, len(arguments), 0)
        launch = create(
            "gpu.launch_func", shape + arguments, kernel=old.attributes["kernel"], **attributes
        )
    written = [store.operands[1] for store in find_ops(kernel, "memref.store")]
    for position, (value, parameter) in enumerate(zip(arguments, parameters, strict=True)):
        if isinstance(value.type, ir.MemRefType):
            launch.operands[len(shape) + position] = to_device(value, launch, parameter in written)
    for op in reversed(chain):
        op.erase()


def _token_chain(launch: Any) -> list[Any]:
    """The ops that async tokens join to a launch or to its buffers, in order."""
    buffers = [value for value in launch.operands if isinstance(value.type, ir.MemRefType)]
    found, pending = set(), [launch, *map(defining_op, buffers)]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            for token in (*op.operands, *op.results):
                if str(token.type) == "!gpu.async.token":
                    pending += [defining_op(token), *(use.owner.operation for use in token.uses)]
    return [op.operation for op in launch.block.operations if op.operation in found]
