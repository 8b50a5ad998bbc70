"""Keeps `linalg.index` right, though the sparse compiler reorders and splits an op's loops."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, create, inside, segments
from nvdsl.ir.rewriting import find_ops, operand_groups, replace
from nvdsl.runner.tensors.types import indices_of, size_of


def indices_as_inputs(generic: Any) -> Any:
    """The op, with each index read from an input, whose indexing map follows the loops."""
    if not (indices := find_ops(generic, "linalg.index")):
        return generic
    inputs, outputs = operand_groups(generic)
    loops = sorted({op.attributes["dim"].value for op in indices})
    maps = list(generic.attributes["indexing_maps"])
    maps[len(inputs) : len(inputs)] = [
        ir.AffineMapAttr.get(ir.AffineMap.get(maps[0].value.n_dims, 0, [ir.AffineDimExpr.get(n)]))
        for n in loops
    ]
    with before(generic):
        inputs += [_iota(generic, loop) for loop in loops]
        new = create(
            generic.name,
            inputs + outputs,
            [result.type for result in generic.results],
            regions=1,
            indexing_maps=ir.ArrayAttr.get(maps),
            iterator_types=generic.attributes["iterator_types"],
            **segments(len(inputs), len(outputs)),
        )
    body = generic.regions[0].blocks[0]
    body.append_to(new.regions[0])
    added = {loop: body.add_argument(ir.IndexType.get(), new.location) for loop in loops}
    for op in indices:
        replace(op, added[op.attributes["dim"].value])
    # The outputs' arguments come last.
    first_output = len(inputs) - len(loops)
    for _ in outputs:
        old = body.arguments[first_output]
        old.replace_all_uses_with(body.add_argument(old.type, new.location))
        body.erase_argument(first_output)
    replace(generic, *new.results)
    return new


def _iota(generic: Any, loop: int) -> Any:
    size = next(
        size_of(operand, axes.index(f"d{loop}"))
        for operand, axes in zip(generic.operands, indices_of(generic), strict=True)
        if f"d{loop}" in axes
    )
    op = create("tensor.generate", [size], [ir.Type.parse("tensor<?xindex>")], regions=1)
    with inside(block := op.regions[0].blocks.append(size.type)):
        create("tensor.yield", list(block.arguments))
    return op.result
