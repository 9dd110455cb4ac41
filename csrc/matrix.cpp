#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace snugfit {
namespace {

constexpr int kMaxBits = 8;
constexpr size_t kReadAheadBytes = sizeof(uint64_t);  // read_bits reads so many, also for the padding column

// Up to 32 bits of a row's bit stream.
uint32_t read_bits(const uint8_t* row, size_t first_bit, int count) {
  uint64_t bytes;
  std::memcpy(&bytes, row + first_bit / 8, sizeof bytes);
  return (bytes >> (first_bit % 8)) & ((uint64_t(1) << count) - 1);
}

// The codes at four adjacent positions of a row, one in each byte.
template <int Bits>
uint32_t read_quad(const int32_t* order, const uint8_t* row, size_t first_position) {
  if (!order) {
    constexpr uint32_t kTwoCodes = (1 << (2 * Bits)) - 1;
    constexpr uint32_t kEvenCodes = ((1 << Bits) - 1) * 0x00010001;
    const uint32_t codes = read_bits(row, first_position * Bits, 4 * Bits);
    const uint32_t pairs = (codes & kTwoCodes) | (codes >> (2 * Bits) << 16);
    return (pairs & kEvenCodes) | (((pairs >> Bits) & kEvenCodes) << 8);
  }
  uint32_t quad = 0;
  for (int i = 0; i < 4; ++i) {
    const size_t column = order[first_position + i];
    quad |= read_bits(row, column * Bits, Bits) << (8 * i);
  }
  return quad;
}

// Packs one run of one row into `bits` words. The row must be padded with zeros.
// Bits steps down until it equals matrix.bits, so that every shift and mask is a constant.
template <int Bits = kMaxBits>
void pack_run(const Matrix& matrix, const uint8_t* row, int run, uint32_t* out) {
  if constexpr (Bits > kMinBits) {
    if (matrix.bits < Bits) {
      pack_run<Bits - 1>(matrix, row, run, out);
      return;
    }
  }

  uint32_t words[Bits] = {};
#pragma GCC unroll 8
  for (int index = 0; index < kQuadsPerRun; ++index) {
    const uint32_t quad = read_quad<Bits>(matrix.order, row, size_t(run) * kRunSize + 4 * index);
    int done_bits = 0;
#pragma GCC unroll 4
    for (int width = kMaxBits; width > 0; width /= 2) {
      if (Bits & width) {
        const uint32_t mask = ((1 << width) - 1) * kEachByte;
        const uint32_t plane = (quad >> done_bits) & mask;
        words[done_bits + index * width / 8] |= plane << (index * width % 8);
        done_bits += width;
      }
    }
  }
  std::copy_n(words, Bits, out);
}

// Writes one row's values among those of the other rows, and returns where the next ones go.
template <class T>
uint8_t* write_lane(const T* values, int count, size_t lane, uint8_t* out) {
  for (int i = 0; i < count; ++i) {
    std::memcpy(out + lane * sizeof(T), values + i, sizeof(T));
    out += kPanelRows * sizeof(T);
  }
  return out;
}

// Writes one row's scales and codes into its lane of a panel.
void fill_lane(const Matrix& matrix, const uint8_t* row, const uint16_t* qparams, const uint32_t* subscale_words,
               size_t lane, uint8_t* out) {
  for (int group = 0; group < matrix.groups; ++group) {
    out = write_lane(qparams + group * matrix.qparams_per_group(), matrix.qparams_per_group(), lane, out);
    out = write_lane(subscale_words + group * matrix.subscales.words, matrix.subscales.words, lane, out);
    for (int run = 0; run < matrix.runs_per_group; ++run) {
      uint32_t words[kMaxBits];
      pack_run(matrix, row, group * matrix.runs_per_group + run, words);
      out = write_lane(words, matrix.bits, lane, out);
    }
  }
}

}  // namespace

void Matrix::fill(const Cpu& cpu, const uint8_t* codes, size_t row_bytes, const uint16_t* qparams,
                  const uint32_t* subscale_words) const {
#pragma omp parallel for num_threads(cpu.threads)
  for (int panel = 0; panel < panels(); ++panel) {
    uint8_t* out = bytes + panel * panel_bytes();
    std::memset(out, 0, panel_bytes());
    std::vector<uint8_t> padded_row(std::max(row_bytes, row_code_bytes()) + kReadAheadBytes);
    const int first_row = panel * kPanelRows;
    const size_t lanes = std::min(kPanelRows, rows - first_row);
    for (size_t lane = 0; lane < lanes; ++lane) {
      const size_t row = first_row + lane;
      const uint16_t* row_qparams = qparams + row * groups * qparams_per_group();
      const uint32_t* row_subscale_words = subscale_words + row * groups * subscales.words;
      std::copy_n(codes + row * row_bytes, row_bytes, padded_row.data());
      fill_lane(*this, padded_row.data(), row_qparams, row_subscale_words, lane, out);
    }
  }
}

}  // namespace snugfit
