// One of CUTLASS's persistent Hopper GEMMs, d = a @ b.T in bf16, chosen by macros.
// The device half is the kernel. The host half gives the launch that CUTLASS would make of it.
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
using namespace cute;
using bf16 = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
namespace mainloop = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

using TileShape = Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using ClusterShape = Shape<Int<CLUSTER_M>, Int<CLUSTER_N>, _1>;
using Epilogue = epilogue::collective::CollectiveBuilder<
    Hopper, TensorCores, TileShape, ClusterShape, epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 8, bf16, Rows, 8,
    conditional_t<PINGPONG, epilogue::TmaWarpSpecialized, epilogue::TmaWarpSpecializedCooperative>>::CollectiveOp;
using Mainloop = mainloop::collective::CollectiveBuilder<
    Hopper, TensorCores, bf16, Rows, 8, bf16, cutlass::layout::ColumnMajor, 8, float, TileShape, ClusterShape,
    mainloop::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    conditional_t<PINGPONG, mainloop::KernelTmaWarpSpecializedPingpong,
                  mainloop::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
using Kernel = mainloop::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    cutlass_gemm(const __grid_constant__ Kernel::Params params) {
  extern __shared__ char shared[];
  Kernel{}(params, shared);
}

// Stands in for the driver, and leaves a request where the map would be.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* address, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  snprintf((char*)map, sizeof *map, "map %zu %u %u %d;", size_t(address) / 256 - 1, box[1], box[0],
           swizzle ? 16 << swizzle : 0);
  return CUDA_SUCCESS;
}

// Fills `launch` with the grid, the threads and the shared bytes. Returns the size of the parameters.
extern "C" int describe(int batches, int m, int n, int k, int sms, int swizzle, unsigned* launch, char* parameters) {
  auto array = [](size_t number) { return (bf16*)(256 * (number + 1)); };
  auto rows_of = [](int64_t rows, int64_t width) { return make_stride(width, _1{}, rows * width); };
  Kernel::Arguments args{mainloop::GemmUniversalMode::kGemm, {m, n, k, batches},
                         {array(0), rows_of(m, k), array(1), rows_of(n, k)},
                         {{1, 0}, nullptr, rows_of(m, n), array(2), rows_of(m, n)}};
  args.hw_info.sm_count = sms;
  args.scheduler.max_swizzle_size = swizzle;
  auto params = Kernel::to_underlying_arguments(args, nullptr);
  dim3 grid = Kernel::get_grid_shape(params);
  unsigned values[] = {grid.x, grid.y, grid.z, Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize};
  memcpy(launch, values, sizeof values);
  memcpy(parameters, &params, sizeof params);
  return sizeof params;
}
