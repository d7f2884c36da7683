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
