// Vector types of kLanes floats, in the compiler's vector notation. Each file in isa/ sets kLanes first.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_TWICE _Pragma("GCC unroll 2")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

// The parts of a float32.
constexpr int32_t kMagnitudeMask = 0x7fffffff;
constexpr int32_t kExponentMask = 0x7f800000;
constexpr int kExponentBias = 127;
constexpr int kMantissaBits = 23;

// Adding this (1.5 * 2^23) to a small float rounds it, and leaves the integer in the low bits.
constexpr float kRounder = 12582912.f;
// The inverse of a smaller scale could overflow, so its values are rounded to zero.
constexpr float kMinScale = 1e-37f;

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

INLINE int min(int a, int b) {
  return a < b ? a : b;
}

INLINE Floats splat(float x) {
  return x - Floats{};
}

INLINE Ints splat_int(int32_t x) {
  return x + Ints{};
}

INLINE Floats select(Ints mask, Floats if_set, Floats if_clear) {
  return (Floats)((mask & (Ints)if_set) | (~mask & (Ints)if_clear));
}

INLINE float sum_lanes(Floats x) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad sum = {};
  UNROLLED for (int i = 0; i < kLanes; i += 4) {
    sum += Quad{x[i], x[i + 1], x[i + 2], x[i + 3]};
  }
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// exp(x) = 2^n exp(r), with r small enough for six terms of the series. NaN stays NaN.
INLINE Floats exponential(Floats x) {
  constexpr float kMinInput = -80.f;
  constexpr float kMaxInput = 88.f;
  constexpr float kLog2E = 1.44269504f;
  // ln 2 is kLn2High - kLn2Excess. The first has so few bits that n times it is exact.
  constexpr float kLn2High = 0.693359375f;
  constexpr float kLn2Excess = 2.12194440e-4f;

  const Ints underflows = x < kMinInput;
  const Ints overflows = x > kMaxInput;
  x = select(underflows, Floats{}, x);
  x = select(overflows, splat(kMaxInput), x);
  const Floats shifted = x * kLog2E + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High + n * kLn2Excess;
  const Floats series =
      1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  const Floats two_to_the_n = (Floats)(((Words)shifted + kExponentBias) << kMantissaBits);
  return select(underflows, Floats{}, series * two_to_the_n);
}

// Two int16 in one word, for instruction sets that sum columns 0 and 1 of a quad apart from columns 2 and 3.
INLINE int32_t int16_pair(int low, int high) {
  return (int32_t)(((uint32_t)high << 16) | (uint16_t)low);
}
