"""Tries a launch with the kernel's checked build, before the code that ships is run.

The trial has its own copy of each allocation that it touches, and holds back what it prints. So it
leaves nothing behind, unless a check fails. Any other fault is left for the launch itself to find.
"""

from __future__ import annotations

import copy
import ctypes
import weakref

from nvdsl.errors import KernelError
from nvdsl.sim.engine.launch import Launch
from nvdsl.sim.engine.program import Kernel, Program
from nvdsl.sim.engine.scheduler import Outcome
from nvdsl.sim.isa.library import CheckFailed
from nvdsl.sim.memory.heap import Allocation, Heap

#: The checks take steps of their own.
_STEP_ALLOWANCE = 2

_checked_kernels: weakref.WeakKeyDictionary[Kernel, Kernel] = weakref.WeakKeyDictionary()


class _ScratchHeap(Heap):
    def __init__(self, heap: Heap) -> None:
        vars(self).update(vars(heap), allocations=list(heap.allocations))
        self._copies: dict[Allocation, Allocation] = {}

    def at_or_below(self, address: int) -> Allocation | None:
        original = super().at_or_below(address)
        if original and original not in self._copies:
            self._copies[original] = own = copy.copy(original)
            own.data, own.written = original.data.copy(), copy.copy(original.written)
        return original and self._copies[original]


def try_checked_build(launch: Launch) -> None:
    """Raises, or reports, the first check that fails."""
    kernel, data = launch.kernel, launch.parameters.data
    checked = kernel.program.image.checked
    values = [data[at : at + each.nbytes] for each, at in kernel.parameters.items()]
    image = checked and checked.image_for(launch.shape.grid, list(map(bytes, values)))
    if not (checked and image):
        return
    if kernel not in _checked_kernels:
        _checked_kernels[kernel] = Program(image, launch.heap, kernel.program.gpu).kernel(
            kernel.name
        )
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    trial = Launch(
        _checked_kernels[kernel], launch.shape, ctypes.addressof(pointers), launch.number, None
    )
    trial.grid_workspace = launch.grid_workspace
    printed: list[str] = []
    trial.heap, trial.print = _ScratchHeap(launch.heap), printed.append
    trial.checks_races, trial.step_limit = False, launch.step_limit * _STEP_ALLOWANCE
    trial.traps = frozenset()
    try:
        # A trial that only waits, as it may for another stream, is given up.
        changes = None
        while trial.advance() is Outcome.BUSY and changes != trial.changes:
            changes = trial.changes
    except CheckFailed as failure:
        error = checked.error(*failure.arguments)
        error.block, error.thread = failure.block, failure.thread
        error.cause += f", in thread {error.thread} of block {error.block}"
        if not launch.on_fault:
            launch.print("".join(printed))
            raise error from None
        launch.report(error)
    except KernelError:
        return
