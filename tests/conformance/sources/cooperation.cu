// Threads working together: warps, barriers, atomics, clusters.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/atomic>
#include <cuda/ptx>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
namespace cg = cooperative_groups;
using namespace cuda::ptx;
#define KERNEL extern "C" __global__ void
#define PUT(value) (y[threadIdx.x] = (value), y += blockDim.x)
constexpr unsigned ALL = ~0u;

KERNEL shuffles(const int* x, int* y, int delta, int width) {
  int v = x[threadIdx.x];
  PUT(__shfl_sync(ALL, v, v, width));
  PUT(__shfl_up_sync(ALL, v, delta, width));
  PUT(__shfl_down_sync(ALL, v, delta, width));
  PUT(__shfl_xor_sync(ALL, v, delta, width));
}

KERNEL votes(const int* x, unsigned* y) {
  int v = x[threadIdx.x], same;
  PUT(__ballot_sync(ALL, v & 1));
  PUT(__any_sync(ALL, v > 5) + 2 * __all_sync(ALL, v > 0) + 4 * __uni_sync(ALL, v < 4));
  PUT(__match_any_sync(ALL, v));
  PUT(__match_any_sync(ALL, (long long)v << 40));
  PUT(__match_all_sync(ALL, v / 4, &same));
  PUT(same);
  PUT(__syncthreads_count(v & 2));
  PUT(!!__syncthreads_and(v >= 0) + 2 * !!__syncthreads_and(v) + 4 * !!__syncthreads_or(v == 7));
}

// Odd and even values reduce apart, each under its own mask.
KERNEL masked_reductions(const int* x, int* y) {
  int v = x[threadIdx.x];
  unsigned odd = __ballot_sync(ALL, v & 1), mask = v & 1 ? odd : ~odd;
  PUT(__reduce_add_sync(mask, v));
  PUT(__reduce_min_sync(mask, v));
  PUT(__reduce_max_sync(mask, (unsigned)v));
  PUT(__reduce_and_sync(mask, v | 0xfff0));
  PUT(__reduce_or_sync(mask, v & 0x11));
  PUT(__reduce_xor_sync(mask, v));
}

// Since Volta, the two sides of a branch may meet at different shuffle instructions.
KERNEL shuffle_across_branches(const int* x, int* y) {
  int t = threadIdx.x, v = x[t];
  if (v & 1) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+r"(v));
    y[t] = v;
  } else {
    asm volatile("shfl.sync.bfly.b32 %0, %0, 2, 31, -1;" : "+r"(v));
    y[t] = ~v;
  }
}

KERNEL tile_groups(const int* x, int* y) {
  int v = x[threadIdx.x];
  auto eight = cg::tiled_partition<8>(cg::this_thread_block());
  PUT(cg::inclusive_scan(eight, v));
  PUT(cg::reduce(eight, v, cg::greater<int>()));
  auto alike = cg::labeled_partition(cg::tiled_partition<32>(cg::this_thread_block()), v & 3);
  PUT(alike.thread_rank());
  PUT(cg::reduce(alike, v, cg::plus<int>()));
}

// A tree in shared memory. The last five levels stay within one warp.
KERNEL tree_sum(const int* x, int* y) {
  __shared__ int partial[128];
  int t = threadIdx.x;
  partial[t] = x[blockIdx.x * 128 + t];
#pragma unroll 1
  for (int half = 64; half >= 32; half /= 2) {
    __syncthreads();
    if (t < half) partial[t] += partial[t + half];
  }
  if (t >= 32) return;
#pragma unroll 1
  for (int half = 16; half; half /= 2) {
    __syncwarp();
    if (t < half) partial[t] += partial[t + half];
  }
  if (t == 0) y[blockIdx.x] = partial[0];
}

// Warp 0 produces for warp 1 through two named barriers, while warp 2 takes no part.
KERNEL named_barriers(const int* x, int* y, int steps) {
  __shared__ int slot[32];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    if (warp == 0) {
      if (step) asm volatile("bar.sync 2, 64;" ::: "memory");
      slot[lane] = x[step * 32 + lane];
      asm volatile("bar.arrive 1, 64;" ::: "memory");
    } else if (warp == 1) {
      asm volatile("barrier.sync 1, 64;" ::: "memory");
      y[step * 32 + lane] = slot[31 - lane];
      if (step + 1 < steps) asm volatile("barrier.arrive 2, 64;" ::: "memory");
    }
  }
}

