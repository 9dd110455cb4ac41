#include "project.h"

#include <algorithm>

namespace snugfit {
namespace {

// Tokens that meet a panel together. Their sums and one unpacked run stay in L1. Tiles of 4 and of 6 divide it.
constexpr int kChunk = 72;

// A projection's input, rounded for matrices that take it in one order: [chunk][run][token] from `first_run`.
struct Source {
  const Projection* projection;
  const Matrix* matrix;
  size_t first_run;
};

struct Row {
  int source, token;
};

struct Task {
  const Matrix* matrix;
  int source, panel, first_token, first_output;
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

void write_sums(const Task& task, const float* sums, int tokens, float* out, size_t stride, float residual) {
  const int first = task.panel * kPanel, count = std::min(kPanel, task.matrix->rows - first);
  const float* multipliers = task.matrix->multipliers + first;
  const float* bias = task.matrix->bias + first;
  for (out += task.first_output + first; tokens--; sums += kPanel, out += stride) {
    for (int i = 0; i < count; ++i) {
      const float result = sums[i] * multipliers[i] + bias[i];
      out[i] = residual ? out[i] + residual * result : result;
    }
  }
}

}  // namespace

void project(const Cpu& cpu, const std::vector<Projection>& projections) {
  std::vector<Source> sources;
  std::vector<Row> rows;
  std::vector<Task> tasks;
  size_t runs = 0;
  for (const Projection& own : projections) {
    int done = 0;
    for (const Matrix& matrix : *own.matrices) {
      if (!done || matrix.order || sources.back().matrix->order) {
        for (int token = 0; token < own.tokens; ++token) rows.push_back({int(sources.size()), token});
        sources.push_back({&own, &matrix, runs});
        runs += size_t(own.tokens) * matrix.runs();
      }
      for (int panel = 0; panel < matrix.panels(); ++panel)
        for (int first = 0; first < own.tokens; first += kChunk)
          tasks.push_back({&matrix, int(sources.size()) - 1, panel, first, done});
      done += matrix.rows;
    }
  }
  thread_local std::vector<Run> buffer;
  Run* activations = at_least(buffer, runs);

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for
    for (size_t index = 0; index < rows.size(); ++index) {
      const auto [own, matrix, first_run] = sources[rows[index].source];
      const int token = rows[index].token, first = token / kChunk * kChunk;
      Run* out = activations + first_run + size_t(first) * matrix->runs() + (token - first);
      quantize_row(*cpu.kernels, own->input, token, *matrix, out, std::min(kChunk, own->tokens - first));
    }
    // Guided, so that a thread reads on through adjacent panels, which it has prefetched.
#pragma omp for schedule(guided) nowait
    for (size_t index = 0; index < tasks.size(); ++index) {
      const Task& task = tasks[index];
      const auto [own, matrix, first_run] = sources[task.source];
      const size_t first = task.first_token, outputs = total_rows(*own->matrices);
      const int count = std::min(kChunk, own->tokens - task.first_token);
      alignas(64) float sums[kChunk * kPanel];
      cpu.kernels->multiply(task.matrix->panel(task.panel), activations + first_run + first * matrix->runs(), count, sums);
      write_sums(task, sums, count, own->output.rows + first * outputs, outputs, own->output.residual);
    }
  }
}

}  // namespace snugfit
