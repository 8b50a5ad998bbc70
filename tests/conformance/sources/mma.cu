// Tensor cores before Hopper. The fragments of mma.sync, ldmatrix and stmatrix are CuTe's.
#include <mma.h>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm89.hpp>
using namespace cute;

template <int Rows, int Columns, class T>
__device__ auto matrix(T* data) {
  return make_tensor(data, make_layout(Shape<Int<Rows>, Int<Columns>>{}, LayoutRight{}));
}

// c += a @ b.T, one instruction's worth, with fragments read straight from global memory.
template <class Op, class Traits = MMA_Traits<Op>>
__device__ void one_mma(void* a, void* b, void* c) {
  using Size = typename Traits::Shape_MNK;
  constexpr int M = size<0>(Size{}), N = size<1>(Size{}), K = size<2>(Size{});
  auto mma = make_tiled_mma(Op{});
  auto mine = mma.get_slice(threadIdx.x);
  auto from_a = mine.partition_A(matrix<M, K>((typename Traits::ValTypeA*)a));
  auto from_b = mine.partition_B(matrix<N, K>((typename Traits::ValTypeB*)b));
  auto result = mine.partition_C(matrix<M, N>((typename Traits::ValTypeC*)c));
  auto left = mine.make_fragment_A(from_a);
  auto right = mine.make_fragment_B(from_b);
  auto acc = mine.make_fragment_C(result);
  for (int i = 0; i < size(left); i++) left(i) = from_a(i);
  for (int i = 0; i < size(right); i++) right(i) = from_b(i);
  for (int i = 0; i < size(acc); i++) acc(i) = result(i);
  gemm(mma, left, right, acc);
  for (int i = 0; i < size(acc); i++) result(i) = acc(i);
}

#define MMA(name, Op) \
  extern "C" __global__ void mma_##name(void* a, void* b, void* c) { one_mma<Op>(a, b, c); }

MMA(16x8x8_f16_f16_f16, SM80_16x8x8_F16F16F16F16_TN)
MMA(16x8x16_f16_f16_f16, SM80_16x8x16_F16F16F16F16_TN)
MMA(16x8x8_f16_f16_f32, SM80_16x8x8_F32F16F16F32_TN)
MMA(16x8x16_f16_f16_f32, SM80_16x8x16_F32F16F16F32_TN)
MMA(16x8x8_bf16_bf16_f32, SM80_16x8x8_F32BF16BF16F32_TN)
MMA(16x8x16_bf16_bf16_f32, SM80_16x8x16_F32BF16BF16F32_TN)
MMA(16x8x4_tf32_tf32_f32, SM80_16x8x4_F32TF32TF32F32_TN)
MMA(16x8x8_tf32_tf32_f32, SM80_16x8x8_F32TF32TF32F32_TN)
MMA(8x8x4_f64_f64_f64, SM80_8x8x4_F64F64F64F64_TN)
MMA(16x8x4_f64_f64_f64, SM90_16x8x4_F64F64F64F64_TN)
MMA(16x8x8_f64_f64_f64, SM90_16x8x8_F64F64F64F64_TN)
MMA(16x8x16_f64_f64_f64, SM90_16x8x16_F64F64F64F64_TN)
MMA(8x8x16_s8_s8_s32, SM80_8x8x16_S32S8S8S32_TN)
MMA(16x8x16_u8_s8_s32, SM80_16x8x16_S32U8S8S32_TN)
MMA(16x8x32_s8_u8_s32, SM80_16x8x32_S32S8U8S32_TN)
MMA(16x8x32_e4m3_e5m2_f32, SM89_16x8x32_F32E4M3E5M2F32_TN)

// A 16 x 16 tile goes through the accumulator's fragment layout: in by ldmatrix and out by plain
// stores, or in by plain loads and out by stmatrix. A transposing form sees a column-major tile.
template <class Op, bool Load, class Order>
__device__ void through_fragments(half_t* x, half_t* y) {
  __shared__ alignas(16) char bytes[512];
  auto tile = make_tensor(make_smem_ptr((half_t*)bytes), make_layout(Shape<_16, _16>{}, Order{}));
  auto mma = make_tiled_mma(SM80_16x8x16_F16F16F16F16_TN{}, Layout<Shape<_1, _1, _1>>{}, Tile<_16, _16, _16>{});
  auto direct = mma.get_slice(threadIdx.x).partition_C(matrix<16, 16>(Load ? y : x));
  auto fragment = make_fragment_like(direct);
  auto mover = make_tiled_copy_C(Copy_Atom<Op, half_t>{}, mma);
  auto mine = mover.get_slice(threadIdx.x);
  if constexpr (Load) {
    for (int i = threadIdx.x; i < 256; i += 32) tile(i / 16, i % 16) = x[i];
    __syncwarp();
    copy(mover, mine.partition_S(tile), mine.retile_D(fragment));
    for (int i = 0; i < size(fragment); i++) direct(i) = fragment(i);
  } else {
    for (int i = 0; i < size(fragment); i++) fragment(i) = direct(i);
    copy(mover, mine.retile_S(fragment), mine.partition_D(tile));
    __syncwarp();
    for (int i = threadIdx.x; i < 256; i += 32) y[i] = tile(i / 16, i % 16);
  }
}

