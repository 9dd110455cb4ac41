// One run of a panel times int8 activations. Each lane of a vector belongs to one weight row.
//
// Each file in isa/ defines Dot<Bits>, for codes in which 2^(Bits-1) stands for zero. Bits is 4, 5 or 8, or 6 for half
// a run. It has four functions:
//   vectors(tokens)                      how many vectors of weight rows a tile of that many tokens holds in registers
//   start(offset)                        the accumulator at the start of a run
//   accumulate(sum, codes, activations)  adds the products of one quad
//   finish(sum)                          the accumulator as int32
#pragma once

constexpr int kWordBytes = 4 * kPanelRows;  // one word of each row of a panel

// Reads codes of Bits bits from their planes (see Panel in kernels.h).
template <int Bits, int DotBits = Bits>
struct Planes {
  // Four columns of each row, one in each byte, moved to the zero of Dot<DotBits>.
  static INLINE Ints quad(const uint8_t* codes, int index) {
    Words bytes = {};
    int done_bits = 0;
    UNROLLED for (int width = 8; width != 0; width /= 2) {
      if (!(Bits & width)) {
        continue;
      }
      const Words word = load<Words>(codes + (done_bits + index * width / 8) * kWordBytes);
      const int shift = index * width % 8 - done_bits;
      const Words plane = shift >= 0 ? word >> shift : word << -shift;
      const uint32_t mask = ((1 << width) - 1) * kEachByte;
      bytes |= plane & (mask << done_bits);
      done_bits += width;
    }
    constexpr int kStoredZero = 1 << (Bits - 1);
    constexpr int kZero = 1 << (DotBits - 1);
    return (Ints)(bytes + (kZero - kStoredZero) * kEachByte);
  }
};
using Bytes = Planes<8>;
using Nibbles = Planes<4>;

// The quads of a run that share a weight scale: all of them, or one half.
struct WholeRun {
  static constexpr int kIndex = 0;
  static constexpr int kQuads = kQuadsPerRun;
  static constexpr bool kHasAddends = false;

  static INLINE int32_t offset(const Run& run) {
    return run.offset;
  }

  static INLINE float sum(const Run& run) {
    return run.sum;
  }
};

template <int Index>
struct Half {
  static constexpr int kIndex = Index;
  static constexpr int kQuads = kQuadsPerRun / 2;
  static constexpr bool kHasAddends = false;

  static INLINE int32_t offset(const Run& run) {
    return run.half_offsets[Index];
  }

  static INLINE float sum(const Run& run) {
    return Index == 0 ? run.first_half_sum : run.sum - run.first_half_sum;
  }
};

// A part in which each row adds a float to its weights. That costs one product, with the sum of the activations.
template <class Part>
struct WithAddends : Part {
  static constexpr bool kHasAddends = true;
};

// What turns the codes of each part of a run into weights.
struct RunScales {
  alignas(64) float scales[2][kPanelRows];
  alignas(64) float addends[2][kPanelRows];
};

// Multiplies a part of one run of each of Tokens tokens by a whole panel, and adds to sums[token][kPanelRows].
template <class Dot, class Codes, class Part, int Tokens>
INLINE void add_tile(const uint8_t* codes, const RunScales& scales, const Run* runs, float* sums) {
  constexpr int kVectors = Dot::vectors(Tokens);
  constexpr int kFirstQuad = Part::kIndex * Part::kQuads;
  NOT_UNROLLED for (int first_row = 0; first_row < kPanelRows; first_row += kVectors * kLanes) {
    Ints dots[Tokens][kVectors];
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        dots[t][v] = Dot::start(Part::offset(runs[t]));
      }
    }
    UNROLLED for (int quad = kFirstQuad; quad < kFirstQuad + Part::kQuads; ++quad) {
      Ints weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        weights[v] = Codes::quad(codes + 4 * (first_row + v * kLanes), quad);
      }
      UNROLLED for (int t = 0; t < Tokens; ++t) {
        const Ints activations = splat_int(load<int32_t>(runs[t].values + 4 * quad));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          dots[t][v] = Dot::accumulate(dots[t][v], weights[v], activations);
        }
      }
    }
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      const float activation_scale = runs[t].scale;
      const float activation_sum = Part::sum(runs[t]);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const int row = first_row + v * kLanes;
        float* out = sums + t * kPanelRows + row;
        Floats sum = load<Floats>(out);
        if constexpr (Part::kHasAddends) {
          sum += load<Floats>(scales.addends[Part::kIndex] + row) * activation_sum;
        }
        const Floats dot = __builtin_convertvector(Dot::finish(dots[t][v]), Floats);
        store(out, sum + dot * (load<Floats>(scales.scales[Part::kIndex] + row) * activation_scale));
      }
    }
    // Keeps the compiler from hoisting every broadcast out of this loop and spilling them.
    asm volatile("" ::: "memory");
  }
}

