/* A libcuda.so.1 for tests. cuda.h checks each signature and supplies the versioned names; the
 * rules are in model/, in Python, which this file starts if the process has none.
 * The build defines LIBPYTHON, PYTHON_HOME and BOOTSTRAP. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define P(pointer) ((uint64_t)(uintptr_t)(pointer))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Set by the model. While `stand_in_idle` is, what a launch calls succeeds here and does nothing. */
int (*stand_in_model)(const char *name, CUcontext current, const uint64_t *args, int count);
int stand_in_idle;

static __thread CUcontext contexts[64];
static __thread unsigned depth;
static CUcontext current(void) { return depth ? contexts[depth - 1] : NULL; }
unsigned stand_in_context_depth(void) { return depth; }

static void finish(void) { stand_in_model("finish", NULL, NULL, 0); }

static void start_model(void) {
  int embedding = !dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  void *python = embedding ? dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL) : dlopen(NULL, RTLD_NOW);
  if (!python) fprintf(stderr, "stand-in driver: %s\n", dlerror()), abort();
#define PY(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(python, #name))
  if (embedding) {
    setenv("PYTHONHOME", PYTHON_HOME, 1);
    PY(void, Py_InitializeEx, int)(0);
    PY(void *, PyEval_SaveThread, void)();
  }
  int state = PY(int, PyGILState_Ensure, void)();
  if (PY(int, PyRun_SimpleString, const char *)(BOOTSTRAP)) abort();
  PY(void, PyGILState_Release, int)(state);
  if (embedding) atexit(finish);
}

static CUresult forward(const char *name, const uint64_t *args, int count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!stand_in_model) pthread_once(&once, start_model);
  return stand_in_model(name, current(), args, count);
}

#define ASK(name, ...) forward(name, (uint64_t[]){__VA_ARGS__}, COUNT(((uint64_t[]){__VA_ARGS__})))
#define ASK_UNLESS_IDLE(...) (stand_in_idle ? CUDA_SUCCESS : ASK(__VA_ARGS__))
#define ENTRY(name, parameters, ...) CUresult name parameters { return ASK(#name, __VA_ARGS__); }
#define HOT_ENTRY(name, parameters, ...) \
  CUresult name parameters { return ASK_UNLESS_IDLE(#name, __VA_ARGS__); }

CUresult cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
  /* These have a second version with another signature, which is not provided. */
  int superseded = (version >= 13000 && (!strcmp(name, "cuCtxSynchronize") || !strcmp(name, "cuCtxGetDevice"))) ||
                   (version >= 12050 && !strcmp(name, "cuStreamGetCtx"));
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char versioned[128];
  *out = NULL;
  for (int suffix = 3; suffix > 1 && !*out; suffix--) {
    snprintf(versioned, sizeof versioned, "%s_v%d", name, suffix);
    *out = dlsym(self, versioned);
  }
  if (!*out && !superseded) *out = dlsym(self, name);
  if (found) *found = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  (void)flags;
  return CUDA_SUCCESS;
}

ENTRY(cuInit, (unsigned flags), flags)
ENTRY(cuDriverGetVersion, (int *out), P(out))
ENTRY(cuGetErrorName, (CUresult status, const char **out), status, P(out))
ENTRY(cuGetErrorString, (CUresult status, const char **out), status, P(out))
ENTRY(cuDeviceGetCount, (int *out), P(out))
ENTRY(cuDeviceGet, (CUdevice *out, int index), P(out), index)
ENTRY(cuDeviceGetName, (char *out, int size, CUdevice device), P(out), size, device)
ENTRY(cuDeviceTotalMem, (size_t *out, CUdevice device), P(out), device)
ENTRY(cuDeviceGetAttribute, (int *out, CUdevice_attribute key, CUdevice device), P(out), key, device)
ENTRY(cuDevicePrimaryCtxRetain, (CUcontext *out, CUdevice device), P(out), device)
ENTRY(cuDevicePrimaryCtxRelease, (CUdevice device), device)
ENTRY(cuCtxGetDevice, (CUdevice *out), P(out))
ENTRY(cuCtxGetId, (CUcontext context, unsigned long long *out), P(context), P(out))
ENTRY(cuCtxGetLimit, (size_t *out, CUlimit limit), P(out), limit)
ENTRY(cuCtxSetLimit, (CUlimit limit, size_t value), limit, value)
CUresult cuCtxSynchronize(void) { return stand_in_idle ? CUDA_SUCCESS : forward("cuCtxSynchronize", NULL, 0); }

CUresult cuCtxGetCurrent(CUcontext *out) {
  CUresult status = ASK_UNLESS_IDLE("cuCtxGetCurrent", P(out));
  if (!status) *out = current();
  return status;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  CUresult status = ASK_UNLESS_IDLE("cuCtxSetCurrent", P(context));
  if (!status && depth) depth--;
  if (!status && context) contexts[depth++] = context;
  return status;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (depth == COUNT(contexts)) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult status = ASK_UNLESS_IDLE("cuCtxPushCurrent", P(context));
  if (!status) contexts[depth++] = context;
  return status;
}

CUresult cuCtxPopCurrent(CUcontext *out) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (out) *out = current();
  depth--;
  return CUDA_SUCCESS;
}