#define MOVE(name, ...) \
  extern "C" __global__ void name(half_t* x, half_t* y) { through_fragments<__VA_ARGS__>(x, y); }

MOVE(ldmatrix_x1, SM75_U32x1_LDSM_N, true, LayoutRight)
MOVE(ldmatrix_x2, SM75_U32x2_LDSM_N, true, LayoutRight)
MOVE(ldmatrix_x4, SM75_U32x4_LDSM_N, true, LayoutRight)
MOVE(ldmatrix_x1_trans, SM75_U16x2_LDSM_T, true, LayoutLeft)
MOVE(ldmatrix_x2_trans, SM75_U16x4_LDSM_T, true, LayoutLeft)
MOVE(ldmatrix_x4_trans, SM75_U16x8_LDSM_T, true, LayoutLeft)
MOVE(stmatrix_x1, SM90_U32x1_STSM_N, false, LayoutRight)
MOVE(stmatrix_x2, SM90_U32x2_STSM_N, false, LayoutRight)
MOVE(stmatrix_x4, SM90_U32x4_STSM_N, false, LayoutRight)
MOVE(stmatrix_x1_trans, SM90_U16x2_STSM_T, false, LayoutLeft)
MOVE(stmatrix_x2_trans, SM90_U16x4_STSM_T, false, LayoutLeft)
MOVE(stmatrix_x4_trans, SM90_U16x8_STSM_T, false, LayoutLeft)

extern "C" __global__ void movmatrix(const unsigned* x, unsigned* y) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y[threadIdx.x]) : "r"(x[threadIdx.x]));
}

// c = 2 * (a @ b + c). Every matrix lies in the corner of a 32 x 32 array.
namespace w = nvcuda::wmma;
template <int M, int N, int K, class Element, class In, class Out, class OrderA, class OrderB>
__device__ void one_wmma(const In* a, const In* b, Out* c, w::layout_t order_c) {
  w::fragment<w::matrix_a, M, N, K, Element, OrderA> left;
  w::fragment<w::matrix_b, M, N, K, Element, OrderB> right;
  w::fragment<w::accumulator, M, N, K, Out> acc;
  w::load_matrix_sync(left, a, 32);
  w::load_matrix_sync(right, b, 32);
  w::load_matrix_sync(acc, c, 32, order_c);
  w::mma_sync(acc, left, right, acc);
  for (int i = 0; i < acc.num_elements; i++) acc.x[i] += acc.x[i];
  w::store_matrix_sync(c, acc, 32, order_c);
}

#define WMMA(M, N, K, in, out, A, B, C, Element, In, Out)                                       \
  extern "C" __global__ void wmma_##M##x##N##x##K##_##in##_##out##_##A##_##B##_##C(             \
      const In* a, const In* b, Out* c) {                                                       \
    one_wmma<M, N, K, Element, In, Out, w::A##_major, w::B##_major>(a, b, c, w::mem_##C##_major); \
  }

WMMA(16, 16, 16, f16, f32, row, col, row, half, half, float)
WMMA(16, 16, 16, f16, f16, col, row, col, half, half, half)
WMMA(32, 8, 16, f16, f32, row, row, col, half, half, float)
WMMA(8, 32, 16, f16, f16, col, col, row, half, half, half)
WMMA(16, 16, 16, bf16, f32, col, col, row, __nv_bfloat16, __nv_bfloat16, float)
WMMA(8, 32, 16, bf16, f32, row, row, row, __nv_bfloat16, __nv_bfloat16, float)
WMMA(16, 16, 8, tf32, f32, row, row, col, w::precision::tf32, float, float)
WMMA(16, 16, 16, s8, s32, row, col, row, signed char, signed char, int)
WMMA(32, 8, 16, u8, s32, col, row, row, unsigned char, unsigned char, int)
WMMA(8, 8, 4, f64, f64, row, col, row, double, double, double)
