// A threaded product of float matrices, rounded to 13 bits, for calibration.
#pragma once
#include "machine.h"

namespace snugfit {

// `packed` is [lines / kLines][depth / kDepth], both rounded up.
struct Factor {
  int lines, depth;
  Lines* packed;

  void pack(const Cpu& cpu, const float* x, size_t line_stride, size_t depth_stride) const;
};

// out[a's lines][b's lines] += a times b transposed. With `upper`, tiles wholly below the diagonal are left out.
void add_product(const Cpu& cpu, const Factor& a, const Factor& b, bool upper, float* out);

}  // namespace snugfit
