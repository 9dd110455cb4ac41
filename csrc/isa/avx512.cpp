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
#else
#include <immintrin.h>
#endif

#include "../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 16;
constexpr int kTileTokens = 6;
constexpr int kProductRows = 8;
constexpr int kProductVectors = 3;
#include "../loops/vectors.h"

INLINE Floats from_fp16(const void* from) {
  return (Floats)_mm512_cvtph_ps(load<__m256i>(from));
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)codes);
}

INLINE int32_t run_offset(int low, int high) {
  return low + high;
}

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  sum = (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#ifndef SNUGFIT_EMULATE_AVX512
  asm volatile("" : "+v"(sum));  // left alone, GCC moves the sums between registers
#endif
  return sum;
}

// A tile is 6 tokens by a whole panel: 24 of the 32 registers hold sums.
template <int Bits>
struct Dot {
  static constexpr int vectors(int) {
    return kPanelRows / kLanes;
  }

  // The offset cancels a zero of 8. That of wider codes is a multiple.
  static INLINE Ints start(int32_t offset) {
    return splat_int(offset * (1 << (Bits - 4)));
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)activations);
  }

  static INLINE Ints finish(Ints sum) {
    return sum;
  }
};

#include "../loops/activations.h"
#include "../loops/attend.h"
#include "../loops/matmul.h"
#include "../loops/product.h"
#include "../loops/search.h"

}  // namespace

const Kernels avx512_kernels = {"avx512", rms_norm, silu_and_mul,    quantize,         multiply,
                                attend<>, search,   pack_int16_tile, add_int16_product};

}  // namespace snugfit
