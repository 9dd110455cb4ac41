#include "mla.h"

#include <algorithm>

#include "../float_product.h"

namespace snugfit {
namespace {

void copy_rotated(const Rotary& rotary, bool is_interleaved, size_t token, const float* x, float* out) {
  const int half = rotary.dim / 2;
  if (is_interleaved) {
    for (int i = 0; i < half; ++i) {
      out[i] = x[2 * i];
      out[half + i] = x[2 * i + 1];
    }
  } else {
    std::copy_n(x, rotary.dim, out);
  }
  rotary.rotate(token, out);
}

}  // namespace

void MLA::forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const Rotary& rotary,
                  float* hidden) const {
  const size_t tokens = metadata.tokens;
  const size_t heads = attention.heads;
  const size_t rank = attention.mla_rank;
  const size_t query_dim = nope_dim + rotary.dim;
  const size_t projected_width = total_rows(inputs);
  float* projected = scratch(Buffer::kFirst, tokens * projected_width);
  project(cpu, inputs, Input::normalized(hidden, residual.input_norm), tokens, Output{projected});

  HeadRows queries{projected, projected_width, query_dim};
  if (!query_up.empty()) {
    Input compressed = Input::normalized(projected, query_norm);
    compressed.stride = projected_width;
    queries = {scratch(Buffer::kSecond, tokens * heads * query_dim), heads * query_dim, query_dim};
    project(cpu, query_up, compressed, tokens, Output{queries.values});
  }

  // The one head of keys follows those of the queries.
  const size_t width = attention.qkv_width();
  const HeadRows absorbed{scratch(Buffer::kThird, tokens * width), width, size_t(attention.dim)};
  multiply_floats(cpu, {to_keys, attention.mla_rank, nope_dim}, heads, queries, tokens, absorbed);
#pragma omp parallel for num_threads(cpu.threads) if (tokens > kMaxSerialTokens)
  for (size_t token = 0; token < tokens; ++token) {
    for (size_t head = 0; head < heads; ++head) {
      copy_rotated(rotary, is_interleaved, token, queries.at(token, head) + nope_dim, absorbed.at(token, head) + rank);
    }
    const float* compressed_kv = projected + (token + 1) * projected_width - attention.dim;
    float* key = absorbed.at(token, heads);
    kv_norm.apply(cpu, compressed_kv, key);
    copy_rotated(rotary, is_interleaved, token, compressed_kv + rank, key + rank);
  }

  const HeadRows context{scratch(Buffer::kFirst, tokens * heads * rank), heads * rank, rank};
  const HeadRows values{scratch(Buffer::kSecond, tokens * heads * value_dim), heads * value_dim, size_t(value_dim)};
  attend(cpu, attention, metadata, absorbed.values, context.values);
  multiply_floats(cpu, {to_values, value_dim, attention.mla_rank}, heads, context, tokens, values);
  residual.add(cpu, tokens, hidden, out, Input{values.values});
}

}  // namespace snugfit
