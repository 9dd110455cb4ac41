// Rounds a group of columns with error feedback under each candidate scale, and keeps the best for each row.
#pragma once

constexpr int kSearchVectors = 8;  // rows in flight, enough to hide the latency of a multiply-add

template <bool kFloat>
INLINE Floats nearest_level(const Search& s, Floats x, Floats zero) {
  const Floats low = s.low - zero, high = s.high - zero;
  x = select(x < low, low, select(x > high, high, x));
  if (!kFloat) return (x + kRounder) - kRounder;
  const Floats power = (Floats)((Words)x & 0x7f800000);
  const Floats rounder = select(power < s.least_normal, splat(s.least_normal), power) * (s.spacing * kRounder);
  return (x + rounder) - rounder;
}

template <bool kFloat>
void search_rows(const Search& s, int first, float* scratch) {
  constexpr int V = kSearchVectors, kWidth = V * kLanes;
  Floats least_loss[V];
  for (int candidate = 0; candidate < s.candidates; ++candidate) {
    const size_t at = (size_t)candidate * s.rows + first;
    Floats scale[V], inverse[V], loss[V] = {};
    UNROLLED for (int v = 0; v < V; ++v) inverse[v] = 1.f / (scale[v] = load<Floats>(s.scales + at + v * kLanes));

    for (int column = 0; column < s.columns; ++column) {
      const size_t place = (size_t)column * s.rows + first;
      const float* lower = s.lower + (size_t)column * s.columns;
      Floats x[V];
      UNROLLED for (int v = 0; v < V; ++v) x[v] = load<Floats>(s.aims + place + v * kLanes) * inverse[v];
      for (int earlier = 0; earlier < column; ++earlier) {
        UNROLLED for (int v = 0; v < V; ++v) x[v] -= lower[earlier] * load<Floats>(scratch + earlier * kWidth + v * kLanes);
      }
      UNROLLED for (int v = 0; v < V; ++v) {
        Floats level = nearest_level<kFloat>(s, x[v], s.zeros ? load<Floats>(s.zeros + at + v * kLanes) : Floats{});
        if (s.keep) level *= load<Floats>(s.keep + place + v * kLanes);
        loss[v] += s.importance[column] * (x[v] - level) * (x[v] - level);
        store(scratch + column * kWidth + v * kLanes, level);
      }
    }

    for (int v = 0; v < V; ++v) {
      const int row = first + v * kLanes;
      const Floats own = loss[v] * scale[v] * scale[v];
      const Ints better = candidate ? own < least_loss[v] : ~Ints{};
      least_loss[v] = candidate ? select(better, own, least_loss[v]) : own;
      store(s.best + row, select(better, splat(candidate), load<Floats>(s.best + row)));
      for (int column = 0; column < s.columns; ++column) {
        float* levels = s.levels + (size_t)column * s.rows + row;
        store(levels, select(better, load<Floats>(scratch + column * kWidth + v * kLanes), load<Floats>(levels)));
      }
    }
  }
}

void search(const Search& s, int first, float* scratch) {
  for (int row = first; row < first + kSearchRows; row += kSearchVectors * kLanes) {
    s.spacing ? search_rows<true>(s, row, scratch) : search_rows<false>(s, row, scratch);
  }
}
