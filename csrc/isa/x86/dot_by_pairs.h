// Products of bytes on a CPU without VNNI, which multiplies them in pairs.
#pragma once

constexpr int kTileTokens = kRegisters == 32 ? 6 : 4;
constexpr int kCachedTileTokens = 4;

INLINE int32_t run_offset(int low, int high) {
  return int16_pair(low, high);
}

// Adds the two int16 of each lane into an int32.
INLINE Ints widen(Shorts pairs) {
  return short_pairs(pairs, Shorts{} + 1);
}

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return pinned(sum + short_pairs((Shorts)a, (Shorts)b));
}

// A run of 5-bit codes, or half a run of 6-bit ones, sums to an int16 and needs only one widening.
// The sums may wrap around on the way, until the offset is cancelled.
template <int Bits>
struct Dot {
  static constexpr int vectors(int tokens) {
    return tokens <= 2 || kRegisters == 32 ? 4 : 2;
  }

  static INLINE Ints start(int32_t offset) {
    return (Ints)((Halves)splat_int(offset) << (Bits - 4));
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return pinned((Ints)((Halves)sum + (Halves)byte_pairs(codes, activations)));
  }

  static INLINE Ints finish(Ints sum) {
    return widen((Shorts)sum);
  }
};

// Unsigned bytes would saturate the pairs, so the weight's sign moves to the activation.
template <>
struct Dot<8> {
  static constexpr int vectors(int tokens) {
    return tokens == 1 ? 4 : 2;
  }

  static INLINE Ints start(int32_t) {
    return Ints{};
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    const Ints weights = (Ints)((Words)codes ^ (kByteZero * kEachByte));
    const Ints signed_activations = negate_bytes_where_negative(activations, weights);
    return pinned(sum + widen(byte_pairs(byte_magnitudes(weights), signed_activations)));
  }

  static INLINE Ints finish(Ints sum) {
    return sum;
  }
};
