// What translated PTX needs. No header is included, since that would be most of the time spent compiling.
typedef unsigned char u8, b8, pred;
typedef unsigned short u16, b16;
typedef unsigned u32, b32;
typedef unsigned long long u64, b64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define BITCAST(from, to, value) (((union { from given; to wanted; }){value}).wanted)

// Of runner.cpp. A shared array's address is its number times SLOT, which leaves a gap after each.
#define SLOT 65536
extern struct { u32 x, y, z; } tid, ntid, ctaid, nctaid;
extern u32 laneid;
extern char shared_memory[];
void *checked_load(u64, int), *checked_constant_load(u64, int), *checked_store(u64, int), *checked_atomic(u64, int);
void barrier(int which), fence(void), fail(const char* what);
u32 exchange(u32 value, int lane);

// The host rounds to the nearest. This moves a result one step if that was the wrong way.
static inline f32 rounded(f64 exact, char towards) {
  const f32 nearest = exact;
  if (towards == 'z') towards = exact < 0 ? 'p' : 'm';
  if (towards == 'm' && nearest > exact) return __builtin_nextafterf(nearest, -__builtin_inff());
  if (towards == 'p' && nearest < exact) return __builtin_nextafterf(nearest, __builtin_inff());
  return nearest;
}

static inline s128 clamped(f64 x, s128 lowest, s128 highest) {
  return x != x ? 0 : x <= lowest ? lowest : x >= highest ? highest : (s128)x;
}

static inline u32 permuted(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int place = 0; place < 4; place++, choices >>= 4) {
    const s8 byte = ((u64)high << 32 | low) >> 8 * (choices & 7);
    result |= (u32)(u8)(choices & 8 ? byte >> 7 : byte) << 8 * place;
  }
  return result;
}
