#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace snugfit {
namespace {

constexpr int kMaxBits = 8;
constexpr size_t kReadAheadBytes = 2;  // read_code reads two bytes, also for the padding column

// Moves four nibbles to the low nibbles of four bytes.
uint32_t spread(uint32_t nibbles) {
  nibbles = (nibbles | (nibbles << 8)) & 0x00ff00ff;
  return (nibbles | (nibbles << 4)) & 0x0f0f0f0f;
}

uint32_t read_code(const uint8_t* row, int column, int bits) {
  const int first_bit = column * bits;
  const int two_bytes = row[first_bit / 8] | (row[first_bit / 8 + 1] << 8);
  return (two_bytes >> (first_bit % 8)) & ((1 << bits) - 1);
}

// The codes at four adjacent positions of a row, one in each byte.
uint32_t read_quad(const Matrix& matrix, const uint8_t* row, int first_position) {
  uint32_t quad = 0;
  for (int i = 0; i < 4; ++i) {
    const int position = first_position + i;
    const int column = matrix.order ? matrix.order[position] : position;
    quad |= read_code(row, column, matrix.bits) << (8 * i);
  }
  return quad;
}

// Packs one run of one row into `bits` words. The row must be padded with zeros.
void pack_run(const Matrix& matrix, const uint8_t* row, int run, uint32_t* words) {
  const int bits = matrix.bits;
  // Codes of 4 or 8 bits in their stored order are one plane, so they move a word at a time.
  if (!matrix.order && (bits == 4 || bits == 8)) {
    const int run_bytes = sizeof(uint32_t) * bits;
    std::memcpy(words, row + run * run_bytes, run_bytes);
    if (bits == 4) {
      for (int i = 0; i < 4; ++i) {
        words[i] = spread(words[i] & 0xffff) | (spread(words[i] >> 16) << 4);
      }
    }
    return;
  }

  std::fill_n(words, bits, 0);
  for (int index = 0; index < kQuadsPerRun; ++index) {
    const uint32_t quad = read_quad(matrix, row, run * kRunSize + 4 * index);
    int done_bits = 0;
    for (int width = kMaxBits; width > 0; width /= 2) {
      if (bits & width) {
        const uint32_t mask = ((1 << width) - 1) * kEachByte;
        const uint32_t plane = (quad >> done_bits) & mask;
        words[done_bits + index * width / 8] |= plane << (index * width % 8);
        done_bits += width;
      }
    }
  }
}

// Writes one row's scales and codes into its lane of a panel.
void fill_lane(const Matrix& matrix, const uint8_t* row, const uint16_t* qparams, size_t lane, uint8_t* out) {
  const int qparams_per_group = matrix.qparams_per_group();
  for (int group = 0; group < matrix.groups; ++group) {
    for (int i = 0; i < qparams_per_group; ++i) {
      std::memcpy(out + lane * sizeof(uint16_t), qparams + group * qparams_per_group + i, sizeof(uint16_t));
      out += kPanelRows * sizeof(uint16_t);
    }
    for (int run = 0; run < matrix.runs_per_group; ++run) {
      uint32_t words[kMaxBits];
      pack_run(matrix, row, group * matrix.runs_per_group + run, words);
      for (int i = 0; i < matrix.bits; ++i) {
        std::memcpy(out + lane * sizeof(uint32_t), words + i, sizeof(uint32_t));
        out += kPanelRows * sizeof(uint32_t);
      }
    }
  }
}

}  // namespace

void Matrix::fill(const Cpu& cpu, const uint8_t* codes, size_t row_bytes, const uint16_t* qparams) const {
#pragma omp parallel for num_threads(cpu.threads)
  for (int panel = 0; panel < panels(); ++panel) {
    uint8_t* out = bytes + panel * panel_bytes();
    std::memset(out, 0, panel_bytes());
    std::vector<uint8_t> padded_row(std::max(row_bytes, row_code_bytes()) + kReadAheadBytes);
    const int first_row = panel * kPanelRows;
    const size_t lanes = std::min(kPanelRows, rows - first_row);
    for (size_t lane = 0; lane < lanes; ++lane) {
      const size_t row = first_row + lane;
      std::copy_n(codes + row * row_bytes, row_bytes, padded_row.data());
      fill_lane(*this, padded_row.data(), qparams + row * groups * qparams_per_group(), lane, out);
    }
  }
}

}  // namespace snugfit
