// Packed weights times int8 activations. Each lane of a vector belongs to one weight row.
//
// Each file in isa/ defines Dot4, for codes of up to 4 bits, and Dot8, for wider ones. Both have four functions:
//   vectors(tokens)                      how many vectors of weight rows a tile of that many tokens holds in registers
//   start(offset)                        the accumulator at the start of a run
//   accumulate(sum, codes, activations)  adds the products of one quad
//   finish(sum)                          the accumulator as int32
#pragma once

constexpr int kWordBytes = 4 * kPanelRows;  // one word of each row of a panel
constexpr int kCacheLineBytes = 64;
// A core with AVX-512 uses codes up sooner, so it must ask further ahead. These suit a Zen 5 and a Zen 3.
constexpr int kPrefetchBytes = kLanes == 16 ? 4608 : 1152;

// Reads codes of Bits bits from their planes (see Panel in kernels.h).
template <int Bits>
struct Planes {
  // Four columns of each row, one in each byte, moved so that kNibbleZero or kByteZero stands for zero.
  static INLINE Ints quad(const uint8_t* codes, int index) {
    Words bytes = {};
    int done_bits = 0;
    UNROLLED for (int width = 8; width != 0; width /= 2) {
      if (!(Bits & width)) {
        continue;
      }
      const int word = done_bits + index * width / 8;
      const Words plane = load<Words>(codes + word * kWordBytes) >> (index * width % 8);
      const uint32_t mask = ((1 << width) - 1) * kEachByte;
      bytes |= (plane & mask) << done_bits;
      done_bits += width;
    }
    constexpr int kStoredZero = 1 << (Bits - 1);
    constexpr int kZero = Bits <= 4 ? kNibbleZero : kByteZero;
    return (Ints)(bytes + (kZero - kStoredZero) * kEachByte);
  }
};
using Bytes = Planes<8>;
using Nibbles = Planes<4>;

// The quads of a run that share a weight scale: all of them, or one half.
struct WholeRun {
  static constexpr int kBegin = 0;
  static constexpr int kEnd = kQuadsPerRun;

  static INLINE int32_t offset(const Run& run) {
    return run.offset;
  }
};

// The halves go only with Dot8, whose offsets are plain sums wherever it uses them.
struct FirstHalf {
  static constexpr int kBegin = 0;
  static constexpr int kEnd = kQuadsPerRun / 2;

  static INLINE int32_t offset(const Run& run) {
    return run.first_half_offset;
  }
};

struct SecondHalf {
  static constexpr int kBegin = kQuadsPerRun / 2;
  static constexpr int kEnd = kQuadsPerRun;

  static INLINE int32_t offset(const Run& run) {
    return (uint32_t)run.offset - run.first_half_offset;
  }
};

// Multiplies one run of each of Tokens tokens by a whole panel, and adds the results to sums[token][kPanelRows].
template <class Dot, class Codes, class Part, int Tokens>
INLINE void add_tile(const uint8_t* codes, const float* scales, const Run* runs, float* sums) {
  constexpr int kVectors = Dot::vectors(Tokens);
  NOT_UNROLLED for (int first_row = 0; first_row < kPanelRows; first_row += kVectors * kLanes) {
    Ints dots[Tokens][kVectors];
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        dots[t][v] = Dot::start(Part::offset(runs[t]));
      }
    }
    UNROLLED for (int quad = Part::kBegin; quad < Part::kEnd; ++quad) {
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
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const int row = first_row + v * kLanes;
        const Floats dot = __builtin_convertvector(Dot::finish(dots[t][v]), Floats);
        float* sum = sums + t * kPanelRows + row;
        store(sum, load<Floats>(sum) + dot * (load<Floats>(scales + row) * runs[t].scale));
      }
    }
    // Keeps the compiler from hoisting every broadcast out of this loop and spilling them.
    asm volatile("" ::: "memory");
  }
}

