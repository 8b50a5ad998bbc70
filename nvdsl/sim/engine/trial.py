"""Trials: runs of a launch with another build of its kernel, before the launch itself.

A trial has its own copy of each allocation that it touches, and holds back what it prints. So it
leaves nothing behind. Any fault but a failed check is left for the launch itself to find.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import weakref
from collections.abc import Callable

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.launch import Launch
from nvdsl.sim.engine.program import Kernel, Program
from nvdsl.sim.engine.scheduler import Outcome
from nvdsl.sim.isa.library import CheckFailed
from nvdsl.sim.memory.heap import Allocation, Heap
from nvdsl.sim.ptx.scalars import Array

#: The checks take steps of their own.
_STEP_ALLOWANCE = 2
#: So do a debug build's notes, which can outnumber a small loop's instructions.
_STEP_ALLOWANCE_FOR_NOTES = 64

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

    def write_back(self) -> None:
        for original, own in self._copies.items():
            # An allocation may be host memory that can only be read.
            np.copyto(original.data, own.data, where=original.data != own.data)


def try_checked_build(launch: Launch) -> None:
    """Raises, or reports, the first check that fails."""
    kernel, checked = launch.kernel, launch.kernel.program.image.checked
    image = checked and checked.image_for(launch.shape.grid, list(map(bytes, _parameters(launch))))
    if not (checked and image):
        return
    if kernel not in _checked_kernels:
        _checked_kernels[kernel] = Program(image, launch.heap, kernel.program.gpu).kernel(
            kernel.name
        )
    printed: list[str] = []
    try:
        _run(_trial(launch, _checked_kernels[kernel], printed.append))
        return
    except CheckFailed as failure:
        error = checked.error(*failure.arguments)
        error.block, error.thread = failure.block, failure.thread
    except KernelError:
        return
    error.cause += f", in thread {error.thread} of block {error.block}"
    if launch.on_fault:
        launch.report(error)
        return
    if launch.on_stop:
        # The launch itself will not run, and its breakpoints may show what led here.
        again = _trial(launch, _checked_kernels[kernel], launch.print)
        again.on_stop = launch.on_stop
        with contextlib.suppress(CheckFailed):
            _run(again)
    else:
        launch.print("".join(printed))
    raise error


def take_results_from(launch: Launch, shipped: Kernel) -> None:
    """Makes a debug build's launch end with the results of the code that ships.

    Breakpoints can change which products LLVM fuses with sums, and the order of atomics.
    """
    trial = _trial(launch, shipped, lambda text: None)
    assert isinstance(trial.heap, _ScratchHeap)
    with contextlib.suppress(KernelError):
        if _run(trial) is Outcome.DONE:
            launch.set_results = trial.heap.write_back
            launch.step_limit *= _STEP_ALLOWANCE_FOR_NOTES


def _trial(launch: Launch, kernel: Kernel, write: Callable[[str], object]) -> Launch:
    values = _parameters(launch)
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    trial = Launch(kernel, launch.shape, ctypes.addressof(pointers), launch.number, None)
    trial.grid_workspace, trial.traps = launch.grid_workspace, frozenset()
    trial.heap, trial.print = _ScratchHeap(launch.heap), write
    trial.checks_races, trial.step_limit = False, launch.step_limit * _STEP_ALLOWANCE
    return trial


def _run(trial: Launch) -> Outcome:
    """A trial that only waits, as it may for another stream, is given up."""
    changes = None
    while (outcome := trial.advance()) is Outcome.BUSY and changes != trial.changes:
        changes = trial.changes
    return outcome


def _parameters(launch: Launch) -> list[Array]:
    data = launch.parameters.data
    return [data[at : at + each.nbytes] for each, at in launch.kernel.parameters.items()]
