#include "feed_forward.h"

#include "../float_product.h"

namespace snugfit {

void DenseMLP::forward(const Cpu& cpu, size_t tokens, float* hidden) const {
  float* intermediate = scratch(Buffer::kFirst, tokens * total_rows(mlp.gate_up));
  project(cpu, mlp.gate_up, Input::normalized(hidden, residual.input_norm), tokens, Output{intermediate});
  residual.add(cpu, tokens, hidden, mlp.down, Input::gated(intermediate, mlp.activation));
}

void SparseMLP::forward(const Cpu& cpu, size_t tokens, float* hidden) const {
  const size_t hidden_size = residual.hidden_size();
  const HeadRows normed{scratch(Buffer::kSecond, tokens * hidden_size), hidden_size, 0};
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    residual.input_norm.apply(cpu, hidden + token * hidden_size, normed.at(token, 0));
  }

  const int logit_count = router.experts + (router.shared_gate ? 1 : 0);
  float* logits = scratch(Buffer::kFirst, tokens * logit_count);
  const HeadRows expert_logits{logits, size_t(logit_count), 0};
  const HeadRows shared_logits{logits + router.experts, size_t(logit_count), 0};
  multiply_floats(cpu, {router.weight, router.experts, int(hidden_size)}, 1, normed, tokens, expert_logits);
  if (router.shared_gate) {
    multiply_floats(cpu, {router.shared_gate, 1, int(hidden_size)}, 1, normed, tokens, shared_logits);
  }

  const bool has_shared_expert = int(moe.experts.size()) > router.experts;
  const int choices = router.top_k + (has_shared_expert ? 1 : 0);
  std::vector<int64_t> ids(tokens * choices);
  std::vector<float> weights(tokens * choices);
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    router.choose(expert_logits.at(token, 0), &ids[token * choices], &weights[token * choices]);
    if (has_shared_expert) {
      const size_t last = token * choices + router.top_k;
      ids[last] = router.experts;
      weights[last] = router.shared_gate ? sigmoid(*shared_logits.at(token, 0)) : 1;
    }
  }

  residual.add(cpu, tokens, hidden, [&](const Output& output) {
    moe.forward(cpu, normed.values, tokens, {choices, ids.data(), weights.data()}, output);
  });
}

}  // namespace snugfit
