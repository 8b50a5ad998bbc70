/* A program with no Python of its own: adds one to four numbers with the image named in argv[1]. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

static void check(CUresult status) {
  const char *name;
  if (status == CUDA_SUCCESS) return;
  cuGetErrorName(status, &name);
  puts(name);
  exit(1);
}

int main(int argc, char **argv) {
  static char image[1 << 20];
  FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  if (!file || !fread(image, 1, sizeof image - 1, file)) return 2;

  CUcontext context;
  CUmodule module;
  CUfunction increment;
  CUdeviceptr x;
  int numbers[4] = {10, 20, 30, -1};
  void *parameters[] = {&x, &x};
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuModuleLoadData(&module, image));
  check(cuModuleGetFunction(&increment, module, "increment"));
  check(cuMemAlloc(&x, sizeof numbers));
  check(cuMemcpyHtoD(x, numbers, sizeof numbers));
  check(cuLaunchKernel(increment, 1, 1, 1, 4, 1, 1, 0, NULL, parameters, NULL));
  check(cuMemcpyDtoH(numbers, x, sizeof numbers));
  check(cuMemFree(x));
  printf("%d %d %d %d\n", numbers[0], numbers[1], numbers[2], numbers[3]);
}
