// A threaded product of float matrices, rounded to 13 bits, for calibration.
#pragma once
#include "machine.h"

namespace snugfit {

struct Int16Matrix {
  int rows;
  int depth;
  Int16Tile* tiles;  // [rows / kInt16TileRows][depth / kInt16TileDepth], both rounded up

  // Rounds x into the tiles.
  void pack(const Cpu& cpu, const float* x, size_t row_stride, size_t depth_stride) const;
};

struct ProductOutput {
  float* values;  // [a.rows][b.rows]
  size_t row_stride;
  bool accumulates;  // whether the product is added to the values
  bool upper;        // whether tiles wholly below the diagonal are left out
};

// a times b transposed.
void product(const Cpu& cpu, const Int16Matrix& a, const Int16Matrix& b, const ProductOutput& out);

}  // namespace snugfit
