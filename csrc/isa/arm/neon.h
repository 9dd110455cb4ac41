// The primitives of Arm's NEON with dot products.
#pragma once
#include <arm_neon.h>

#include "../../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 4;
constexpr int kTileTokens = 6;
constexpr int kCachedTileTokens = 6;
#include "../../loops/vectors.h"

INLINE Floats from_fp16(const void* from) {
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
}

INLINE Floats from_bf16(const void* from) {
  return (Floats)vshll_n_u16(load<uint16x4_t>(from), 16);
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes);
}

INLINE int32_t run_offset(int low, int high) {
  return low + high;
}

// Both sides of the product are signed. Narrow codes already are, and bytes lose 128 by a flip of the top bit.
template <int Bits>
struct Dot {
  static constexpr int vectors(int tokens) {
    return tokens <= 2 ? 8 : 4;
  }

  static INLINE Ints start(int32_t offset) {
    return splat_int(Bits == 8 ? 0 : offset * (1 << (Bits - 4)));
  }

  static INLINE int8x16_t as_signed(Ints codes) {
    constexpr uint32_t kFlippedBits = Bits == 8 ? kByteZero * kEachByte : 0;
    return (int8x16_t)((Words)codes ^ kFlippedBits);
  }

  static INLINE Ints accumulate(Ints sum, Ints codes, Ints activations) {
    return (Ints)vdotq_s32((int32x4_t)sum, as_signed(codes), (int8x16_t)activations);
  }

  static INLINE Ints finish(Ints sum) {
    return sum;
  }
};

}  // namespace
}  // namespace snugfit
