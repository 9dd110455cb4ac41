#include "self_attention.h"

#include <algorithm>

namespace snugfit {
namespace {

void copy_without_gates(const Attention& attention, const float* projected, float* qkv) {
  const int dim = attention.dim;
  for (int head = 0; head < attention.heads; ++head) {
    std::copy_n(projected + 2 * head * dim, dim, qkv + head * dim);
  }
  const int query_width = attention.heads * dim;
  std::copy_n(projected + 2 * query_width, attention.qkv_width() - query_width, qkv + query_width);
}

void apply_gates(const Cpu& cpu, const Attention& attention, const float* projected, float* context) {
  const int dim = attention.dim;
  for (int head = 0; head < attention.heads; ++head) {
    const float* gate = projected + (2 * head + 1) * dim;
    cpu.kernels->activate_and_mul(Activation::kSigmoid, gate, context + head * dim, dim, context + head * dim);
  }
}

}  // namespace

void SelfAttention::forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata,
                            const Rotary& rotary, float* hidden) const {
  const size_t tokens = metadata.tokens;
  const size_t projected_width = total_rows(qkv);
  const size_t context_width = attention.heads * attention.dim;
  float* projected = scratch(Buffer::kFirst, tokens * projected_width);
  float* context = scratch(Buffer::kSecond, tokens * context_width);
  float* heads = has_gate ? scratch(Buffer::kThird, tokens * attention.qkv_width()) : projected;
  project(cpu, qkv, Input::normalized(hidden, residual.input_norm), tokens, Output{projected});

#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    float* row = heads + token * attention.qkv_width();
    if (has_gate) {
      copy_without_gates(attention, projected + token * projected_width, row);
    }
    for (int index = 0; index < attention.heads + attention.kv_heads; ++index) {
      float* head = row + index * attention.dim;
      const Norm& norm = index < attention.heads ? query_norm : key_norm;
      norm.apply(cpu, head, head);
      rotary.rotate(token, head);
    }
  }

  attend(cpu, attention, metadata, heads, context);
  if (has_gate) {
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
    for (size_t token = 0; token < tokens; ++token) {
      apply_gates(cpu, attention, projected + token * projected_width, context + token * context_width);
    }
  }
  residual.add(cpu, tokens, hidden, out, Input{context});
}

}  // namespace snugfit
