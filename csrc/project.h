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

struct Output {
  float* rows;
  float residual = 0;  // unless it is 0, the result times this is added to what is there
};

struct Projection {
  const Matrices* matrices;
  Input input;
  int tokens;
  Output output;
};

// Side by side, so that small ones share the threads' barriers.
void project(const Cpu& cpu, const std::vector<Projection>& projections);

inline void project(const Cpu& cpu, const Matrices& matrices, const Input& input, int tokens, const Output& output) {
  project(cpu, {{&matrices, input, tokens, output}});
}

}  // namespace snugfit
