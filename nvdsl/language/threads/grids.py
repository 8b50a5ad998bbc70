"""Synchronising whole grids: a barrier within one, and programmatic dependent launch between two.

A device sees these instructions in a kernel's PTX, and launches it as they need.
"""

from __future__ import annotations

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, nvvm, only_if, repeat
from nvdsl.ir.trace import current
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.divergence import reaching_threads
from nvdsl.language.core.indices import block_idx, grid_dim, thread_rank
from nvdsl.language.core.types import register_type, u32, u64
from nvdsl.language.core.values import Scalar, raw, wrap
from nvdsl.language.target import device_target
from nvdsl.language.threads.synchronization import sync_threads

#: Where the barrier's counter is, in the workspace that the driver gives each cooperative launch.
_COUNTER_OFFSET = 4
#: The counter's top bit is the barrier's phase. The arrivals of one phase add up to just this.
_PHASE = 1 << 31


def sync_grid() -> None:
    """Waits for the grid, and makes its threads' writes visible: CUDA's `grid.sync()`.

    A kernel that has this call gets a cooperative launch.

    Limits:
        Every thread of the grid calls it, so a branch or a return that parts a block's threads is
        refused. A launch of more than `Kernel.max_resident_blocks` blocks is an `nv.ArgumentError`.
    """
    device_target("nv.sync_grid")
    if not reaching_threads().all():
        raise CompileError(
            "every thread of the grid must call nv.sync_grid, and only some may get here",
            "Call it outside the branch, and ahead of any return.",
        )
    sync_threads()
    with only_if(raw(thread_rank == 0)):
        _arrive_and_wait()
    sync_threads()


def _arrive_and_wait() -> None:
    """One thread for its block, by the protocol of CUDA's cooperative groups."""
    word = register_type(u32)
    high, low = (
        convert(wrap(read(word), u32), u64)
        for read in (nvvm.read_ptx_sreg_envreg1, nvvm.read_ptx_sreg_envreg2)
    )
    counter = raw((high << 32 | low) + _COUNTER_OFFSET)
    others = convert(grid_dim.x * grid_dim.y * grid_dim.z - 1, u32)
    arrival = where(block_idx.x | block_idx.y | block_idx.z == 0, _PHASE - others, 1)

    def access(text: str, *operands: Scalar) -> Scalar:
        # Inline, since LLVM 22 drops the order and scope of most atomics.
        inputs = [counter, *map(raw, operands)]
        result: Scalar = wrap(assembly(text, "=r,l" + ",r" * len(operands), inputs, [word])[0], u32)
        return result

    before = access("atom.release.gpu.add.u32 $0, [$1], $2;", arrival)
    repeat([], lambda: (raw(access("ld.acquire.gpu.u32 $0, [$1];") ^ before < _PHASE), []))


def grid_dependency_wait() -> None:
    """Waits for the stream's previous kernel and its writes: `cudaGridDependencySynchronize()`.

    This is programmatic dependent launch (`griddepcontrol.wait`): a kernel that has this call may
    start before the previous one has ended.

    Limits:
        Before it, write no global memory, and read nothing that earlier kernels write. The
        simulator reports either as a `race`.

    GPUs:
        All. Before sm_90 kernels run in turn, and it is no instruction.
    """
    if device_target("nv.grid_dependency_wait").arch.has("griddepcontrol"):
        current().dependency_waits.append(current().scope)
        nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)


def launch_dependents() -> None:
    """Lets the next kernel start early: `cudaTriggerProgrammaticLaunchCompletion()`.

    That kernel may start once every block has called this or exited, if it has an
    `nv.grid_dependency_wait`. The call (`griddepcontrol.launch_dependents`) publishes no writes.

    GPUs:
        All. Before sm_90 it is no instruction.
    """
    if device_target("nv.launch_dependents").arch.has("griddepcontrol"):
        nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)


def wait_before_exit() -> None:
    """A kernel that skipped its wait could end before the previous one, and so release the next."""
    trace = current()
    if trace.dependency_waits and trace.body not in trace.dependency_waits:
        grid_dependency_wait()
