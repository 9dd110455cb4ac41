#include "matrix.h"

#include <cstring>

namespace snugfit {
namespace {

// Four nibbles to the low nibbles of four bytes.
uint32_t spread(uint32_t nibbles) {
  nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (nibbles | nibbles << 4) & 0x0f0f0f0f;
}

}  // namespace

void Matrix::fill(const Cpu& cpu, const uint32_t* words, const uint16_t* scales) const {
  const int row_words = ceil_div(columns * bits, 32), group_words = runs() / groups * bits;
#pragma omp parallel for num_threads(cpu.threads)
  for (int panel = 0; panel < panels(); ++panel) {
    uint8_t* out = bytes + panel * panel_bytes();
    std::memset(out, 0, panel_bytes());
    for (int group = 0; group < groups; ++group, out += kPanel * (2 + 4 * group_words)) {
      for (int lane = 0; lane < kPanel && panel * kPanel + lane < rows; ++lane) {
        const size_t row = panel * kPanel + lane;
        std::memcpy(out + 2 * lane, scales + row * groups + group, 2);
        for (int i = 0; i < group_words && group * group_words + i < row_words; ++i) {
          uint32_t word = words[row * row_words + group * group_words + i];
          if (bits == 4) word = spread(word & 0xffff) | spread(word >> 16) << 4;
          std::memcpy(out + 2 * kPanel + 4 * (i * kPanel + lane), &word, 4);
        }
      }
    }
  }
}

}  // namespace snugfit
