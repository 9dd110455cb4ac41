// A gated delta net: projections, a causal convolution, the delta rule, and a gated norm of each head.
#pragma once
#include "residual.h"

namespace snugfit {

// What the convolution and the recurrence read.
struct DeltaNetInputs {
  float* projected;  // [tokens][rows of `inputs`]
  float* mixed;      // [tokens][queries, keys and values]
  float* decays;     // [tokens][heads]
  float* betas;
};

struct DeltaNet {
  Residual residual;
  Matrices inputs;  // queries, keys and values; the output's gate; and for each head its beta and its time step
  Matrices out;
  int key_heads;
  int key_dim;
  int conv_width;
  const float* conv_weight;        // [conv_width][queries, keys and values]
  std::vector<float> decay_rates;  // [heads]
  std::vector<float> time_step_bias;
  Norm norm;  // of one head's output

  // `kept` is memory of the caller's, or all null.
  void forward(const Cpu& cpu, const std::vector<MixerSequence>& conv_sequences,
               const std::vector<MixerSequence>& sequences, const DeltaNetInputs& kept, float* hidden) const;
};

}  // namespace snugfit
