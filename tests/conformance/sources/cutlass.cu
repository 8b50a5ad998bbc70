// Whole CUTLASS GEMMs for Hopper: persistent, warp-specialised, with TMA in the main loop and the epilogue.
#include "cutlass_launch.cuh"

template <class Tile, class Cluster, class MainSchedule, class EndSchedule>
struct Gemm {
  using Hopper = cutlass::arch::Sm90;
  using TensorCores = cutlass::arch::OpClassTensorOp;
  using End = typename epilogue::collective::CollectiveBuilder<
      Hopper, TensorCores, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float,
      f16, Rows, 8, f16, Rows, 8, EndSchedule>::CollectiveOp;
  using Main = typename gemm_::collective::CollectiveBuilder<
      Hopper, TensorCores, f16, Rows, 8, f16, Columns, 8, float, Tile, Cluster,
      gemm_::collective::StageCount<3>, MainSchedule>::CollectiveOp;
  using Kernel = gemm_::kernel::GemmUniversal<Shape<int, int, int, int>, Main, End>;
};

using Cooperative = Gemm<Shape<_128, _32, _32>, Shape<_2, _1, _1>, gemm_::KernelTmaWarpSpecializedCooperative,
                         epilogue::TmaWarpSpecializedCooperative>::Kernel;
using Pingpong = Gemm<Shape<_64, _32, _32>, Shape<_1, _1, _1>, gemm_::KernelTmaWarpSpecializedPingpong,
                      epilogue::TmaWarpSpecialized>::Kernel;

#ifndef DESCRIBE_LAUNCH

KERNEL(cooperative, Cooperative)
KERNEL(pingpong, Pingpong)

#else

int main() {
  describe_gemm<Cooperative>("cooperative", 200, 88, 136);
  describe_gemm<Pingpong>("pingpong", 200, 88, 136);
}

#endif
