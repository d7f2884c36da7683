// What all kernels share. NVRTC has no standard headers.

template <class T> __device__ __forceinline__ T smaller(T a, T b) { return a < b ? a : b; }

// The two reductions. A NaN wins a maximum, so that it reaches the check.
template <class T> __device__ __forceinline__ T join_sum(T a, T b) { return a + b; }
template <class T> __device__ __forceinline__ T join_max(T a, T b) { return a > b || a != a ? a : b; }

template <class To, class From> __device__ __forceinline__ To bitcast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

// Takes the last digit off `rest`. A GPU has no divider, so the host supplies a reciprocal of the base.
__device__ __forceinline__ int peel(int& rest, int base, unsigned reciprocal, int shift) {
  const int quotient = (__umulhi(rest, reciprocal) + rest) >> shift, digit = rest - quotient * base;
  rest = quotient;
  return digit;
}

__device__ __forceinline__ long long peel(long long& rest, long long base) {
  const long long digit = rest % base;
  rest /= base;
  return digit;
}

// Four neighbours in memory, which are loaded or stored at once.
template <class T> struct __align__(4 * sizeof(T)) Wide { T at[4]; };

// True in just one block of the grid, which then sees all that the others wrote. `finished` returns to zero.
__device__ __forceinline__ bool is_last_to_finish(unsigned* finished) {
  __shared__ bool is_last;
  __syncthreads();
  if (gridDim.x == 1) return true;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}
