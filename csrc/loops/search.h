// Rounds a group of columns with error feedback under each candidate scale, and keeps the best for each row.
#pragma once

constexpr int kSearchVectors = 8;  // vectors of rows in flight, enough to hide the latency of a multiply-add
constexpr int kRowsInFlight = kSearchVectors * kLanes;

constexpr int kCodebookLevels = 16;

enum class GridKind { kIntegers, kFloats, kCodebook };

template <GridKind Kind>
INLINE Floats nearest_level(const Search& group, Floats x) {
  if constexpr (Kind == GridKind::kCodebook) {
    Floats level = splat(group.codebook[0]);
    UNROLLED for (int code = 1; code < kCodebookLevels; ++code) {
      const float midpoint = 0.5f * (group.codebook[code - 1] + group.codebook[code]);
      level = select(x > midpoint, splat(group.codebook[code]), level);
    }
    return level;
  }
  const Floats low = splat(group.low);
  const Floats high = splat(group.high);
  const Floats below_high = select(x > high, high, x);
  x = select(x < low, low, below_high);
  if constexpr (Kind == GridKind::kIntegers) {
    return (x + kRounder) - kRounder;
  }
  const Floats power = (Floats)((Words)x & kExponentMask);
  const Floats normal_power = select(power < group.min_normal, splat(group.min_normal), power);
  const Floats rounder = normal_power * (group.spacing * kRounder);
  return (x + rounder) - rounder;
}

// Searches kRowsInFlight rows. `scratch` holds the current candidate's levels, as [columns][kRowsInFlight].
template <GridKind Kind>
void search_rows(const Search& group, int first_row, float* scratch) {
  Floats min_loss[kSearchVectors];
  for (int candidate = 0; candidate < group.candidates; ++candidate) {
    const size_t candidate_offset = (size_t)candidate * group.rows + first_row;
    Floats scale[kSearchVectors];
    Floats inverse[kSearchVectors];
    Floats loss[kSearchVectors] = {};
    UNROLLED for (int v = 0; v < kSearchVectors; ++v) {
      scale[v] = load<Floats>(group.scales + candidate_offset + v * kLanes);
      inverse[v] = 1.f / scale[v];
    }

    // Round each column, after subtracting what the earlier ones became.
    for (int column = 0; column < group.columns; ++column) {
      const size_t column_offset = (size_t)column * group.rows + first_row;
      const float* lower = group.lower + (size_t)column * group.columns;
      Floats x[kSearchVectors];
      UNROLLED for (int v = 0; v < kSearchVectors; ++v) {
        x[v] = load<Floats>(group.targets + column_offset + v * kLanes) * inverse[v];
      }
      for (int earlier = 0; earlier < column; ++earlier) {
        UNROLLED for (int v = 0; v < kSearchVectors; ++v) {
          x[v] -= lower[earlier] * load<Floats>(scratch + earlier * kRowsInFlight + v * kLanes);
        }
      }
      UNROLLED for (int v = 0; v < kSearchVectors; ++v) {
        const Floats zero = group.zeros ? load<Floats>(group.zeros + candidate_offset + v * kLanes) : Floats{};
        Floats level = nearest_level<Kind>(group, x[v] + zero) - zero;
        if (group.keep) {
          level *= load<Floats>(group.keep + column_offset + v * kLanes);
        }
        loss[v] += group.importance[column] * (x[v] - level) * (x[v] - level);
        store(scratch + column * kRowsInFlight + v * kLanes, level);
      }
    }

    // Keep this candidate for the rows where it is the first, or the best so far.
    for (int v = 0; v < kSearchVectors; ++v) {
      const int row = first_row + v * kLanes;
      const Floats scaled_loss = loss[v] * scale[v] * scale[v];
      Ints is_better = ~Ints{};
      if (candidate == 0) {
        min_loss[v] = scaled_loss;
      } else {
        is_better = scaled_loss < min_loss[v];
        min_loss[v] = select(is_better, scaled_loss, min_loss[v]);
      }
      store(group.best + row, select(is_better, splat(candidate), load<Floats>(group.best + row)));
      for (int column = 0; column < group.columns; ++column) {
        float* best_levels = group.levels + (size_t)column * group.rows + row;
        const Floats levels = load<Floats>(scratch + column * kRowsInFlight + v * kLanes);
        store(best_levels, select(is_better, levels, load<Floats>(best_levels)));
      }
    }
  }
}

void search(const Search& group, int first_row, float* scratch) {
  for (int row = first_row; row < first_row + kSearchRows; row += kRowsInFlight) {
    if (group.codebook) {
      search_rows<GridKind::kCodebook>(group, row, scratch);
    } else if (group.spacing != 0) {
      search_rows<GridKind::kFloats>(group, row, scratch);
    } else {
      search_rows<GridKind::kIntegers>(group, row, scratch);
    }
  }
}