ENTRY(cuMemAlloc, (CUdeviceptr *out, size_t size), P(out), size)
ENTRY(cuMemAllocManaged, (CUdeviceptr *out, size_t size, unsigned flags), P(out), size, flags)
ENTRY(cuMemAllocAsync, (CUdeviceptr *out, size_t size, CUstream stream), P(out), size, P(stream))
ENTRY(cuMemFree, (CUdeviceptr address), address)
ENTRY(cuMemFreeAsync, (CUdeviceptr address, CUstream stream), address, P(stream))
ENTRY(cuDeviceGetMemPool, (CUmemoryPool *out, CUdevice device), P(out), device)
ENTRY(cuMemPoolGetAttribute, (CUmemoryPool pool, CUmemPool_attribute key, void *out), P(pool), key, P(out))
ENTRY(cuMemPoolSetAttribute, (CUmemoryPool pool, CUmemPool_attribute key, void *value), P(pool), key, P(value))
ENTRY(cuMemHostRegister, (void *address, size_t size, unsigned flags), P(address), size, flags)
ENTRY(cuMemHostUnregister, (void *address), P(address))
ENTRY(cuMemcpy, (CUdeviceptr to, CUdeviceptr from, size_t size), to, from, size)
ENTRY(cuMemcpyHtoD, (CUdeviceptr to, const void *from, size_t size), to, P(from), size)
ENTRY(cuMemcpyDtoH, (void *to, CUdeviceptr from, size_t size), P(to), from, size)
HOT_ENTRY(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), to, from, size, P(stream))
HOT_ENTRY(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t count, CUstream stream), to, value, count, P(stream))
HOT_ENTRY(cuMemsetD16Async, (CUdeviceptr to, unsigned short value, size_t count, CUstream stream), to, value, count, P(stream))
HOT_ENTRY(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream stream), to, value, count, P(stream))

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute key, CUdeviceptr address) {
  if (stand_in_idle && key == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return *(CUdeviceptr *)out = address, CUDA_SUCCESS;
  if (stand_in_idle && key == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return *(int *)out = 0, CUDA_SUCCESS;
  return ASK("cuPointerGetAttribute", P(out), key, address);
}

HOT_ENTRY(cuTensorMapEncodeTiled,
          (CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
           const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill),
          P(out), type, rank, P(address), P(sizes), P(strides), P(box), P(steps), interleave, swizzle, promotion, fill)
ENTRY(cuTensorMapEncodeIm2col,
      (CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
       const cuuint64_t *strides, const int *lower, const int *upper, cuuint32_t channels, cuuint32_t pixels,
       const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill),
      P(out), type, rank, P(address), P(sizes), P(strides), P(lower), P(upper), channels, pixels, P(steps), interleave,
      swizzle, promotion, fill)
ENTRY(cuTensorMapEncodeIm2colWide,
      (CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
       const cuuint64_t *strides, int lower, int upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
       CUtensorMapInterleave interleave, CUtensorMapIm2ColWideMode mode, CUtensorMapSwizzle swizzle,
       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill),
      P(out), type, rank, P(address), P(sizes), P(strides), lower, upper, channels, pixels, P(steps), interleave, mode,
      swizzle, promotion, fill)
HOT_ENTRY(cuTensorMapReplaceAddress, (CUtensorMap *map, void *address), P(map), P(address))

ENTRY(cuModuleLoadData, (CUmodule *out, const void *image), P(out), P(image))
ENTRY(cuModuleLoadDataEx, (CUmodule *out, const void *image, unsigned count, CUjit_option *keys, void **values),
      P(out), P(image), count, P(keys), P(values))
ENTRY(cuModuleUnload, (CUmodule module), P(module))
ENTRY(cuModuleGetFunction, (CUfunction *out, CUmodule module, const char *name), P(out), P(module), P(name))
ENTRY(cuFuncGetAttribute, (int *out, CUfunction_attribute key, CUfunction function), P(out), key, P(function))
ENTRY(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute key, int value), P(function), key, value)

HOT_ENTRY(cuLaunchKernel,
          (CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
           unsigned shared, CUstream stream, void **parameters, void **extra),
          P(function), P(stream), P(parameters), P(extra), shared, gx, gy, gz, bx, by, bz)

/* The model takes a configuration as one row: shared bytes, the grid, the block, the cluster (0 if
 * there is none), and whether the launch is cooperative and whether dependent. */
static CUresult with_config(const char *name, const CUlaunchConfig *c, CUfunction function, void *first, void *second) {
  if (!c || (c->numAttrs && !c->attrs)) return CUDA_ERROR_INVALID_VALUE;
  uint64_t args[16] = {P(function), P(c->hStream), P(first), P(second), c->sharedMemBytes,
                       c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ};
  for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      args[11] = a->value.clusterDim.x, args[12] = a->value.clusterDim.y, args[13] = a->value.clusterDim.z;
    else if (a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) args[14] = a->value.cooperative;
    else if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      args[15] = a->value.programmaticStreamSerializationAllowed;
    else return CUDA_ERROR_NOT_SUPPORTED;
  }
  return forward(name, args, COUNT(args));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
  return stand_in_idle ? CUDA_SUCCESS : with_config("cuLaunchKernelEx", c, function, parameters, extra);
}

