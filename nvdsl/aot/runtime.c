/* The runtime interface of lowering/interface.py on the CUDA driver, as engine/runtime.py. */

/* Further chains share a stream. That is always right, as program order respects every token. */
#define MAX_STREAMS 17
#define PORTABLE_CLUSTER_BLOCKS 8

/* An allocation, or a range of host memory that is registered. */
struct held {
  struct held *next;
  int64_t start, end;
  bool from_pool;
};

/* One call of an exported function. Stream 0 is the caller's. */
static _Thread_local struct run {
  int status, stream_count;
  struct loaded *loaded;
  CUstream streams[MAX_STREAMS];
  bool busy[MAX_STREAMS];
  CUevent start;
  struct held *allocations, *registered;
} run;

static int hold(struct held **list, int64_t start, int64_t end, bool from_pool) {
  struct held *item = malloc(sizeof *item);
  if (!item) return fail(NVDSL_ERROR_OUT_OF_MEMORY, "the host is out of memory");
  *item = (struct held){*list, start, end, from_pool};
  *list = item;
  return NVDSL_SUCCESS;
}

static bool forget(struct held **list, int64_t start) {
  while (*list && (*list)->start != start) list = &(*list)->next;
  struct held *item = *list;
  if (!item) return false;
  *list = item->next;
  free(item);
  return true;
}

static int caller_stream(int64_t *result) {
  *result = (int64_t)run.streams[0];
  return NVDSL_SUCCESS;
}

static int begin_chain(int64_t *result) {
  if (!run.start) {
    /* Other streams wait for the caller's earlier work, but not for the first chain. */
    TRY(CUDA(cuEventCreate, &run.start, CU_EVENT_DISABLE_TIMING));
    TRY(CUDA(cuEventRecord, run.start, run.streams[0]));
  }
  int idle = 0;
  while (idle < run.stream_count && run.busy[idle]) idle++;
  if (idle == MAX_STREAMS) idle = 0;
  if (idle == run.stream_count) {
    TRY(CUDA(cuStreamCreate, &run.streams[idle], CU_STREAM_NON_BLOCKING));
    run.stream_count++;
    TRY(CUDA(cuStreamWaitEvent, run.streams[idle], run.start, 0));
  }
  run.busy[idle] = true;
  *result = (int64_t)run.streams[idle];
  return NVDSL_SUCCESS;
}

