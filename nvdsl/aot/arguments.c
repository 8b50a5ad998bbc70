/* Checks a call's arrays against what the code was compiled for, and makes memrefs of them. */

#define ANY INT64_MIN

struct field {
  enum { FIELD_ADDRESS, FIELD_OFFSET, FIELD_SIZE, FIELD_STRIDE } role;
  int axis;
};

struct array_rule {
  const char *name;
  int dtype, rank;
  int64_t shape[NVDSL_MAX_RANK], strides[NVDSL_MAX_RANK], offset, alignment, row_alignment;
  bool row_major, written, on_device;
  int span;
  /* The memref's fields as runtime/abi.py lists them, from `slot` on among the entry's values. */
  int slot, field_count;
  struct field fields[MAX_FIELDS];
};

static const struct {
  const char *name;
  int bytes;
} dtypes[] = {
    {"no nvdsl_dtype", 0}, {"bool", 1}, {"i8", 1},  {"i16", 2}, {"i32", 4},    {"i64", 8},
    {"u8", 1},             {"u16", 2},  {"u32", 4}, {"u64", 8}, {"f16", 2},    {"bf16", 2},
    {"f32", 4},            {"f64", 8},  {"f8e4m3", 1}, {"f8e5m2", 1}, {"f8e8m0", 1},
    {"f6e2m3", 1},         {"f6e3m2", 1}, {"f4e2m1", 1}, {"f4e2m1x2", 1},
};

#define REFUSE(...) fail(NVDSL_ERROR_ARGUMENT, __VA_ARGS__)

static bool is_empty(const nvdsl_array *array) {
  for (int axis = 0; axis < array->rank; axis++)
    if (!array->shape[axis]) return true;
  return false;
}

static int check_layout(const struct array_rule *rule, const nvdsl_array *array) {
  int64_t width = dtypes[rule->dtype].bytes, dense = 1;
  int64_t alignment = rule->alignment > width ? rule->alignment : width;
  if (!array->data) return REFUSE("the data of %s is NULL", rule->name);
  if ((uintptr_t)array->data % alignment)
    return REFUSE("%s starts at %p, and must start on a multiple of %ld bytes", rule->name,
                  array->data, alignment);
  for (int axis = rule->rank - 1; axis >= 0; dense *= array->shape[axis--]) {
    int64_t stride = array->strides[axis], needed = rule->row_major ? dense : rule->strides[axis];
    if (array->shape[axis] == 1) continue;
    if (needed != ANY && stride != needed)
      return REFUSE("axis %d of %s has stride %ld, and must have stride %ld", axis, rule->name,
                    stride, needed);
    if (axis < rule->rank - 1 && stride * width % rule->row_alignment)
      return REFUSE("axis %d of %s has a stride of %ld bytes, and must have a multiple of %ld",
                    axis, rule->name, stride * width, rule->row_alignment);
  }
  CUdeviceptr mapped;
  if (rule->on_device &&
      cu.cuPointerGetAttribute(&mapped, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                               (CUdeviceptr)array->data) == CUDA_ERROR_INVALID_VALUE)
    return REFUSE("%s is at %p, which is not memory that this GPU can reach", rule->name,
                  array->data);
  return NVDSL_SUCCESS;
}

static int check_array(const struct array_rule *rule, const nvdsl_array *array) {
  if (!array) return REFUSE("%s is NULL", rule->name);
  if (array->dtype != rule->dtype)
    return REFUSE("the dtype of %s is %s, and must be %s", rule->name,
                  dtypes[(size_t)array->dtype < COUNT(dtypes) ? array->dtype : 0].name,
                  dtypes[rule->dtype].name);
  if (array->rank != rule->rank)
    return REFUSE("%s has rank %d, and must have rank %d", rule->name, array->rank, rule->rank);
  for (int axis = 0; axis < rule->rank; axis++) {
    int64_t size = array->shape[axis];
    if (size < 0) return REFUSE("axis %d of %s has size %ld", axis, rule->name, size);
    if (rule->shape[axis] != ANY && size != rule->shape[axis])
      return REFUSE("axis %d of %s has size %ld, and must have size %ld", axis, rule->name, size,
                    rule->shape[axis]);
  }
  return is_empty(array) ? NVDSL_SUCCESS : check_layout(rule, array);
}

/* The address of an array's first byte, or of the one after its last. */
static intptr_t edge(const nvdsl_array *array, bool upper) {
  int64_t element = upper;
  for (int axis = 0; axis < array->rank; axis++)
    if ((array->strides[axis] > 0) == upper)
      element += (array->shape[axis] - 1) * array->strides[axis];
  return (intptr_t)array->data + element * dtypes[array->dtype].bytes;
}

static bool overlap(const nvdsl_array *a, const nvdsl_array *b) {
  return !is_empty(a) && !is_empty(b) && edge(a, false) < edge(b, true) &&
         edge(b, false) < edge(a, true);
}

static int64_t field_value(const struct array_rule *rule, const nvdsl_array *array,
                           struct field field) {
  int64_t width = dtypes[rule->dtype].bytes, offset = rule->offset == ANY ? 0 : rule->offset;
  if (field.role == FIELD_ADDRESS) return (intptr_t)array->data - offset * width;
  if (field.role == FIELD_OFFSET) return offset;
  if (field.role == FIELD_SIZE) return array->shape[field.axis];
  if (array->shape[field.axis] > 1) return array->strides[field.axis];
  /* An axis of one element may have any stride, but a tensor map checks it all the same. */
  return rule->row_alignment > width ? rule->row_alignment / width : 1;
}

static int bind_arrays(int count, const struct array_rule *rules, const nvdsl_array *const *arrays,
                       int64_t *slots) {
  for (int i = 0; i < count; i++) {
    TRY(check_array(&rules[i], arrays[i]));
    for (int j = 0; j < i; j++)
      if (rules[i].span != rules[j].span && (rules[i].written || rules[j].written) &&
          overlap(arrays[i], arrays[j]))
        return REFUSE("%s and %s overlap, and the code was compiled for arrays that do not",
                      rules[j].name, rules[i].name);
    for (int j = 0; j < rules[i].field_count; j++)
      slots[rules[i].slot + j] = field_value(&rules[i], arrays[i], rules[i].fields[j]);
  }
  return NVDSL_SUCCESS;
}
