// Tiles that threads read and write raw, so that a test sees exactly where TMA put each byte.
#include <cuda.h>
#include <cuda/ptx>
using namespace cuda::ptx;

#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ CUtensorMap
#define EACH_WORD(i, bytes) _Pragma("unroll 1") for (int i = threadIdx.x; i < (bytes) / 4; i += blockDim.x)
extern __shared__ __align__(1024) unsigned tile[];
struct Operands {
  int at[5];
  unsigned short info[3];
};

// In PTX, %0 is the tile, %1 the map, %2 the mbarrier, %3 to %7 the coordinates, and %8 to %10 the im2col operand.
#define ISSUE(text, barrier)                                                                                        \
  asm volatile("cp." text ";" ::"r"(unsigned(__cvta_generic_to_shared(tile))), "l"(&map),                           \
               "r"(unsigned(__cvta_generic_to_shared(barrier))), "r"(o.at[0]), "r"(o.at[1]), "r"(o.at[2]),          \
               "r"(o.at[3]), "r"(o.at[4]), "h"(o.info[0]), "h"(o.info[1]), "h"(o.info[2])                           \
               : "memory")

// The mbarrier expects `moved` bytes, which leave out a tile's padding.
#define LOAD(name, mode, operands)                                                               \
  KERNEL name(MAP map, Operands o, int bytes, int moved, unsigned* raw) {                        \
    auto full = (uint64_t*)(tile + bytes / 4);                                                   \
    if (threadIdx.x == 0) {                                                                      \
      mbarrier_init(full, 1);                                                                    \
      mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, full, unsigned(moved));    \
      ISSUE("async.bulk.tensor." mode ".shared::cta.global.mbarrier::complete_tx::bytes [%0], " operands, full); \
    }                                                                                            \
    __syncthreads();                                                                             \
    while (!mbarrier_try_wait_parity(full, 0)) {}                                                \
    EACH_WORD(i, bytes) raw[i] = tile[i];                                                        \
  }

#define STORE(name, text)                                            \
  KERNEL name(MAP map, Operands o, int bytes, const unsigned* raw) { \
    EACH_WORD(i, bytes) tile[i] = raw[i];                            \
    fence_proxy_async(space_shared);                                 \
    __syncthreads();                                                 \
    if (threadIdx.x == 0) {                                          \
      ISSUE(text ", [%0]", tile);                                    \
      cp_async_bulk_commit_group();                                  \
      cp_async_bulk_wait_group_read(n32_t<0>{});                     \
    }                                                                \
  }
