// What each instruction set provides: single-threaded loops over plain memory.
// Files in isa/ include nothing else of ours and no C++ library, because the linker
// keeps one copy of an inline function, and it could be the one that needs AVX-512.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace snugfit {

constexpr int kPanelRows = 64;    // weight rows that are interleaved in memory
constexpr int kRunSize = 32;      // activations that share one int8 scale
constexpr int kPageSize = 32;     // tokens in a page of the KV cache
constexpr int kMaxQueries = 6;    // query vectors in one call of attention
constexpr int kSearchRows = 128;  // weight rows in one call of the scale search

// A quad is four adjacent columns, which one instruction multiplies and sums.
constexpr int kQuadsPerRun = kRunSize / 4;
// Multiplying a byte by this repeats it in each byte of a word.
constexpr uint32_t kEachByte = 0x01010101;
constexpr int kMinBits = 2;     // of a code
constexpr int kNibbleZero = 8;  // the 4-bit code that stands for zero
constexpr int kByteZero = 128;  // the same in 8 bits

// Adjacent activations of one token, quantized to int8 with one scale.
struct Run {
  int8_t values[kRunSize];
  float scale;
  int32_t offset;           // cancels the +8 in 4-bit codes; each instruction set chooses its form
  int32_t half_offsets[2];  // the same for each half of the values
  float sum;                // of the rounded activations, for zero points and mins
  float first_half_sum;
  int32_t winograd_offset;  // see isa/x86/winograd.h
};

// What a panel stores after the scales of each group.
enum class Extra {
  kNone,
  kZeros,   // how far each row's zero point lies below the middle code
  kHalves,  // the scales of the second half of the run, for groups of half a run
  kMins,    // in a superblock, what its subgroups' mins are multiplied by
};

// In GGUF's K-quants a group is a superblock. Each run, or half a run, is a subgroup with a small integer that
// multiplies the group's scale, and perhaps another for its min. A row has them as one bit stream, the mins last.
struct Subscales {
  int per_run;  // subgroups; 0 where the groups are not superblocks
  int bits;
  int lowest;  // is added to each stored integer
  int words;   // of one row in one group
};

// kPanelRows rows of a quantized weight. Each group holds 64 fp16 scales, 64 fp16 extras if there are any, and then as
// [word][row][4 bytes] the subscales if there are any, and the codes of each run.
// A code is split into planes of 8, 4, 2 and 1 bits, from its low end. A plane of n bits takes n words. The low bits of
// a word's bytes hold four columns, and the bits above them hold the next four.
struct Panel {
  const uint8_t* bytes;
  int bits;
  int runs;
  int runs_per_group;
  Extra extra;
  const uint8_t* table;  // the value of each 4-bit code, plus 128; null for integers
  Subscales subscales;
  const uint8_t* next;  // the bytes of the panel that is read after this one
  bool is_transient;    // whether its bytes are to be kept out of the larger caches
  int streams;          // 2 to read its halves in turn, or 1
};

// Where the sums of a panel go. A row's output is its sum times its multiplier, plus its bias.
struct PanelOutput {
  int rows;
  const float* multipliers;
  const float* bias;
  float residual_multiplier;  // 0 overwrites the values; otherwise the output times this is added to them
  float* values;              // [tokens][stride]
  size_t stride;
};

enum class Activation { kSilu, kGeluTanh, kSigmoid };

struct FloatMatrix {
  const float* values;  // [rows][columns]
  int rows;
  int columns;
};

// The pages of one KV head, in bfloat16 or FP8.
struct HeadCache {
  void* keys;    // [page][dim][kPageSize]
  void* values;  // [page][kPageSize][padded_dim]; null in MLA, whose values are the first elements of its keys
  int dim;
  int value_dim;
  int padded_dim;
  bool is_fp8;
  float key_scale;  // what the stored elements are multiplied by
  float value_scale;
};

// Up to kMaxQueries query vectors of one sequence that read one KV head.
struct Queries {
  int count;
  const float* vectors[kMaxQueries];  // [dim] each
  const int* positions;               // ascending
  const int* first_visible;           // the first position that each attends to, ascending
  const float* sinks;                 // [count], a logit that joins each softmax and has no value; may be null
  const int64_t* pages;
  float scale;
  float softcap;
  float* scratch;           // [count][2 * padded_dim + context rounded up to pages]
  float* out[kMaxQueries];  // [value_dim] each
};

