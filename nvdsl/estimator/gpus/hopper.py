"""The H100."""

from nvdsl.estimator.gpus.parameters import Evidence, Gpu

H100 = Gpu(
    name="H100 SXM",
    target="sm_90a",
    evidence=Evidence(54, 0.074, 0.217),
    # It varies by chip. Accel-Sim's probe, like cuBLAS, finds 120 SMs for clusters of eight.
    gpcs=(10, 16, 16, 18, 18, 18, 18, 18),
    # NVIDIA's boost clock, then fitted. FlashMLA reports 1,600 under load, and DeepGEMM 1,300.
    clocks=((0.05, 1980), (0.3, 1755), (0.6, 1600), (1.0, 1400)),
    launch_us=2.1,  # ThunderKittens, in a stream
    dependent_launch_us=1.3,  # ThunderKittens, in a graph: the least that is published
    timer_us=3.8,  # fitted
    block_latency=600,  # assumed: about a trip to L2 and back for each of the exit and the start
    block_interval=132,  # assumed: one block a cycle for the whole GPU
    # NVIDIA's table of instruction throughputs, and the stall counts that ptxas gives.
    pipe_intervals={"fma": 1, "imad": 2, "alu": 2, "xu": 8, "fp64": 2, "uniform": 2},
    pipe_latencies={"xu": 19, "fp64": 8, "other": 20},  # FlashGPU-Sim; the other two assumed
    operand_cycles=2,  # fitted
    branch_latency=12,  # FlashGPU-Sim
    tensor_flops=4096,  # NVIDIA
    mma_rates={"tf32": 1 / 2, "f64": 1 / 16, "i8": 2, "f8": 2, "f8 to f16": 2, "b1": 16},  # NVIDIA
    mma_sync_share=0.63,  # ThunderKittens
    wgmma_latency=65,  # FlashGPU-Sim
    wgmma_queue=6,  # FlashGPU-Sim
    wgmma_register_share=0.6,  # fitted; FlashGPU-Sim has 0.5, and other pressure on dispatch
    l1_bytes=256 << 10,  # NVIDIA
    shared_latency=24,  # cuda_study's 28.6, less the issue of the load and of its use
    l1_latency=32,  # gpu-benches
    lsu_queue=32,  # assumed
    global_interval=2,  # fitted
    remote_latency=180,  # Luo et al.
    remote_tb_per_s=3.27,  # Luo et al.
    mbarrier_poll_latency=36,  # FlashGPU-Sim
    mbarrier_latency=52,  # FlashGPU-Sim
    named_barrier_latency=37,  # FlashGPU-Sim
    tma_interval=33,  # FlashGPU-Sim
    tma_latency=105,  # Luo et al.
    sm_read_rate=64,  # FlashGPU-Sim
    sm_write_rate=32,  # h100_gemm's Nsight Compute reports: a count over its share of the peak
    l2_bytes=40 << 20,  # gpu-benches: the latency nears DRAM's from here, though there are 50 MiB
    l2_dirty_bytes=10 << 20,  # assumed
    l2_tb_per_s=10,  # h100_gemm's reports, for sectors that many SMs read
    l2_requests_per_ns=91,  # h100_gemm's reports
    l2_latency=280,  # gpu-benches
    l2_slices=80,  # h100_gemm's reports
    burst_cycles=1000,  # fitted
    loaded_latency=1,  # fitted
    atomic_interval=2,  # assumed
    dram_latency=665,  # gpu-benches
    dram_read_tb_per_s=3.24,  # fast.cu
    dram_copy_tb_per_s=3.01,  # quack
)
