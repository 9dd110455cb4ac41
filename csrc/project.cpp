#include "project.h"

#include <algorithm>

namespace snugfit {
namespace {

// Tokens that meet a panel together. Their sums and one unpacked run stay in L1. Tiles of 4 and of 6 divide it.
constexpr int kChunk = 72;

struct Target {
  const Matrix* matrix;
  int panel, first_output;
};

void quantize_row(const Kernels& kernels, const Input& input, size_t token, const Matrix& matrix, Run* out, int stride) {
  thread_local std::vector<float> buffer;
  const int columns = matrix.columns, padded = matrix.runs() * kRun;
  float* row = at_least(buffer, 2 * std::max(padded, columns + 1));
  const float* x = input.rows + token * columns * (input.gated ? 2 : 1);
  if (input.gated)
    kernels.gate(x, x + columns, columns, row);
  else if (input.norm)
    kernels.normalize(x, input.norm->weight.data(), input.norm->epsilon, columns, row);
  else
    std::copy_n(x, columns, row);
  std::fill(row + columns, row + std::max(padded, columns + 1), 0.f);
  if (matrix.order) {
    float* ordered = row + columns + 1;
    for (int i = 0; i < padded; ++i) ordered[i] = row[matrix.order[i]];
    row = ordered;
  }
  kernels.quantize(row, matrix.runs(), out, stride);
}

void write_sums(const Target& target, const float* sums, int tokens, float* out, size_t stride, float residual) {
  const int first = target.panel * kPanel, count = std::min(kPanel, target.matrix->rows - first);
  const float* multipliers = target.matrix->multipliers + first;
  const float* bias = target.matrix->bias + first;
  for (out += target.first_output + first; tokens--; sums += kPanel, out += stride) {
    for (int i = 0; i < count; ++i) {
      const float result = sums[i] * multipliers[i] + bias[i];
      out[i] = residual ? out[i] + residual * result : result;
    }
  }
}

// The targets' matrices take their inputs in one order. `outputs` is the width of a whole row of the result.
void project_alike(const Cpu& cpu, const std::vector<Target>& targets, const Input& input, int tokens,
                   const Output& output, size_t outputs) {
  const Matrix& any = *targets[0].matrix;
  const size_t runs = any.runs(), chunks = ceil_div(tokens, kChunk);
  thread_local std::vector<Run> buffer;
  Run* activations = at_least(buffer, tokens * runs);  // [chunk][run][token]

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for
    for (int token = 0; token < tokens; ++token) {
      const int first = token / kChunk * kChunk;
      quantize_row(*cpu.kernels, input, token, any, activations + first * runs + (token - first),
                   std::min(kChunk, tokens - first));
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t task = 0; task < targets.size() * chunks; ++task) {
      const Target& target = targets[task / chunks];
      const int first = task % chunks * kChunk, count = std::min(kChunk, tokens - first);
      alignas(64) float sums[kChunk * kPanel];
      cpu.kernels->multiply(target.matrix->panel(target.panel), activations + first * runs, count, sums);
      write_sums(target, sums, count, output.rows + first * outputs, outputs, output.residual);
    }
  }
}

}  // namespace

void project(const Cpu& cpu, const Matrices& matrices, const Input& input, int tokens, const Output& output) {
  std::vector<Target> targets;
  int done = 0;
  for (const Matrix& matrix : matrices) {
    for (int panel = 0; panel < matrix.panels(); ++panel) targets.push_back({&matrix, panel, done});
    done += matrix.rows;
    if (&matrix == &matrices.back() || matrix.order || (&matrix)[1].order) {
      project_alike(cpu, targets, input, tokens, output, total_rows(matrices));
      targets.clear();
    }
  }
}

}  // namespace snugfit
