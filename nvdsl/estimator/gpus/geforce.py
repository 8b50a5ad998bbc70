"""The RTX 4090 and 5090. Their tensor cores accumulate in f32 at half the rate of f16."""

from dataclasses import replace

from nvdsl.estimator.gpus.hopper import H100
from nvdsl.estimator.gpus.parameters import Evidence

# NVIDIA's Ada and RTX Blackwell white papers. The FP64 pipes do an f64 MMA.
_RATES = {"f16 to f16": 2, "tf32": 1 / 2, "f64": 1 / 128, "i8": 4, "f8": 2, "f8 to f16": 4}

RTX_4090 = replace(
    H100,
    name="RTX 4090",
    target="sm_89",
    evidence=Evidence(4, 0.064, 0.1),
    gpcs=(10, 10, *[12] * 9),  # NVIDIA's 128 SMs. With no clusters only the sum matters
    clocks=((0.05, 2520), (1.0, 2520)),  # NVIDIA's boost clock. Most cards run faster
    block_latency=330,  # assumed: the A100's
    block_interval=128,  # assumed: one block a cycle for the whole GPU
    # NVIDIA's table of instruction throughputs.
    pipe_intervals={"fma": 1, "imad": 2, "alu": 2, "xu": 8, "fp64": 64, "uniform": 2},
    tensor_flops=512,  # NVIDIA
    mma_rates=_RATES | {"i4": 8, "b1": 32},  # NVIDIA
    mma_sync_share=1,  # NVIDIA: there is no other instruction
    l1_bytes=128 << 10,  # NVIDIA
    shared_interval=2,  # fitted; NVIDIA draws half as many load and store units as in the H100
    l1_latency=40,  # AI_kernels
    l2_bytes=72 << 20,  # NVIDIA
    l2_tb_per_s=4.9,  # cuda_microbenchmark
    l2_latency=296,  # AI_kernels
    l2_slices=48,  # cuda_microbenchmark
    dram_latency=636,  # AI_kernels
    dram_read_tb_per_s=0.96,  # assumed: 95% of NVIDIA's 1.008
    dram_copy_tb_per_s=0.9,  # assumed: 89% of it, as on the A100 and H100
)

RTX_5090 = replace(
    RTX_4090,
    name="RTX 5090",
    target="sm_120a",
    evidence=Evidence(6, 0.058, 0.123),
    gpcs=(14, 14, 14, *[16] * 8),  # NVIDIA's 170 SMs in 11 GPCs; how they lie is assumed
    clocks=((0.6, 2790), (1.0, 2400)),  # fitted, to a card that was limited to 400 W
    block_interval=170,  # assumed: one block a cycle for the whole GPU
    mma_rates=_RATES | {"scaled f8": 4, "scaled f4": 8},  # NVIDIA
    l1_latency=44,  # AI_kernels
    l2_bytes=96 << 20,  # NVIDIA
    l2_tb_per_s=6.5,  # assumed: the RTX 4090's, by the ratio of the slices
    l2_requests_per_ns=120,  # assumed likewise
    l2_latency=360,  # AI_kernels
    l2_slices=64,  # assumed: the RTX 4090's, by the ratio of the buses
    dram_latency=936,  # AI_kernels
    dram_read_tb_per_s=1.7,  # assumed: 95% of NVIDIA's 1.792
    dram_copy_tb_per_s=1.6,  # assumed: 89% of it
)
