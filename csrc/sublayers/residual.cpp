#include "residual.h"

#include <algorithm>

namespace snugfit {

float* scratch(Buffer buffer, size_t size) {
  thread_local std::vector<float> buffers[3];
  return grow_to(buffers[int(buffer)], size);
}

void Residual::add(const Cpu& cpu, size_t tokens, float* hidden, const std::function<void(const Output&)>& run) const {
  if (output_norm.weight.empty() && !all_reduce) {
    run(Output::added(hidden, multiplier));
    return;
  }
  const size_t size = hidden_size();
  float* output = scratch(Buffer::kThird, tokens * size);
  std::fill_n(output, tokens * size, 0.f);
  run(Output::added(output, 1));
  if (all_reduce) {
    all_reduce(reinterpret_cast<uintptr_t>(output), tokens * size);
  }

#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    float* row = output + token * size;
    output_norm.apply(cpu, row, row);
    for (size_t i = 0; i < size; ++i) {
      hidden[token * size + i] += multiplier * row[i];
    }
  }
}

void Residual::add(const Cpu& cpu, size_t tokens, float* hidden, const Matrices& layer, const Input& input) const {
  add(cpu, tokens, hidden, [&](const Output& output) {
    project(cpu, layer, input, tokens, output);
  });
}

}  // namespace snugfit
