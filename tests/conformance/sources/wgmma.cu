// wgmma through CuTe. Threads place every element, and CuTe derives the descriptors and the
// fragments, so the layouts are NVIDIA's own and no TMA swizzle can cancel a mistake.
#include <cute/tensor.hpp>
using namespace cute;
using namespace cute::SM90::GMMA;

// c (M x N) += a (M x K) @ b (N x K).T, all row-major in global memory.
template <class Mma, class AtomA, class AtomB, int M, int N, int K, class A, class B, class C>
__device__ void multiply(const A* a, const B* b, C* c) {
  __shared__ alignas(1024) char bytes_a[M * K * sizeof(A)], bytes_b[N * K * sizeof(B)];
  auto tile_a = make_tensor(make_smem_ptr((A*)bytes_a), tile_to_shape(AtomA{}, Shape<Int<M>, Int<K>>{}));
  auto tile_b = make_tensor(make_smem_ptr((B*)bytes_b), tile_to_shape(AtomB{}, Shape<Int<N>, Int<K>>{}));
#pragma unroll 1
  for (int i = threadIdx.x; i < M * K; i += blockDim.x) tile_a(i / K, i % K) = a[i];
#pragma unroll 1
  for (int i = threadIdx.x; i < N * K; i += blockDim.x) tile_b(i / K, i % K) = b[i];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  auto mma = make_tiled_mma(Mma{}, Layout<Shape<Int<M / 64>, _1, _1>>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto result = mine.partition_C(make_tensor(c, make_layout(Shape<Int<M>, Int<N>>{}, LayoutRight{})));
  auto acc = mine.make_fragment_C(result);
  auto left = mine.partition_fragment_A(tile_a);
  if constexpr (!is_base_of<DescriptorIterator, typename decltype(mma)::FrgTypeA>::value) {
    auto source = mine.partition_A(tile_a);
    for (int i = 0; i < size(left); i++) left(i) = source(i);
    auto words = recast<uint32_t>(left);
    for (int i = 0; i < size(words); i++) warpgroup_fence_operand(words(i));
  }
  for (int i = 0; i < size(acc); i++) acc(i) = result(i);
  auto acc_words = recast<conditional_t<is_same_v<C, float>, float, uint32_t>>(acc);
  warpgroup_fence_operand(acc_words);
  warpgroup_arrive();
  gemm(mma, left, mine.partition_fragment_B(tile_b), acc);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(acc_words);
  for (int i = 0; i < size(acc); i++) result(i) = acc(i);
}

#define KERNEL(name, A, B, C, layout_a, layout_b, M, N, K, ...)                              \
  extern "C" __global__ void __launch_bounds__(M * 2) name(const A* a, const B* b, C* c) {   \
    multiply<__VA_ARGS__, Layout_##layout_a##_Atom<A>, Layout_##layout_b##_Atom<B>, M, N, K>( \
        a, b, c);                                                                            \
  }

using f16 = half_t;
using bf16 = bfloat16_t;
using tf32 = tfloat32_t;
using e4m3 = float_e4m3_t;
using e5m2 = float_e5m2_t;
constexpr auto K_ = Major::K, MN = Major::MN;

// Every swizzle in both majors, for each operand. Transposed tiles are wider than their swizzle.
KERNEL(k_none, f16, f16, float, K_INTER, MN_INTER, 64, 24, 32, MMA_64x8x16_F32F16F16_SS<K_, MN>)
KERNEL(k_32, f16, f16, float, K_SW32, MN_SW32, 64, 32, 32, MMA_64x32x16_F32F16F16_SS<K_, MN>)
KERNEL(k_64, f16, f16, float, K_SW64, MN_SW64, 64, 64, 64, MMA_64x64x16_F32F16F16_SS<K_, MN>)
KERNEL(k_128, f16, f16, float, K_SW128, MN_SW128, 64, 128, 64, MMA_64x128x16_F32F16F16_SS<K_, MN>)
KERNEL(mn_none, f16, f16, float, MN_INTER, K_INTER, 64, 16, 32, MMA_64x16x16_F32F16F16_SS<MN, K_>)
KERNEL(mn_32, f16, f16, float, MN_SW32, K_SW32, 64, 16, 32, MMA_64x16x16_F32F16F16_SS<MN, K_>)
KERNEL(mn_64, bf16, bf16, float, MN_SW64, K_SW64, 64, 16, 64, MMA_64x16x16_F32BF16BF16_SS<MN, K_>)
KERNEL(mn_128, f16, f16, float, MN_SW128, K_SW128, 128, 16, 64, MMA_64x16x16_F32F16F16_SS<MN, K_>)
KERNEL(wide_none, f16, f16, float, MN_INTER, MN_INTER, 64, 32, 32, MMA_64x32x16_F32F16F16_SS<MN, MN>)
KERNEL(widest, f16, f16, float, K_SW32, MN_SW128, 64, 256, 16, MMA_64x256x16_F32F16F16_SS<K_, MN>)

KERNEL(half_sum, f16, f16, f16, K_SW64, K_SW32, 64, 16, 32, MMA_64x16x16_F16F16F16_SS<K_, K_>)
KERNEL(negate_a, f16, f16, float, K_SW32, K_SW32, 64, 8, 16, MMA_64x8x16_F32F16F16_SS<K_, K_, ScaleIn::Neg>)
KERNEL(negate_b, f16, f16, float, K_SW32, K_SW32, 64, 8, 16, MMA_64x8x16_F32F16F16_RS<K_, K_, ScaleIn::One, ScaleIn::Neg>)
KERNEL(shared_tf32, tf32, tf32, float, K_SW128, K_INTER, 64, 16, 32, MMA_64x16x8_F32TF32TF32_SS_TN<>)
KERNEL(shared_fp8, e4m3, e5m2, float, K_SW64, K_SW32, 64, 16, 64, MMA_64x16x32_F32E4M3E5M2_SS_TN<>)
KERNEL(shared_int8, int8_t, uint8_t, int, K_INTER, K_SW128, 64, 16, 128, MMA_64x16x32_S32S8U8_SS_TN)

KERNEL(registers_f16, f16, f16, float, K_INTER, MN_SW64, 128, 32, 32, MMA_64x32x16_F32F16F16_RS<K_, MN>)
KERNEL(registers_bf16, bf16, bf16, float, K_INTER, K_SW64, 64, 16, 32, MMA_64x16x16_F32BF16BF16_RS<K_, K_>)
KERNEL(registers_tf32, tf32, tf32, float, K_INTER, K_SW64, 64, 16, 16, MMA_64x16x8_F32TF32TF32_RS_TN<>)
KERNEL(registers_fp8, e5m2, e4m3, f16, K_INTER, K_INTER, 64, 16, 32, MMA_64x16x32_F16E5M2E4M3_RS_TN<>)
KERNEL(registers_int8, uint8_t, int8_t, int, K_INTER, K_SW32, 64, 16, 32, MMA_64x16x32_S32U8S8_RS_TN)
KERNEL(saturate, int8_t, int8_t, int, K_SW32, K_SW32, 64, 8, 32, MMA_64x8x32_S32S8S8_SS_TN_SATURATE)
