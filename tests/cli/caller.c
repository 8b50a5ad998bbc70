/* A C program that calls two exports from several threads, and checks their results itself. */
#include <cuda.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemm.h"
#include "saxpy.h"

#define REQUIRE(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { M = 72, N = 40, K = 136, LENGTH = 300, THREADS = 4 };

static void *on_device(const void *host, size_t nbytes) {
  CUdeviceptr address;
  REQUIRE(!cuMemAlloc(&address, nbytes) && !cuMemcpyHtoD(address, host, nbytes));
  return (void *)address;
}

static void take_back(void *host, void *device, size_t nbytes) {
  REQUIRE(!cuMemcpyDtoH(host, (CUdeviceptr)device, nbytes) && !cuMemFree((CUdeviceptr)device));
}

struct work {
  CUstream stream;
  float alpha;
  nvdsl_array x, y;
};

/* These threads have no context of their own. */
static void *add(void *argument) {
  struct work *work = argument;
  REQUIRE(saxpy(work->stream, 3, 1, 1, work->alpha, &work->x, NULL) == NVDSL_ERROR_ARGUMENT);
  REQUIRE(saxpy(work->stream, 3, 1, 1, work->alpha, &work->x, &work->y) == NVDSL_SUCCESS);
  CUcontext left;
  REQUIRE(!cuCtxGetCurrent(&left) && !left);
  return NULL;
}

static void add_in_threads(void) {
  float x[LENGTH], y[LENGTH];
  struct work works[THREADS];
  pthread_t threads[THREADS];
  for (int i = 0; i < LENGTH; i++) x[i] = i;
  for (int t = 0; t < THREADS; t++) {
    nvdsl_array array = {on_device(x, sizeof x), NVDSL_F32, 1, {LENGTH}, {1}};
    works[t] = (struct work){NULL, t, array, array};
    works[t].y.data = on_device(x, sizeof x);
    REQUIRE(!cuStreamCreate(&works[t].stream, CU_STREAM_DEFAULT));
  }
  for (int t = 0; t < THREADS; t++) pthread_create(&threads[t], NULL, add, &works[t]);
  for (int t = 0; t < THREADS; t++) {
    pthread_join(threads[t], NULL);
    REQUIRE(!cuStreamSynchronize(works[t].stream) && !cuStreamDestroy(works[t].stream));
    take_back(x, works[t].x.data, sizeof x);
    take_back(y, works[t].y.data, sizeof y);
    for (int i = 0; i < LENGTH; i++) REQUIRE(y[i] == i + t * i);
  }
  REQUIRE(!*saxpy_last_error());
}

static void multiply(void) {
  static const uint16_t halves[] = {0xc000, 0xbc00, 0, 0x3c00, 0x4000}; /* -2 to 2 */
  static int left[M][K], right[K][N];
  static uint16_t a[M][K], b[K][N];
  static float c[M][N];
  for (int k = 0; k < K; k++) {
    for (int i = 0; i < M; i++) a[i][k] = halves[2 + (left[i][k] = rand() % 5 - 2)];
    for (int j = 0; j < N; j++) b[k][j] = halves[2 + (right[k][j] = rand() % 5 - 2)];
  }
  nvdsl_array on_a = {on_device(a, sizeof a), NVDSL_F16, 2, {M, K}, {K, 1}};
  nvdsl_array on_b = {on_device(b, sizeof b), NVDSL_F16, 2, {K, N}, {N, 1}};
  nvdsl_array on_c = {on_device(c, sizeof c), NVDSL_F32, 2, {M, N}, {N, 1}};
  REQUIRE(gemm(NULL, 1, 1, 1, &on_a, &on_b, &on_c) == NVDSL_SUCCESS);
  on_b.strides[0] = N - 1;
  REQUIRE(gemm(NULL, 1, 1, 1, &on_a, &on_b, &on_c) == NVDSL_ERROR_ARGUMENT);
  puts(gemm_last_error());
  take_back(c, on_c.data, sizeof c);
  take_back(a, on_a.data, sizeof a);
  take_back(b, on_b.data, sizeof b);
  for (int i = 0; i < M; i++)
    for (int j = 0; j < N; j++) {
      int sum = 0;
      for (int k = 0; k < K; k++) sum += left[i][k] * right[k][j];
      REQUIRE(c[i][j] == sum);
    }
}

int main(void) {
  CUcontext context;
  REQUIRE(saxpy_abi_version() == NVDSL_ABI_VERSION && gemm_abi_version() == 1);
  REQUIRE(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  add_in_threads();
  multiply();
  puts("all right");
}
