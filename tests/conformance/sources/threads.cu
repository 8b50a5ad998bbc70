// What one thread does: address spaces, calls, branches and libdevice.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define KERNEL extern "C" __global__ void
#define CALLED __device__ __noinline__

__constant__ int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__constant__ double halves[2] = {0.5, -1.5};
__device__ short squares[8] = {0, 1, 4, 9, 16};
__device__ const short* square_tail = squares + 2;

CALLED int sum_of_two(const int* p) { return p[0] + p[1]; }

// One function reads shared, local, global and constant memory through a generic pointer.
KERNEL generic_pointers(const int* x, int* y) {
  __shared__ int staged[65];
  int t = threadIdx.x, mine[2] = {x[t] * 3, 1};
  staged[t] = -x[t];
  if (t == 0) staged[64] = 7;
  __syncthreads();
  const int* choices[] = {staged + t, mine, x + t, primes + t % 7};
  const int* p = choices[x[t] & 3];
  y[t] = sum_of_two(p);
  y[64 + t] = __isShared(p) + 2 * __isLocal(p) + 4 * __isConstant(p);
}

KERNEL initialised_data(const int* x, double* y) {
  int v = x[threadIdx.x];
  y[threadIdx.x] = primes[v & 7] * halves[v >> 3 & 1] + squares[v >> 4 & 7] + 100 * square_tail[v & 1];
}

// Indices known only at run time keep the row in local memory.
KERNEL local_sort(const short* x, short* y) {
  short row[12];
#pragma unroll 1
  for (int i = 0; i < 12; i++) {
    short v = x[threadIdx.x * 12 + i];
    int j = i;
    for (; j > 0 && row[j - 1] > v; j--) row[j] = row[j - 1];
    row[j] = v;
  }
  for (int i = 0; i < 12; i++) y[threadIdx.x * 12 + i] = row[i];
}

struct Record { signed char tiny; double wide; unsigned short small[3]; float weights[5]; };
CALLED double weigh(const Record& r, int i) { return r.weights[i % 5]; }

KERNEL by_value(signed char a, const __grid_constant__ Record r, unsigned short b, long long c, float d, Record copy, double e, double* y) {
  int t = threadIdx.x;
  copy.small[t % 3] += t;
  y[t] = a + r.tiny * r.wide + r.small[t % 3] + weigh(r, t) + b + double(c) + d + e + copy.small[1];
}

KERNEL access_widths(const char* x, long long* y, int4* wide) {
  int t = threadIdx.x;
  y[t] = ((const signed char*)x)[t];
  y[32 + t] = __ldg((const unsigned char*)x + t);
  y[64 + t] = __ldcs((const short*)x + t);
  y[96 + t] = ((const volatile unsigned short*)x)[t];
  y[128 + t] = __ldcv((const int*)x + t);
  char4 four = ((const char4*)x)[t];
  __stcg((char4*)(y + 160) + t, make_char4(four.w, four.z, four.y, four.x));
  longlong2 pair = __ldlu((const longlong2*)x + t);
  __stwt((longlong2*)wide + t, make_longlong2(pair.y, pair.x));
}

KERNEL geometry(unsigned* y) {
  unsigned lane, below, shared_bytes;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  ((uint4*)y)[block * blockDim.x * blockDim.y * blockDim.z + thread] =
      make_uint4(lane, below, shared_bytes + gridDim.z, threadIdx.y * 10 + blockIdx.y);
}

struct Pair { long long quotient; short remainder; };
CALLED Pair divide(long long a, short b) { return {a / b, short(a % b)}; }
CALLED int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
CALLED int twice(int v) { return 2 * v; }
CALLED int negated(int v) { return -v; }
__device__ int (*operations[])(int) = {twice, negated, fibonacci};

KERNEL struct_return(const long long* x, long long* y) {
  Pair p = divide(x[threadIdx.x], short(threadIdx.x + 3));
  y[threadIdx.x] = p.quotient ^ p.remainder;
}
KERNEL recursion(const int* x, int* y) { y[threadIdx.x] = fibonacci(x[threadIdx.x]); }
KERNEL function_pointers(const int* x, int* y) { y[threadIdx.x] = operations[threadIdx.x % 3](x[threadIdx.x]); }

KERNEL collatz(const int* x, int* y) {
  int v = x[threadIdx.x], steps = 0;
  if (v % 7 == 0) return;
  while (v != 1) {
    if (++steps == 60) break;
    if (v % 2 == 0) { v /= 2; continue; }
    v = 3 * v + 1;
  }
  y[threadIdx.x] = steps;
}

// Each thread interprets a program of its own, so the warp splits at every step.
KERNEL interpreter(const unsigned char* code, unsigned* y) {
  unsigned v = threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < 16; i++) switch (code[threadIdx.x * 16 + i]) {
      case 0: v += 77; break;
      case 1: v *= 2654435761u; break;
      case 2: v = __brev(v);
      case 3: v ^= v >> 7; break;
      case 4: v = __funnelshift_l(v, v, 5); break;
      case 5: v = v / 10 + __popc(v); break;
      case 6: i++; break;
      case 7: v = __byte_perm(v, i, 0x4012); break;
      case 8: if (v & 1) goto done;
    }
done:
  y[threadIdx.x] = v;
}

KERNEL wide_integers(const unsigned __int128* a, const unsigned __int128* b, unsigned __int128* y) {
  int t = threadIdx.x;
  y[t] = a[t] * b[t] + (a[t] >> t) - b[t];
  y[32 + t] = a[t] / (b[t] >> 3 * t);
}

KERNEL narrow_arithmetic(const __half2* a, const __half2* b, __half2* y, __nv_bfloat162* z, __nv_fp8x2_e4m3* w) {
  int t = threadIdx.x;
  y[t] = __hfma2_relu(a[t], b[t], __lowhigh2highlow(a[t]));
  y[64 + t] = __h2div(a[t], b[t]);
  y[128 + t] = __hgt2(a[t], b[t]);
  z[t] = __float22bfloat162_rn(__half22float2(a[t])) * __float22bfloat162_rn(__half22float2(b[t]));
  w[t] = __nv_fp8x2_e4m3(a[t]);
}

// Row i of y is the i-th function of the row of the same number in x.
#define ROW(call) { auto v = *x; *y = call; x += 64, y += 64; }
#define MATH(name, T, rows) KERNEL name(const T* x, T* y) { x += threadIdx.x, y += threadIdx.x; rows }
MATH(math_f32, float,
     ROW(exp(v)) ROW(log(v)) ROW(sin(v)) ROW(tan(v)) ROW(asin(v)) ROW(atan2(v, -0.75f)) ROW(sinh(v))
     ROW(pow(v, 1.75f)) ROW(cbrt(v)) ROW(erfc(v)) ROW(log1p(v)) ROW(fmod(v, 0.375f)) ROW(tgamma(v)))
MATH(math_f64, double,
     ROW(exp(v)) ROW(log(v)) ROW(sin(v)) ROW(tan(v)) ROW(asin(v)) ROW(atan2(v, -0.75)) ROW(sinh(v))
     ROW(pow(v, 1.75)) ROW(cbrt(v)) ROW(erfc(v)) ROW(log1p(v)) ROW(fmod(v, 0.375)) ROW(tgamma(v)))
