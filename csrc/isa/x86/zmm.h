// The primitives on vectors of 512 bits. ymm.h describes them.
#pragma once
#ifdef SNUGFIT_EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
// Older SIMDe lacks the two widening conversions. Each is its AVX2 form on both halves.
#define BY_HALVES(widen, x)                                                             \
  _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)widen(_mm256_castsi256_si128(x))), \
                     (__m256i)widen(_mm256_extracti128_si256(x, 1)), 1)
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtph_ps(x) BY_HALVES(_mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) BY_HALVES(_mm256_cvtepu16_epi32, x)
// Its alias of this one has the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#else
#include <immintrin.h>
#endif

#include "../../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kProductRows = 8;
constexpr int kProductVectors = 3;
#include "../../loops/vectors.h"

INLINE Floats from_fp16(const void* from) {
  return (Floats)_mm512_cvtph_ps(load<__m256i>(from));
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)codes);
}

INLINE Ints pinned(Ints sum) {
#ifndef SNUGFIT_EMULATE_AVX512
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

INLINE Shorts byte_pairs(Ints unsigned_bytes, Ints signed_bytes) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

INLINE Ints short_pairs(Shorts a, Shorts b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

INLINE Ints byte_magnitudes(Ints bytes) {
  return (Ints)_mm512_abs_epi8((__m512i)bytes);
}

INLINE Ints negate_bytes_where_negative(Ints bytes, Ints signs) {
  const auto is_negative = _mm512_movepi8_mask((__m512i)signs);
  return (Ints)_mm512_mask_sub_epi8((__m512i)bytes, is_negative, _mm512_setzero_si512(), (__m512i)bytes);
}

}  // namespace
}  // namespace snugfit
