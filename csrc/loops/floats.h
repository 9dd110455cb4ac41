// A float32 matrix times a few tokens.
#pragma once

constexpr int kFloatTileRows = 4;

// Past the last row, the tile repeats that row.
template <int Tokens>
INLINE void multiply_float_tile(const FloatMatrix& matrix, int first_row, const float* x, size_t x_stride, float* out,
                                size_t out_stride) {
  const float* rows[kFloatTileRows];
  UNROLLED for (int r = 0; r < kFloatTileRows; ++r) {
    rows[r] = matrix.values + size_t(min(first_row + r, matrix.rows - 1)) * matrix.columns;
  }
  Floats sums[Tokens][kFloatTileRows] = {};
  const int vector_columns = matrix.columns / kLanes * kLanes;
  for (int column = 0; column < vector_columns; column += kLanes) {
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      UNROLLED for (int r = 0; r < kFloatTileRows; ++r) {
        sums[t][r] += load<Floats>(x + t * x_stride + column) * load<Floats>(rows[r] + column);
      }
    }
  }
  UNROLLED for (int t = 0; t < Tokens; ++t) {
    UNROLLED for (int r = 0; r < kFloatTileRows; ++r) {
      out[t * out_stride + min(first_row + r, matrix.rows - 1)] = sum_lanes(sums[t][r]);
    }
  }
}

void multiply_floats(const FloatMatrix& matrix, const float* x, size_t x_stride, int tokens, float* out,
                     size_t out_stride) {
  constexpr int kTokens = kLanes == 8 ? 2 : 4;  // whose sums fit the registers
  for (int row = 0; row < matrix.rows; row += kFloatTileRows) {
    int token = 0;
    for (; token + kTokens <= tokens; token += kTokens) {
      multiply_float_tile<kTokens>(matrix, row, x + token * x_stride, x_stride, out + token * out_stride, out_stride);
    }
    for (; token < tokens; ++token) {
      multiply_float_tile<1>(matrix, row, x + token * x_stride, x_stride, out + token * out_stride, out_stride);
    }
  }
  for (int column = matrix.columns / kLanes * kLanes; column < matrix.columns; ++column) {
    for (int token = 0; token < tokens; ++token) {
      for (int row = 0; row < matrix.rows; ++row) {
        out[token * out_stride + row] += x[token * x_stride + column] * matrix.values[row * matrix.columns + column];
      }
    }
  }
}
