// Runs a grid of translated PTX on the host, one thread after another, and checks every access on the way.
//
// A race is found from who touched an element last, so it need not change any result to be reported.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <xmmintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr size_t SLOT = 1 << 16, SLOTS = 64;  // for shared arrays, as in ptx.h

struct Triple { unsigned x, y, z; };
struct Module { char* tables[2]; int barriers, shared_bytes[SLOTS]; };
struct Launch { Triple grid, block; unsigned shared_bytes, card, checks_races; };

extern "C" {
Triple tid, ntid, ctaid, nctaid;
unsigned laneid;
alignas(64) char shared_memory[SLOTS * SLOT];
[[noreturn]] void fail(const char* what);
}

namespace {

constexpr size_t CARD = size_t(1) << 35, ARENA = 2 * CARD, GRANULE = 256, STACK = 1 << 16;
constexpr unsigned MOST_THREADS = 1024, WARP = 32;

template <class T> T* reserve(size_t count) {
  void* start = mmap(0, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) perror("reserving address space for the CUDA runner"), abort();
  return (T*)start;
}

// Time advances at each launch, block and barrier. A stamp is the current phase plus a thread's number.
using Stamp = uint64_t;
constexpr Stamp SEVERAL = MOST_THREADS;
Stamp launch_began, block_began, phase = 1, now;
void next_phase() { phase += SEVERAL + 1; }

// Each word has a cell. So has each byte, for the narrower types.
struct Cell { Stamp written, read; };
char* const arena = reserve<char>(ARENA);
char** const array_end = reserve<char*>(ARENA / GRANULE);  // null where no array is
Cell* const word_cells = reserve<Cell>((ARENA + sizeof shared_memory) / 4);
Cell* const byte_cells = reserve<Cell>(ARENA + sizeof shared_memory);

void (*kernel)(void**);
void** arguments;
const Module* module;
Launch launch;
unsigned block, thread;
char fault[200];
jmp_buf abandon;

enum Access { LOAD, CONSTANT_LOAD, STORE, ATOMIC };

// A block hands its work on by a barrier, a fence and an atomic, in that order. Once all the others have done so,
// a block that follows the same with a fence and a barrier has taken it over.
enum Handing { WORKING, FENCED, HANDED_ON, FENCED_AGAIN };
Handing handing;
Stamp unordered_since, last_access;
unsigned blocks_handed_on;

// Otherwise blocks are not ordered against each other, and a block's threads only by a barrier.
bool races_in_block(Stamp other) { return other >= phase && other != now; }
bool races_across_blocks(Stamp other) { return other >= unordered_since && other < block_began; }

template <Access ACCESS> inline void touch_shared(Cell& cell) {
  if (races_in_block(cell.written) || (ACCESS == STORE && races_in_block(cell.read))) fail("race in shared memory");
  if (ACCESS == STORE) cell.written = now;
  else if (cell.written < block_began) fail("read of shared memory that nobody wrote");
  else cell.read = races_in_block(cell.read) ? phase + SEVERAL : now;
}

template <Access ACCESS> inline void touch_global(Cell& cell) {
  auto races = [](Stamp other) { return races_in_block(other) || races_across_blocks(other); };
  if (races(cell.written) || (ACCESS == STORE && races(cell.read))) fail("race in global memory");
  last_access = now, handing = WORKING;
  if (ACCESS == CONSTANT_LOAD && cell.written >= launch_began) fail("read-only load of what this launch wrote");
  if (ACCESS == STORE) cell.written = now;
  else if (!races_across_blocks(cell.read)) cell.read = races_in_block(cell.read) ? phase + SEVERAL : now;
}

template <Access ACCESS, void touch(Cell&)> inline void touch_each(size_t place, size_t bytes) {
  if (ACCESS == ATOMIC || !launch.checks_races) return;
  if (bytes < 4) touch(byte_cells[place]);
  for (size_t word = 0; word < bytes / 4; word++) touch(word_cells[place / 4 + word]);
}

template <Access ACCESS> inline char* checked(char* address, size_t bytes) {
  if (uintptr_t(address) & (bytes - 1)) fail("misaligned access");
  if (size_t place = address - arena; place < ARENA) {
    if (place / CARD != launch.card) fail("access to another card's memory");
    if (!array_end[place / GRANULE]) fail("access to freed or unallocated memory");
    if (address + bytes > array_end[place / GRANULE]) fail("access past the end of an array");
    touch_each<ACCESS, touch_global<ACCESS>>(place, bytes);
  } else if (size_t place = address - shared_memory; place < sizeof shared_memory) {
    const int size = module->shared_bytes[place / SLOT];
    if (place % SLOT + bytes > (size < 0 ? launch.shared_bytes : size)) fail("access outside a shared array");
    touch_each<ACCESS, touch_shared<ACCESS>>(ARENA + place, bytes);
  } else if (size_t(address - (char*)__builtin_frame_address(0)) > STACK) {
    if (address < module->tables[0] || address >= module->tables[1]) fail("access to memory that is not on the device");
  }
  return address;
}

// A thread that may have to wait gets a stack of its own. Only the first switch to it needs a system call.
constexpr int FINISHED = -1, EXCHANGING = -2;
struct Fiber { void* resume[5]; int stop; unsigned offered[2]; };
Fiber fibers[MOST_THREADS];
Triple coordinates[MOST_THREADS];
unsigned fibers_started, round_of_exchanges;
void* scheduler[5];
char* const stacks = reserve<char>(MOST_THREADS * STACK);

__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) void hand_over(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

void stop_at(int stop) {
  fibers[thread].stop = stop;
  hand_over(fibers[thread].resume, scheduler);
}

void serve() {
  for (;;) stop_at(FINISHED), kernel(arguments);
}

__attribute__((noipa)) void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  thread = fibers_started++;
  context.uc_stack = {stacks + thread * STACK, 0, STACK - thread % 61 * 320};  // staggered for the cache
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Takes a warp to its next barrier, or to its end.
void run_warp(unsigned first, unsigned end) {
  do {
    round_of_exchanges++;
    for (thread = first; thread < end; thread++) {
      now = phase + thread, tid = coordinates[thread], laneid = thread - first;
      if (!module->barriers) kernel(arguments);
      else if (hand_over(scheduler, fibers[thread].resume), fibers[thread].stop != fibers[first].stop)
        fail("not all threads reached the same barrier or shuffle");
    }
  } while (module->barriers && fibers[first].stop == EXCHANGING);
}

void run_block(unsigned threads) {
  do {
    for (unsigned first = 0; first < threads; first += WARP) {
      run_warp(first, first + WARP < threads ? first + WARP : threads);
      if (module->barriers && fibers[first].stop != fibers[0].stop) fail("not all threads reached the same barrier");
    }
    if (handing == FENCED_AGAIN && blocks_handed_on == block && fibers[0].stop != FINISHED) unordered_since = block_began;
    next_phase();
  } while (module->barriers && fibers[0].stop != FINISHED);
  blocks_handed_on += handing >= HANDED_ON;
  handing = WORKING;
}

Triple coordinate(unsigned number, Triple sizes) {
  return {number % sizes.x, number / sizes.x % sizes.y, number / sizes.x / sizes.y};
}

// CuPy compiles with -ftz=true.
struct FlushToZero {
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | 0x8040); }
  ~FlushToZero() { _mm_setcsr(before); }
};

}  // namespace