// One sequence's tokens in a batch, and its state in one mixer, which is updated in place.
struct MixerSequence {
  int first_token;
  int tokens;
  float* state;
};

// A causal convolution of each channel. The state is the last inputs: [width - 1][channels].
struct Convolution {
  int channels;
  int width;
  bool has_silu;
  const float* weight;  // [width][channels]
  const float* bias;    // may be null
  const float* x;       // [tokens][x_stride]
  size_t x_stride;
  float* out;  // [tokens][channels]
};

// For each token, state = decay * state + key update^T, and out = query^T state.
// The state is [heads][key_dim][value_dim]. In Mamba-2 the update is the value. In a gated delta net it is
// beta * (value - key^T decayed state).
struct Recurrence {
  int heads;
  int key_heads;
  int key_dim;
  int value_dim;
  const float* query;  // [tokens][key_heads][key_dim]
  const float* key;    // the same
  const float* value;  // [tokens][heads][value_dim]
  const float* decay;  // [tokens][heads]
  const float* beta;   // the same; null in Mamba-2
  float* out;          // [tokens][heads][value_dim]
  size_t key_stride;   // from one token's queries or keys to the next's
  size_t value_stride;
};

// One group of the quantizer's scale search. quantization/search.py has the same in torch, and explains it.
struct Search {
  int columns;
  int rows;
  int candidates;
  const float* targets;     // [columns][rows]
  const float* keep;        // [columns][rows], 0 where a weight is pruned; may be null
  const float* lower;       // [columns][columns]
  const float* importance;  // [columns]
  const float* scales;      // [candidates][rows]
  const float* zeros;       // [candidates][rows], not always whole numbers; may be null
  const float* codebook;    // 16 rising levels that take the place of the four numbers below; may be null
  float low;
  float high;
  float spacing;  // of a float grid's levels between 1 and 2; 0 for integers
  float min_normal;
  float* levels;  // result: [columns][rows]
  float* best;    // result: the index of each row's best candidate
};

constexpr int kInt16TileRows = 48;
constexpr int kInt16TileDepth = 128;

// A tile of a float matrix, rounded to int16 with one scale a row. Two adjacent values of a row make a pair.
struct Int16Tile {
  float scales[kInt16TileRows];
  int32_t pairs[kInt16TileDepth / 2][kInt16TileRows];
};

// sums[token][kPanelRows] = activations[run][token] times the panel
using Multiply = void (*)(const Panel& panel, const Run* activations, int tokens, float* sums);

struct Kernels {
  const char* name;
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int size, float* out);
  void (*activate_and_mul)(Activation activation, const float* gate, const float* up, int size, float* out);
  void (*quantize)(const float* x, int runs, Run* out, int stride);
  Multiply multiply;
  void (*write_sums)(const float* sums, int tokens, const PanelOutput& output);
  void (*multiply_floats)(const FloatMatrix& matrix, const float* x, size_t x_stride, int tokens, float* out,
                          size_t out_stride);
  void (*store_token)(const HeadCache& cache, int64_t slot, const float* key, const float* value);
  void (*attend)(const HeadCache& cache, const Queries& queries);
  void (*convolve)(const Convolution& conv, const MixerSequence& sequence, int first_channel, int end_channel);
  void (*recur)(const Recurrence& recurrence, const MixerSequence& sequence, int head);
  // scratch: [columns][kSearchRows]
  void (*search)(const Search& group, int first_row, float* scratch);

  // Only the instruction sets on which int16 beats torch's float32 products have these two.
  // x: [kInt16TileDepth][kInt16TileRows]
  void (*pack_int16_tile)(const float* x, Int16Tile* out) = nullptr;
  // sums: [kInt16TileRows][kInt16TileRows]
  void (*add_int16_product)(const Int16Tile& a, const Int16Tile& b, float* sums) = nullptr;
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avxvnni_kernels;
extern const Kernels avx512bw_kernels;
extern const Kernels avx512_kernels;
extern const Kernels zen_kernels;
extern const Kernels amx_kernels;
extern const Kernels neon_kernels;
extern const Kernels i8mm_kernels;

}  // namespace snugfit
