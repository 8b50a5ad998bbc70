"""The removals that the simulator does not report, each with its reason.

A kernel goes by its first case, and a removal by its kind and which of that kind it is, counted
from the top of the kernel. `*` stands for all of the kind.
"""

NEIGHBOUR = "another barrier, with no access in between that depends on this one, does its work"
ONE_THREAD = "one thread issues what it separates, and program order already holds"
OWN_WAIT = "every thread has waited at the mbarrier itself"
AT_EXIT = "nothing but the exit follows, and a thread that has exited counts as arrived"
NO_REMOTE_WORK = "no block reaches into another after its own mbarrier's phase has ended"
NO_CLUSTER = "no other block uses the mbarriers, and bar.sync orders them within this one"
LATER_FENCE = "a later fence of the same kind covers these mbarriers too"
UNUSED_MBARRIER = "nothing arrives at this mbarrier or waits for it"
NOTHING_IN_FLIGHT = "no bulk copy is in flight"
MERGED_GROUPS = "it merges the two oldest groups, and waits count from the newest"
WHOLE_WGMMA = "one thread may release a stage for its whole warpgroup, as it does in CUTLASS"
CHAINED_WGMMA = "a wgmma needs no fence to add to the accumulator of another of its shape"
WARP_INSTRUCTION = "the .sync.aligned instruction beside it holds the warp's lanes together"
SAME_CONSUMER = "the producer also waits for the other stage that this consumer frees at that point"
ONLY_FOR_SPEED = "it only staggers the warps; the rings of full and empty barriers order the data"
RING_ORDERS_IT = "the tile is next written after the load ring has had this thread's release"
EMPTY_AT_START = "the ring starts empty, so this first wait passes at once"
TAIL_COVERED = "the wait for the ring's last stage follows, and stages are freed in order"
LOCAL_TAIL = "it waits only for the block's own threads, which keep the block alive anyway"
LAST_RELEASE = "the producer has no more to load, and does not wait for the last stage"
NOT_REACHED = "this launch never executes it"
ONE_GROUP = "the next commit takes these copies too, and every wait is for both groups"
WAITED = "a wait just before or after it is for the same copies"
APART = "what follows it uses other shared memory than the copies and reads before it"
BEFORE_WAIT = "every thread waits at an mbarrier next, which orders all that it needs"
SLOT_KEPT = "the word with tensor memory's address is not reused until after another barrier"
OWN_LANES = "each warp reads back only the lanes of tensor memory that it wrote"
LOAD_USED = "the loaded values reach a store before tensor memory is freed or written"
LATER_STORE = "a later `tcgen05.wait::st` comes before anything uses this store"
ONLY_READ = "threads have only read these bytes, and a proxy fence is for their writes"
IDLE_COMMIT = "the products before that commit are known to be done, and nothing uses it later"
SHORT_QUEUE = "the pair takes fewer blocks than its work queue has slots, so none is used again"
PEEKED = "it runs only if an earlier test of the same phase fails, and here that succeeds"
LATER_COMMIT = "the block waits for a later commit of the same thread before it exits"
NOT_REUSED = "this launch does not fill the stage that is then released again"
ONLY_FREED = "the columns are next only freed, which need follow no more than the load's issue"
NO_TCGEN05_FENCE = "Triton emits no `tcgen05.fence` at all, so the simulator asks for none"

_TMA_MATMUL = {
    NEIGHBOUR: "bar.sync 1 4 8 9",
    ONE_THREAD: "bar.sync 5 6 10",
    OWN_WAIT: "bar.sync 7",
    AT_EXIT: "bar.sync 11",
}
_SM80_DOT = {
    ONE_GROUP: "cp.async.commit_group 1 3",
    WAITED: "cp.async.wait_group 2 3 4 5",
    NEIGHBOUR: "bar.sync 2",
}
_ONE_PRODUCT = {BEFORE_WAIT: "bar.sync 4", LOAD_USED: "tcgen05.wait::ld 1"}

