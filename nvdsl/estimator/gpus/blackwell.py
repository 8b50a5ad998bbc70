"""The B200. FlashGPU-Sim measured some of its figures on a B300, whose SM is nearly the same."""

from dataclasses import replace

from nvdsl.estimator.gpus.hopper import H100
from nvdsl.estimator.gpus.parameters import Evidence

B200 = replace(
    H100,
    name="B200",
    target="sm_100a",
    evidence=Evidence(29, 0.066, 0.278),
    gpcs=(*[18] * 6, 20, 20),  # NVIDIA's 148 SMs in 8 GPCs; how they lie is assumed
    clocks=((0.05, 1965), (0.3, 1850), (0.7, 1450), (1.0, 1150)),  # NVIDIA's boost, then fitted
    launch_us=3.2,  # FlashGPU-Sim, for an empty kernel
    timer_us=5.5,  # fitted
    block_interval=148,  # assumed: one block a cycle for the whole GPU
    pipe_intervals={**H100.pipe_intervals, "tmem": 0.5},  # FlashGPU-Sim, for each register
    pipe_latencies={**H100.pipe_latencies, "tmem": 28},  # FlashGPU-Sim
    tensor_flops=8192,  # NVIDIA
    mma_sync_share=0.25,  # assumed
    tcgen05_latency=104,  # microbench-blackwell
    tcgen05_pair_latency=40,  # microbench-blackwell
    tcgen05_queue=6,  # assumed: as for wgmma
    l1_latency=39,  # FlashGPU-Sim
    sm_read_rate=81,  # microbench-blackwell: the most that CUTLASS loads on one SM
    l2_bytes=100 << 20,  # assumed: the same share of its 126 MiB as on the H100
    l2_tb_per_s=19.6,  # FlashGPU-Sim
    l2_requests_per_ns=218,  # assumed: the H100's, by the ratio of the slices
    l2_slices=192,  # FlashGPU-Sim
    l2_latency=295,  # AI_kernels
    dram_latency=860,  # AI_kernels
    dram_read_tb_per_s=7.2,  # microbench-blackwell
    dram_copy_tb_per_s=7.2,  # fitted
)
