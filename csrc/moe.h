// A MoE layer of gated experts. Each expert runs once a forward pass, on all the tokens that chose it.
#pragma once
#include "project.h"

namespace snugfit {

// Both members are empty where another rank holds the expert.
struct Expert {
  Matrices gate_up;
  Matrices down;
  Activation activation;

  // intermediate: scratch [tokens][rows of gate_up]
  void forward(const Cpu& cpu, const Input& input, int tokens, float* intermediate, const Output& output) const {
    project(cpu, gate_up, input, tokens, Output{intermediate});
    project(cpu, down, Input::gated(intermediate, activation), tokens, output);
  }
};

// Chooses the top k experts of a softmax.
struct Router {
  const float* weight;  // [experts][hidden size]
  int top_k;
  bool renormalizes;

  // For one token.
  void route(const float* x, int hidden_size, int experts, int64_t* topk_ids, float* topk_weights) const;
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
