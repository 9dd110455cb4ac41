// A quantized weight, laid out in panels (see kernels.h). Python owns the memory, which may be a file's.
#pragma once
#include <vector>

#include "machine.h"

namespace snugfit {

struct Matrix {
  int bits, rows, columns, groups, runs_per_group;
  Extra extra;
  uint8_t* bytes;
  const uint8_t* table;
  const int32_t* order;            // the input at each place of the runs, or `columns` for none; null for their own order
  const float *multipliers, *bias;  // a row's output is its sum times one, plus the other

  int panels() const { return ceil_div(rows, kPanel); }
  int runs() const { return groups * runs_per_group; }
  int numbers() const { return extra == Extra::kNone ? 1 : 2; }  // for each row of a group
  size_t panel_bytes() const { return size_t(kPanel) * (2 * numbers() * groups + 4 * bits * runs()); }
  Panel panel(int index) const { return {bytes + index * panel_bytes(), bits, runs(), runs_per_group, extra, table}; }

  // codes: [rows][row_bytes] of bit streams, low bits first. scales: fp16 [rows][groups][numbers].
  void fill(const Cpu& cpu, const uint8_t* codes, size_t row_bytes, const uint16_t* scales) const;
};

// Matrices that read the same input. Their outputs lie side by side.
using Matrices = std::vector<Matrix>;

inline int total_rows(const Matrices& matrices) {
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  return rows;
}

}  // namespace snugfit
