// Asynchronous copies, through libcu++'s wrappers. Tiles are read and written raw, so the test
// sees exactly where the copy engine put each byte.
#include <cuda.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#include <cuda/ptx>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
using namespace cuda::ptx;

#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ CUtensorMap
#define EACH_WORD(i, bytes) _Pragma("unroll 1") for (int i = threadIdx.x; i < (bytes) / 4; i += blockDim.x)
extern __shared__ __align__(1024) unsigned tile[];
struct Corner { int at[5]; };

template <int Rank>
__device__ auto& first(const Corner& corner) { return reinterpret_cast<const int (&)[Rank]>(corner.at); }

__device__ void expect(uint64_t* barrier, unsigned bytes) {
  mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, barrier, bytes);
}

__device__ void wait(uint64_t* barrier, unsigned parity) {
  while (!mbarrier_try_wait_parity(barrier, parity)) {}
}

__device__ void cluster_sync() {
  barrier_cluster_arrive();
  barrier_cluster_wait();
}

// `skip` moves the tile off the start of the swizzle's pattern, which follows the address.
template <int Rank>
__device__ void load(const CUtensorMap& map, Corner corner, int bytes, int skip, unsigned* raw) {
  auto full = (uint64_t*)(tile + (skip + bytes) / 4);
  if (threadIdx.x == 0) {
    mbarrier_init(full, 1);
    expect(full, bytes);
    cp_async_bulk_tensor(space_cluster, space_global, tile + skip / 4, &map, first<Rank>(corner), full);
  }
  __syncthreads();
  wait(full, 0);
  EACH_WORD(i, bytes) raw[i] = tile[skip / 4 + i];
}

template <class Issue>
__device__ void send(const unsigned* raw, int bytes, Issue issue) {
  EACH_WORD(i, bytes) tile[i] = raw[i];
  fence_proxy_async(space_shared);
  __syncthreads();
  if (threadIdx.x == 0) {
    issue();
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group_read(n32_t<0>{});
  }
}

#define RANK(R)                                                                                  \
  KERNEL load_##R##d(MAP map, Corner corner, int bytes, int skip, unsigned* raw) {               \
    load<R>(map, corner, bytes, skip, raw);                                                      \
  }                                                                                              \
  KERNEL store_##R##d(MAP map, Corner corner, int bytes, const unsigned* raw) {                  \
    send(raw, bytes, [&] { cp_async_bulk_tensor(space_global, space_shared, &map, first<R>(corner), tile); }); \
  }
RANK(1) RANK(2) RANK(3) RANK(4) RANK(5)

KERNEL reduce_2d(MAP map, Corner corner, int bytes, const unsigned* raw, int op) {
  send(raw, bytes, [&] {
    auto reduce = [&](auto tag) { cp_reduce_async_bulk_tensor(space_global, space_shared, tag, &map, first<2>(corner), tile); };
    switch (op) {
      case 0: reduce(op_add); break;
      case 1: reduce(op_min); break;
      case 2: reduce(op_max); break;
      case 3: reduce(op_and_op); break;
      case 4: reduce(op_or_op); break;
      case 5: reduce(op_xor_op); break;
      case 6: reduce(op_inc); break;
      case 7: reduce(op_dec); break;
    }
  });
}

// Every block adds its own kilobyte to the same totals.
KERNEL bulk_reduce(const unsigned* raw, float* sums, int* peaks, __half* half_sums) {
  send(raw + blockIdx.x * 256, 1024, [&] {
    cp_reduce_async_bulk(space_global, space_shared, op_add, sums, (float*)tile, 512);
    cp_reduce_async_bulk(space_global, space_shared, op_max, peaks, (int*)tile + 128, 256);
    cp_reduce_async_bulk(space_global, space_shared, op_add, half_sums, (__half*)tile + 384, 256);
  });
}

// Each of a cluster's four blocks fetches a quarter of the tile for the blocks in `mask`.
KERNEL multicast(MAP map, unsigned* raw, unsigned short mask) {
  auto full = (uint64_t*)(tile + 1024);
  int rank = get_sreg_cluster_ctarank();
  bool receives = mask >> rank & 1;
  if (threadIdx.x == 0) {
    mbarrier_init(full, 1);
    if (receives) expect(full, 4096);
  }
  cluster_sync();
  if (threadIdx.x == 0) {
    int at[] = {0, (int)blockIdx.x * 8};
    cp_async_bulk_tensor(space_cluster, space_global, tile + rank * 256, &map, at, full, mask);
  }
  if (receives) {
    wait(full, 0);
    EACH_WORD(i, 4096) raw[blockIdx.x * 1024 + i] = tile[i];
  }
  cluster_sync();
}

// Reverses each 512 bytes, through one buffer in and two buffers out.
KERNEL bulk_reverse(const unsigned* x, unsigned* y, int steps) {
  __shared__ alignas(16) unsigned in[128], out[2][128];
  __shared__ uint64_t full;
  bool leader = threadIdx.x == 0;
  if (leader) mbarrier_init(&full, 1);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    if (leader) {
      expect(&full, 512);
      cp_async_bulk(space_cluster, space_global, in, x + step * 128, 512, &full);
      cp_async_bulk_wait_group_read(n32_t<1>{});
    }
    __syncthreads();
    wait(&full, step % 2);
    out[step % 2][threadIdx.x] = in[127 - threadIdx.x];
    fence_proxy_async(space_shared);
    __syncthreads();
    if (leader) {
      cp_async_bulk(space_global, space_shared, y + step * 128, out[step % 2], 512);
      cp_async_bulk_commit_group();
    }
  }
  if (leader) cp_async_bulk_wait_group(n32_t<0>{});
}

// Copies of 4, 8 and 16 bytes, the last cut short and filled with zeros, retired group by group.
KERNEL cp_async_sizes(const unsigned* x, unsigned* y) {
  __shared__ alignas(16) unsigned small[64], medium[128], large[256];
  int t = threadIdx.x;
  __pipeline_memcpy_async(small + t, x + t, 4);
  __pipeline_commit();
  __pipeline_memcpy_async(medium + 2 * t, x + 2 * t, 8);
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
      (unsigned)__cvta_generic_to_shared(large + 4 * t)), "l"(x + 4 * t), "r"(t % 17) : "memory");
  __pipeline_wait_prior(0);
  y[t] = small[t];
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  EACH_WORD(i, 512) y[64 + i] = medium[i];
  EACH_WORD(i, 1024) y[192 + i] = large[i];
}

// libcu++ picks the copy engine by alignment, and waits on the token that arriving returned.
KERNEL barrier_memcpy(const unsigned* x, unsigned* y) {
  __shared__ alignas(16) unsigned data[256];
  __shared__ cuda::barrier<cuda::thread_scope_block> ready;
  if (threadIdx.x == 0) init(&ready, blockDim.x);
  __syncthreads();
  if (threadIdx.x == 0) cuda::memcpy_async(data, x, cuda::aligned_size_t<16>(512), ready);
  cuda::memcpy_async(data + 128 + threadIdx.x, x + 128 + threadIdx.x, cuda::aligned_size_t<4>(4), ready);
  ready.arrive_and_wait();
  y[threadIdx.x] = data[127 - threadIdx.x] ^ data[255 - threadIdx.x];
}
