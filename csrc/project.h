// A threaded linear layer, fused with the norm or activation before it and the residual addition after it.
#pragma once
#include "matrix.h"

namespace snugfit {

struct Norm {
  std::vector<float> weight;  // empty for no norm
  float epsilon;

  // With no norm it does nothing, and so `out` must then be `x`.
  void apply(const Cpu& cpu, const float* x, float* out) const {
    if (!weight.empty()) {
      cpu.kernels->rms_norm(x, weight.data(), epsilon, weight.size(), out);
    }
  }
};

struct Input {
  const float* rows;
  const Norm* norm = nullptr;
  bool is_gated = false;
  Activation activation = Activation::kSilu;
  size_t stride = 0;  // from one row to the next; 0 where they lie end to end

  // Each row goes through an RMS norm first.
  static Input normalized(const float* rows, const Norm& norm) {
    return {rows, &norm, false};
  }

  // Each row is [gate, up], and the layer reads activation(gate) * up.
  static Input gated(const float* rows, Activation activation) {
    return {rows, nullptr, true, activation};
  }
};

struct Output {
  float* rows;
  float residual_multiplier = 0;  // 0 overwrites the rows

  // The result times the multiplier is added to the rows.
  static Output added(float* rows, float multiplier) {
    return {rows, multiplier};
  }
};

struct Projection {
  const Matrices* matrices;
  Input input;
  int tokens;
  Output output;
};

// Runs the projections side by side, so that small ones share the threads' barriers.
void project(const Cpu& cpu, const std::vector<Projection>& projections);

inline void project(const Cpu& cpu, const Matrices& matrices, const Input& input, int tokens, const Output& output) {
  project(cpu, {Projection{&matrices, input, tokens, output}});
}

}  // namespace snugfit
