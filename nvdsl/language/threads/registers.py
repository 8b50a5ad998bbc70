"""`setmaxnreg`: warpgroups with different roles share the register file unevenly."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from nvdsl.errors import CompileError, Place
from nvdsl.ir.builder import integer_attribute, nvvm
from nvdsl.ir.trace import WARPGROUP, Scope, current, user_place
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.indices import threads_that_may_reach
from nvdsl.language.target import device_target

GRANULE = 8
_MOST_AT_ENTRY = 248


@dataclass
class RegisterBudget:
    at_entry: int
    #: What each warpgroup holds, as far as the trace can tell.
    held: list[int]
    requests: list[tuple[Scope, int]] = field(default_factory=list)
    is_certain: bool = True
    last_place: Place | None = None

    def check(self) -> None:
        """A warpgroup that asks for more than the others give up waits for ever."""
        if self.is_certain and sum(self.held) > self.at_entry * len(self.held):
            raise CompileError(
                f"the warpgroups ask for {' + '.join(map(str, self.held))} = {sum(self.held)} "
                f"registers a thread, and there are {len(self.held)} x {self.at_entry} = "
                f"{self.at_entry * len(self.held)} to share",
                "Ask for fewer; on a GPU this would hang.",
                self.last_place,
            )


def _budget() -> RegisterBudget:
    trace, target = current(), device_target("nv.set_registers", "setmaxnreg")
    if target.threads % WARPGROUP:
        raise CompileError(
            f"nv.set_registers needs whole warpgroups, and the block has {target.threads} threads",
            f"Launch with a multiple of {WARPGROUP}.",
        )
    share = target.arch.registers_per_sm // (target.threads * (target.blocks_per_sm or 1))
    at_entry = min(share, target.max_registers or share, _MOST_AT_ENTRY) // GRANULE * GRANULE
    # ptxas ignores setmaxnreg unless it knows how many registers the kernel starts with.
    trace.attributes["nvvm.maxnreg"] = integer_attribute(at_entry, 32)
    budget = RegisterBudget(at_entry, [at_entry] * (target.threads // WARPGROUP))
    trace.register_budget = budget
    trace.finishers.append(budget.check)
    return budget


def set_registers(count: int) -> None:
    """Changes how many registers each thread of this warpgroup has: PTX's `setmaxnreg`.

    A producer gives registers up, so that the consumers can take more.

    Args:
        count: From 24 to 256, a multiple of 8, known at compile time.

    Limits:
        The block is a multiple of 128 threads, and whole warpgroups call it. Together they may hold
        no more than they started with: an even share of the SM's 65,536, after the kernel's
        `blocks_per_sm` and `max_registers`. More would hang a GPU, and is refused.

    GPUs:
        sm_90 and later, on an `a` or `f` target.
    """
    device_target("nv.set_registers", "setmaxnreg")
    if static_integer(count, "the register count", 24, 256) % GRANULE:
        raise CompileError(f"the register count is {count}", f"Use a multiple of {GRANULE}.")
    scope = current().scope
    budget = current().register_budget or _budget()
    reaching, decided = threads_that_may_reach(scope)
    groups = reaching.reshape(-1, WARPGROUP)
    if (groups.any(axis=1) != groups.all(axis=1)).any():
        raise CompileError(
            "only part of a warpgroup gets to this nv.set_registers",
            "Call it under a condition on nv.warpgroup_idx alone.",
        )
    enclosing = list(scope.outwards())
    earlier = [before for where, before in budget.requests if where in enclosing]
    held, action = (earlier or [budget.at_entry])[-1], nvvm.SetMaxRegisterAction
    nvvm.setmaxregister(count, action.increase if count >= held else action.decrease)
    budget.requests.append((scope, count))
    budget.is_certain &= decided
    budget.last_place = user_place()
    for group in np.flatnonzero(groups.any(axis=1)):
        budget.held[group] = count
