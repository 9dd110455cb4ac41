// A symmetric 4-bit or 8-bit weight, laid out in panels (see kernels.h). Python owns the memory, which may be a file's.
#pragma once
#include <vector>

#include "machine.h"

namespace snugfit {

struct Matrix {
  int bits, rows, columns, groups;
  uint8_t* bytes;
  const float *multipliers, *bias;  // a row's output is its sum times one, plus the other

  int panels() const { return ceil_div(rows, kPanel); }
  int runs() const { return ceil_div(columns, kRun); }
  size_t panel_bytes() const { return size_t(kPanel) * (2 * groups + runs() * kRun * bits / 8); }
  Panel panel(int index) const { return {bytes + index * panel_bytes(), bits, runs(), runs() / groups}; }

  // words: [rows][ceil(columns * bits / 32)], low bits first. scales: fp16 [rows][groups].
  void fill(const Cpu& cpu, const uint32_t* words, const uint16_t* scales) const;
};

// Matrices that read the same input. Their outputs lie side by side.
using Matrices = std::vector<Matrix>;

inline int total_rows(const Matrices& matrices) {
  int rows = 0;
  for (const Matrix& matrix : matrices) rows += matrix.rows;
  return rows;
}

}  // namespace snugfit
