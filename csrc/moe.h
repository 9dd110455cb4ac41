// A MoE layer of gated experts. Each expert runs once a forward pass, on all the tokens that chose it.
#pragma once
#include "project.h"

namespace snugfit {

// Both members are empty where another rank holds the expert.
struct Expert {
  Matrices gate_up;
  Matrices down;
  Activation activation;
};

struct Routing {
  int top_k;
  const int64_t* topk_ids;    // [tokens][top_k]
  const float* topk_weights;  // [tokens][top_k]
};

struct MoE {
  std::vector<Expert> experts;

  // Always adds to the output.
  void forward(const Cpu& cpu, const float* x, int tokens, const Routing& routing, const Output& output) const;
};

}  // namespace snugfit
