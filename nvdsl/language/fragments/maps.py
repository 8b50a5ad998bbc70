"""`Fragment.map`, whose side effects happen once for each element.

Several threads hold each element of a replicated layout. All of them compute a pure function.
Any other runs in one of them, the element's owner, which passes the result to the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import create, inside, poison
from nvdsl.ir.trace import current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import common_dtype, convert, python_float, typed
from nvdsl.language.core.effects import impure_ops
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.fragments.conversion import from_owners
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.threads.warps import map_numbers

#: Ops that wait for other threads, and so cannot run in the owners alone.
_COLLECTIVE = (
    *("gpu.barrier", "nvvm.bar", "nvvm.cluster_", "nvvm.shfl", "nvvm.vote", "nvvm.match"),
    *("nvvm.redux", "nvvm.elect"),
)


def map_fragment(function: Callable[..., Any], fragments: Sequence[Any]) -> Any:
    layout = values.common_layout(fragments)
    operands = [values.elements(values.broadcast(typed(x), layout)) for x in fragments]

    def apply() -> Any:
        try:
            results = [function(*scalars) for scalars in zip(*operands, strict=True)]
        except CompileError as error:
            # Python's own functions take run-time values only where a kernel's text calls them.
            if getattr(function, "__module__", None) in ("builtins", "math"):
                error.remedy = (
                    f"Call it from a lambda, as in f.map(lambda v: {function.__name__}(v))."
                )
            raise
        return _collected(results, layout)

    if not layout.is_replicated:
        return apply()
    changed = current().python_state.watch(function)
    result = _once(apply, layout)
    if name := changed():
        raise CompileError(
            f"the function changes `{name}`, and would do so in each of the several threads that "
            f"hold an element of {layout}",
            "Return a value for each element, or write to a tensor, as with nv.atomic_add.",
        )
    return result


def _collected(results: Sequence[Any], layout: FragmentLayout) -> Any:
    """Each element's results, as a fragment for each number in them."""
    first = results[0]
    if all(result is None for result in results):
        return None
    if isinstance(first, tuple) and all(
        type(r) is type(first) and len(r) == len(first) for r in results
    ):
        parts = [_collected(part, layout) for part in zip(*results, strict=True)]
        return tuple.__new__(type(first), parts)
    if odd := [x for x in results if not values.is_number(x) or values.common_layout([x])]:
        raise CompileError(
            f"the function gives {values.describe(odd[0])} for one element",
            "Return a number, a tuple of numbers or nothing, alike for every element.",
        )
    dtype, weak = common_dtype(results)
    scalars = [python_float(x) if weak else convert(x, dtype) for x in results]
    return values.from_elements(scalars, layout)


def _once(apply: Callable[[], Any], layout: FragmentLayout) -> Any:
    is_owner = raw(layout.is_owner())
    yielded: list[Any] = []
    draft = create("scf.if", [is_owner], regions=2)
    with inside(body := draft.regions[0].blocks.append()):
        result = apply()
        map_numbers(lambda part: yielded.extend([] if part is None else [raw(part)]), result)
        create("scf.yield", yielded)

    impure = {op.name for op in impure_ops(body.operations)}
    effects = {name for name in impure if not name.startswith(_COLLECTIVE)}
    if effects and effects != impure:
        raise CompileError(
            f"one thread runs this function for each element of {layout}, since it has side "
            "effects, but it also waits for other threads",
            "Move the shuffle, vote or barrier out of the function.",
        )
    # An op's results are fixed when it is made, and only now are they known.
    kinds = [mlir.type for mlir in yielded]
    condition = is_owner if effects else raw(values.constant(True, types.bool_))
    branch = create("scf.if", [condition], kinds, regions=2)
    body.append_to(branch.regions[0])
    draft.erase()
    with inside(branch.regions[1].blocks.append()):
        create("scf.yield", list(map(poison, kinds)))
    outputs = iter(branch.results)

    def outside(part: Any) -> Any:
        if part is None:
            return None
        mapped = wrap(next(outputs), part.dtype, layout, weak=part._weak)
        return from_owners(mapped) if effects else mapped

    return map_numbers(outside, result)
