// Whole CUTLASS kernels for the B200. Each is warp-specialised, and steals tiles by cluster launch control.
#include "cutlass_launch.cuh"
#include <cutlass/conv/collective/collective_builder.hpp>
#include <cutlass/conv/convnd_problem_shape.hpp>
#include <cutlass/conv/kernel/conv_universal.hpp>
using Blackwell = cutlass::arch::Sm100;
using Dense = cutlass::arch::OpClassTensorOp;
using Scaled = cutlass::arch::OpClassBlockScaledTensorOp;
namespace conv = cutlass::conv;

template <class Class, class A, class B, int Alignment, class Tile, class Cluster>
struct Gemm {
  using End = typename epilogue::collective::CollectiveBuilder<
      Blackwell, Class, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float, f16, Rows, 8, f16, Rows, 8,
      epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
  using Main = typename gemm_::collective::CollectiveBuilder<
      Blackwell, Class, A, Rows, Alignment, B, Columns, Alignment, float, Tile, Cluster,
      gemm_::collective::StageCount<3>, gemm_::collective::KernelScheduleAuto>::CollectiveOp;
  using Kernel = gemm_::kernel::GemmUniversal<Shape<int, int, int, int>, Main, End>;
};

using Alone = Shape<_1, _1, _1>;
using nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
// Two pairs of blocks, which share A by multicast.
using Paired = Gemm<Dense, f16, f16, 8, Shape<_256, _32, _32>, Shape<_2, _2, _1>>::Kernel;
using Nvfp4 = Gemm<Scaled, nvfp4, nvfp4, 32, Shape<_128, _64, _256>, Alone>::Kernel;
// TMA pads both operands to a byte an element.
using Mxfp4Mxfp6 = Gemm<Scaled, cutlass::mx_float4_t<cutlass::float_e2m1_t>, cutlass::mx_float6_t<cutlass::float_e3m2_t>,
                        128, Shape<_256, _64, _128>, Shape<_2, _1, _1>>::Kernel;

// A forward convolution: im2col loads the image, and stores the result.
using Image = cutlass::layout::TensorNHWC;
using ConvTile = Shape<_64, _32, Shape<_32>>;
using ConvProblem = conv::ConvProblemShape<conv::Operator::kFprop, 2>;
using ConvEnd = epilogue::collective::CollectiveBuilder<
    Blackwell, Dense, ConvTile, Alone, epilogue::collective::EpilogueTileAuto, float, float, void, Image, 8, f16, Image,
    8, epilogue::TmaWarpSpecialized1Sm>::CollectiveOp;
using ConvMain = conv::collective::CollectiveBuilder<
    Blackwell, Dense, conv::Operator::kFprop, f16, Image, 8, f16, Image, 8, float, ConvTile, Alone,
    conv::collective::StageCount<3>, conv::collective::KernelScheduleAuto>::CollectiveOp;
using Convolution = conv::kernel::ConvUniversal<ConvProblem, ConvMain, ConvEnd>;

#ifndef DESCRIBE_LAUNCH

KERNEL(paired, Paired)
KERNEL(nvfp4_gemm, Nvfp4)
KERNEL(mxfp4_mxfp6, Mxfp4Mxfp6)
KERNEL(convolution, Convolution)

#else

int main() {
  describe_gemm<Paired>("paired", 200, 168, 72);
  describe_gemm<Nvfp4, true>("nvfp4_gemm", 120, 184, 512);
  describe_gemm<Mxfp4Mxfp6, true>("mxfp4_mxfp6", 200, 120, 256);
  // Two images of 9 by 11 with 32 channels, and 24 filters of 2 by 3, with padding, strides and dilation.
  ConvProblem problem(conv::Mode::kCrossCorrelation, {2, 9, 11, 32}, {24, 2, 3, 32}, {1, 1}, {0, 1}, {1, 2}, {2, 1}, 1);
  Convolution::Arguments args{problem, {array_at(0), array_at(1)}, {{1, 0}}};
  args.epilogue.ptr_D = array_at(2);
  for_each(make_seq<3>{}, [&](auto axis) { get<axis>(get<0>(args.epilogue.dD)) = problem.stride_C[2 - axis]; });
  describe<Convolution>("convolution", {}, args);
}

#endif