CUresult cuOccupancyMaxActiveClusters(int *out, CUfunction function, const CUlaunchConfig *c) {
  return with_config("cuOccupancyMaxActiveClusters", c, function, out, NULL);
}

ENTRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *out, CUfunction function, int threads, size_t shared),
      P(out), P(function), threads, shared)

ENTRY(cuStreamCreate, (CUstream *out, unsigned flags), P(out), flags)
ENTRY(cuStreamDestroy, (CUstream stream), P(stream))
ENTRY(cuStreamGetCtx, (CUstream stream, CUcontext *out), P(stream), P(out))
HOT_ENTRY(cuStreamSynchronize, (CUstream stream), P(stream))
HOT_ENTRY(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), P(stream), P(event), flags)
ENTRY(cuEventCreate, (CUevent *out, unsigned flags), P(out), flags)
ENTRY(cuEventDestroy, (CUevent event), P(event))
HOT_ENTRY(cuEventRecord, (CUevent event, CUstream stream), P(event), P(stream))
ENTRY(cuEventQuery, (CUevent event), P(event))
ENTRY(cuEventSynchronize, (CUevent event), P(event))
ENTRY(cuEventElapsedTime, (float *out, CUevent start, CUevent end), P(out), P(start), P(end))

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out) {
  if (stand_in_idle) *out = CU_STREAM_CAPTURE_STATUS_NONE;
  return ASK_UNLESS_IDLE("cuStreamIsCapturing", P(stream), P(out));
}

ENTRY(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), P(mode))
ENTRY(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode), P(stream), mode)
ENTRY(cuStreamGetCaptureInfo,
      (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
       const CUgraphNode **nodes __attribute__((unused)), const CUgraphEdgeData **edges __attribute__((unused)), size_t *count),
      P(stream), P(status), P(id), P(graph), P(count))
ENTRY(cuStreamEndCapture, (CUstream stream, CUgraph *out), P(stream), P(out))
ENTRY(cuGraphInstantiateWithFlags, (CUgraphExec *out, CUgraph graph, unsigned long long flags), P(out), P(graph), flags)
ENTRY(cuGraphLaunch, (CUgraphExec graph, CUstream stream), P(graph), P(stream))
ENTRY(cuGraphDestroy, (CUgraph graph), P(graph))
ENTRY(cuGraphExecDestroy, (CUgraphExec graph), P(graph))
ENTRY(cuUserObjectCreate, (CUuserObject *out, void *pointer, CUhostFn destructor, unsigned count, unsigned flags),
      P(out), P(pointer), P(destructor), count, flags)
ENTRY(cuGraphRetainUserObject, (CUgraph graph, CUuserObject object, unsigned count, unsigned flags),
      P(graph), P(object), count, flags)
