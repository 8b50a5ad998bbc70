"""The A100 with 80 GB. That with 40 differs only in its DRAM, which is a fifth slower."""

from dataclasses import replace

from nvdsl.estimator.gpus.hopper import H100
from nvdsl.estimator.gpus.parameters import Evidence

A100 = replace(
    H100,
    name="A100 SXM 80GB",
    target="sm_80",
    evidence=Evidence(25, 0.113, 0.456),
    gpcs=(14, 14, 16, 16, 16, 16, 16),  # NVIDIA's 108 SMs. With no clusters only the sum matters
    clocks=((0.05, 1410), (0.5, 1410), (1.0, 1260)),  # NVIDIA's boost clock, then fitted
    block_latency=330,  # fitted
    block_interval=108,  # assumed: one block a cycle for the whole GPU
    # NVIDIA's table of instruction throughputs.
    pipe_intervals={"fma": 2, "imad": 2, "alu": 2, "xu": 8, "fp64": 4, "uniform": 2},
    tensor_flops=2048,  # NVIDIA
    mma_rates={"tf32": 1 / 2, "f64": 1 / 16, "i8": 2, "i4": 4, "b1": 16},  # NVIDIA
    mma_sync_share=1,  # NVIDIA: there is no other instruction
    l1_bytes=192 << 10,  # NVIDIA
    l1_latency=33,  # gpu-benches
    l2_bytes=32 << 20,  # gpu-benches: the rate is halfway to DRAM's here, though there are 40 MiB
    l2_dirty_bytes=8 << 20,  # assumed
    l2_tb_per_s=5.4,  # gpu-benches
    l2_requests_per_ns=80,  # assumed: the H100's, by the ratio of the clocks
    l2_latency=206,  # gpu-benches
    l2_slices=80,  # NVIDIA
    dram_latency=552,  # gpu-benches
    dram_read_tb_per_s=1.9,  # fitted
    dram_copy_tb_per_s=1.74,  # gpu-benches
)