// Covers any number of tokens with whole tiles, and then one smaller tile.
template <class Dot, class Codes, class Part = WholeRun, int TileTokens = kTileTokens>
INLINE void add_tokens(const uint8_t* codes, const float* scales, const Run* runs, int tokens, float* sums) {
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
template <class Dot, class Part = WholeRun>
NOINLINE void add_bytes(const uint8_t* bytes, const float* scales, const Run* runs, int tokens, float* sums) {
  add_tokens<Dot, Bytes, Part>(bytes, scales, runs, tokens, sums);
}

// Adds what one group's zero points contribute. They follow the scales in `scales`.
void add_zero_points(const float* scales, const Run* runs, int runs_per_group, int tokens, float* sums) {
  const float* zeros = scales + kPanelRows;
  for (int token = 0; token < tokens; ++token) {
    float activation_sum = 0;
    for (int run = 0; run < runs_per_group; ++run) {
      activation_sum += runs[run * tokens + token].sum;
    }
    UNROLLED for (int i = 0; i < kPanelRows; i += kLanes) {
      store(sums + i, load<Floats>(sums + i) + load<Floats>(scales + i) * load<Floats>(zeros + i) * activation_sum);
    }
    sums += kPanelRows;
  }
}

// Calls add_run(codes, scales, runs) for each run of the panel, and adds the zero points of each group.
// The two halves of the panel take turns: a core draws more from memory through two streams than through one.
template <int Bits, class AddRun>
INLINE void for_each_run(const Panel& panel, const Run* activations, int tokens, float* sums, AddRun add_run) {
  constexpr int kRunBytes = Bits * kWordBytes;
  constexpr int kFp16Bytes = 2;
  const int groups = panel.runs / panel.runs_per_group;
  const int half = (groups + 1) / 2;
  const int qparams = panel.extra == Extra::kNone ? kPanelRows : 2 * kPanelRows;
  const size_t group_bytes = kFp16Bytes * qparams + size_t(panel.runs_per_group) * kRunBytes;
  alignas(64) float scales[2 * kPanelRows];  // a group's scales, and then its extras

  for (int turn = 0; turn < half; ++turn) {
    for (int group = turn; group < groups; group += half) {
      const uint8_t* bytes = panel.bytes + group * group_bytes;
      // At the end of its half, the second stream runs on into the next panel. The first skips to that one's middle.
      const bool is_first_stream = group < half;
      const int end_group = is_first_stream ? half : groups;
      const uint8_t* stream_end = panel.bytes + end_group * group_bytes;
      const size_t skip = is_first_stream ? groups * group_bytes : 0;
      // Written as one expression, GCC gives each prefetch a constant offset. Split in two, it spills the offsets.
      const auto prefetch_start = [&] {
        return bytes + kPrefetchBytes + (bytes + kPrefetchBytes >= stream_end ? skip : 0);
      };
      const Run* runs = activations + size_t(group) * panel.runs_per_group * tokens;

      for (float* out = scales; out < scales + qparams; out += kPanelRows) {
        UNROLLED for (int i = 0; i < kFp16Bytes * kPanelRows; i += kCacheLineBytes) {
          __builtin_prefetch(prefetch_start() + i);
        }
        UNROLLED for (int i = 0; i < kPanelRows; i += kLanes) {
          store(out + i, from_fp16(bytes + kFp16Bytes * i));
        }
        bytes += kFp16Bytes * kPanelRows;
      }
      if (panel.extra == Extra::kZeros) {
        add_zero_points(scales, runs, panel.runs_per_group, tokens, sums);
      }
      for (int remaining = panel.runs_per_group; remaining != 0; --remaining) {
        UNROLLED for (int i = 0; i < kRunBytes; i += kCacheLineBytes) {
          __builtin_prefetch(prefetch_start() + i);
        }
        add_run(bytes, scales, runs);
        bytes += kRunBytes;
        runs += tokens;
      }
    }
  }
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

// Bits steps down until it equals panel.bits, so that every shift and mask is a constant.
template <int Bits = 8>
void multiply_integers(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if constexpr (Bits > 2) {
    if (panel.bits < Bits) {
      multiply_integers<Bits - 1>(panel, activations, tokens, sums);
      return;
    }
  }

  const auto add_run = [=](const uint8_t* codes, const float* scales, const Run* runs) {
    if constexpr (Bits == 8) {
      add_tokens<Dot8, Bytes>(codes, scales, runs, tokens, sums);
      return;
    }
    if constexpr (Bits == 4) {
      // One tile reads each code once, and so unpacks in its registers.
      if (tokens <= kTileTokens) {
        add_tokens<Dot4, Nibbles>(codes, scales, runs, tokens, sums);
        return;
      }
    }
    const auto read_quad = [](const uint8_t* words, int quad) {
      return Planes<Bits>::quad(words, quad);
    };
    alignas(64) uint8_t bytes[kPanelRows * kRunSize];
    unpack(codes, bytes, read_quad);
    if constexpr (Bits <= 4) {
      add_bytes<Dot4>(bytes, scales, runs, tokens, sums);
    } else {
      add_bytes<Dot8>(bytes, scales, runs, tokens, sums);
    }
  };
  for_each_run<Bits>(panel, activations, tokens, sums, add_run);
}

// For 4-bit codes that index a table of int8, such as NF4 and FP4.
void multiply_table(const Panel& panel, const Run* activations, int tokens, float* sums) {
  alignas(16) uint8_t table[16];
  __builtin_memcpy(table, panel.table, sizeof table);
  const auto add_run = [&](const uint8_t* codes, const float* scales, const Run* runs) {
    const auto read_quad = [&](const uint8_t* words, int quad) {
      return look_up(table, Nibbles::quad(words, quad));
    };
    alignas(64) uint8_t bytes[kPanelRows * kRunSize];
    unpack(codes, bytes, read_quad);
    if (panel.extra != Extra::kHalves) {
      add_bytes<Dot8>(bytes, scales, runs, tokens, sums);
    } else {
      add_bytes<Dot8, FirstHalf>(bytes, scales, runs, tokens, sums);
      add_bytes<Dot8, SecondHalf>(bytes, scales + kPanelRows, runs, tokens, sums);
    }
  };
  for_each_run<4>(panel, activations, tokens, sums, add_run);
}

void multiply(const Panel& panel, const Run* activations, int tokens, float* sums) {
  __builtin_memset(sums, 0, sizeof(float) * kPanelRows * tokens);
  const auto multiply_codes = panel.table ? multiply_table : multiply_integers<>;
  multiply_codes(panel, activations, tokens, sums);
}
