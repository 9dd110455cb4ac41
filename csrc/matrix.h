// A quantized weight, laid out in panels (see kernels.h). Python owns the memory, which may be a mapped file.
#pragma once
#include <vector>

#include "machine.h"

namespace snugfit {

struct Matrix {
  int bits;
  int rows;
  int columns;
  int groups;
  int runs_per_group;
  Extra extra;
  uint8_t* bytes;
  const uint8_t* table;
  // The input column at each position of the runs, or `columns` for padding. Null if the columns are not reordered.
  const int32_t* order;
  // A row's output is its sum times its multiplier, plus its bias.
  const float* multipliers;
  const float* bias;
  Subscales subscales;

  int panels() const {
    return ceil_div(rows, kPanelRows);
  }

  int runs() const {
    return groups * runs_per_group;
  }

  bool reads_input_as(const Matrix& other) const {
    return !order && !other.order && runs() == other.runs();
  }

  // The fp16 values that each row has in each group: a scale, and perhaps an extra.
  int qparams_per_group() const {
    return extra == Extra::kNone ? 1 : 2;
  }

  // The codes of one run of one row take `bits` words.
  size_t row_code_bytes() const {
    return sizeof(uint32_t) * bits * runs();
  }

  size_t panel_bytes() const {
    const size_t row_qparam_bytes = sizeof(uint16_t) * qparams_per_group() * groups;
    const size_t row_subscale_bytes = sizeof(uint32_t) * subscales.words * groups;
    return kPanelRows * (row_qparam_bytes + row_subscale_bytes + row_code_bytes());
  }

  Panel panel(int index) const {
    const uint8_t* start = bytes + index * panel_bytes();
    return {start, bits, runs(), runs_per_group, extra, table, subscales, start + panel_bytes(), false, 1};
  }

  // Writes the panels. codes: [rows][row_bytes] of bit streams, low bits first.
  // qparams: fp16 [rows][groups][qparams_per_group]. subscale_words: [rows][groups][subscales.words].
  void fill(const Cpu& cpu, const uint8_t* codes, size_t row_bytes, const uint16_t* qparams,
            const uint32_t* subscale_words) const;
};

// Matrices that read the same input. Their outputs lie side by side.
using Matrices = std::vector<Matrix>;

inline int total_rows(const Matrices& matrices) {
  int rows = 0;
  for (const Matrix& matrix : matrices) {
    rows += matrix.rows;
  }
  return rows;
}

}  // namespace snugfit
