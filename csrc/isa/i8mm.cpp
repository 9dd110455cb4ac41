// NEON with i8mm, as on a Graviton 3 or an Apple M2. One instruction multiplies 2 tokens by 2 rows over 8 columns.
#include "arm/neon.h"

namespace snugfit {
namespace {

#define SNUGFIT_HAS_MATRIX_UNIT
#include "../loops/all.h"

constexpr int kUnitTokens = 4;
constexpr int kTokenPairs = kUnitTokens / 2;
constexpr int kRowPairs = kPanelRows / 2;
constexpr int kOctetSize = 8;

template <class Dot, class Part>
INLINE int add_by_matrix_unit(const uint8_t* bytes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  constexpr int kFirstQuad = Part::kIndex * Part::kQuads;
  constexpr int kOctets = Part::kQuads / 2;
  if (tokens < 2 * kUnitTokens) {  // too few to repay the regrouping
    return 0;
  }

  int8x16_t weights[kRowPairs][kOctets];
  for (int row = 0; row < kPanelRows; row += kLanes) {
    UNROLLED for (int octet = 0; octet < kOctets; ++octet) {
      const uint8_t* quads = bytes + (kFirstQuad + 2 * octet) * kWordBytes + 4 * row;
      const int32x4_t first = (int32x4_t)Dot::as_signed(load<Ints>(quads));
      const int32x4_t second = (int32x4_t)Dot::as_signed(load<Ints>(quads + kWordBytes));
      weights[row / 2][octet] = (int8x16_t)vzip1q_s32(first, second);
      weights[row / 2 + 1][octet] = (int8x16_t)vzip2q_s32(first, second);
    }
  }

  const int steps = tokens / kUnitTokens;
  for (int step = 0; step < steps; ++step) {
    int8x16_t activations[kTokenPairs][kOctets];
    int32x4_t offsets[kTokenPairs];
    RunFactors factors[kUnitTokens];
    UNROLLED for (int pair = 0; pair < kTokenPairs; ++pair) {
      const Run& first = runs[2 * pair];
      const Run& second = runs[2 * pair + 1];
      UNROLLED for (int octet = 0; octet < kOctets; ++octet) {
        const int column = 4 * kFirstQuad + octet * kOctetSize;
        activations[pair][octet] = vcombine_s8(vld1_s8(first.values + column), vld1_s8(second.values + column));
      }
      const int64x2_t first_offset = (int64x2_t)Dot::start(Part::offset(first));
      const int64x2_t second_offset = (int64x2_t)Dot::start(Part::offset(second));
      offsets[pair] = (int32x4_t)vzip1q_s64(first_offset, second_offset);
      factors[2 * pair] = factors_of<Part>(first);
      factors[2 * pair + 1] = factors_of<Part>(second);
    }

    for (int row = 0; row < kPanelRows; row += kLanes) {
      UNROLLED for (int pair = 0; pair < kTokenPairs; ++pair) {
        // Each holds two rows of the first token, and then those of the second.
        int32x4_t low_rows = offsets[pair];
        int32x4_t high_rows = offsets[pair];
        UNROLLED for (int octet = 0; octet < kOctets; ++octet) {
          low_rows = vmmlaq_s32(low_rows, activations[pair][octet], weights[row / 2][octet]);
          high_rows = vmmlaq_s32(high_rows, activations[pair][octet], weights[row / 2 + 1][octet]);
        }
        const Ints first = (Ints)vzip1q_s64((int64x2_t)low_rows, (int64x2_t)high_rows);
        const Ints second = (Ints)vzip2q_s64((int64x2_t)low_rows, (int64x2_t)high_rows);
        add_scaled<Part>(first, scales, factors[2 * pair], row, sums + 2 * pair * kPanelRows);
        add_scaled<Part>(second, scales, factors[2 * pair + 1], row, sums + (2 * pair + 1) * kPanelRows);
      }
    }
    runs += kUnitTokens;
    sums += kUnitTokens * kPanelRows;
  }
  return steps * kUnitTokens;
}

}  // namespace

const Kernels i8mm_kernels = make_kernels("i8mm");

}  // namespace snugfit
