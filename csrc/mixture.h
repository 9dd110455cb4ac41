// SiLU-gated experts. Each is run once a step, on all the tokens that chose it.
#pragma once
#include "project.h"

namespace snugfit {

struct Expert {
  Matrices gate_up, down;  // empty where another rank holds it

  // wide: scratch [tokens][rows of gate_up]
  void forward(const Cpu& cpu, const Input& input, int tokens, float* wide, const Output& output) const {
    project(cpu, gate_up, input, tokens, {wide});
    project(cpu, down, {wide, nullptr, true}, tokens, output);
  }
};

// The likeliest experts under a softmax.
struct Router {
  const float* weight;  // [experts][size]
  int top_k;
  bool renormalizes;

  void route(const float* x, int size, int experts, int64_t* chosen, float* weights) const;
};

struct Routing {
  int top_k;
  const int64_t* chosen;  // [tokens][top_k]
  const float* weights;
};

struct Mixture {
  std::vector<Expert> experts;

  // Always adds to the output.
  void forward(const Cpu& cpu, const float* x, int tokens, const Routing& routing, const Output& output) const;
};

}  // namespace snugfit
