#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace snugfit {
namespace {

// Four nibbles to the low nibbles of four bytes.
uint32_t spread(uint32_t nibbles) {
  nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (nibbles | nibbles << 4) & 0x0f0f0f0f;
}

// One run of one row, as `bits` words. The row goes on with zeros.
void run_words(const Matrix& matrix, const uint8_t* row, int run, uint32_t* words) {
  const int bits = matrix.bits;
  if (!matrix.order && (bits == 4 || bits == 8)) {
    std::memcpy(words, row + 4 * bits * run, 4 * bits);
    for (int i = 0; bits == 4 && i < 4; ++i) words[i] = spread(words[i] & 0xffff) | spread(words[i] >> 16) << 4;
    return;
  }
  std::fill_n(words, bits, 0);
  for (int quad = 0; quad < kRun / 4; ++quad) {
    uint32_t four = 0;
    for (int i = 0, place = run * kRun + 4 * quad; i < 4; ++i, ++place) {
      const int bit = (matrix.order ? matrix.order[place] : place) * bits;
      four |= uint32_t((row[bit / 8] | row[bit / 8 + 1] << 8) >> bit % 8 & ((1 << bits) - 1)) << 8 * i;
    }
    for (int width = 8, done = 0; width; done += bits & width, width /= 2)
      if (bits & width)
        words[done + quad * width / 8] |= (four >> done & ((1 << width) - 1) * 0x01010101u) << quad * width % 8;
  }
}

}  // namespace

void Matrix::fill(const Cpu& cpu, const uint8_t* codes, size_t row_bytes, const uint16_t* scales) const {
#pragma omp parallel for num_threads(cpu.threads)
  for (int panel = 0; panel < panels(); ++panel) {
    std::memset(bytes + panel * panel_bytes(), 0, panel_bytes());
    std::vector<uint8_t> own(std::max(row_bytes, size_t(4) * bits * runs()) + 2);
    for (size_t lane = 0, row = panel * kPanel; lane < kPanel && row < size_t(rows); ++lane, ++row) {
      std::copy_n(codes + row * row_bytes, row_bytes, own.data());
      uint8_t* out = bytes + panel * panel_bytes();
      for (int group = 0; group < groups; ++group) {
        for (int i = 0; i < numbers(); ++i, out += 2 * kPanel)
          std::memcpy(out + 2 * lane, scales + (row * groups + group) * numbers() + i, 2);
        for (int run = 0; run < runs_per_group; ++run) {
          uint32_t words[8];
          run_words(*this, own.data(), group * runs_per_group + run, words);
          for (int i = 0; i < bits; ++i, out += 4 * kPanel) std::memcpy(out + 4 * lane, words + i, 4);
        }
      }
    }
  }
}

}  // namespace snugfit
