// The common decoder block in one call: RMS norm, rotary attention, RMS norm, SiLU-gated MLP or experts.
#pragma once
#include "attention.h"
#include "mixture.h"

namespace snugfit {

struct Rotary {
  const float* cos;  // [tokens][dim]
  const float* sin;
  int dim;  // may be less than a head's
};

struct Block {
  Norm attention_norm, query_norm, key_norm, mlp_norm;
  Matrices qkv, out;
  Mixture mlp;  // of one expert and no router, where the block is dense
  Router router;
  float residual;  // multiplies what each half adds

  // Updates hidden [tokens][hidden size] in place.
  void forward(const Cpu& cpu, const Attention& attention, const Step& step, const Rotary& rotary, float* hidden) const;
};

}  // namespace snugfit
