#include "product.h"

#include <algorithm>
#include <cstring>

namespace snugfit {
namespace {

constexpr size_t kBandTiles = 4;  // rows of tiles that share each tile of b while it is in the cache

typedef float Quad __attribute__((vector_size(16)));

// Writes the 4 by 4 values at `from` to `to`, transposed.
inline void transpose_quads(const float* from, size_t from_stride, float* to) {
  Quad rows[4];
  for (int row = 0; row < 4; ++row) {
    std::memcpy(&rows[row], from + row * from_stride, sizeof(Quad));
  }
  for (int k = 0; k < 4; ++k) {
    const Quad column = {rows[0][k], rows[1][k], rows[2][k], rows[3][k]};
    std::memcpy(to + k * kInt16TileRows, &column, sizeof(Quad));
  }
}

}  // namespace

void Int16Matrix::pack(const Cpu& cpu, const float* x, size_t row_stride, size_t depth_stride) const {
  const int depth_tiles = ceil_div(depth, kInt16TileDepth);
#pragma omp parallel for num_threads(cpu.threads)
  for (int index = 0; index < ceil_div(rows, kInt16TileRows) * depth_tiles; ++index) {
    const int first_row = index / depth_tiles * kInt16TileRows;
    const int first_k = index % depth_tiles * kInt16TileDepth;
    const int tile_rows = std::min(kInt16TileRows, rows - first_row);
    const int tile_depth = std::min(kInt16TileDepth, depth - first_k);
    const float* corner = x + first_row * row_stride + first_k * depth_stride;

    alignas(64) float transposed[kInt16TileDepth][kInt16TileRows];
    if (tile_rows < kInt16TileRows || tile_depth < kInt16TileDepth) {
      std::fill_n(transposed[0], kInt16TileDepth * kInt16TileRows, 0.f);
    }
    if (row_stride == 1) {
      for (int k = 0; k < tile_depth; ++k) {
        std::copy_n(corner + k * depth_stride, tile_rows, transposed[k]);
      }
    } else if (depth_stride == 1 && tile_rows % 4 == 0 && tile_depth % 4 == 0) {
      for (int row = 0; row < tile_rows; row += 4) {
        for (int k = 0; k < tile_depth; k += 4) {
          transpose_quads(corner + row * row_stride + k, row_stride, &transposed[k][row]);
        }
      }
    } else {
      for (int row = 0; row < tile_rows; ++row) {
        for (int k = 0; k < tile_depth; ++k) {
          transposed[k][row] = corner[row * row_stride + k * depth_stride];
        }
      }
    }
    cpu.kernels->pack_int16_tile(transposed[0], tiles + index);
  }
}

void product(const Cpu& cpu, const Int16Matrix& a, const Int16Matrix& b, const ProductOutput& out) {
  const size_t depth_tiles = ceil_div(a.depth, kInt16TileDepth);
  const size_t row_tiles = ceil_div(a.rows, kInt16TileRows);
  const size_t column_tiles = ceil_div(b.rows, kInt16TileRows);
  const size_t band_tasks = kBandTiles * column_tiles;
#pragma omp parallel for num_threads(cpu.threads) schedule(dynamic, kBandTiles)
  for (size_t task = 0; task < ceil_div(row_tiles, kBandTiles) * band_tasks; ++task) {
    const size_t i = task / band_tasks * kBandTiles + task % kBandTiles;
    const size_t j = task % band_tasks / kBandTiles;
    if (i >= row_tiles || (out.upper && j < i)) {
      continue;
    }
    alignas(64) float sums[kInt16TileRows][kInt16TileRows] = {};
    for (size_t k = 0; k < depth_tiles; ++k) {
      cpu.kernels->add_int16_product(a.tiles[i * depth_tiles + k], b.tiles[j * depth_tiles + k], sums[0]);
    }

    const size_t first_row = i * kInt16TileRows;
    const size_t first_column = j * kInt16TileRows;
    const size_t rows = std::min<size_t>(kInt16TileRows, a.rows - first_row);
    const size_t columns = std::min<size_t>(kInt16TileRows, b.rows - first_column);
    for (size_t row = 0; row < rows; ++row) {
      float* out_row = out.values + (first_row + row) * out.row_stride + first_column;
      if (!out.accumulates) {
        std::copy_n(sums[row], columns, out_row);
        continue;
      }
      for (size_t column = 0; column < columns; ++column) {
        out_row[column] += sums[row][column];
      }
    }
  }
}

}  // namespace snugfit
