// A threaded linear layer, with the step before it and the residual after it folded in.
#pragma once
#include "matrix.h"

namespace snugfit {

struct Norm {
  std::vector<float> weight;  // empty for no norm
  float epsilon;
};

struct Input {
  const float* rows;
  const Norm* norm = nullptr;  // RMS-normalize each row first
  bool gated = false;          // each row is [gate, up]: use silu(gate) * up
};

enum class Output { kSet, kAdd };

void project(const Cpu& cpu, const Matrices& matrices, const Input& input, int tokens, float* out, Output mode);

}  // namespace snugfit
