#include "block.h"

#include <algorithm>

namespace snugfit {
namespace {

constexpr size_t kMaxSerialTokens = 4;  // so few are not worth waking the other threads

void rotate(float* __restrict head, const float* cos, const float* sin, int dim) {
  const int half = dim / 2;
  for (int i = 0; i < half; ++i) {
    const float low = head[i];
    const float high = head[half + i];
    head[i] = low * cos[i] - high * sin[i];
    head[half + i] = high * cos[half + i] + low * sin[half + i];
  }
}

// Applies the query and key norms, if the block has them, and then RoPE to qkv in place.
void apply_rope(const Cpu& cpu, const Block& block, const Attention& attention, const Rotary& rotary, size_t tokens,
                float* qkv) {
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    for (int index = 0; index < attention.heads + attention.kv_heads; ++index) {
      float* head = qkv + token * attention.qkv_width() + index * attention.dim;
      const Norm& norm = index < attention.heads ? block.query_norm : block.key_norm;
      if (!norm.weight.empty()) {
        cpu.kernels->rms_norm(head, norm.weight.data(), norm.epsilon, attention.dim, head);
      }
      rotate(head, rotary.cos + token * rotary.dim, rotary.sin + token * rotary.dim, rotary.dim);
    }
  }
}

// Adds a sublayer's output to `hidden`, through the norm if there is one. `run` writes that output where it is told.
template <class Sublayer>
void add_sublayer(const Cpu& cpu, const Block& block, const Norm& norm, size_t tokens, float* scratch, float* hidden,
                  Sublayer run) {
  if (norm.weight.empty()) {
    run(Output::added(hidden, block.residual_multiplier));
    return;
  }
  run(Output{scratch});
  const size_t hidden_size = norm.weight.size();
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    float* row = scratch + token * hidden_size;
    cpu.kernels->rms_norm(row, norm.weight.data(), norm.epsilon, hidden_size, row);
    for (size_t i = 0; i < hidden_size; ++i) {
      hidden[token * hidden_size + i] += block.residual_multiplier * row[i];
    }
  }
}

// Normalizes and routes each token, and adds what its experts give to `hidden`.
void add_moe(const Cpu& cpu, const Block& block, size_t tokens, std::vector<float>& scratch, float* hidden) {
  const int hidden_size = total_rows(block.out);
  const int top_k = block.router.top_k;
  const Norm& norm = block.mlp_norm;
  float* normed = grow_to(scratch, tokens * hidden_size);
  std::vector<int64_t> topk_ids(tokens * top_k);
  std::vector<float> topk_weights(tokens * top_k);

#pragma omp parallel for num_threads(cpu.threads) if (tokens > 1)
  for (size_t token = 0; token < tokens; ++token) {
    float* x = normed + token * hidden_size;
    cpu.kernels->rms_norm(hidden + token * hidden_size, norm.weight.data(), norm.epsilon, hidden_size, x);
    block.router.route(x, hidden_size, block.mlp.experts.size(), &topk_ids[token * top_k],
                       &topk_weights[token * top_k]);
  }
  const Routing routing{top_k, topk_ids.data(), topk_weights.data()};
  block.mlp.forward(cpu, normed, tokens, routing, Output::added(hidden, block.residual_multiplier));
}

}  // namespace

void Block::forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const Rotary& rotary,
                    float* hidden) const {
  thread_local std::vector<float> projected_buffer;
  thread_local std::vector<float> context_buffer;
  const size_t tokens = metadata.tokens;
  const int hidden_size = total_rows(out);
  // It holds the queries, keys and values, and later a dense MLP's gate and up.
  const int projected_size = std::max({total_rows(qkv), total_rows(mlp.experts[0].gate_up), hidden_size});
  float* projected = grow_to(projected_buffer, tokens * projected_size);
  float* context = grow_to(context_buffer, tokens * std::max(attention.heads * attention.dim, hidden_size));

  project(cpu, qkv, Input::normalized(hidden, attention_norm), tokens, Output{projected});
  apply_rope(cpu, *this, attention, rotary, tokens, projected);
  attend(cpu, attention, metadata, projected, context);
  add_sublayer(cpu, *this, attention_output_norm, tokens, /*scratch=*/projected, hidden, [&](const Output& output) {
    project(cpu, out, Input{context}, tokens, output);
  });

  if (router.top_k != 0) {
    add_moe(cpu, *this, tokens, context_buffer, hidden);
    return;
  }
  add_sublayer(cpu, *this, mlp_output_norm, tokens, /*scratch=*/context, hidden, [&](const Output& output) {
    mlp.experts[0].forward(cpu, Input::normalized(hidden, mlp_norm), tokens, projected, output);
  });
}

}  // namespace snugfit
