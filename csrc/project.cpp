#include "project.h"

#include <algorithm>
#include <deque>

#include "cpu_features.h"
#include "task_ranges.h"

namespace snugfit {
namespace {

// Tokens that are multiplied by a panel together. Their sums and one unpacked run stay in L1.
// Tiles of 4 and of 6 tokens divide it.
constexpr int kChunkTokens = 72;
// A chunk meets so many panels in a row. Weights are prefetched from memory, but activations must stay in the cache.
constexpr int kPanelsPerChunk = 16;
constexpr int kCacheLineFloats = 16;

// A projection's input in int8, for the matrices that take its columns in the same order as `matrix`.
// It lies in the activation buffer from `first_run`, as [chunk][run][token].
struct QuantizedInput {
  const Projection* projection;
  const Matrix* matrix;
  size_t first_run;

  size_t chunk_offset(int first_token) const {
    return first_run + size_t(first_token) * matrix->runs();
  }

  int chunk_tokens(int first_token) const {
    return std::min(kChunkTokens, projection->tokens - first_token);
  }
};

// Quantizes one token of one input.
struct QuantizeTask {
  int input;
  int token;
};

// Multiplies one chunk of one input by one panel.
struct MultiplyTask {
  const Matrix* matrix;
  int input;
  int panel;
  int first_token;
  int first_output;  // where the matrix begins in a row of the projection's output
};

struct Schedule {
  const Cpu& cpu;
  std::vector<QuantizedInput> inputs;
  std::vector<QuantizeTask> quantize_tasks;
  std::vector<std::vector<MultiplyTask>> multiply_tasks;  // by the NUMA node of their weights
  size_t runs = 0;                                        // of all the inputs

  explicit Schedule(const Cpu& cpu) : cpu(cpu), multiply_tasks(cpu.nodes) {
  }

  void add_input(const Projection& projection, const Matrix& matrix) {
    const int input = inputs.size();
    for (int token = 0; token < projection.tokens; ++token) {
      quantize_tasks.push_back({input, token});
    }
    inputs.push_back({&projection, &matrix, runs});
    runs += size_t(projection.tokens) * matrix.runs();
  }

  void add_multiply_tasks(const Matrix& matrix, int tokens, int first_output) {
    const int input = inputs.size() - 1;
    for (int first_panel = 0; first_panel < matrix.panels(); first_panel += kPanelsPerChunk) {
      for (int first_token = 0; first_token < tokens; first_token += kChunkTokens) {
        for (int panel = first_panel; panel < std::min(first_panel + kPanelsPerChunk, matrix.panels()); ++panel) {
          const int node = cpu.node_of(matrix.bytes + panel * matrix.panel_bytes());
          multiply_tasks[node].push_back({&matrix, input, panel, first_token, first_output});
        }
      }
    }
  }

