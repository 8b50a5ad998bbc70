/* Finds the driver, enters a context, and loads the kernels into it once.
 *
 * The file that includes this one defines `images` and `kernels`, each ending in a null entry. */

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TRY(call)                \
  do {                           \
    int status_ = (call);        \
    if (status_) return status_; \
  } while (0)
/* cuda.h renames many functions, to cuMemAlloc_v2 and the like, and the names here follow it. */
#define CUDA(function, ...) check(cu.function(__VA_ARGS__), #function)
#define QUOTE(name) #name
#define DECLARE(function) __typeof__(function) *function;
#define FIND(function) found &= !!(cu.function = dlsym(library, QUOTE(function)));

#define DRIVER_FUNCTIONS(X)                                                                     \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuDriverGetVersion) X(cuDeviceGet)          \
  X(cuDeviceGetAttribute) X(cuDeviceGetName) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent)     \
  X(cuCtxGetDevice) X(cuCtxGetId) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuModuleLoadData)    \
  X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncGetAttribute) X(cuFuncSetAttribute)          \
  X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) X(cuMemAlloc) X(cuMemAllocManaged) X(cuMemFree) \
  X(cuMemcpyAsync) X(cuMemsetD8Async) X(cuMemsetD16Async) X(cuMemsetD32Async)                   \
  X(cuMemHostRegister) X(cuMemHostUnregister) X(cuPointerGetAttribute) X(cuStreamCreate)        \
  X(cuStreamDestroy) X(cuStreamGetCtx) X(cuStreamSynchronize) X(cuStreamWaitEvent)              \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuMemAllocAsync) X(cuMemFreeAsync)    \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) X(cuOccupancyMaxActiveClusters)

#define OLDEST_DRIVER 13000

static struct {
  DRIVER_FUNCTIONS(DECLARE)
} cu;

/* What is kept for each context. Modules stay loaded, since a captured graph may replay them. */
struct loaded {
  struct loaded *next;
  unsigned long long context_id;
  int has_pool, sm_count;
  CUfunction functions[COUNT(kernels)];
  bool dependent[COUNT(kernels)];
};

/* The lock guards these four, and the writing of `cu`. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool started;
static int driver_version;
static CUcontext primary_context;
static struct loaded *contexts;

static _Thread_local char last_error[1024];
/* The file and line of the op that is running, or an empty string. */
static _Thread_local const char *site = "";

__attribute__((format(printf, 2, 3))) static int fail(int status, const char *format, ...) {
  int length = snprintf(last_error, sizeof last_error, *site ? "%.400s: " : "%s", site);
  va_list values;
  va_start(values, format);
  vsnprintf(last_error + length, sizeof last_error - length, format, values);
  va_end(values);
  return status;
}

static int status_of(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_STUB_LIBRARY:
      return NVDSL_ERROR_NO_DEVICE;
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      return NVDSL_ERROR_INCOMPATIBLE;
    case CUDA_ERROR_OUT_OF_MEMORY:
      return NVDSL_ERROR_OUT_OF_MEMORY;
    case CUDA_ERROR_ASSERT:
      return NVDSL_ERROR_ASSERTION;
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_LAUNCH_FAILED:
      return NVDSL_ERROR_KERNEL;
    default:
      return NVDSL_ERROR_DRIVER;
  }
}

static int check(CUresult result, const char *what) {
  if (result == CUDA_SUCCESS) return NVDSL_SUCCESS;
  const char *name = NULL, *text = NULL;
  cu.cuGetErrorName(result, &name);
  cu.cuGetErrorString(result, &text);
  return fail(status_of(result), "%s failed: %s (%s)", what, text ? text : "unknown error",
              name ? name : "no name");
}

static int start_driver(void) {
  if (started) return NVDSL_SUCCESS;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return fail(NVDSL_ERROR_NO_DEVICE, "no NVIDIA driver was found: %s", dlerror());
  bool found = true;
  DRIVER_FUNCTIONS(FIND)
  if (cu.cuDriverGetVersion) cu.cuDriverGetVersion(&driver_version);
  if (!found || (driver_version && driver_version < OLDEST_DRIVER))
    return fail(NVDSL_ERROR_INCOMPATIBLE,
                "the kernels need a driver for CUDA %d.0, and this one is for CUDA %d.%d",
                OLDEST_DRIVER / 1000, driver_version / 1000, driver_version % 1000 / 10);
  TRY(CUDA(cuInit, 0));
  started = true;
  return NVDSL_SUCCESS;
}