#: The kernel is still right without these.
HARMLESS = {
    "nvdsl-ch[23]": {NO_CLUSTER: "fence.mbarrier_init *"},
    "nvdsl-ch4": {NO_CLUSTER: "fence.mbarrier_init *"},
    "nvdsl-ch5": {
        NO_CLUSTER: "fence.mbarrier_init *",
        WARP_INSTRUCTION: "bar.warp *",
        LAST_RELEASE: "mbarrier.arrive 2",
    },
    "nvdsl-ch6": {
        NO_TCGEN05_FENCE: "tcgen05.fence *",
        LATER_FENCE: "fence.mbarrier_init 1 2",
        NEIGHBOUR: "bar.sync 1 2 3 4",
        SHORT_QUEUE: "mbarrier.init 12 16; mbarrier.try_wait 1; mbarrier.arrive 4 5 6 8 9;"
        " bar.warp 1",
        ONLY_READ: "fence.proxy.async *",
        WARP_INSTRUCTION: "bar.warp 2",
    },
    "cuda-tma_multicast-*": {NO_REMOTE_WORK: "barrier.cluster.wait 2"},
    "cuda-matrix_move-*": {WARP_INSTRUCTION: "bar.warp 1"},
    "cuda-cutlass-cooperative": {
        LATER_FENCE: "fence.mbarrier_init 1 2",
        UNUSED_MBARRIER: "mbarrier.init 11",
        ONLY_FOR_SPEED: "mbarrier.try_wait 1",
        TAIL_COVERED: "mbarrier.try_wait 3 4",
        LOCAL_TAIL: "mbarrier.try_wait 12 13",
        CHAINED_WGMMA: "wgmma.fence 2",
        RING_ORDERS_IT: "bar.sync 2",
        NOTHING_IN_FLIGHT: "cp.async.bulk.wait_group 2",
    },
    "cuda-cutlass-pingpong": {
        NO_CLUSTER: "fence.mbarrier_init *",
        UNUSED_MBARRIER: "mbarrier.init 11",
        NOT_REACHED: "mbarrier.try_wait 3",
        ONLY_FOR_SPEED: "mbarrier.try_wait 6 12",
        EMPTY_AT_START: "mbarrier.try_wait 13",
        LOCAL_TAIL: "mbarrier.try_wait 9 10 11 15 16",
        CHAINED_WGMMA: "wgmma.fence 2",
        RING_ORDERS_IT: "bar.sync 3",
        NOTHING_IN_FLIGHT: "cp.async.bulk.wait_group 2",
    },
    "triton-locked_sum": {NEIGHBOUR: "bar.sync 3 4", AT_EXIT: "bar.sync 5"},
    "triton-matmul-*": {MERGED_GROUPS: "cp.async.commit_group 1"},
    "triton-matmul-s8": {NEIGHBOUR: "bar.sync 2"},
    "triton-tma_matmul-plain": _TMA_MATMUL,
    "triton-tma_matmul-cluster": _TMA_MATMUL | {NO_REMOTE_WORK: "barrier.cluster.wait 1"},
    "triton-warp_specialized": {
        UNUSED_MBARRIER: "mbarrier.init 7 9 11 13 15 17 19 21",
        NEIGHBOUR: "bar.sync 1 2 3 4",
        WARP_INSTRUCTION: "bar.warp 2 4 6 8; bar.sync 5 6 14 17",
        NOTHING_IN_FLIGHT: "cp.async.bulk.commit_group 1 2 4 5; cp.async.bulk.wait_group 1 2 4 5",
        OWN_WAIT: "bar.sync 7 9 11",
        ONE_THREAD: "bar.sync 8 10 12 16 19",
        WHOLE_WGMMA: "bar.sync 15 18",
        SAME_CONSUMER: "mbarrier.try_wait 3 4",
        AT_EXIT: "barrier.sync 4",
        NOT_REACHED: "barrier.sync 7 8",
    },
    "triton-attention": {
        NEIGHBOUR: "bar.sync 1 2 4 5 9 10 11 12 13",
        OWN_WAIT: "bar.sync 8",
        ONE_THREAD: "bar.sync 6 7",
        AT_EXIT: "bar.sync 15",
    },
    "triton-device_tensor_map": {
        WARP_INSTRUCTION: "bar.warp 2",
        NOTHING_IN_FLIGHT: "cp.async.bulk.commit_group 1; cp.async.bulk.wait_group 1",
        NEIGHBOUR: "bar.sync 1 2 3",
    },
    "gluon-tma_to_threads-*": {NEIGHBOUR: "bar.sync 1 2", OWN_WAIT: "bar.sync 3"},
    "gluon-threads_to_tma-*": {AT_EXIT: "bar.sync 2"},
    "gluon-copy_with_barrier": {NEIGHBOUR: "bar.sync 2"},
    "gluon-specialized_matmul-*": {
        WHOLE_WGMMA: "bar.sync 1",
        AT_EXIT: "barrier.sync 3 4",
        NOT_REACHED: "barrier.sync 8 9",
        ONE_THREAD: "bar.warp *",
    },
    "cuda-cutlass_sm80": {
        WAITED: "cp.async.commit_group 4; cp.async.wait_all 1",
        NEIGHBOUR: "bar.sync 3 12",
        NOT_REACHED: "bar.sync 4 5 6 7 8 9 10 11",
    },
    "cuda-cutlass_sm100a-mxfp4_mxfp6": {
        LATER_FENCE: "fence.mbarrier_init 1 2 3 4 5",
        UNUSED_MBARRIER: "mbarrier.init 13",
        ONLY_FOR_SPEED: "mbarrier.try_wait 1 26; mbarrier.arrive 6",
        EMPTY_AT_START: "mbarrier.try_wait 2 13 19 27",
        NOT_REACHED: "mbarrier.try_wait 3 5 6 7; mbarrier.arrive 4",
        PEEKED: "mbarrier.try_wait 20 35 36 38",
        LATER_COMMIT: "mbarrier.try_wait 9 10 11",
        TAIL_COVERED: "mbarrier.test_wait 1; mbarrier.try_wait 15 22",
        LOCAL_TAIL: "mbarrier.try_wait 29 30 31",
        WARP_INSTRUCTION: "bar.warp 1 2",
        ONLY_READ: "fence.proxy.async 1 2 3 4 5",
        RING_ORDERS_IT: "bar.sync 3 5",
        NOT_REUSED: "cp.async.bulk.wait_group 1",
        ONLY_FREED: "tcgen05.wait::ld 1",
    },
    "triton-dot_sm80_bf16": {
        MERGED_GROUPS: "cp.async.commit_group 1",
        WAITED: "cp.async.wait_group 2 3 4",
        NEIGHBOUR: "bar.sync 2",
    },
    "triton-dot_sm80_[st]*": _SM80_DOT,
    "triton-dot_sm89_fp8": _SM80_DOT,
    "triton-dot_*sm120_*fp8": {ONE_GROUP: "cp.async.commit_group 1 3"},
    "triton-dot_scaled_sm120_nvfp4": {ONE_GROUP: "cp.async.commit_group 1 3"},
    "triton-dot_scaled_sm120_mxfp4": {ONE_GROUP: "cp.async.commit_group 1 2 4 5"},
    "triton-dot_sm100_*": {
        ONE_GROUP: "cp.async.commit_group 1 3 5",
        LOAD_USED: "tcgen05.wait::ld 1",
        NEIGHBOUR: "barrier.sync 1",
    },
    "triton-dot_sm100_f16": {NEIGHBOUR: "bar.sync 3 4 6 7", BEFORE_WAIT: "bar.sync 5 8"},
    "triton-dot_sm100_stealing": {
        NEIGHBOUR: "bar.sync 2 3 4 5 6 8 9",
        BEFORE_WAIT: "bar.sync 7 10",
        ONLY_READ: "fence.proxy.async 1",
    },
    "triton-dot_scaled_sm100_*": {
        LATER_STORE: "tcgen05.wait::st 1",
        ONE_GROUP: "cp.async.commit_group 1 2 3 5 6 7 9 10 11",
        BEFORE_WAIT: "bar.sync 5 16",
        NEIGHBOUR: "bar.sync 7 8; barrier.sync 1",
        LOAD_USED: "tcgen05.wait::ld 1",
    },
    "triton-tma_dot_scaled_*": {
        NEIGHBOUR: "bar.sync 2 3 4 10 26 27 29; barrier.sync 1",
        ONE_THREAD: "bar.sync 5 6 7 8 9 11 12 13 14 15 16 18 19 20 21 22 23 24 25",
        BEFORE_WAIT: "bar.sync 17",
        LOAD_USED: "tcgen05.wait::ld 1",
    },
    "triton-persistent_sm100": {
        NEIGHBOUR: "bar.sync 2 13 14; barrier.sync 12 15",
        EMPTY_AT_START: "mbarrier.try_wait 1",
        ONE_THREAD: "bar.warp *; bar.sync 7 8 9",
        IDLE_COMMIT: "mbarrier.try_wait 6",
        LAST_RELEASE: "mbarrier.arrive 3",
        NOT_REACHED: "barrier.sync 10 11; tcgen05.dealloc 1; bar.sync 10 11 12;"
        " fence.proxy.async 2; cp.async.bulk.commit_group 2; cp.async.bulk.wait_group 2 3",
    },
    "triton-persistent_sm120": {
        NEIGHBOUR: "bar.sync 1 4 5 8 9",
        ONE_THREAD: "bar.sync 6 10",
        OWN_WAIT: "bar.sync 7",
        ONLY_READ: "fence.proxy.async 2",
        AT_EXIT: "bar.sync 11",
    },
    "triton-flash_sm80": {
        ONE_GROUP: "cp.async.commit_group 1 3",
        APART: "cp.async.wait_group 2; bar.sync 3",
    },
    "triton-gathered_dot": {
        NEIGHBOUR: "bar.sync 2 3 4 5 7 8 9 11 12 13 15 16 18; barrier.sync 1",
        OWN_WAIT: "bar.sync 6 14",
        BEFORE_WAIT: "bar.sync 10",
        LOAD_USED: "tcgen05.wait::ld 1",
    },
    "gluon-im2col": {NEIGHBOUR: "bar.sync 1 2", OWN_WAIT: "bar.sync 3"},
    "gluon-gather_scatter": {
        NEIGHBOUR: "bar.sync 1 2",
        OWN_WAIT: "bar.sync 3",
        AT_EXIT: "bar.sync 4",
    },
    "gluon-round_trip_*": {
        SLOT_KEPT: "bar.sync 2",
        OWN_LANES: "bar.sync 3",
        LOAD_USED: "tcgen05.wait::ld 1",
    },
    "gluon-copy_in": _ONE_PRODUCT | {ONE_THREAD: "bar.sync 4", BEFORE_WAIT: "bar.sync 5"},
    "gluon-scaled_*": _ONE_PRODUCT,
    "gluon-product_*": _ONE_PRODUCT,
    "gluon-product_pair*": {NEIGHBOUR: "bar.sync 3"},
    "gluon-product_tmem": {LATER_STORE: "tcgen05.wait::st 1"},
    "gluon-stealing_pair": {
        NEIGHBOUR: "bar.sync 2 5",
        ONE_THREAD: "bar.sync 3 6 8 9 10 11",
        BEFORE_WAIT: "bar.sync 4 7",
        LOAD_USED: "tcgen05.wait::ld 1",
        ONLY_READ: "fence.proxy.async 1",
    },
    "gluon-two_pairs": {
        NEIGHBOUR: "bar.sync 2; barrier.cluster.wait 3 5; barrier.sync 9 10",
        ONE_THREAD: "bar.warp *",
        NOT_REACHED: "barrier.sync 18 19; tcgen05.dealloc 2",
    },
    "gluon-multicast": {
        NEIGHBOUR: "bar.sync 1 2",
        OWN_WAIT: "bar.sync 3",
        NO_REMOTE_WORK: "barrier.cluster.wait 2",
    },
}