  void add_projection(const Projection& projection) {
    int first_output = 0;
    for (const Matrix& matrix : *projection.matrices) {
      const bool reuses_input = first_output > 0 && matrix.reads_input_as(*inputs.back().matrix);
      if (!reuses_input) {
        add_input(projection, matrix);
      }
      add_multiply_tasks(matrix, projection.tokens, first_output);
      first_output += matrix.rows;
    }
  }
};

// Writes one token's row as the layer reads it: after the activation or the norm, if there is one.
void read_row(const Kernels& kernels, const Input& input, size_t token, int columns, float* out) {
  const size_t width = input.is_gated ? 2 * columns : columns;
  const float* row = input.rows + token * (input.stride ? input.stride : width);
  if (input.is_gated) {
    kernels.activate_and_mul(input.activation, row, row + columns, columns, out);
  } else if (input.norm) {
    kernels.rms_norm(row, input.norm->weight.data(), input.norm->epsilon, columns, out);
  } else {
    std::copy_n(row, columns, out);
  }
}

void quantize_token(const Kernels& kernels, const QuantizedInput& input, int token, Run* activations) {
  const Matrix& matrix = *input.matrix;
  const int columns = matrix.columns;
  const int padded_columns = matrix.runs() * kRunSize;
  // `order` takes its padding from a zero after the last column.
  const int row_size = std::max(padded_columns, columns + 1);

  thread_local std::vector<float> buffer;
  float* row = grow_to(buffer, 2 * row_size);
  read_row(kernels, input.projection->input, token, columns, row);
  std::fill(row + columns, row + row_size, 0.f);
  if (matrix.order) {
    float* reordered = row + columns + 1;
    for (int i = 0; i < padded_columns; ++i) {
      reordered[i] = row[matrix.order[i]];
    }
    row = reordered;
  }

  const int first_token = token / kChunkTokens * kChunkTokens;
  Run* out = activations + input.chunk_offset(first_token) + (token - first_token);
  kernels.quantize(row, matrix.runs(), out, input.chunk_tokens(first_token));
}

PanelOutput output_of(const MultiplyTask& task, const Projection& projection) {
  const int first_row = task.panel * kPanelRows;
  PanelOutput output;
  output.rows = std::min(kPanelRows, task.matrix->rows - first_row);
  output.multipliers = task.matrix->multipliers + first_row;
  output.bias = task.matrix->bias + first_row;
  output.residual_multiplier = projection.output.residual_multiplier;
  output.stride = total_rows(*projection.matrices);
  output.values = projection.output.rows + task.first_token * output.stride + task.first_output + first_row;
  return output;
}

// Its parts lie too far apart for the CPU to foresee them.
void prefetch_output(const PanelOutput& output, int tokens) {
  for (int row = 0; row < output.rows; row += kCacheLineFloats) {
    __builtin_prefetch(output.multipliers + row);
    __builtin_prefetch(output.bias + row);
    for (int token = 0; token < tokens; ++token) {
      __builtin_prefetch(output.values + token * output.stride + row, /*for writing*/ 1, /*into L2*/ 2);
    }
  }
}

// `next` is the task that the thread expects after this one, or null.
void multiply_chunk(const Kernels& kernels, const QuantizedInput& input, const MultiplyTask& task,
                    const MultiplyTask* next, const Run* activations) {
  const int tokens = input.chunk_tokens(task.first_token);
  const PanelOutput output = output_of(task, *input.projection);
  prefetch_output(output, tokens);
  Panel panel = task.matrix->panel(task.panel);
  if (is_recent_zen()) {
    // It reads fastest in one long stream, and as fast past its caches, which then keep Python's code and data.
    panel.is_transient = tokens == input.projection->tokens;
  } else {
    panel.streams = 2;  // an older core draws more from memory through two
  }
  if (next) {
    panel.next = next->matrix->panel(next->panel).bytes;
  }
  alignas(64) float sums[kChunkTokens * kPanelRows];
  kernels.multiply(panel, activations + input.chunk_offset(task.first_token), tokens, sums);
  kernels.write_sums(sums, tokens, output);
}

void multiply_until_done(const Schedule& schedule, const std::vector<MultiplyTask>& tasks, TaskRanges& ranges,
                         const Run* activations) {
  const int thread = ranges.join();
  for (int index = ranges.take(thread); index != TaskRanges::kNone; index = ranges.take(thread)) {
    const int next_index = ranges.peek(thread);
    const MultiplyTask* next = next_index == TaskRanges::kNone ? nullptr : &tasks[next_index];
    multiply_chunk(*schedule.cpu.kernels, schedule.inputs[tasks[index].input], tasks[index], next, activations);
  }
}

}  // namespace

void project(const Cpu& cpu, const std::vector<Projection>& projections) {
  Schedule schedule(cpu);
  for (const Projection& projection : projections) {
    schedule.add_projection(projection);
  }
  thread_local std::vector<Run> buffer;
  Run* activations = grow_to(buffer, schedule.runs);
  std::deque<TaskRanges> ranges;
  for (const std::vector<MultiplyTask>& tasks : schedule.multiply_tasks) {
    ranges.emplace_back(tasks.size(), ceil_div(cpu.threads, cpu.nodes), cpu.threads);
  }

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for
    for (size_t index = 0; index < schedule.quantize_tasks.size(); ++index) {
      const QuantizeTask& task = schedule.quantize_tasks[index];
      quantize_token(*cpu.kernels, schedule.inputs[task.input], task.token, activations);
    }
    // A thread does its own node's tasks, and then helps the other nodes.
    const int first_node = cpu.node_of_this_thread();
    for (int distance = 0; distance < cpu.nodes; ++distance) {
      const int node = (first_node + distance) % cpu.nodes;
      multiply_until_done(schedule, schedule.multiply_tasks[node], ranges[node], activations);
    }
  }
}

}  // namespace snugfit
