// AMX's instructions in software, as Intel's manual defines them. What would fault on a CPU traps here.
#pragma once

constexpr int kTiles = 8;

TileConfig current_config;
uint8_t tile_bytes[kTiles][16][64];

void require(bool condition) {
  if (!condition) {
    __builtin_trap();
  }
}

void require_configured(int tile) {
  require(current_config.palette == 1 && tile < kTiles && current_config.rows[tile] != 0);
}

void configure_tiles(const TileConfig& config) {
  static_assert(sizeof config == 64);
  require(config.palette == 1 && config.start_row == 0);
  for (uint8_t byte : config.reserved) {
    require(byte == 0);
  }
  for (int tile = 0; tile < 16; ++tile) {
    require(config.rows[tile] <= (tile < kTiles ? 16 : 0) && config.row_bytes[tile] <= 64);
    require((config.rows[tile] == 0) == (config.row_bytes[tile] == 0));
  }
  current_config = config;
  __builtin_memset(tile_bytes, 0, sizeof tile_bytes);
}

void release_tiles() {
  current_config = {};
}

template <int Tile>
void zero_tile() {
  require_configured(Tile);
  __builtin_memset(tile_bytes[Tile], 0, sizeof tile_bytes[Tile]);
}

template <int Tile>
void load_tile(const void* from, long stride) {
  zero_tile<Tile>();
  for (int row = 0; row < current_config.rows[Tile]; ++row) {
    __builtin_memcpy(tile_bytes[Tile][row], (const char*)from + row * stride, current_config.row_bytes[Tile]);
  }
}

template <int Tile>
void store_tile(void* to, long stride) {
  require_configured(Tile);
  for (int row = 0; row < current_config.rows[Tile]; ++row) {
    __builtin_memcpy((char*)to + row * stride, tile_bytes[Tile][row], current_config.row_bytes[Tile]);
  }
}

template <int Sums, int Signed, int Unsigned>
void add_tile_product() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  const TileConfig& config = current_config;
  require_configured(Sums);
  require(config.rows[Sums] == config.rows[Signed]);
  require(config.row_bytes[Signed] == 4 * config.rows[Unsigned]);
  require(config.row_bytes[Sums] == config.row_bytes[Unsigned]);
  for (int m = 0; m < config.rows[Sums]; ++m) {
    for (int n = 0; n < config.row_bytes[Sums] / 4; ++n) {
      int32_t sum = load<int32_t>(&tile_bytes[Sums][m][4 * n]);
      for (int k = 0; k < config.row_bytes[Signed]; ++k) {
        sum += (int8_t)tile_bytes[Signed][m][k] * tile_bytes[Unsigned][k / 4][4 * n + k % 4];
      }
      store(&tile_bytes[Sums][m][4 * n], sum);
    }
  }
}
