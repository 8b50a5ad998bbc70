/* What all exported code shares. Within one version, nothing here changes. */
#ifndef NVDSL_ABI_VERSION
#define NVDSL_ABI_VERSION 1
#define NVDSL_MAX_RANK 8

/* The same type as CUstream and cudaStream_t. NULL is the default stream. */
typedef struct CUstream_st *nvdsl_stream;

typedef enum nvdsl_status {
  NVDSL_SUCCESS = 0,
  NVDSL_ERROR_ARGUMENT = 1,      /* An argument is not what the code was compiled for. */
  NVDSL_ERROR_NO_DEVICE = 2,     /* There is no driver, or no GPU. */
  NVDSL_ERROR_INCOMPATIBLE = 3,  /* This GPU or driver cannot load the kernels. */
  NVDSL_ERROR_OUT_OF_MEMORY = 4,
  NVDSL_ERROR_ASSERTION = 5,     /* An assertion failed, on the host or in a kernel. */
  NVDSL_ERROR_KERNEL = 6,        /* A kernel faulted, which spoils the CUDA context. */
  NVDSL_ERROR_DRIVER = 7         /* Any other failure of the driver. */
} nvdsl_status;

typedef enum nvdsl_dtype {
  NVDSL_BOOL = 1,
  NVDSL_I8 = 2, NVDSL_I16 = 3, NVDSL_I32 = 4, NVDSL_I64 = 5,
  NVDSL_U8 = 6, NVDSL_U16 = 7, NVDSL_U32 = 8, NVDSL_U64 = 9,
  NVDSL_F16 = 10, NVDSL_BF16 = 11, NVDSL_F32 = 12, NVDSL_F64 = 13,
  NVDSL_F8E4M3 = 14, NVDSL_F8E5M2 = 15
} nvdsl_dtype;

typedef struct nvdsl_array {
  void *data;                      /* The element whose indices are all 0. */
  int32_t dtype;                   /* An nvdsl_dtype. */
  int32_t rank;
  int64_t shape[NVDSL_MAX_RANK];
  int64_t strides[NVDSL_MAX_RANK]; /* In elements. */
} nvdsl_array;

#elif NVDSL_ABI_VERSION != 1
#error "This header has version 1 of nvdsl's C interface, and an earlier one had another."
#endif

/* More values of nvdsl_dtype, apart so that a header without them may be included first. */
#ifndef NVDSL_MICROSCALING_DTYPES
#define NVDSL_MICROSCALING_DTYPES
enum {
  NVDSL_F8E8M0 = 16, NVDSL_F6E2M3 = 17, NVDSL_F6E3M2 = 18, NVDSL_F4E2M1 = 19, NVDSL_F4E2M1X2 = 20
};
#endif
