// A whole CUTLASS GEMM for GeForce Blackwell. TMA pads the 6-bit operand, and ldmatrix unpacks it for block-scaled mma.sync.
#include "cutlass_launch.cuh"
using GeForce = cutlass::arch::Sm120;
using Scaled = cutlass::arch::OpClassBlockScaledTensorOp;
using Square = Shape<_128, _128, _128>;
using Alone = Shape<_1, _1, _1>;

using End = epilogue::collective::CollectiveBuilder<
    GeForce, Scaled, Square, Alone, epilogue::collective::EpilogueTileAuto, float, float, f16, Rows, 8, f16, Rows, 8,
    epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
using Main = gemm_::collective::CollectiveBuilder<
    GeForce, Scaled, cutlass::mx_float8_t<cutlass::float_e4m3_t>, Rows, 16, cutlass::mx_float6_t<cutlass::float_e3m2_t>,
    Columns, 128, float, Square, Alone, gemm_::collective::StageCount<2>,
    gemm_::collective::KernelScheduleAuto>::CollectiveOp;
using Mxfp8Mxfp6 = gemm_::kernel::GemmUniversal<Shape<int, int, int, int>, Main, End>;

#ifndef DESCRIBE_LAUNCH

KERNEL(mxfp8_mxfp6, Mxfp8Mxfp6)

#else

int main() { describe_gemm<Mxfp8Mxfp6, true>("mxfp8_mxfp6", 136, 120, 384); }

#endif
