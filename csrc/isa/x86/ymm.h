// The primitives on vectors of 256 bits.
#pragma once
#include <immintrin.h>

#include "../../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kProductRows = 6;
constexpr int kProductVectors = 2;
#include "../../loops/vectors.h"

INLINE Floats from_fp16(const void* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)codes);
}

// Keeps a sum in its register. Left alone, GCC regroups the additions and spills the products.
INLINE Ints pinned(Ints sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

// Multiplies unsigned bytes by signed ones, and adds adjacent products into int16.
INLINE Shorts byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}

// Multiplies int16, and adds adjacent products into int32.
INLINE Ints short_pairs(Shorts a, Shorts b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

INLINE Ints byte_magnitudes(Ints bytes) {
  return (Ints)_mm256_abs_epi8((__m256i)bytes);
}

INLINE Ints negate_bytes_where_negative(Ints bytes, Ints signs) {
  return (Ints)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}

}  // namespace
}  // namespace snugfit
