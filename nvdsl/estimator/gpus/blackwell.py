"""The B200."""

from dataclasses import replace

from nvdsl.estimator.gpus.hopper import H100

B200 = replace(
    H100,
    name="B200",
    target="sm_100a",
    evidence=None,
    gpcs=(*[18] * 6, 20, 20),  # NVIDIA's 148 SMs in 8 GPCs; how they lie is assumed
    clocks=((0.05, 1965), (0.3, 1755), (0.6, 1600), (1.0, 1400)),  # NVIDIA's boost, then assumed
    block_interval=148,  # assumed: one block a cycle for the whole GPU
    tensor_flops=8192,  # NVIDIA
    mma_sync_share=0.25,  # assumed
    l2_bytes=100 << 20,  # assumed: the same share of its 126 MiB as on the H100
    l2_latency=295,  # AI_kernels
    dram_latency=860,  # AI_kernels
    dram_read_tb_per_s=7.3,  # assumed: 95% of NVIDIA's 7.7
    dram_copy_tb_per_s=6.85,  # assumed: 89% of it
)
