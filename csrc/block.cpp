#include "block.h"

#include <algorithm>

namespace snugfit {
namespace {

void rotate(float* __restrict head, const float* cos, const float* sin, int dim) {
  const int half = dim / 2;
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i];
    head[i] = low * cos[i] - high * sin[i];
    head[half + i] = high * cos[half + i] + low * sin[half + i];
  }
}

}  // namespace

void Block::forward(const Cpu& cpu, const Attention& a, const Step& step, const Rotary& rotary, float* hidden) const {
  const size_t tokens = step.tokens;
  thread_local std::vector<float> wide_buffer, context_buffer;
  float* wide = at_least(wide_buffer, tokens * std::max(total_rows(qkv), total_rows(mlp.experts[0].gate_up)));
  float* context = at_least(context_buffer, tokens * a.heads * a.dim);

  project(cpu, qkv, {hidden, &attention_norm}, tokens, {wide});
#pragma omp parallel for num_threads(cpu.threads) if (tokens > 4)
  for (size_t token = 0; token < tokens; ++token) {
    for (int index = 0; index < a.heads + a.kv_heads; ++index) {
      float* head = wide + token * a.qkv_width() + index * a.dim;
      const Norm& norm = index < a.heads ? query_norm : key_norm;
      if (!norm.weight.empty()) cpu.kernels->normalize(head, norm.weight.data(), norm.epsilon, a.dim, head);
      rotate(head, rotary.cos + token * rotary.dim, rotary.sin + token * rotary.dim, rotary.dim);
    }
  }
  attend(cpu, a, step, wide, context);
  project(cpu, out, {context}, tokens, {hidden, residual});
  if (!router.top_k) return mlp.experts[0].forward(cpu, {hidden, &mlp_norm}, tokens, wide, {hidden, residual});

  const int size = total_rows(out);
  float* normed = at_least(context_buffer, tokens * size);
  std::vector<int64_t> chosen(tokens * router.top_k);
  std::vector<float> weights(chosen.size());
#pragma omp parallel for num_threads(cpu.threads) if (tokens > 1)
  for (size_t token = 0; token < tokens; ++token) {
    float* x = normed + token * size;
    cpu.kernels->normalize(hidden + token * size, mlp_norm.weight.data(), mlp_norm.epsilon, size, x);
    router.route(x, size, mlp.experts.size(), &chosen[token * router.top_k], &weights[token * router.top_k]);
  }
  mlp.forward(cpu, normed, tokens, {router.top_k, chosen.data(), weights.data()}, {hidden, residual});
}

}  // namespace snugfit