// Half of the threads leave for good after the first phase.
KERNEL mbarrier_drop(const int* x, int* y) {
  __shared__ uint64_t barrier;
  __shared__ int first[64], second[32];
  int t = threadIdx.x;
  if (t == 0) mbarrier_init(&barrier, 64);
  __syncthreads();
  first[t] = x[t];
  if (t >= 32) {
    asm volatile("mbarrier.arrive_drop.shared.b64 _, [%0];" ::"r"((unsigned)__cvta_generic_to_shared(&barrier)) : "memory");
    return;
  }
  for (uint64_t token = mbarrier_arrive(&barrier); !mbarrier_test_wait(&barrier, token);) {}
  second[t] = first[63 - t] + first[t];
  for (uint64_t token = mbarrier_arrive(&barrier); !mbarrier_try_wait(&barrier, token, 1000);) {}
  y[t] = second[t ^ 1];
}

__device__ void apply_atomics(unsigned* at, unsigned v) {
  atomicAdd(at, v);
  atomicSub(at + 1, v);
  atomicMin((int*)at + 2, v);
  atomicMax(at + 3, v);
  atomicAnd(at + 4, v | v >> 1 | v >> 2 | v >> 3 | 0xff);
  atomicOr(at + 5, v & v >> 1 & v >> 2 & v >> 3 & 0xffff);
  atomicXor(at + 6, v);
  atomicInc(at + 7, 36);
  atomicDec(at + 8, 36);
  // A product, by compare and swap.
  for (unsigned seen = 0, expected = 1; seen != expected;) seen = atomicCAS(at + 9, expected = seen, seen * (v | 1));
}

KERNEL global_atomics(const unsigned* x, unsigned* cells) { apply_atomics(cells, x[blockIdx.x * 32 + threadIdx.x]); }

KERNEL shared_atomics(const unsigned* x, unsigned* cells) {
  __shared__ unsigned local[10];
  if (threadIdx.x < 10) local[threadIdx.x] = cells[threadIdx.x];
  __syncthreads();
  apply_atomics(local, x[threadIdx.x]);
  __syncthreads();
  if (threadIdx.x < 10) cells[threadIdx.x] = local[threadIdx.x];
}

KERNEL typed_atomics(const float* x, float4* f, double* d, __half* h, __nv_bfloat162* b, long long* q) {
  float v = x[blockIdx.x * 32 + threadIdx.x];
  int bin = threadIdx.x % 4;
  atomicAdd(f + bin, make_float4(v, -v, 2 * v, 1));
  atomicAdd_system(d + bin, (double)v);
  atomicAdd(h + bin, __float2half(v));
  atomicAdd(b + bin, __floats2bfloat162_rn(v, 1));
  atomicAdd((unsigned long long*)q, (long long)v << 33);
  atomicMin(q + 1, (long long)v << 33);
}

// Each thread gets a different ticket, and each exchange hands on a different value.
KERNEL tickets(unsigned* cells, unsigned* drawn, unsigned* handed) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  drawn[i] = atomicAdd(cells, 1);
  handed[i] = atomicExch(handed + gridDim.x * blockDim.x, i + 1);
}

