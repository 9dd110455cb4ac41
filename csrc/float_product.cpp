#include "float_product.h"

#include <algorithm>

namespace snugfit {

void multiply_floats(const Cpu& cpu, const FloatMatrix& matrix, int heads, const HeadRows& x, int tokens,
                     const HeadRows& out) {
  constexpr int kTaskRows = 16;
  constexpr int kTaskTokens = 32;
  [[maybe_unused]] const bool has_several_tasks = heads > 1 || matrix.rows > kTaskRows || tokens > kTaskTokens;
#pragma omp parallel for collapse(3) num_threads(cpu.threads) if (has_several_tasks)
  for (int head = 0; head < heads; ++head) {
    for (int token = 0; token < tokens; token += kTaskTokens) {
      for (int row = 0; row < matrix.rows; row += kTaskRows) {
        const float* weights = matrix.values + (size_t(head) * matrix.rows + row) * matrix.columns;
        const FloatMatrix part{weights, std::min(kTaskRows, matrix.rows - row), matrix.columns};
        cpu.kernels->multiply_floats(part, x.at(token, head), x.token_stride, std::min(kTaskTokens, tokens - token),
                                     out.at(token, head) + row, out.token_stride);
      }
    }
  }
}

}  // namespace snugfit