extern "C" {

// For kernels

void fail(const char* what) {
  snprintf(fault, sizeof fault, "%s, in block %u, thread %u", what, block, thread);
  _longjmp(abandon, 1);
}

void* checked_load(char* address, int bytes) { return checked<LOAD>(address, bytes); }
void* checked_constant_load(char* address, int bytes) { return checked<CONSTANT_LOAD>(address, bytes); }
void* checked_store(char* address, int bytes) { return checked<STORE>(address, bytes); }
void barrier(int which) { stop_at(which); }

void* checked_atomic(char* address, int bytes) {
  if (handing == FENCED) handing = HANDED_ON;
  return checked<ATOMIC>(address, bytes);
}

void fence() {
  if (handing == HANDED_ON) handing = FENCED_AGAIN;
  else if (last_access < phase) handing = FENCED;
}

// There are two places for an offer, since a lane may make its next before another has taken its last.
unsigned exchange(unsigned value, int lane) {
  const int turn = round_of_exchanges % 2;
  fibers[thread].offered[turn] = value;
  stop_at(EXCHANGING);
  return fibers[thread - laneid + lane].offered[turn];
}

// For the driver

char* first_address(int card) { return arena + card * CARD; }

// Of the `bytes` from `start`, kernels may touch only the first `usable`, which now hold NaNs. Or none, if -1.
void set_usable(char* start, size_t bytes, ptrdiff_t usable) {
  for (size_t at = 0; at < bytes; at += GRANULE) array_end[(start + at - arena) / GRANULE] = usable < 0 ? 0 : start + usable;
  if (usable > 0) memset(start, 0xFF, usable);
}

void release(char* start, size_t bytes) {
  set_usable(start, bytes, -1);
  madvise(start, bytes, MADV_DONTNEED);
  madvise(word_cells + (start - arena) / 4, bytes / 4 * sizeof(Cell), MADV_DONTNEED);
  madvise(byte_cells + (start - arena), bytes * sizeof(Cell), MADV_DONTNEED);
}

// Returns what went wrong, or null.
const char* run_grid(void (*entry)(void**), const Module* its_module, const Launch* given, void** values) {
  FlushToZero mode;
  kernel = entry, module = its_module, launch = *given, arguments = values, nctaid = launch.grid, ntid = launch.block;
  const unsigned threads = ntid.x * ntid.y * ntid.z, blocks = nctaid.x * nctaid.y * nctaid.z;
  for (thread = 0; thread < threads; thread++) coordinates[thread] = coordinate(thread, ntid);
  while (module->barriers && fibers_started < threads) start_fiber();
  if (_setjmp(abandon)) return fibers_started = 0, next_phase(), fault;
  launch_began = unordered_since = phase, blocks_handed_on = 0, handing = WORKING;
  for (block = 0; block < blocks; block++) block_began = phase, ctaid = coordinate(block, nctaid), run_block(threads);
  return 0;
}
}