// The block that finishes last adds up what the others published.
KERNEL last_block(const int* x, int* partial, unsigned* finished, int* total) {
  int sum = __reduce_add_sync(ALL, x[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x) return;
  partial[blockIdx.x] = sum;
  __threadfence();
  if (atomicAdd(finished, 1) + 1 < gridDim.x) return;
  __threadfence();
  sum = 0;
#pragma unroll 1
  for (int i = 0; i < gridDim.x; i++) sum += partial[i];
  *total = sum;
}

// Blocks take their places by ticket, so that each waits only for one that is already running.
KERNEL chained_scan(const int* x, int* sums, int* ready, int* next) {
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
  int place = atomicAdd(next, 1);
  while (place && !Flag(ready[place - 1]).load(cuda::memory_order_acquire)) __nanosleep(20);
  sums[place] = x[place] + (place ? sums[place - 1] : 0);
  Flag(ready[place]).store(1, cuda::memory_order_release);
}

// Lanes of one warp contend for a lock, which needs each to make progress by itself.
KERNEL lane_lock(const int* x, int* total, int* lock) {
  cuda::atomic_ref<int, cuda::thread_scope_device> held(*lock);
  while (held.exchange(1, cuda::memory_order_acquire)) {}
  *total += x[blockIdx.x * blockDim.x + threadIdx.x];
  held.store(0, cuda::memory_order_release);
}

KERNEL cluster_geometry(unsigned* y) {
  auto cluster = cg::this_cluster();
  auto grid = cg::this_grid();
  y += 4 * (blockIdx.y * gridDim.x + blockIdx.x);
  y[0] = cluster.block_rank() + 100 * cluster.num_blocks();
  y[1] = cluster.block_index().x + 100 * cluster.block_index().y;
  y[2] = grid.cluster_index().x + 100 * grid.cluster_index().y;
  y[3] = grid.dim_clusters().x + 100 * cluster.dim_blocks().y;
}

// Loads from the next block's shared memory, and counts into the first block's.
KERNEL __cluster_dims__(4) distributed_shared(const int* x, int* y, int* counts) {
  __shared__ int mine[32], bins[32];
  auto cluster = cg::this_cluster();
  int t = threadIdx.x, i = blockIdx.x * 32 + t, rank = cluster.block_rank();
  mine[t] = x[i];
  bins[t] = 0;
  cluster.sync();
  y[i] = cluster.map_shared_rank(mine, (rank + 1) % 4)[31 - t];
  atomicAdd(cluster.map_shared_rank(bins, 0) + (x[i] & 31), 1);
  cluster.sync();
  if (rank == 0) counts[blockIdx.x / 4 * 32 + t] = bins[t];
}

template <class T>
__device__ T* in_peer(T* p) { return cg::this_cluster().map_shared_rank(p, blockIdx.x % 2 ^ 1); }

// Two blocks swap data in three asynchronous ways, all reporting to the receiver's barrier.
KERNEL __cluster_dims__(2) async_exchange(const unsigned* x, unsigned* y) {
  __shared__ alignas(16) unsigned outbox[32], copied[32], stored[32], total;
  __shared__ uint64_t full;
  int t = threadIdx.x;
  unsigned v = outbox[t] = x[blockIdx.x * 32 + t];
  if (t == 0) {
    total = 0;
    mbarrier_init(&full, 1);
    mbarrier_arrive_expect_tx(sem_release, scope_cluster, space_shared, &full, 3 * 128);
  }
  fence_proxy_async();
  cg::this_cluster().sync();
  if (t == 0) cp_async_bulk(space_cluster, space_shared, in_peer(copied), outbox, 128, in_peer(&full));
  st_async(in_peer(stored + 31 - t), v, in_peer(&full));
  red_async(op_add, in_peer(&total), v, in_peer(&full));
  while (!mbarrier_try_wait_parity(sem_acquire, scope_cluster, &full, 0)) {}
  y[blockIdx.x * 32 + t] = copied[t] ^ stored[t] * 3 ^ total;
  cg::this_cluster().sync();
}

// Plain stores into the peer, published by arriving on its barrier.
KERNEL __cluster_dims__(2) remote_arrive(const int* x, int* y) {
  __shared__ int inbox[32];
  __shared__ uint64_t full;
  int t = threadIdx.x;
  if (t == 0) {
    mbarrier_init(&full, 32);
    fence_mbarrier_init(sem_release, scope_cluster);
  }
  barrier_cluster_arrive(sem_relaxed);
  barrier_cluster_wait();
  in_peer(inbox)[31 - t] = x[blockIdx.x * 32 + t];
  mbarrier_arrive(sem_release, scope_cluster, space_cluster, in_peer(&full));
  while (!mbarrier_try_wait_parity(sem_acquire, scope_cluster, &full, 0)) {}
  y[blockIdx.x * 32 + t] = inbox[t];
}

// The barrier's counter is the driver's, found through %envreg1 and %envreg2.
KERNEL grid_barrier(const int* x, int* y) {
  cg::grid_group grid = cg::this_grid();
  int i = grid.thread_rank(), mirror = grid.size() - 1 - i;
  y[i] = x[i] * 3;
  grid.sync();
  int other = y[mirror];
  grid.sync();
  y[i] = other + x[i];
}
