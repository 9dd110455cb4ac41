// Vector types of kLanes floats, in the compiler's own notation. Each file in isa/ sets kLanes first.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

INLINE float total(Floats x) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += x[i];
  return sum;
}

// Adding this to a small float rounds it and leaves the integer in the low bits.
constexpr float kRounder = 12582912.f;

// exp(x) = 2^n exp(r), with r small enough for six terms of the series. NaN stays NaN.
INLINE Floats exponential(Floats x) {
  const Ints vanishes = x < -80.f;
  x = select(x > 88.f, splat(88.f), select(vanishes, Floats{}, x));
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats series =
      1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return select(vanishes, Floats{}, series * (Floats)(((Words)shifted + 127) << 23));
}

// Two int16 halves, for instruction sets that add up columns 0,1 and columns 2,3 of each word apart.
INLINE int32_t paired(int low, int high) { return (int32_t)((uint32_t)high << 16 | (uint16_t)low); }
