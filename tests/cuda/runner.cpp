// Runs a grid on the host, one thread after another, and checks every load and store on the way.
//
// Kernels are built with -fsanitize=thread,bounds but linked to the hooks below instead of the sanitizers.
// A race is found from who touched an element last, so it need not change any result to be reported.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace {

constexpr size_t PAGE = 4096, ARENA = size_t(1) << 38, STACK = 1 << 16;
constexpr unsigned MOST_THREADS = 1024, SHARED_BYTES = 48 * 1024;

char* reserve(size_t bytes) {
  void* start = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) perror("reserving address space for the CUDA runner"), abort();
  return (char*)start;
}

// Time advances at each launch, block and barrier. A stamp is the current phase plus a thread's number.
using Stamp = uint64_t;
constexpr Stamp SEVERAL = MOST_THREADS;
Stamp launch_began, block_began, phase = 1, now;
void next_phase() { phase += SEVERAL + 1; }

struct Cell { Stamp written, read; };

// Addresses are never reused, so that a stale one is always caught.
struct Allocation { char* start; size_t bytes; int shift; Cell* cells; };
char* const arena = reserve(ARENA);
Allocation** const owner_of_page = (Allocation**)reserve(ARENA / PAGE * sizeof(Allocation*));
size_t arena_used = PAGE;

char* shared_start;
size_t shared_bytes;
Cell shared_cells[SHARED_BYTES / 4];

void (*kernel)(void**);
void** arguments;
unsigned block, thread;
char fault[200];
jmp_buf abandon;

[[noreturn]] void fail(const char* what) {
  snprintf(fault, sizeof fault, "%s, in block %u, thread %u", what, block, thread);
  _longjmp(abandon, 1);
}

// Blocks are never ordered against each other, and a block's threads only by a barrier.
bool races_in_block(Stamp other) { return other >= phase && other != now; }
bool races_across_blocks(Stamp other) { return other >= launch_began && other < block_began; }

template <bool WRITES> void touch_shared(Cell& cell) {
  if (races_in_block(cell.written) || (WRITES && races_in_block(cell.read))) fail("race in shared memory");
  if (WRITES) cell.written = now;
  else if (cell.written < block_began) fail("read of shared memory that nobody wrote");
  else cell.read = races_in_block(cell.read) ? phase + SEVERAL : now;
}

template <bool WRITES> void touch_global(char* address, size_t bytes) {
  Allocation* owner = owner_of_page[(address - arena) / PAGE];
  if (!owner) fail("access to freed or unallocated memory");
  if (address + bytes > owner->start + owner->bytes) fail("access past the end of an array");
  if (uintptr_t(address) & (bytes - 1)) fail("misaligned access");
  Cell& cell = owner->cells[(address - owner->start) >> owner->shift];
  auto races = [](Stamp other) { return races_in_block(other) || races_across_blocks(other); };
  if (races(cell.written) || (WRITES && races(cell.read))) fail("race in global memory");
  if (WRITES) cell.written = now;
  else if (!races_across_blocks(cell.read)) cell.read = races_in_block(cell.read) ? phase + SEVERAL : now;
}

template <bool WRITES> inline void touch(char* address, size_t bytes) {
  if (size_t(address - shared_start) < shared_bytes) touch_shared<WRITES>(shared_cells[(address - shared_start) / 4]);
  else if (size_t(address - arena) < ARENA) touch_global<WRITES>(address, bytes);
  else if (size_t(address - (char*)&bytes) > STACK) fail("access to memory that is not on the device");
}

// A thread that may meet a barrier gets a stack of its own. Only the first switch to it needs a system call.
constexpr int FINISHED = -1;
struct Fiber { void* resume[5]; int line; };
Fiber fibers[MOST_THREADS];
unsigned fibers_started;
void* scheduler[5];
char* const stacks = reserve(MOST_THREADS * STACK);

__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) void hand_over(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

void stop_at(int line) {
  fibers[thread].line = line;
  hand_over(fibers[thread].resume, scheduler);
}

void serve() {
  for (;;) stop_at(FINISHED), kernel(arguments);
}

__attribute__((noinline)) void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  thread = fibers_started++;
  context.uc_stack = {stacks + thread * STACK, 0, STACK - thread % 61 * 320};  // staggered for the cache
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void run_block(unsigned threads, bool has_barriers) {
  do {
    for (thread = 0; thread < threads; thread++) {
      now = phase + thread;
      if (!has_barriers) kernel(arguments);
      else if (hand_over(scheduler, fibers[thread].resume), fibers[thread].line != fibers[0].line)
        fail("not all threads reached the same barrier");
    }
    next_phase();
  } while (has_barriers && fibers[0].line != FINISHED);
}

void set_owner(Allocation* allocation, Allocation* owner) {
  for (size_t at = 0; at < allocation->bytes; at += PAGE) owner_of_page[(allocation->start + at - arena) / PAGE] = owner;
}

// CuPy compiles with -ftz=true.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | 0x8040); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

}  // namespace

extern "C" {

// Fresh memory holds NaNs, and is followed by a page that belongs to nobody.
char* host_allocate(size_t bytes, int itemsize) {
  if (arena_used + bytes + 2 * PAGE > ARENA) return 0;
  int shift = __builtin_ctz(itemsize);
  auto allocation = new Allocation{arena + arena_used, bytes, shift, (Cell*)calloc(bytes >> shift, sizeof(Cell))};
  arena_used += (bytes / PAGE + 2) * PAGE;
  set_owner(allocation, allocation);
  return (char*)memset(allocation->start, 0xFF, bytes);
}

void host_free(char* start) {
  Allocation* allocation = owner_of_page[(start - arena) / PAGE];
  set_owner(allocation, 0);
  madvise(start, allocation->bytes, MADV_DONTNEED);
  free(allocation->cells);
  delete allocation;
}

// Returns what went wrong, or null.
const char* host_launch(void (*entry)(void**), char** shared, bool has_barriers, unsigned blocks, unsigned threads, void** values) {
  FlushToZero mode;
  kernel = entry, arguments = values, shared_start = shared[0], shared_bytes = shared[1] - shared[0];
  while (has_barriers && fibers_started < threads) start_fiber();
  if (_setjmp(abandon)) return fibers_started = 0, next_phase(), fault;
  launch_began = phase;
  for (block = 0; block < blocks; block++) block_began = phase, run_block(threads, has_barriers);
  return 0;
}

void host_barrier(int line) { stop_at(line); }
unsigned host_thread() { return thread; }
unsigned host_block() { return block; }

#define HOOKS(bytes) \
  void __tsan_read##bytes(char* address) { touch<false>(address, bytes); } \
  void __tsan_write##bytes(char* address) { touch<true>(address, bytes); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char* address, size_t) { touch<false>(address, 1); }
void __tsan_write_range(char* address, size_t) { touch<true>(address, 1); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds_abort(void*, void*) { fail("index outside a shared or local array"); }
}
