// Built for a GPU, KERNEL wraps one of CUTLASS's kernels. Built for the host, with DESCRIBE_LAUNCH, `describe` prints
// the parameters that CUTLASS makes for it, and where in them each array and tensor map goes.
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <string>
#include <vector>
using namespace cute;
using f16 = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
namespace gemm_ = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

#define KERNEL(name, Kernel)                                                   \
  extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)  \
      name(const __grid_constant__ Kernel::Params params) {                    \
    extern __shared__ __align__(1024) char shared[];                           \
    Kernel{}(params, shared);                                                  \
  }

#ifdef DESCRIBE_LAUNCH

// An array's address is its number, marked so that it can be found among the parameters.
constexpr uint64_t ARRAY_MARK = 0x7a7a00000000, MAP_MARK = 0x7b7b7b7b7b7b7b7b;

template <class T = f16>
T* array_at(int number) { return (T*)(ARRAY_MARK + 1024 * number); }

inline auto rows_of(int64_t width) { return make_stride(width, _1{}, int64_t(0)); }

template <class T>
std::string list(const T* values, int count) {
  std::string text;
  for (int at = 0; at < count; at++) text += (at ? ", " : "") + std::to_string(values[at]);
  return "[" + text + "]";
}

// What CUTLASS has asked the driver for. A tensor map holds a mark, and its place in this list.
std::vector<std::string> requests;

CUresult record(CUtensorMap* map, int type, int rank, void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                const cuuint32_t* steps, int swizzle, std::string box) {
  *map = {{MAP_MARK, requests.size()}};
  requests.push_back("\"array\": " + std::to_string((uint64_t(address) - ARRAY_MARK) / 1024) +
                     ", \"data_type\": " + std::to_string(type) + ", \"sizes\": " + list(sizes, rank) +
                     ", \"strides\": " + list(strides, rank - 1) + ", \"element_strides\": " + list(steps, rank) +
                     ", \"swizzle\": " + std::to_string(swizzle) + ", \"box\": " + box);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return record(map, type, rank, address, sizes, strides, steps, swizzle, list(box, rank));
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  cuuint32_t box[] = {channels, pixels};
  auto corners = ", \"corners\": [" + list(lower, rank - 2) + ", " + list(upper, rank - 2) + "]";
  return record(map, type, rank, address, sizes, strides, steps, swizzle, list(box, 2) + corners);
}

// Prints one line of JSON.
template <class Params>
void print_launch(const char* name, std::vector<int> sizes, const Params& params, dim3 grid, int threads, dim3 cluster,
                  int shared_bytes) {
  printf(R"({"kernel": "%s", "sizes": %s, "grid": %s, "threads": %d, "cluster": %s, "shared_bytes": %d, "fields": {)",
         name, list(sizes.data(), sizes.size()).c_str(), list(&grid.x, 3).c_str(), threads, list(&cluster.x, 3).c_str(),
         shared_bytes);
  auto words = (const uint64_t*)&params;
  for (int at = 0, seen = 0; at < int(sizeof params / 8); at++) {
    if (words[at] == MAP_MARK)
      printf(R"(%s"%d": {%s})", seen++ ? ", " : "", 8 * at, requests[words[at + 1]].c_str());
    else if (words[at] >> 16 == ARRAY_MARK >> 16)
      printf(R"(%s"%d": {"array": %d})", seen++ ? ", " : "", 8 * at, int(words[at] - ARRAY_MARK) / 1024);
  }
  printf(R"(}, "bytes": ")");
  for (size_t at = 0; at < sizeof params; at++) printf("%02x", ((unsigned char*)&params)[at]);
  printf("\"}\n");
}

template <class Kernel>
void describe(const char* name, std::vector<int> sizes, typename Kernel::Arguments args) {
  // So few that each block of a persistent kernel takes several tiles.
  args.hw_info.sm_count = 2;
  auto params = Kernel::to_underlying_arguments(args, nullptr);
  auto [x, y, z] = typename Kernel::ClusterShape{};
  print_launch(name, sizes, params, Kernel::get_grid_shape(params), Kernel::MaxThreadsPerBlock, dim3(x, y, z),
               Kernel::SharedStorageSize);
}

// d = 2 a @ b.T - c, of the arrays 0 to 3. Block scales are the arrays 4 and 5.
template <class Kernel, bool Scaled = false>
void describe_gemm(const char* name, int m, int n, int k) {
  using Main = typename Kernel::CollectiveMainloop;
  typename Kernel::Arguments args{gemm_::GemmUniversalMode::kGemm, {m, n, k, 1}};
  args.mainloop.ptr_A = (decltype(args.mainloop.ptr_A))array_at(0), args.mainloop.dA = rows_of(k);
  args.mainloop.ptr_B = (decltype(args.mainloop.ptr_B))array_at(1), args.mainloop.dB = rows_of(k);
  args.epilogue = {{2, -1}, array_at(2), rows_of(n), array_at(3), rows_of(n)};
  if constexpr (Scaled) {
    using Scale = typename Main::ElementSF;
    args.mainloop.ptr_SFA = array_at<Scale>(4), args.mainloop.ptr_SFB = array_at<Scale>(5);
    args.mainloop.layout_SFA = Main::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(args.problem_shape);
    args.mainloop.layout_SFB = Main::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(args.problem_shape);
  }
  describe<Kernel>(name, {m, n, k}, args);
}

#endif