// Covers any number of tokens with whole tiles, and then one smaller tile.
template <class Dot, class Codes, class Part, int TileTokens = kTileTokens>
INLINE void add_tokens(const uint8_t* codes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  while (tokens >= TileTokens) {
    add_tile<Dot, Codes, Part, TileTokens>(codes, scales, runs, sums);
    tokens -= TileTokens;
    runs += TileTokens;
    sums += TileTokens * kPanelRows;
  }
  if constexpr (TileTokens > 1) {
    if (tokens != 0) {
      add_tokens<Dot, Codes, Part, TileTokens - 1>(codes, scales, runs, tokens, sums);
    }
  }
}

// Not inlined, so that one copy of the tiles serves every format that is unpacked to bytes first.
template <class Dot, class Part>
NOINLINE void add_bytes(const uint8_t* bytes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  add_tokens<Dot, Bytes, Part>(bytes, scales, runs, tokens, sums);
}

// Writes one run of a panel in the layout of 8-bit codes.
template <class ReadQuad>
INLINE void unpack(const uint8_t* codes, uint8_t* bytes, ReadQuad read_quad) {
  for (int i = 0; i < kWordBytes; i += sizeof(Ints)) {
    UNROLLED for (int quad = 0; quad < kQuadsPerRun; ++quad) {
      store(bytes + quad * kWordBytes + i, read_quad(codes + i, quad));
    }
  }
}

// Adds a run of integer codes, part by part.
template <int Bits, int DotBits, class... Parts>
INLINE void add_integers(const uint8_t* codes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  using Codes = Planes<Bits, DotBits>;
  // One tile reads each code once, and so unpacks in its registers. Beyond one token, only nibbles leave enough.
  constexpr int kMaxDirectTokens = Bits == 4 ? kTileTokens : 1;
  if (tokens <= kMaxDirectTokens) {
    (add_tokens<Dot<DotBits>, Codes, Parts, kMaxDirectTokens>(codes, scales, runs, tokens, sums), ...);
    return;
  }
  const auto read_quad = [](const uint8_t* words, int quad) {
    return Codes::quad(words, quad);
  };
  alignas(64) uint8_t bytes[kPanelRows * kRunSize];
  unpack(codes, bytes, read_quad);
  (add_bytes<Dot<DotBits>, Parts>(bytes, scales, runs, tokens, sums), ...);
}

// Adds a run of 4-bit codes that index a table of int8, such as NF4, FP4 and IQ4.
template <class... Parts>
INLINE void add_looked_up(const uint8_t* table, const uint8_t* codes, const RunScales& scales, const Run* runs,
                          int tokens, float* sums) {
  const auto read_quad = [=](const uint8_t* words, int quad) {
    return look_up(table, Nibbles::quad(words, quad));
  };
  alignas(64) uint8_t bytes[kPanelRows * kRunSize];
  unpack(codes, bytes, read_quad);
  (add_bytes<Dot<8>, Parts>(bytes, scales, runs, tokens, sums), ...);
}
