"""The spin kernel, which keeps a stream busy while the host queues work. It touches no cache."""

from nvdsl.jit.kernels import kernel
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.threads.synchronization import sleep

SLEEP_NANOSECONDS = 20_000


@kernel
def spin(array_on_device: Tensor, sleeps: int) -> None:
    for _ in range(sleeps):
        sleep(SLEEP_NANOSECONDS)
