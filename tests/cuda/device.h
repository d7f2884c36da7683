// What CUDA C expects of its compiler, so that g++ takes a kernel unchanged. No header is included:
// NVRTC has none either, and they would be most of the time spent compiling.
#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("block_memory")))
#define __syncthreads() host_barrier(__LINE__)
#define threadIdx host_thread()
#define blockIdx host_block()

struct Coordinate { unsigned x; };

extern "C" {
void host_barrier(int line);
Coordinate host_thread(), host_block();
extern char __start_block_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_block_memory[] __attribute__((weak, visibility("hidden")));

#define UNARY(name) float name##f(float); double name(double);
UNARY(sqrt) UNARY(fabs) UNARY(floor) UNARY(rint) UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf)
UNARY(expm1) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(atan)
float powf(float, float), fmaf(float, float, float);
double pow(double, double), fma(double, double, double);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
