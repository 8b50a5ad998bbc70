"""`Fragment.map`, whose side effects happen once for each element.

Several threads hold each element of a broadcast fragment. All of them compute a pure function.
Any other runs in one of them, the element's owner, which passes the result to the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, poison
from nvdsl.ir.trace import WARPGROUP, Scope, current
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import common_dtype, convert, python_float, typed
from nvdsl.language.core.effects import impure_ops
from nvdsl.language.core.indices import lane_idx, thread_rank
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.fragments.access import load_fragment
from nvdsl.language.fragments.fragment import Fragment, FragmentLayout
from nvdsl.language.memory.allocation import shared
from nvdsl.language.target import device_target
from nvdsl.language.threads.warps import shuffle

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
        if all(result is None for result in results):
            return None
        if odd := [x for x in results if not values.is_number(x) or values.common_layout([x])]:
            raise CompileError(
                f"the function gives {values.describe(odd[0])} for one element",
                "Return one number, or nothing.",
            )
        dtype, weak = common_dtype(results)
        scalars = [python_float(x) if weak else convert(x, dtype) for x in results]
        return values.from_elements(scalars, layout)

    if layout.rows > 1 and layout.columns > 1:
        return apply()
    changed = current().surroundings.watch(function)
    result = _once(apply, layout)
    if name := changed():
        raise CompileError(
            f"the function changes `{name}`, and would do so in each of the several threads that "
            f"hold an element of {layout}",
            "Return a value for each element, or write to a tensor, as with nv.atomic_add.",
        )
    return result


def _once(apply: Callable[[], Any], layout: FragmentLayout) -> Any:
    trace, is_owner = current(), raw(layout.is_owner())
    draft = create("scf.if", [is_owner], regions=2)
    scope = trace.enter(body := draft.regions[0].blocks.append())
    result = apply()
    yielded = [] if result is None else [raw(result)]
    create("scf.yield", yielded)
    trace.leave(scope)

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
    scope = trace.enter(branch.regions[1].blocks.append())
    create("scf.yield", list(map(poison, kinds)))
    trace.leave(scope)
    if result is None:
        return None
    mapped = wrap(branch.results[0], result.dtype, layout, weak=result._weak)
    return _FromOwners(mapped) if effects else mapped


class _FromOwners(Fragment):
    """The owners' values in every holder. They are passed on only if something uses them."""

    def __init__(self, owned: Fragment) -> None:
        self.dtype, self._layout, self._weak = owned.dtype, owned._layout, owned._weak
        self._owned, self._scope = owned, owned._scope

    @functools.cached_property
    def _mlir(self) -> Any:
        owned, layout, trace = convert(self._owned, self.dtype), self._layout, current()
        # Straight after the function, where all the holders are.
        after = ir.InsertionPoint.after(raw(owned).owner)
        with trace.inside(Scope(trace, self._scope, after)):
            if layout.rows == 1 and layout.scope == "warpgroup":
                return raw(_across_warps(owned))
            owner = lane_idx & (0b11100 * (layout.rows > 1) | 0b11 * (layout.columns > 1))
            return raw(shuffle(owned, owner))


def _across_warps(row: Fragment) -> Any:
    groups = -(-device_target("a fragment").threads // WARPGROUP)
    slot = shared((groups, *row.shape), row.dtype)[thread_rank // WARPGROUP]
    row.store(slot)
    return load_fragment(slot, (0, 0), row.shape)
