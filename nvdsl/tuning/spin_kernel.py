"""A kernel that keeps a stream busy, and touches no cache."""

from nvdsl.jit.kernels import kernel
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.threads.synchronization import sleep

NAP_NANOSECONDS = 20_000


@kernel
def hold_stream(on_its_device: Tensor, naps: int) -> None:
    for _ in range(naps):
        sleep(NAP_NANOSECONDS)
