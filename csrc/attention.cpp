#include "attention.h"

#include <algorithm>
#include <cstring>

namespace snugfit {
namespace {

uint16_t to_bf16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, 4);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void store_head(const Attention& a, const Step& step, int head, const float* qkv) {
  for (int token = 0; token < step.tokens; ++token, qkv += a.qkv_width()) {
    const size_t page = head * a.pages + step.slots[token] / kPage, place = step.slots[token] % kPage;
    const float* key = qkv + (a.heads + head) * a.dim;
    const float* value = key + a.kv_heads * a.dim;
    uint16_t* keys = a.keys + page * a.dim * kPage + place;
    uint16_t* values = a.values + (page * kPage + place) * a.padded_dim();
    for (int d = 0; d < a.dim; ++d) keys[d * kPage] = to_bf16(key[d]);
    for (int d = 0; d < a.dim; ++d) values[d] = to_bf16(value[d]);
  }
}

// A key/value head's queries are numbered token * (heads that share it) + head.
struct Tile {
  int sequence, first_query, count;
};

void attend_tile(const Kernels& kernels, const Attention& a, const Step& step, int kv_head, const Tile& tile,
                 const float* qkv, float* out) {
  const int sharing = a.heads / a.kv_heads, padded = a.padded_dim();
  const auto token = [&](int i) { return size_t((tile.first_query + i) / sharing); };
  const auto head = [&](int i) { return kv_head * sharing + (tile.first_query + i) % sharing; };

  thread_local std::vector<float> buffer;
  float* vectors = at_least(buffer, kMaxQueries * (2 * padded + size_t(step.table_width) * kPage));
  float* results = vectors + kMaxQueries * padded;
  float* scores = results + kMaxQueries * padded;
  int positions[kMaxQueries];
  for (int i = 0; i < tile.count; ++i) {
    positions[i] = step.positions[token(i)];
    const float* query = qkv + token(i) * a.qkv_width() + head(i) * a.dim;
    for (int d = 0; d < a.dim; ++d) vectors[i * a.dim + d] = query[d] * a.scale;
  }
  const size_t first_slot = kv_head * a.pages * kPage;
  kernels.attend({tile.count, vectors, positions, step.table + size_t(tile.sequence) * step.table_width,
                  a.keys + first_slot * a.dim, a.values + first_slot * padded, a.dim, padded, a.window, a.softcap,
                  scores, results});
  for (int i = 0; i < tile.count; ++i)
    std::copy_n(results + i * padded, a.dim, out + (token(i) * a.heads + head(i)) * a.dim);
}

}  // namespace

void attend(const Cpu& cpu, const Attention& a, const Step& step, const float* qkv, float* out) {
  const int sharing = a.heads / a.kv_heads;
  std::vector<Tile> tiles;
  for (int sequence = 0; sequence < step.sequences; ++sequence) {
    const int end = step.starts[sequence + 1] * sharing;
    for (int query = step.starts[sequence] * sharing; query < end; query += kMaxQueries)
      tiles.push_back({sequence, query, std::min(kMaxQueries, end - query)});
  }

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for
    for (int head = 0; head < a.kv_heads; ++head) store_head(a, step, head, qkv);
#pragma omp for schedule(dynamic) nowait
    for (size_t task = 0; task < a.kv_heads * tiles.size(); ++task)
      attend_tile(*cpu.kernels, a, step, task / tiles.size(), tiles[task % tiles.size()], qkv, out);
  }
}

}  // namespace snugfit
