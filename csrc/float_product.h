// Threaded products with the few weights that stay in float32: routers, and MLA's matrix for each head.
#pragma once
#include "machine.h"

namespace snugfit {

// A row for each token and head, with any gaps between them.
struct HeadRows {
  float* values;
  size_t token_stride;
  size_t head_stride;

  float* at(size_t token, size_t head) const {
    return values + token * token_stride + head * head_stride;
  }
};

// `matrix` is the first head's, and those of the others follow it.
void multiply_floats(const Cpu& cpu, const FloatMatrix& matrix, int heads, const HeadRows& x, int tokens,
                     const HeadRows& out);

}  // namespace snugfit