/* A stream's own context; for a default stream the thread's, or else GPU 0's primary one. */
static int choose_context(CUstream stream, CUcontext current, CUcontext *context) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
    return CUDA(cuStreamGetCtx, stream, context);
  if (!current && !primary_context) {
    CUdevice device;
    TRY(CUDA(cuDeviceGet, &device, 0));
    TRY(CUDA(cuDevicePrimaryCtxRetain, &primary_context, device));
  }
  *context = current ? current : primary_context;
  return NVDSL_SUCCESS;
}

static int load_image(const struct image *image, CUdevice device, CUmodule *module) {
  CUresult result = cu.cuModuleLoadData(module, image->fatbin);
  if (result == CUDA_SUCCESS) return NVDSL_SUCCESS;
  char gpu[128] = "GPU", what[512];
  int major = 0, minor = 0;
  cu.cuDeviceGetName(gpu, sizeof gpu, device);
  cu.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  cu.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  snprintf(what, sizeof what,
           "loading kernels made for %s on the %s, which is sm_%d%d with a driver for CUDA %d.%d,",
           image->made_for, gpu, major, minor, driver_version / 1000, driver_version % 1000 / 10);
  return check(result, what);
}

/* Opts each kernel in to all the shared memory there is, so that no launch has to. */
static int load_kernels(CUmodule *modules, struct loaded *loaded) {
  CUfunction *functions = loaded->functions;
  CUdevice device;
  int most, fixed, arch;
  TRY(CUDA(cuCtxGetDevice, &device));
  TRY(CUDA(cuDeviceGetAttribute, &most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
           device));
  TRY(CUDA(cuDeviceGetAttribute, &loaded->has_pool, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
           device));
  TRY(CUDA(cuDeviceGetAttribute, &loaded->sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
           device));
  for (int i = 0; images[i].fatbin; i++) TRY(load_image(&images[i], device, &modules[i]));
  for (int i = 0; kernels[i].name; i++) {
    TRY(CUDA(cuModuleGetFunction, &functions[i], modules[kernels[i].image], kernels[i].name));
    TRY(CUDA(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, functions[i]));
    TRY(CUDA(cuFuncSetAttribute, functions[i], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             most - fixed));
    /* The driver has picked one of the fatbin's images, and an older one has no wait in it. */
    TRY(CUDA(cuFuncGetAttribute, &arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, functions[i]));
    loaded->dependent[i] = kernels[i].dependent_from && arch >= kernels[i].dependent_from;
  }
  return NVDSL_SUCCESS;
}

static int find_loaded(CUcontext context, struct loaded **out) {
  /* A context's address can be used again, and its id cannot. */
  struct loaded fresh = {.next = contexts};
  TRY(CUDA(cuCtxGetId, context, &fresh.context_id));
  for (*out = contexts; *out; *out = (*out)->next)
    if ((*out)->context_id == fresh.context_id) return NVDSL_SUCCESS;
  CUmodule modules[COUNT(images)] = {0};
  int status = load_kernels(modules, &fresh);
  if (!status && (*out = malloc(sizeof fresh))) {
    **out = fresh;
    contexts = *out;
    return NVDSL_SUCCESS;
  }
  for (int i = 0; modules[i]; i++) cu.cuModuleUnload(modules[i]);
  return status ? status : fail(NVDSL_ERROR_OUT_OF_MEMORY, "the host is out of memory");
}

static int enter_locked(CUstream stream, bool *pushed, struct loaded **loaded) {
  CUcontext current, context;
  TRY(start_driver());
  TRY(CUDA(cuCtxGetCurrent, &current));
  TRY(choose_context(stream, current, &context));
  if (context != current) {
    TRY(CUDA(cuCtxPushCurrent, context));
    *pushed = true;
  }
  return find_loaded(context, loaded);
}

/* If it sets `pushed`, the caller pops the context, whatever the status. */
static int enter_context(CUstream stream, bool *pushed, struct loaded **loaded) {
  pthread_mutex_lock(&lock);
  int status = enter_locked(stream, pushed, loaded);
  pthread_mutex_unlock(&lock);
  return status;
}
