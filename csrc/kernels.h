// What each instruction set provides: single-threaded loops over plain memory.
// Files in isa/ include nothing else of ours and no C++ library, because the linker
// keeps one copy of an inline function, and it could be the one that needs AVX-512.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace snugfit {

constexpr int kPanel = 64;  // weight rows that are interleaved in memory
constexpr int kRun = 32;    // activations that share one int8 scale
constexpr int kPage = 32;   // tokens in a page of the cache
constexpr int kMaxQueries = 6;
constexpr int kSearchRows = 128;  // weight rows in one call of the scale search

struct Run {
  int8_t values[kRun];
  float scale;
  int32_t offset;      // cancels the +8 in 4-bit codes; its form is the instruction set's own
  int32_t first_half;  // that part of the offset, as a plain sum
  float sum;           // of the rounded activations, for zero points
};

// What follows a group's scales: nothing, how far each row's zero point lies below the middle code, or the scales of the
// run's second half.
enum class Extra { kNone, kZeros, kHalves };

// For each group: 64 fp16 scales, 64 fp16 extras if there are any, then for each run the codes as [word][row][4 bytes].
// A code is cut into planes of 8, 4, 2 and 1 bits, from its low end. A plane of n bits takes n words. The low bits of a
// word's bytes hold four columns, and the bits above them the next four.
struct Panel {
  const uint8_t* bytes;
  int bits, runs, runs_per_group;
  Extra extra;
  const uint8_t* table;  // the value of each 4-bit code, plus 128; null for integers
};

// Up to kMaxQueries query vectors of one sequence that read one key/value head.
struct Queries {
  int count;
  const float* vectors;  // [count][dim], already scaled
  const int* positions;  // ascending
  const int64_t* pages;
  const uint16_t* keys;    // bf16 [page][dim][kPage]
  const uint16_t* values;  // bf16 [page][kPage][padded_dim]
  int dim, padded_dim, window;
  float softcap;
  float* scores;  // scratch: [count][context rounded up to pages]
  float* out;     // [count][padded_dim]
};

// One group of the quantizer's scale search. quant/search.py has the same in torch, and explains it.
struct Search {
  int columns, rows, candidates;
  const float *aims, *keep;         // [columns][rows]; keep may be null
  const float *lower, *importance;  // [columns][columns] and [columns]
  const float *scales, *zeros;      // [candidates][rows]; zeros may be null
  float low, high, spacing, least_normal;
  float *levels, *best;  // results: [columns][rows] and [rows]
};

// A block of one factor of a product: kDepth values of each of kLines lines, as pairs of int16.
constexpr int kLines = 48, kDepth = 128;
struct Lines {
  float scales[kLines];
  int32_t pairs[kDepth / 2][kLines];
};

struct Kernels {
  const char* name;
  void (*normalize)(const float* x, const float* weight, float epsilon, int size, float* out);
  void (*gate)(const float* gate, const float* up, int size, float* out);
  void (*quantize)(const float* x, int runs, Run* out, int stride);
  // sums[row][kPanel] = activations[run][row] times the panel
  void (*multiply)(const Panel&, const Run* activations, int rows, float* sums);
  void (*attend)(const Queries&);
  void (*search)(const Search&, int first_row, float* scratch);  // scratch: [columns][kSearchRows]
  // Only where they beat torch's products.
  void (*pack_lines)(const float* x, Lines* out) = nullptr;                 // x: [kDepth][kLines]
  void (*add_lines)(const Lines& a, const Lines& b, float* sums) = nullptr;  // sums: [kLines][kLines]
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

}  // namespace snugfit
