// Whole CUTLASS GEMMs: persistent, warp-specialised, with TMA in the main loop and the epilogue.
// Built for the host, this prints the parameters that CUTLASS makes for d = 2 a @ b.T - c.
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
using namespace cute;
using f16 = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
namespace gemm_ = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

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
  using Kernel = gemm_::kernel::GemmUniversal<Shape<int, int, int>, Main, End>;
};

using Cooperative = Gemm<Shape<_128, _32, _32>, Shape<_2, _1, _1>, gemm_::KernelTmaWarpSpecializedCooperative,
                         epilogue::TmaWarpSpecializedCooperative>::Kernel;
using Pingpong = Gemm<Shape<_64, _32, _32>, Shape<_1, _1, _1>, gemm_::KernelTmaWarpSpecializedPingpong,
                      epilogue::TmaWarpSpecialized>::Kernel;

#ifndef DESCRIBE_LAUNCH

#define KERNEL(name, Kernel)                                                   \
  extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)  \
      name(const __grid_constant__ Kernel::Params params) {                    \
    extern __shared__ char shared[];                                           \
    Kernel{}(params, shared);                                                  \
  }
KERNEL(cooperative, Cooperative)
KERNEL(pingpong, Pingpong)

#else

constexpr int M = 200, N = 88, K = 136;

// What CUTLASS asks the driver for, left where the tensor map would be.
struct Request {
  char mark[8];
  int array, rows, columns, swizzle;
};

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* address, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  *(Request*)map = {"request", int(size_t(address) / 256 - 1), int(box[1]), int(box[0]), swizzle ? 16 << swizzle : 0};
  return CUDA_SUCCESS;
}

template <class Kernel>
void describe(const char* name) {
  auto array = [](size_t number) { return (f16*)(256 * (number + 1)); };
  auto rows_of = [](int64_t width) { return make_stride(width, _1{}, int64_t(0)); };
  typename Kernel::Arguments args{gemm_::GemmUniversalMode::kGemm, {M, N, K},
                                  {array(0), rows_of(K), array(1), rows_of(K)},
                                  {{2, -1}, array(2), rows_of(N), array(3), rows_of(N)}};
  // So few that each block takes several tiles.
  args.hw_info.sm_count = 2;
  auto params = Kernel::to_underlying_arguments(args, nullptr);
  dim3 grid = Kernel::get_grid_shape(params);
  printf(R"("%s": {"sizes": [%d, %d, %d], "grid": [%u, %u, %u], "threads": %u, "cluster": %d, "shared_bytes": %d, )",
         name, M, N, K, grid.x, grid.y, grid.z, Kernel::MaxThreadsPerBlock, int(size(typename Kernel::ClusterShape{})),
         int(Kernel::SharedStorageSize));
  printf(R"("tensor_maps": [)");
  for (int at = 0, seen = 0; at < int(sizeof params); at += 64) {
    auto& r = *(Request*)((char*)&params + at);
    if (memcmp(r.mark, "request", 8)) continue;
    printf(R"(%s{"offset": %d, "array": %d, "box": [1, %d, %d], "swizzle": %d})", seen++ ? ", " : "", at, r.array, r.rows,
           r.columns, r.swizzle);
  }
  printf(R"(], "bytes": ")");
  for (size_t at = 0; at < sizeof params; at++) printf("%02x", ((unsigned char*)&params)[at]);
  printf(R"("})");
}

int main() {
  printf("{"), describe<Cooperative>("cooperative"), printf(", "), describe<Pingpong>("pingpong"), printf("}");
}

#endif
