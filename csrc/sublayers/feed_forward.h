// The second sublayer of a block: a gated MLP, or routed experts with or without a shared one.
#pragma once
#include "../moe.h"
#include "../router.h"
#include "residual.h"

namespace snugfit {

struct DenseMLP {
  Residual residual;
  Expert mlp;

  void forward(const Cpu& cpu, size_t tokens, float* hidden) const;
};

struct SparseMLP {
  Residual residual;
  Router router;
  MoE moe;  // a shared expert follows the router's

  void forward(const Cpu& cpu, size_t tokens, float* hidden) const;
};

}  // namespace snugfit
