// Causal attention over a paged bf16 cache. Keys are stored transposed, so both products have one form.
#pragma once

// out[r][0..32) += sum over i of a[r][i] * b[i][0..32)
template <int R>
INLINE void add_product(const float* a, int a_stride, const uint16_t* b, int b_stride, int depth, float* out,
                        int out_stride) {
  constexpr int C = R <= 2 ? kPage / kLanes : 2;
  for (int first = 0; first < kPage; first += C * kLanes) {
    Floats sums[R][C];
    UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c)
      sums[r][c] = load<Floats>(out + r * out_stride + first + c * kLanes);
    for (int i = 0; i < depth; ++i) {
      // Few queries leave the loop waiting on memory. The next page usually follows this one.
      if constexpr (R <= 4) __builtin_prefetch(b + i * b_stride + 2048);
      Floats row[C];
      UNROLLED for (int c = 0; c < C; ++c) row[c] = from_bf16(b + i * b_stride + first + c * kLanes);
      UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c)
        sums[r][c] += a[r * a_stride + i] * row[c];
    }
    UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c)
      store(out + r * out_stride + first + c * kLanes, sums[r][c]);
  }
}

// Turns scores[begin..end) into probabilities, and the rest of the row into zeros.
void softmax(float* scores, int size, int begin, int end, float softcap) {
  if (softcap > 0)
    for (int i = 0; i < size; i += kLanes)
      store(scores + i, softcap - 2 * softcap / (exponential(load<Floats>(scores + i) * (2 / softcap)) + 1.f));
  for (int i = 0; i < begin; ++i) scores[i] = -__builtin_inff();
  for (int i = end; i < size; ++i) scores[i] = -__builtin_inff();

  Floats peaks = load<Floats>(scores);
  for (int i = kLanes; i < size; i += kLanes) {
    const Floats x = load<Floats>(scores + i);
    peaks = select(x > peaks, x, peaks);
  }
  float peak = peaks[0];
  for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;

  Floats sums = {};
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = exponential(load<Floats>(scores + i) - peak);
    sums += x;
    store(scores + i, x);
  }
  const float factor = 1.f / total(sums);
  for (int i = 0; i < size; ++i) scores[i] *= factor;
}

template <int R = kMaxQueries>
void attend(const Queries& q) {
  if constexpr (R > 1)
    if (q.count < R) return attend<R - 1>(q);

  const auto first_visible = [&](int r) {
    return q.window && q.positions[r] >= q.window ? q.positions[r] - q.window + 1 : 0;
  };
  const int begin = first_visible(0) / kPage * kPage, end = q.positions[R - 1] + 1;
  const int size = (end - begin + kPage - 1) / kPage * kPage;

  __builtin_memset(q.scores, 0, sizeof(float) * R * size);
  for (int token = begin; token < end; token += kPage) {
    const uint16_t* keys = q.keys + q.pages[token / kPage] * q.dim * kPage;
    add_product<R>(q.vectors, q.dim, keys, kPage, q.dim, q.scores + token - begin, size);
  }
  for (int r = 0; r < R; ++r)
    softmax(q.scores + r * size, size, first_visible(r) - begin, q.positions[r] + 1 - begin, q.softcap);

  __builtin_memset(q.out, 0, sizeof(float) * R * q.padded_dim);
  for (int token = begin; token < end; token += kPage) {
    const uint16_t* values = q.values + q.pages[token / kPage] * kPage * q.padded_dim;
    for (int d = 0; d < q.padded_dim; d += kPage)
      add_product<R>(q.scores + token - begin, size, values + d, q.padded_dim, least(kPage, end - token), q.out + d,
                     q.padded_dim);
  }
}
