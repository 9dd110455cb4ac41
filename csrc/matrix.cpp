#include "matrix.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace snugfit {
namespace {

// Decoding reads every weight once a token. Huge pages spare it most TLB misses.
uint8_t* allocate(size_t size) {
  constexpr size_t kHugePage = 2 << 20;
  void* memory;
  if (posix_memalign(&memory, size >= kHugePage ? kHugePage : 64, size)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return static_cast<uint8_t*>(memory);
}

// Four nibbles to the low nibbles of four bytes.
uint32_t spread(uint32_t nibbles) {
  nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (nibbles | nibbles << 4) & 0x0f0f0f0f;
}

}  // namespace

Matrix::Matrix(int bits, int rows, int columns, int groups, const uint32_t* words, const uint16_t* scales,
               const float* multipliers, const float* bias, int threads)
    : rows(rows),
      columns(columns),
      multipliers(multipliers, multipliers + rows),
      bias(bias, bias + rows),
      bits_(bits),
      runs_(ceil_div(columns, kRun)),
      groups_(groups),
      panel_bytes_(size_t(kPanel) * (2 * groups + runs_ * kRun * bits / 8)),
      bytes_(allocate(nbytes()), std::free) {
  const int row_words = ceil_div(columns * bits, 32), group_words = runs_ / groups * bits;
#pragma omp parallel for num_threads(threads)
  for (int panel = 0; panel < panels(); ++panel) {
    uint8_t* out = bytes_.get() + panel * panel_bytes_;
    std::memset(out, 0, panel_bytes_);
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
