"""Tells the `linalg.generic`s on which the sparse compiler would crash, or compute wrongly."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.ir.rewriting import children, defining_op
from nvdsl.runner.tensors.types import block_sides, indices_of, is_sparse

_ZERO_IS_NEUTRAL = (".addf", ".addi", ".add", ".subf", ".subi", ".sub", ".ori", ".xori")
_PRODUCTS = (".mul", ".div", ".and", ".sh")


def unusable_blocks(generic: Any) -> list[int]:
    """The positions of the block-sparse operands that need another format.

    `sparse-reinterpret-map` splits the loops by the blocks. That fails if another sparse operand
    has other blocks, or if an axis has only one.
    """
    kinds = [operand.type for operand in generic.operands]
    splits = {
        frozenset((indices[axis], side) for axis, side in block_sides(kind).items())
        for kind, indices in zip(kinds, indices_of(generic), strict=True)
        if is_sparse(kind)
    }
    return [
        position
        for position, kind in enumerate(kinds)
        if any(
            len(splits) > 1 or kind.shape[axis] == side for axis, side in block_sides(kind).items()
        )
    ]


def is_lowered_rightly(generic: Any) -> bool:
    body = children(generic)[:-1]
    # With these the file says itself what an absent entry means.
    if any(op.name.startswith("sparse_tensor.") for op in body):
        return True
    return _may_skip_zeros(generic) and not (
        any(map(_is_misread, body)) or _adds_a_broadcast(generic)
    )


def _adds_a_broadcast(generic: Any) -> bool:
    """Whether a term of the sum lacks a loop, as in `a[i, j] + b[j]`, which crashes it."""
    *inputs, _ = (frozenset(re.findall(r"d\d+", " ".join(each))) for each in indices_of(generic))
    loops = frozenset(f"d{n}" for n in range(len(generic.attributes["iterator_types"])))
    arguments = generic.regions[0].blocks[0].arguments
    #: For each value, the loops of each of its terms.
    terms = {value: {own} for value, own in zip(arguments, (*inputs, loops), strict=True)}
    *body, end = children(generic)
    for op in body:
        operands = [terms.get(value, {frozenset()}) for value in op.operands] or [{frozenset()}]
        if any(part in op.name for part in _PRODUCTS):
            own = {left | right for left in operands[0] for right in operands[-1]}
        elif op.name.endswith(_ZERO_IS_NEUTRAL):
            own = set().union(*operands)
        else:
            own = {term for each in operands for term in each if term} or {frozenset()}
        terms.update(dict.fromkeys(op.results, own))
    total = terms.get(end.operands[0], set())
    return any(total) and total != {loops}


def _may_skip_zeros(generic: Any) -> bool:
    """The sparse compiler leaves an output as it is where it takes the new value for zero.

    That is right for `x += a * b`, and for an output that it first clears. It is not for `x *= a`.
    """
    old = generic.regions[0].blocks[0].arguments[-1]
    is_reduction = "reduction" in str(generic.attributes["iterator_types"])
    if not is_reduction and (not any(old.uses) or is_sparse(generic.operands[-1].type)):
        return True
    update = defining_op(children(generic)[-1].operands[0])
    if update is None or not update.name.endswith(_ZERO_IS_NEUTRAL) or len(list(old.uses)) != 1:
        return False
    return old in list(update.operands)[: 1 if ".sub" in update.name else 2]


def _is_misread(op: Any) -> bool:
    """A comparison is taken for false on two zeros, and a choice between arguments may abort."""
    if op.name == "arith.select":
        return all(defining_op(value) is None for value in list(op.operands)[1:])
    return bool(
        re.search(r"= arith.cmp. (\w?(eq|le|ge)|ord|true),", op.get_asm(use_local_scope=True))
    )
