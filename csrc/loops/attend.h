// Causal attention over a paged KV cache. Keys are stored transposed, so both products have one form.
#pragma once

// With few queries the loop waits on memory, so it asks ahead. The next page usually follows this one.
constexpr int kMaxPrefetchingQueries = 4;
constexpr int kCachePrefetchElements = 2048;

// out[r][0..kPageSize) += the sum over i < depth of a[r][i] * b[i][0..kPageSize), for each r < Rows.
template <class Type, int Rows>
INLINE void add_page_product(const float* a, int a_stride, const typename Type::Element* b, int b_stride, int depth,
                             float* out, int out_stride) {
  constexpr int kVectors = Rows <= 2 ? kPageSize / kLanes : 2;  // of each row, held in registers at a time
  for (int first = 0; first < kPageSize; first += kVectors * kLanes) {
    Floats sums[Rows][kVectors];
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load<Floats>(out + r * out_stride + first + v * kLanes);
      }
    }
    for (int i = 0; i < depth; ++i) {
      if constexpr (Rows <= kMaxPrefetchingQueries) {
        __builtin_prefetch(b + i * b_stride + kCachePrefetchElements);
      }
      Floats b_row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        b_row[v] = Type::read(b + i * b_stride + first + v * kLanes);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[r][v] += a[r * a_stride + i] * b_row[v];
        }
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        store(out + r * out_stride + first + v * kLanes, sums[r][v]);
      }
    }
  }
}

// Replaces each score by softcap * tanh(score / softcap).
INLINE void apply_softcap(float* scores, int size, float softcap) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats power = exponential(load<Floats>(scores + i) * (2 / softcap));
    store(scores + i, softcap - 2 * softcap / (power + 1.f));
  }
}

INLINE float max_of(const float* scores, int size) {
  Floats lane_max = load<Floats>(scores);
  for (int i = kLanes; i < size; i += kLanes) {
    const Floats x = load<Floats>(scores + i);
    lane_max = select(x > lane_max, x, lane_max);
  }
  float max = lane_max[0];
  for (int i = 1; i < kLanes; ++i) {
    max = lane_max[i] > max ? lane_max[i] : max;
  }
  return max;
}

// Turns scores[begin..end) into probabilities, and the rest of the row into zeros. A sink takes its share of them.
void softmax(float* scores, int size, int begin, int end, float softcap, const float* sink) {
  if (softcap > 0) {
    apply_softcap(scores, size, softcap);
  }
  for (int i = 0; i < begin; ++i) {
    scores[i] = -__builtin_inff();
  }
  for (int i = end; i < size; ++i) {
    scores[i] = -__builtin_inff();
  }

  float max_score = max_of(scores, size);
  Floats sums = {};
  if (sink) {
    max_score = *sink > max_score ? *sink : max_score;
    sums[0] = exponential(splat(*sink - max_score))[0];
  }
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = exponential(load<Floats>(scores + i) - max_score);
    sums += x;
    store(scores + i, x);
  }
  const float factor = 1.f / sum_lanes(sums);
  for (int i = 0; i < size; ++i) {
    scores[i] *= factor;
  }
}

// The scores of Count queries, for the tokens from the start of a page.
struct Scores {
  float* values;  // [count][row_size]
  int begin;
  int first_visible;
  int end;
  int row_size;
};

// out[r][0..padded_dim) = the sum of the values, weighted by the probabilities of query r.
template <class Type, int Count>
INLINE void sum_values(const HeadCache& cache, const int64_t* pages, const Scores& scores, float* out) {
  const int padded_dim = cache.padded_dim;
  __builtin_memset(out, 0, sizeof(float) * Count * padded_dim);
  // Earlier slots of the first page may hold NaN, which a probability of zero would not cancel.
  for (int token = scores.first_visible; token < scores.end; token += kPageSize - token % kPageSize) {
    const int offset = token % kPageSize;
    const int page_tokens = min(kPageSize - offset, scores.end - token);
    const int64_t slot = pages[token / kPageSize] * kPageSize + offset;
    const auto* values = static_cast<const typename Type::Element*>(cache.values) + slot * padded_dim;
    const float* probabilities = scores.values + token - scores.begin;
    for (int d = 0; d < padded_dim; d += kPageSize) {
      add_page_product<Type, Count>(probabilities, scores.row_size, values + d, padded_dim, page_tokens, out + d,
                                    padded_dim);
    }
  }
}

