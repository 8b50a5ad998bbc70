"""Lowers the wgmmas that follow each other on one accumulator to a single piece of inline PTX.

The stock lowering makes a piece for each, with up to 128 tied registers, and LLVM's time grows with
their number. The instructions are the same.
"""

from __future__ import annotations

import re
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, cast
from nvdsl.ir.rewriting import defining_op, find_ops, replace
from nvdsl.ir.tensor_cores import Wgmma

OP = "nvvm.wgmma.mma_async"
_CAST = "builtin.unrealized_conversion_cast"


def fuse_chains(module: Any) -> None:
    """A chain starts at a cast from a vector. Any other wgmma is left to the stock lowering."""
    starts = [op for op in find_ops(module, OP) if _vector_of(op) is not None and _qualifiers(op)]
    for first in starts:
        chain, qualifiers = [first], _qualifiers(first)
        while (following := _following(chain[-1])) and _qualifiers(following) == qualifiers:
            chain.append(following)
        assert qualifiers is not None
        sources = [(op.operands[1], op.operands[2]) for op in chain]
        with before(first):
            d = qualifiers.as_inline_ptx(
                _vector_of(first), sources, _word(first, "scaleD") == "one"
            )
            replace(chain.pop(), cast(d, first.result.type))
        for op in reversed(chain):
            op.erase()


def _vector_of(op: Any) -> Any:
    source = defining_op(op.operands[0])
    is_cast = source is not None and source.name == _CAST and len(source.operands) == 1
    is_vector = is_cast and isinstance(source.operands[0].type, ir.VectorType)
    return source.operands[0] if is_vector else None


def _following(op: Any) -> Any:
    """The very next op, if it is a wgmma that adds to the result of `op`, and its only user."""
    users = [use.owner.operation for use in op.result.uses]
    is_next = users == [ir.InsertionPoint.after(op).ref_operation]
    return (
        users[0] if is_next and users[0].name == OP and _word(users[0], "scaleD") == "one" else None
    )


def _word(op: Any, name: str) -> str:
    return str(op.attributes[name]).partition("<")[2][:-1]


def _qualifiers(op: Any) -> Wgmma | None:
    """None for the forms that nvdsl does not trace."""
    scales = {_word(op, "scaleA"), _word(op, "scaleB")}
    d, a, b = (_word(op, f"type{operand}") for operand in "DAB")
    if scales != {"one"} or "satfinite" in op.attributes or a == "b1" or d == "f16":
        return None
    shape = tuple(map(int, re.findall(r"\d+", _word(op, "shape"))))
    return Wgmma(shape, d, a, b, _word(op, "layoutA") == "row", _word(op, "layoutB") == "col")