static int order(int64_t stream, int64_t after) {
  if (stream == after) return NVDSL_SUCCESS;
  CUevent event;
  TRY(CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  int status = CUDA(cuEventRecord, event, (CUstream)after);
  if (!status) status = CUDA(cuStreamWaitEvent, (CUstream)stream, event, 0);
  cu.cuEventDestroy(event);
  return status;
}

static int wait_for(int64_t stream) {
  for (int i = 0; i < run.stream_count; i++) run.busy[i] &= run.streams[i] != (CUstream)stream;
  return CUDA(cuStreamSynchronize, (CUstream)stream);
}

static int wait_all(void) {
  for (int i = 0; i < run.stream_count; i++) TRY(wait_for((int64_t)run.streams[i]));
  return NVDSL_SUCCESS;
}

static int give_back(CUdeviceptr address, bool from_pool) {
  if (from_pool) return CUDA(cuMemFreeAsync, address, run.streams[0]);
  /* The manual says only that cuMemFree may wait. */
  for (int i = 0; i < run.stream_count; i++) TRY(CUDA(cuStreamSynchronize, run.streams[i]));
  return CUDA(cuMemFree, address);
}

/* Only traced programs name buffers. They use one stream, so the pool is safe for them. */
static int allocate(int64_t nbytes, bool managed, bool is_named, int64_t *result) {
  CUdeviceptr address = *result = 0;
  if (nbytes < 0) return fail(NVDSL_ERROR_ARGUMENT, "cannot allocate %ld bytes", nbytes);
  if (!nbytes) return NVDSL_SUCCESS;
  bool from_pool = is_named && !managed && run.loaded->has_pool;
  TRY(from_pool ? CUDA(cuMemAllocAsync, &address, nbytes, run.streams[0])
      : managed ? CUDA(cuMemAllocManaged, &address, nbytes, CU_MEM_ATTACH_GLOBAL)
                : CUDA(cuMemAlloc, &address, nbytes));
  int status = hold(&run.allocations, *result = address, address + nbytes, from_pool);
  if (status) give_back(address, from_pool);
  return status;
}

static int deallocate(int64_t address) {
  struct held *item = run.allocations;
  while (item && item->start != address) item = item->next;
  if (address) TRY(give_back(address, item && item->from_pool));
  forget(&run.allocations, address);
  return NVDSL_SUCCESS;
}

static int copy(int64_t destination, int64_t source, int64_t nbytes, int64_t stream) {
  return nbytes ? CUDA(cuMemcpyAsync, destination, source, nbytes, (CUstream)stream) : 0;
}

static int fill(int64_t address, int64_t pattern, int64_t width, int64_t count, int64_t stream) {
  if (!count) return NVDSL_SUCCESS;
  if (width == 1) return CUDA(cuMemsetD8Async, address, pattern, count, (CUstream)stream);
  if (width == 2) return CUDA(cuMemsetD16Async, address, pattern, count, (CUstream)stream);
  if (width == 4) return CUDA(cuMemsetD32Async, address, pattern, count, (CUstream)stream);
  /* The driver fills with at most four bytes: write one element, then keep doubling it. */
  TRY(fill(address, pattern, 4, 1, stream));
  TRY(fill(address + 4, pattern >> 32, 4, 1, stream));
  for (int64_t done = width, total = width * count; done < total; done *= 2)
    TRY(copy(address + done, address, done < total - done ? done : total - done, stream));
  return NVDSL_SUCCESS;
}

static int unregister_host(int64_t address) {
  if (!forget(&run.registered, address)) return NVDSL_SUCCESS;
  int status = wait_all();
  CUresult result = cu.cuMemHostUnregister((void *)address);
  return status ? status : check(result, "cuMemHostUnregister");
}

/* Ranges that overlap become one, as the driver registers a byte only once. */
static int register_host(int64_t start, int64_t end) {
  if (start == end) return NVDSL_SUCCESS;
  for (struct held *item = run.registered, *next; item; item = next) {
    next = item->next;
    if (item->start <= start && end <= item->end) return NVDSL_SUCCESS;
    if (end <= item->start || item->end <= start) continue;
    if (item->start < start) start = item->start;
    if (item->end > end) end = item->end;
    TRY(unregister_host(item->start));
  }
  TRY(CUDA(cuMemHostRegister, (void *)start, end - start,
           CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
  int status = hold(&run.registered, start, end, false);
  if (status) cu.cuMemHostUnregister((void *)start);
  return status;
}

/* Drivers up to 13.1 may set bit 85 in the map of a tensor under 128 KiB, and a Blackwell GPU can
 * then fault. CUTLASS and Triton clear it too. */
static void clear_bit_85(CUtensorMap *map, int data_type, int rank, const cuuint64_t *axes) {
  static const int bits[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6};
  cuuint64_t extent = axes[0] * bits[data_type] / 8;
  for (int axis = 1; axis < rank; axis++) extent += (axes[axis] - 1) * axes[rank + axis];
  if (driver_version <= 13010 && extent < 128 << 10) map->opaque[1] &= ~(1ull << (85 - 64));
}

/* `axes` holds the sizes, the strides in bytes and the box, each innermost first. */
static int encode_tensor_map(CUtensorMap *out, int data_type, int64_t address, int rank,
                             const cuuint64_t *axes, const int64_t modes[4]) {
  cuuint32_t box[5], steps[5] = {1, 1, 1, 1, 1};
  if (rank > 5) return fail(NVDSL_ERROR_ARGUMENT, "a tensor map has up to 5 axes, not %d", rank);
  for (int axis = 0; axis < rank; axis++) box[axis] = axes[2 * rank + axis];
  CUresult result =
      cu.cuTensorMapEncodeTiled(out, data_type, rank, (void *)address, axes, axes + rank + 1, box,
                                steps, modes[0], modes[1], modes[2], modes[3]);
  if (result == CUDA_SUCCESS) clear_bit_85(out, data_type, rank, axes);
  if (result != CUDA_ERROR_INVALID_VALUE) return check(result, "cuTensorMapEncodeTiled");
  return fail(NVDSL_ERROR_ARGUMENT,
              "TMA cannot map the array at %p: it must not be empty, and its start and its strides "
              "must be multiples of 16 bytes that are not negative",
              (void *)address);
}

/* Refuses a cooperative grid whose first blocks would wait for ever for its last. */
static int require_resident(int64_t kernel, const CUlaunchConfig *c, int cluster) {
  CUfunction function = run.loaded->functions[kernel];
  int64_t blocks = (int64_t)c->gridDimX * c->gridDimY * c->gridDimZ;
  int most;
  TRY(cluster > 1 ? CUDA(cuOccupancyMaxActiveClusters, &most, function, c)
                  : CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &most, function,
                         c->blockDimX * c->blockDimY * c->blockDimZ, c->sharedMemBytes));
  most *= cluster > 1 ? cluster : run.loaded->sm_count;
  if (blocks <= most) return NVDSL_SUCCESS;
  return fail(NVDSL_ERROR_ARGUMENT,
              "%.200s has a grid barrier, so all its %ld blocks must be on the GPU at once, and "
              "this GPU holds %d of them",
              kernels[kernel].name, blocks, most);
}

/* `sides` holds the grid, the block and the cluster. */
static int launch(int64_t kernel, const int64_t sides[9], int64_t shared_bytes, void **parameters,
                  CUstream stream) {
  static const int64_t limits[9] = {LAUNCH_LIMITS};
  static const char *const parts[3] = {"grid", "block", "cluster"};
  for (int i = 0; i < 9; i++)
    if (sides[i] < (i >= 3) || sides[i] > limits[i])
      return fail(NVDSL_ERROR_ARGUMENT, "the %s of %s is %ld along %c, and must be %d to %ld",
                  parts[i / 3], kernels[kernel].name, sides[i], "xyz"[i % 3], i >= 3, limits[i]);
  if (!sides[0] || !sides[1] || !sides[2]) return NVDSL_SUCCESS;
  CUfunction function = run.loaded->functions[kernel];
  int64_t blocks = sides[6] * sides[7] * sides[8];
  if (blocks > PORTABLE_CLUSTER_BLOCKS)
    TRY(CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
  CUlaunchAttribute attributes[2];
  CUlaunchConfig config = {sides[0], sides[1],     sides[2], sides[3],   sides[4],
                           sides[5], shared_bytes, stream,   attributes, 0};
  if (blocks > 1)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {sides[6], sides[7], sides[8]}};
  if (kernels[kernel].cooperative) {
    TRY(require_resident(kernel, &config, blocks));
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  } else if (run.loaded->dependent[kernel]) {
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
  }
  CUresult result = cu.cuLaunchKernelEx(&config, function, parameters, NULL);
  if (result == CUDA_SUCCESS) return NVDSL_SUCCESS;
  char what[512];
  snprintf(what, sizeof what,
           "launching %.200s with the grid (%ld, %ld, %ld), the block (%ld, %ld, %ld), the cluster "
           "(%ld, %ld, %ld) and %ld bytes of shared memory",
           kernels[kernel].name, sides[0], sides[1], sides[2], sides[3], sides[4], sides[5],
           sides[6], sides[7], sides[8], shared_bytes);
  return check(result, what);
}

#define INTERFACE(name, call, ...)                       \
  int32_t nvdslrt_##name(const char *at, ##__VA_ARGS__) { \
    site = at;                                           \
    return run.status = (call);                          \
  }
typedef int64_t i64;

int32_t nvdslrt_status(void) { return run.status; }
INTERFACE(caller_stream, caller_stream(result), i64 *result)
INTERFACE(begin_chain, begin_chain(result), i64 *result)
INTERFACE(order, order(stream, after), i64 stream, i64 after)
INTERFACE(wait, wait_for(stream), i64 stream)
INTERFACE(wait_all, wait_all())
INTERFACE(alloc, allocate(nbytes, managed, *name || buffer >= 0, result), i64 nbytes, i64 managed,
          i64 buffer, const char *name, i64 *result)
INTERFACE(free, deallocate(address), i64 address)
INTERFACE(copy, copy(to, from, nbytes, stream), i64 to, i64 from, i64 nbytes, i64 stream)
INTERFACE(fill, fill(address, pattern, width, count, stream), i64 address, i64 pattern, i64 width,
          i64 count, i64 stream)
INTERFACE(register_host, register_host(address, address + nbytes), i64 address, i64 nbytes)
INTERFACE(unregister_host, unregister_host(address), i64 address)
INTERFACE(encode_tensor_map,
          encode_tensor_map((CUtensorMap *)out, data_type, address, rank, (cuuint64_t *)axes,
                            (i64[]){interleave, swizzle, l2_promotion, oob_fill}),
          i64 out, i64 data_type, i64 address, i64 rank, i64 axes, i64 interleave, i64 swizzle,
          i64 l2_promotion, i64 oob_fill)
INTERFACE(launch,
          launch(kernel, (i64[]){gx, gy, gz, bx, by, bz, cx, cy, cz}, shared_bytes,
                 (void **)parameters, (CUstream)stream),
          i64 kernel, i64 gx, i64 gy, i64 gz, i64 bx, i64 by, i64 bz, i64 cx, i64 cy, i64 cz,
          i64 shared_bytes, i64 parameters, i64 stream)
INTERFACE(fail, fail(NVDSL_ERROR_ASSERTION, "%s", *message ? message : "assertion failed"),
          const char *message)

/* Makes the caller's stream wait for the chains that were left open. */
static int finish(bool wait) {
  for (int i = 1; i < run.stream_count; i++)
    if (run.busy[i]) TRY(order((int64_t)run.streams[0], (int64_t)run.streams[i]));
  return wait || run.registered ? wait_all() : NVDSL_SUCCESS;
}

/* After a sticky error every call fails, and the first error is the one to report. */
static void release(void) {
  char first_error[sizeof last_error];
  strcpy(first_error, last_error);
  for (; run.allocations; forget(&run.allocations, run.allocations->start))
    give_back(run.allocations->start, run.allocations->from_pool);
  if (run.registered) wait_all();
  for (; run.registered; forget(&run.registered, run.registered->start))
    cu.cuMemHostUnregister((void *)run.registered->start);
  for (int i = 1; i < run.stream_count; i++) cu.cuStreamDestroy(run.streams[i]);
  if (run.start) cu.cuEventDestroy(run.start);
  strcpy(last_error, first_error);
}

struct function {
  /* Takes each value from a slot of 8 bytes, and writes the results over the first ones. */
  void (*entry)(int64_t *slots);
  int array_count;
  const struct array_rule *rules;
  bool waits;
};

static nvdsl_status call(const struct function *function, nvdsl_stream stream,
                         const nvdsl_array *const *arrays, int64_t *slots) {
  bool pushed = false;
  run = (struct run){.stream_count = 1, .streams = {stream}};
  site = "";
  int status = enter_context(stream, &pushed, &run.loaded);
  if (!status) status = bind_arrays(function->array_count, function->rules, arrays, slots);
  if (!status) {
    function->entry(slots);
    site = "";
    status = run.status ? run.status : finish(function->waits);
    release();
  }
  CUcontext popped;
  if (pushed) cu.cuCtxPopCurrent(&popped);
  return status;
}