// The same for MLA. Its values lie as keys do, so each lane sums over other tokens.
template <class Type, int Count>
INLINE void sum_keys(const HeadCache& cache, const int64_t* pages, const Scores& scores, float* out) {
  constexpr int kDims = kLanes == 8 ? 2 : 4;  // whose sums are held in registers at a time
  constexpr int kSpanTokens = 16 * kPageSize;  // whose pages stay in the CPU's cache for all dimensions
  __builtin_memset(out, 0, sizeof(float) * Count * cache.padded_dim);
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) {
    lanes[i] = i;
  }
  for (int span = scores.begin; span < scores.end; span += kSpanTokens) {
    for (int first = 0; first < cache.value_dim; first += kDims) {
      Floats sums[kDims][Count] = {};
      for (int token = span; token < min(span + kSpanTokens, scores.end); token += kLanes) {
        const Ints is_written = (lanes + token >= scores.first_visible) & (lanes + token < scores.end);
        const int64_t offset = pages[token / kPageSize] * cache.dim * kPageSize + token % kPageSize;
        const auto* keys = static_cast<const typename Type::Element*>(cache.keys) + offset;
        UNROLLED for (int d = 0; d < kDims; ++d) {
          const Floats stored = Type::read(keys + min(first + d, cache.dim - 1) * kPageSize);
          const Floats values = select(is_written, stored, Floats{});
          UNROLLED for (int r = 0; r < Count; ++r) {
            sums[d][r] += values * load<Floats>(scores.values + r * scores.row_size + token - scores.begin);
          }
        }
      }
      UNROLLED for (int d = 0; d < kDims; ++d) {
        UNROLLED for (int r = 0; r < Count; ++r) {
          out[r * cache.padded_dim + first + d] += sum_lanes(sums[d][r]);
        }
      }
    }
  }
}

// Count steps down until it equals queries.count, so that the loops over queries have a constant length.
template <class Type, int Count = kMaxQueries>
void attend_as(const HeadCache& cache, const Queries& queries) {
  if constexpr (Count > 1) {
    if (queries.count < Count) {
      attend_as<Type, Count - 1>(cache, queries);
      return;
    }
  }

  const int dim = cache.dim;
  float* vectors = queries.scratch;
  float* results = vectors + Count * cache.padded_dim;
  const float query_scale = queries.scale * cache.key_scale * Type::kFactor;
  for (int r = 0; r < Count; ++r) {
    for (int d = 0; d < dim; ++d) {
      vectors[r * dim + d] = queries.vectors[r][d] * query_scale;
    }
  }

  Scores scores;
  scores.values = results + Count * cache.padded_dim;
  scores.first_visible = queries.first_visible[0];
  scores.begin = scores.first_visible / kPageSize * kPageSize;
  scores.end = queries.positions[Count - 1] + 1;
  scores.row_size = (scores.end - scores.begin + kPageSize - 1) / kPageSize * kPageSize;
  __builtin_memset(scores.values, 0, sizeof(float) * Count * scores.row_size);
  for (int token = scores.begin; token < scores.end; token += kPageSize) {
    const int64_t page = queries.pages[token / kPageSize];
    const auto* keys = static_cast<const typename Type::Element*>(cache.keys) + page * dim * kPageSize;
    add_page_product<Type, Count>(vectors, dim, keys, kPageSize, dim, scores.values + token - scores.begin,
                                  scores.row_size);
  }

  for (int r = 0; r < Count; ++r) {
    const int begin = queries.first_visible[r] - scores.begin;
    const int end = queries.positions[r] + 1 - scores.begin;
    const float* sink = queries.sinks ? queries.sinks + r : nullptr;
    softmax(scores.values + r * scores.row_size, scores.row_size, begin, end, queries.softcap, sink);
  }

  if (cache.values) {
    sum_values<Type, Count>(cache, queries.pages, scores, results);
  } else {
    sum_keys<Type, Count>(cache, queries.pages, scores, results);
  }
  const float value_scale = cache.value_scale * Type::kFactor;
  for (int r = 0; r < Count; ++r) {
    for (int d = 0; d < cache.value_dim; ++d) {
      queries.out[r][d] = results[r * cache.padded_dim + d] * value_scale;
    }
  }
}

void attend(const HeadCache& cache, const Queries& queries) {
  if (cache.is_fp8) {
    attend_as<Fp8>(cache, queries);
  } else {
    attend_as<Bf16>(cache, queries);
  }
}
