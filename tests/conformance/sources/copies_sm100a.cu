// The ways to move data that Blackwell adds.
#include "tiles.cuh"

LOAD(load, "2d", "[%1, {%3, %4}], [%2]")
LOAD(gather, "2d.tile::gather4", "[%1, {%3, %4, %5, %6, %7}], [%2]")
LOAD(load_w, "4d.im2col::w", "[%1, {%3, %4, %5, %6}], [%2], {%8, %9}")
LOAD(load_w128, "4d.im2col::w::128", "[%1, {%3, %4, %5, %6}], [%2], {%8, %9}")
STORE(store, "async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%3, %4}]")
STORE(scatter, "async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%1, {%3, %4, %5, %6, %7}]")

// Clears part of a tile, and then copies some of the bytes of each 16.
KERNEL clear_and_mask(const unsigned* x, unsigned* y, unsigned short mask) {
  EACH_WORD(i, 512) tile[i] = x[i];
  __syncthreads();
  if (threadIdx.x == 0) {
    st_bulk(tile + 6, 200, n32_t<0>{});
    fence_proxy_async(space_shared);
    cp_async_bulk_cp_mask(space_global, space_shared, y, tile, 512, mask);
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group_read(n32_t<0>{});
  }
}

// Each thread reverses 256 bits as words, and as doubles with one left out.
KERNEL wide_accesses(const unsigned* x, unsigned* words, unsigned* doubles) {
  int at = 8 * threadIdx.x;
  asm volatile(
      "{.reg .b32 w<8>; .reg .b64 d<4>;\n"
      "ld.global.L2::evict_first.v8.b32 {w0, w1, w2, w3, w4, w5, w6, w7}, [%0];\n"
      "st.global.v8.b32 [%1], {w7, w6, w5, w4, w3, w2, w1, w0};\n"
      "ld.global.nc.v4.b64 {d0, _, d2, d3}, [%0];\n"
      "st.global.v4.b64 [%2], {d3, d2, _, d0};}" ::"l"(__cvta_generic_to_global(x + at)),
      "l"(__cvta_generic_to_global(words + at)), "l"(__cvta_generic_to_global(doubles + at))
      : "memory");
}

// The two halves of each warp reduce apart.
KERNEL float_reductions(const float* x, float* y) {
  unsigned half = threadIdx.x & 16 ? 0xffff0000 : 0xffff;
  float v = x[threadIdx.x], *out = y + threadIdx.x;
#define REDUCE(row, how) asm volatile("redux.sync." how ".f32 %0, %1, %2;" : "=f"(out[128 * row]) : "f"(v), "r"(half))
  REDUCE(0, "min");
  REDUCE(1, "max");
  REDUCE(2, "min.abs");
  REDUCE(3, "max.abs.NaN");
}

// The first block hands a word to the second, and both count themselves.
KERNEL async_releases(unsigned* words) {
  if (blockIdx.x == 0) {
    words[0] = 7;
    asm volatile("st.async.release.gpu.global.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(words + 1)) : "memory");
  } else {
    for (unsigned ready = 0; !ready;)
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(words + 1) : "memory");
    words[2] = words[0];
  }
  asm volatile("red.async.release.gpu.global.add.u32 [%0], 3;" ::"l"(__cvta_generic_to_global(words + 3)) : "memory");
}
