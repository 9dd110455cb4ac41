#include <immintrin.h>

#include "../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 8;
constexpr int kTileTokens = 4;
constexpr int kProductRows = 6;
constexpr int kProductVectors = 2;
#include "../loops/vectors.h"

INLINE Floats from_fp16(const void* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)codes);
}

INLINE int32_t run_offset(int low, int high) {
  return int16_pair(low, high);
}

// Adds the two int16 of each lane into an int32.
INLINE Ints widen(__m256i pairs) {
  return (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// Keeps a sum in its register. Left alone, GCC regroups the additions and spills the products.
INLINE Ints pinned(Ints sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return pinned(sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

// A run of 5-bit codes, or half a run of 6-bit ones, sums to an int16 and needs only one widening.
// The sums may wrap around on the way, until the offset is cancelled.
template <int Bits>
struct Dot {
  static constexpr int vectors(int tokens) {
    return tokens <= 2 ? 4 : 2;
  }

  static INLINE Ints start(int32_t offset) {
    return (Ints)_mm256_slli_epi16((__m256i)splat_int(offset), Bits - 4);
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    const __m256i products = _mm256_maddubs_epi16((__m256i)codes, (__m256i)activations);
    return pinned((Ints)_mm256_add_epi16((__m256i)sum, products));
  }

  static INLINE Ints finish(Ints sum) {
    return widen((__m256i)sum);
  }
};

// Unsigned bytes would saturate vpmaddubsw, so the weight's sign moves to the activation.
template <>
struct Dot<8> {
  static constexpr int vectors(int tokens) {
    return tokens == 1 ? 4 : 2;
  }

  static INLINE Ints start(int32_t) {
    return Ints{};
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    const __m256i weights = (__m256i)((Words)codes ^ (kByteZero * kEachByte));
    const __m256i signed_activations = _mm256_sign_epi8((__m256i)activations, weights);
    const __m256i magnitudes = _mm256_abs_epi8(weights);
    return pinned(sum + widen(_mm256_maddubs_epi16(magnitudes, signed_activations)));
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

const Kernels avx2_kernels = {"avx2",   rms_norm, silu_and_mul,    quantize,         multiply,
                              attend<>, search,   pack_int16_tile, add_int16_product};

}  // namespace snugfit
