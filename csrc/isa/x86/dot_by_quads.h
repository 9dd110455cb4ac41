// Products of bytes with VNNI, whose one instruction multiplies a quad and adds it to the sum.
#pragma once

constexpr int kTileTokens = 6;
// In a smaller tile, the next products start while the last sums are still being scaled.
constexpr int kCachedTileTokens = kRegisters == 32 ? 2 : 4;

INLINE int32_t run_offset(int low, int high) {
  return low + high;
}

template <int Bits>
struct Dot {
  static constexpr int vectors(int tokens) {
    return tokens <= 2 || kRegisters == 32 ? 4 : 2;
  }

  // The offset cancels a zero of 8. That of wider codes is a multiple.
  static INLINE Ints start(int32_t offset) {
    return splat_int(offset * (1 << (Bits - 4)));
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return add_quads(sum, codes, activations);
  }

  static INLINE Ints finish(Ints sum) {
    return sum;
  }
};
