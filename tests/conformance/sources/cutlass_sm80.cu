// CUTLASS's multistage GEMM for Ampere: cp.async, ldmatrix and mma.sync.
#include "cutlass_launch.cuh"
#include <cutlass/gemm/device/gemm.h>

using Multistage = gemm_::device::Gemm<
    f16, Rows, f16, Columns, f16, Rows, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    gemm_::GemmShape<64, 64, 32>, gemm_::GemmShape<32, 32, 32>, gemm_::GemmShape<16, 8, 16>,
    epilogue::thread::LinearCombination<f16, 8, float, float>, gemm_::threadblock::GemmIdentityThreadblockSwizzle<>,
    3>::GemmKernel;

#ifndef DESCRIBE_LAUNCH

extern "C" __global__ void multistage(const Multistage::Params params) {
  extern __shared__ __align__(128) char shared[];
  Multistage{}(params, *(Multistage::SharedStorage*)shared);
}

#else

int main() {
  constexpr int M = 72, N = 88, K = 136;
  Multistage::Params params({M, N, K}, {2, 2, 1}, {array_at(0), K}, {array_at(1), K}, {array_at(2), N},
                            {array_at(3), N}, {2, -1});
  print_launch("multistage", {M, N, K}, params, dim3(2, 2), Multistage::kThreadCount, dim3(1),
               sizeof(Multistage::SharedStorage));
}

#endif
