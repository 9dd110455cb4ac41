#include "product.h"

#include <algorithm>

namespace snugfit {

void Factor::pack(const Cpu& cpu, const float* x, size_t line_stride, size_t depth_stride) const {
  const int blocks = ceil_div(depth, kDepth);
#pragma omp parallel for num_threads(cpu.threads)
  for (int index = 0; index < ceil_div(lines, kLines) * blocks; ++index) {
    const int line = index / blocks * kLines, k = index % blocks * kDepth;
    const int own_lines = std::min(kLines, lines - line), own_depth = std::min(kDepth, depth - k);
    const float* first = x + line * line_stride + k * depth_stride;
    alignas(64) float tile[kDepth][kLines];
    if (own_lines < kLines || own_depth < kDepth) std::fill_n(tile[0], kDepth * kLines, 0.f);
    if (line_stride == 1)
      for (int j = 0; j < own_depth; ++j) std::copy_n(first + j * depth_stride, own_lines, tile[j]);
    else
      for (int i = 0; i < own_lines; ++i)
        for (int j = 0; j < own_depth; ++j) tile[j][i] = first[i * line_stride + j * depth_stride];
    cpu.kernels->pack_lines(tile[0], packed + index);
  }
}

void add_product(const Cpu& cpu, const Factor& a, const Factor& b, bool upper, float* out) {
  const size_t blocks = ceil_div(a.depth, kDepth), down = ceil_div(a.lines, kLines), across = ceil_div(b.lines, kLines);
#pragma omp parallel for num_threads(cpu.threads) schedule(dynamic, 4)
  for (size_t task = 0; task < down * across; ++task) {
    const size_t i = task / across, j = task % across;
    if (upper && j < i) continue;
    alignas(64) float sums[kLines][kLines] = {};
    for (size_t k = 0; k < blocks; ++k) cpu.kernels->add_lines(a.packed[i * blocks + k], b.packed[j * blocks + k], sums[0]);
    const size_t rows = std::min<size_t>(kLines, a.lines - i * kLines), columns = std::min<size_t>(kLines, b.lines - j * kLines);
    for (size_t row = 0; row < rows; ++row) {
      float* own = out + (i * kLines + row) * b.lines + j * kLines;
      for (size_t column = 0; column < columns; ++column) own[column] += sums[row][column];
    }
  }
}

}  // namespace snugfit
