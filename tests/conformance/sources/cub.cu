// CUB's block-wide algorithms, for one block of 64 threads with 4 items each.
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#define KERNEL extern "C" __global__ void __launch_bounds__(64)

template <class Algorithm, class T, class Step>
__device__ void on_items(const T* x, T* y, Step step) {
  __shared__ typename Algorithm::TempStorage storage;
  T items[4];
  cub::LoadDirectBlockedVectorized(threadIdx.x, (T*)x, items);
  Algorithm algorithm(storage);
  step(algorithm, items);
  cub::StoreDirectBlocked(threadIdx.x, y, items);
}

KERNEL radix_sort(const float* x, float* y) {
  on_items<cub::BlockRadixSort<float, 64, 4>>(x, y, [](auto& a, auto& items) { a.Sort(items); });
}

KERNEL merge_sort(const short* x, short* y) {
  on_items<cub::BlockMergeSort<short, 64, 4>>(x, y, [](auto& a, auto& items) { a.Sort(items, cuda::std::less<>{}); });
}

KERNEL raking_scan(const long long* x, long long* y) {
  on_items<cub::BlockScan<long long, 64>>(x, y, [](auto& a, auto& items) { a.InclusiveSum(items, items); });
}

KERNEL warp_transpose(const int* x, int* y) {
  on_items<cub::BlockLoad<int, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>>(x, y, [=](auto& a, auto& items) { a.Load(x, items, 200, -1); });
}

KERNEL reduce(const double* x, double* y) {
  __shared__ cub::BlockReduce<double, 64>::TempStorage storage;
  double peak = cub::BlockReduce<double, 64>(storage).Reduce(x[threadIdx.x], cuda::maximum<>{}, 50);
  if (threadIdx.x == 0) *y = peak;
}
