"""The GPU that the simulator stands for, and its address map."""

from nvdsl.device import DeviceInfo

H100 = DeviceInfo(
    kind="sim",
    index=0,
    name="Simulated NVIDIA H100 SXM",
    compute_capability=(9, 0),
    sm_count=132,
    memory_bytes=80 << 30,
    l2_bytes=50 << 20,
    max_threads_per_block=1024,
    max_threads_per_sm=2048,
    max_block=(1024, 1024, 64),
    max_grid=(2**31 - 1, 65535, 65535),
    max_shared_bytes_per_block=227 << 10,
    shared_bytes_per_sm=228 << 10,
    registers_per_sm=65536,
)
MAX_BLOCKS_PER_SM = 32
MAX_CLUSTER_SIZE = 16
MAX_STACK_BYTES = 512 << 10

#: The system keeps the first kilobyte of each block's shared memory.
SHARED_START = 1024
#: A matrix descriptor has 18 bits for a shared address.
SHARED_END = 1 << 18
#: Above this bit, a shared::cluster address has its block's rank plus one; 0 is the thread's own.
RANK_SHIFT = 24
PARAM_START = 0x200
CONST_START = 0x100

#: Device addresses lie above all that a host process can have, so the two cannot be confused.
DEVICE_START = 1 << 48
WINDOW_BYTES = 1 << 32
#: Each state space's window among generic addresses (PTX manual, "Generic Addressing").
WINDOWS = {
    space: DEVICE_START + WINDOW_BYTES * index
    for index, space in enumerate(("shared", "local", "param", "const"), 1)
}
FUNCTIONS_START = DEVICE_START + 8 * WINDOW_BYTES
HEAP_START = DEVICE_START + 16 * WINDOW_BYTES
