#include "delta_net.h"

#include <cmath>

#include "../mixers.h"

namespace snugfit {
namespace {

constexpr float kL2Epsilon = 1e-6f;

// The RMS norm that gives a vector this length.
Norm to_length(float length, int dim) {
  return {std::vector<float>(dim, length / std::sqrt(float(dim))), kL2Epsilon / dim};
}

float softplus(float x) {
  return std::fmax(x, 0.f) + std::log1p(std::exp(-std::fabs(x)));
}

}  // namespace

void DeltaNet::forward(const Cpu& cpu, const std::vector<MixerSequence>& conv_sequences,
                       const std::vector<MixerSequence>& sequences, const DeltaNetInputs& kept, float* hidden) const {
  const size_t tokens = sequences.back().first_token + sequences.back().tokens;
  const int heads = decay_rates.size();
  const int value_dim = norm.weight.size();
  const size_t key_width = key_heads * key_dim;
  const size_t value_width = heads * value_dim;
  const size_t channels = 2 * key_width + value_width;
  const size_t projected_width = total_rows(inputs);
  DeltaNetInputs buffers = kept;
  if (!kept.projected) {
    buffers.projected = scratch(Buffer::kFirst, tokens * projected_width);
    buffers.mixed = scratch(Buffer::kThird, tokens * (channels + 2 * heads));
    buffers.decays = buffers.mixed + tokens * channels;
    buffers.betas = buffers.decays + tokens * heads;
  }
  float* projected = buffers.projected;
  float* mixed = buffers.mixed;
  float* decays = buffers.decays;
  float* betas = buffers.betas;
  float* outputs = scratch(Buffer::kSecond, tokens * value_width);

  project(cpu, inputs, Input::normalized(hidden, residual.input_norm), tokens, Output{projected});
  const Convolution conv{int(channels),    conv_width, /*has_silu=*/true, conv_weight,
                         /*bias=*/nullptr, projected,  projected_width,   mixed};
  convolve(cpu, conv, conv_sequences);

  const Norm query_norm = to_length(1 / std::sqrt(float(key_dim)), key_dim);
  const Norm key_norm = to_length(1, key_dim);
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    for (int head = 0; head < key_heads; ++head) {
      float* query = mixed + token * channels + head * key_dim;
      query_norm.apply(cpu, query, query);
      key_norm.apply(cpu, query + key_width, query + key_width);
    }
    const float* beta_logits = projected + token * projected_width + channels + value_width;
    const float* time_steps = beta_logits + heads;
    for (int head = 0; head < heads; ++head) {
      betas[token * heads + head] = sigmoid(beta_logits[head]);
      decays[token * heads + head] = std::exp(-decay_rates[head] * softplus(time_steps[head] + time_step_bias[head]));
    }
  }

  Recurrence recurrence{heads, key_heads, key_dim, value_dim};
  recurrence.query = mixed;
  recurrence.key = mixed + key_width;
  recurrence.value = mixed + 2 * key_width;
  recurrence.key_stride = channels;
  recurrence.value_stride = channels;
  recurrence.decay = decays;
  recurrence.beta = betas;
  recurrence.out = outputs;
  recur(cpu, recurrence, sequences);

#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    float* row = outputs + token * value_width;
    for (int head = 0; head < heads; ++head) {
      norm.apply(cpu, row + head * value_dim, row + head * value_dim);
    }
    const float* gate = projected + token * projected_width + channels;
    cpu.kernels->activate_and_mul(Activation::kSilu, gate, row, value_width, row);
  }
  residual.add(cpu, tokens, hidden, out, Input{outputs});
}

}  // namespace snugfit
