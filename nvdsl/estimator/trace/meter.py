"""What a trace has cost. It is counted, not timed, so that an estimate is the same everywhere."""

from __future__ import annotations

from nvdsl.errors import EstimateError
from nvdsl.estimator.sass.flow import BasicBlock, Step
from nvdsl.estimator.sass.operands import size
from nvdsl.estimator.trace.groups import Group
from nvdsl.estimator.trace.inputs import Inputs

#: The unit is one lane of an array operation. Python takes this long for an instruction or a block.
TASK_WORK = 300
_VISIT_WORK = 3000
#: A few seconds' worth.
MAX_WORK = 500_000_000
#: The basic blocks of all the replayed warps together.
MAX_VISITS = 1 << 25
_MAX_TILES = 100_000


class OverBudget(Exception):
    """Fewer blocks must be traced."""


class Meter:
    def __init__(self) -> None:
        self.budget: int | None = None
        #: The part that grows with the number of blocks, and the part that does not.
        self.lanes = self.steps = 0
        self._limit, self._tiles = MAX_WORK, 0

    def note_tiles(self) -> None:
        """A persistent kernel's tiles are slow to trace, but it is no endless loop."""
        self._limit = 5 * MAX_WORK

    def note_scheduler(self, inputs: Inputs, step: Step, tiles: int) -> None:
        """Fewer blocks would only draw more tiles each."""
        self._tiles += tiles
        if self._tiles > _MAX_TILES:
            raise EstimateError(
                f"`{inputs.name}` is too long to estimate: this hands out work more than "
                f"{_MAX_TILES:,} times",
                "Estimate a smaller problem.",
                step.instruction.place,
            )
        self.budget = None
        self.note_tiles()

    @property
    def total(self) -> int:
        return self.lanes + self.steps

    def add_copy(self, g: Group) -> None:
        self.steps += _VISIT_WORK + 2 * TASK_WORK * len(g.values)
        self.lanes += sum(map(size, g.values.values()))

    def add_visit(self, g: Group, block: BasicBlock, tasks: int) -> None:
        self.steps += _VISIT_WORK + TASK_WORK * tasks
        if self.budget and self.lanes > self.budget:
            raise OverBudget
        if self.total > self._limit:
            raise too_long(g.inputs, block, "and its branches or addresses do not repeat steadily")


def too_long(inputs: Inputs, block: BasicBlock, why: str = "") -> EstimateError:
    why = why or f"through more than {MAX_VISITS:,} basic blocks on one SM"
    return EstimateError(
        f"`{inputs.name}` is too long to estimate: this loop runs many times, {why}",
        "Estimate a smaller problem. If the loop is endless, the simulator will say why.",
        block.last.place,
    )
