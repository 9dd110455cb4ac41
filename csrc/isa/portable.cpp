// No intrinsics: the compiler maps 128-bit vectors to SSE2, NEON or plain code.
#include "../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 4;
constexpr int kTileTokens = 4;
constexpr int kCachedTileTokens = 4;
#include "../loops/vectors.h"

typedef uint16_t FourHalves __attribute__((vector_size(8)));

INLINE Words extend(const void* from) {
  return __builtin_convertvector(load<FourHalves>(from), Words);
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)(extend(from) << 16);
}

// Moves the bits, and corrects the exponent's bias. Infinity and NaN keep an exponent of all ones.
INLINE Floats from_fp16(const void* from) {
  constexpr float kBiasCorrection = 0x1p112f;
  const Words half = extend(from);
  const Words sign = (half & 0x8000) << 16;
  const Words magnitude = (half & 0x7fff) << 13;
  const Ints is_special = (half & 0x7c00) == 0x7c00;
  return (Floats)((Ints)((Floats)(sign | magnitude) * kBiasCorrection) | (is_special & kExponentMask));
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  uint8_t bytes[sizeof codes];
  store(bytes, codes);
  for (uint8_t& byte : bytes) {
    byte = table[byte];
  }
  return load<Ints>(bytes);
}

INLINE int32_t run_offset(int low, int high) {
  return int16_pair(low, high);
}

// Adds the two int16 of each lane into an int32.
INLINE Ints widen(Shorts pairs) {
  const Ints low = (Ints)((Words)pairs << 16) >> 16;
  const Ints high = (Ints)pairs >> 16;
  return low + high;
}

// Adjacent products of (code - zero) and signed activations, summed in int16.
INLINE Shorts pair_products(Ints codes, int16_t zero, Ints activations) {
  const Shorts even_weights = (Shorts)((Halves)codes & 0xff) - zero;
  const Shorts odd_weights = (Shorts)((Halves)codes >> 8) - zero;
  const Shorts even_activations = (Shorts)((Halves)activations << 8) >> 8;
  const Shorts odd_activations = (Shorts)activations >> 8;
  return even_weights * even_activations + odd_weights * odd_activations;
}

// The sums are int16, as in x86/dot_by_pairs.h.
template <int Bits>
struct Dot {
  static constexpr int vectors(int) {
    return 2;
  }

  static INLINE Ints start(int32_t offset) {
    return (Ints)((Halves)splat_int(offset) << (Bits - 4));
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return (Ints)((Halves)sum + (Halves)pair_products(codes, 0, activations));
  }

  static INLINE Ints finish(Ints sum) {
    return widen((Shorts)sum);
  }
};

template <>
struct Dot<8> {
  static constexpr int vectors(int) {
    return 2;
  }

  static INLINE Ints start(int32_t) {
    return Ints{};
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return sum + widen(pair_products(codes, kByteZero, activations));
  }

  static INLINE Ints finish(Ints sum) {
    return sum;
  }
};

#include "../loops/all.h"

}  // namespace

const Kernels portable_kernels = make_kernels("portable");

}  // namespace snugfit
