// A symmetric 4-bit or 8-bit weight, laid out in panels (see kernels.h).
#pragma once
#include <cstdlib>
#include <memory>
#include <vector>

#include "machine.h"

namespace snugfit {

class Matrix {
 public:
  // words: [rows][ceil(columns * bits / 32)], low bits first. scales: fp16 [rows][groups].
  // A row's output is its sum times multipliers[row], plus bias[row].
  Matrix(int bits, int rows, int columns, int groups, const uint32_t* words, const uint16_t* scales,
         const float* multipliers, const float* bias, int threads);

  int panels() const { return ceil_div(rows, kPanel); }
  size_t nbytes() const { return panels() * panel_bytes_; }
  Panel panel(int index) const { return {bytes_.get() + index * panel_bytes_, bits_, runs_, runs_ / groups_}; }

  const int rows, columns;
  const std::vector<float> multipliers, bias;

 private:
  const int bits_, runs_, groups_;
  const size_t panel_bytes_;
  const std::unique_ptr<uint8_t, decltype(&std::free)> bytes_;
};

// Matrices that read the same input. Their outputs lie side by side.
using Matrices = std::vector<std::shared_ptr<Matrix>>;

inline int total_rows(const Matrices& matrices) {
  int rows = 0;
  for (const auto& matrix : matrices) rows += matrix->rows;
  return rows;
}

}  // namespace snugfit
