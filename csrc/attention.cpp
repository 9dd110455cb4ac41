#include "attention.h"

#include <algorithm>

namespace snugfit {
namespace {

// Writes one KV head of kPageSize adjacent tokens of the batch to the cache.
void store_tokens(const Kernels& kernels, const Attention& attention, const BatchMetadata& metadata, int kv_head,
                  int first_token, const float* qkv) {
  const HeadCache cache = attention.head_cache(kv_head);
  for (int token = first_token; token < std::min(first_token + kPageSize, metadata.tokens); ++token) {
    const float* key = qkv + token * attention.qkv_width() + (attention.heads + kv_head) * attention.dim;
    const float* value = key + attention.kv_heads * attention.dim;
    kernels.store_token(cache, metadata.slot_mapping[token], key, value);
  }
}

// Up to kMaxQueries queries of one sequence. The queries of a KV head are numbered token * queries_per_kv + head.
struct Tile {
  int sequence;
  int first_query;
  int count;
};

std::vector<Tile> make_tiles(const BatchMetadata& metadata, int queries_per_kv) {
  std::vector<Tile> tiles;
  for (int sequence = 0; sequence < metadata.sequences; ++sequence) {
    const int begin = metadata.query_starts[sequence] * queries_per_kv;
    const int end = metadata.query_starts[sequence + 1] * queries_per_kv;
    for (int query = begin; query < end; query += kMaxQueries) {
      tiles.push_back({sequence, query, std::min(kMaxQueries, end - query)});
    }
  }
  return tiles;
}

void attend_tile(const Kernels& kernels, const Attention& attention, const BatchMetadata& metadata, int kv_head,
                 const Tile& tile, const float* qkv, float* out) {
  thread_local std::vector<float> buffer;
  const size_t max_context = size_t(metadata.page_table_width) * kPageSize;
  int positions[kMaxQueries];
  int first_visible[kMaxQueries];
  float sinks[kMaxQueries];

  Queries queries;
  queries.count = tile.count;
  queries.positions = positions;
  queries.first_visible = first_visible;
  queries.sinks = attention.sinks ? sinks : nullptr;
  queries.pages = metadata.page_table + size_t(tile.sequence) * metadata.page_table_width;
  queries.scale = attention.scale;
  queries.softcap = attention.softcap;
  queries.scratch = grow_to(buffer, kMaxQueries * (2 * attention.padded_dim() + max_context));

  const int queries_per_kv = attention.queries_per_kv();
  for (int i = 0; i < tile.count; ++i) {
    const size_t token = (tile.first_query + i) / queries_per_kv;
    const int head = kv_head * queries_per_kv + (tile.first_query + i) % queries_per_kv;
    positions[i] = metadata.positions[token];
    first_visible[i] = attention.first_visible(positions[i]);
    if (attention.sinks) {
      sinks[i] = attention.sinks[head];
    }
    queries.vectors[i] = qkv + token * attention.qkv_width() + head * attention.dim;
    queries.out[i] = out + (token * attention.heads + head) * attention.value_dim();
  }
  kernels.attend(attention.head_cache(kv_head), queries);
}

}  // namespace

void attend(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const float* qkv, float* out) {
  const std::vector<Tile> tiles = make_tiles(metadata, attention.queries_per_kv());

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for collapse(2)
    for (int token = 0; token < metadata.tokens; token += kPageSize) {
      for (int kv_head = 0; kv_head < attention.kv_heads; ++kv_head) {
        store_tokens(*cpu.kernels, attention, metadata, kv_head, token, qkv);
      }
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t task = 0; task < attention.kv_heads * tiles.size(); ++task) {
      const int kv_head = task / tiles.size();
      const Tile& tile = tiles[task % tiles.size()];
      attend_tile(*cpu.kernels, attention, metadata, kv_head, tile, qkv, out);
    }
  }
}

}  // namespace snugfit
