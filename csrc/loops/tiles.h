// One run of a panel times int8 activations. Each lane of a vector belongs to one weight row.
//
// Each file in isa/ defines Dot<Bits>, for codes in which 2^(Bits-1) stands for zero. Bits is 4, 5 or 8, or 6 for half
// a run. It has four functions:
//   vectors(tokens)                      how many vectors of weight rows a tile of that many tokens holds in registers
//   start(offset)                        the accumulator at the start of a run
//   accumulate(sum, codes, activations)  adds the products of one quad
//   finish(sum)                          the accumulator as int32
#pragma once

// Reads codes of Bits bits from their planes (see Panel in kernels.h).
template <int Bits, int DotBits = Bits>
struct Planes {
  static constexpr int kBits = Bits;
  static constexpr bool kPrefetches = true;
  // One tile reads each code once, and so can unpack in its registers. With several tokens, they hold only one plane.
  static constexpr int kDirectTokens = Bits == 4 || Bits == 8 ? kTileTokens : 1;

  // The plane of Width bits, if the codes have one, moved to its place in each byte.
  template <int Width>
  static INLINE Words plane(RunCodes codes, int first_row, int index) {
    if constexpr (!(Bits & Width)) {
      return Words{};
    }
    constexpr int kLowerBits = Bits & ~(2 * Width - 1);  // those of the wider planes
    constexpr uint32_t kMask = ((1 << Width) - 1) * kEachByte;
    const Words word = load<Words>(codes.bytes + 4 * first_row + (kLowerBits + index * Width / 8) * kWordBytes);
    const int shift = index * Width % 8 - kLowerBits;
    return (shift >= 0 ? word >> shift : word << -shift) & (kMask << kLowerBits);
  }

  // Four columns of each row, one in each byte, moved to the zero of Dot<DotBits>.
  static INLINE Ints quad(RunCodes codes, int first_row, int index) {
    Words bytes = plane<8>(codes, first_row, index);
    bytes |= plane<4>(codes, first_row, index);
    bytes |= plane<2>(codes, first_row, index);
    bytes |= plane<1>(codes, first_row, index);
    constexpr int kStoredZero = 1 << (Bits - 1);
    constexpr int kZero = 1 << (DotBits - 1);
    return (Ints)(bytes + (kZero - kStoredZero) * kEachByte);
  }
};

// Reads 4-bit codes that index a table of bytes, as those of NF4, FP4 and IQ4 do.
struct LookedUp : Planes<4> {
  static constexpr int kDirectTokens = 1;

  static INLINE Ints quad(RunCodes codes, int first_row, int index) {
    return look_up(codes.table, Planes<4>::quad(codes, first_row, index));
  }
};

// Codes that are in the cache already, one in each byte.
struct CachedBytes : Planes<8> {
  static constexpr bool kPrefetches = false;
};

// The quads of a run that share a weight scale: all of them, or one half.
struct WholeRun {
  static constexpr int kIndex = 0;
  static constexpr int kQuads = kQuadsPerRun;
  static constexpr bool kHasMins = false;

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
  static constexpr bool kHasMins = false;

  static INLINE int32_t offset(const Run& run) {
    return run.half_offsets[Index];
  }

  static INLINE float sum(const Run& run) {
    return Index == 0 ? run.first_half_sum : run.sum - run.first_half_sum;
  }
};

// A part in which each row takes a float from its weights. That costs one product, with the sum of the activations.
// Codes of up to 4 bits fit int16 sums as they are. Wider ones lose Dot's ZeroCode, which the addend gives back.
template <class Part, int ZeroCode = 0>
struct WithMins : Part {
  static constexpr bool kHasMins = true;
  static constexpr int kZeroCode = ZeroCode;

  static INLINE int32_t offset(const Run& run) {
    return ZeroCode == 0 ? 0 : Part::offset(run);
  }
};

// What turns the codes of each part of a run into weights.
struct RunScales {
  alignas(64) float scales[2][kPanelRows];
  alignas(64) float addends[2][kPanelRows];
};

// What a token's run brings to the scaling. It is copied, since the compiler cannot tell that no store changes it.
struct RunFactors {
  float scale;
  float sum;
};

template <class Part>
INLINE RunFactors factors_of(const Run& run) {
  return {run.scale, Part::sum(run)};
}

// Scales the integer products of one token with the vector of rows at `row`, and adds them to sums[kPanelRows].
template <class Part>
INLINE void add_scaled(Ints dots, const RunScales& scales, RunFactors factors, int row, float* sums) {
  Floats sum = load<Floats>(sums + row);
  if constexpr (Part::kHasMins) {
    sum += load<Floats>(scales.addends[Part::kIndex] + row) * factors.sum;
  }
  const Floats scale = load<Floats>(scales.scales[Part::kIndex] + row) * factors.scale;
  store(sums + row, sum + __builtin_convertvector(dots, Floats) * scale);
}

// Multiplies a part of one run of each of Tokens tokens by a whole panel, and adds to sums[token][kPanelRows].
template <class Dot, class Codes, class Part, int Tokens>
INLINE void add_tile(RunCodes codes, const RunScales& scales, const Run* runs, float* sums) {
  constexpr int kVectors = Dot::vectors(Tokens);
  constexpr int kFirstQuad = Part::kIndex * Part::kQuads;
  constexpr int kPasses = kPanelRows / (kVectors * kLanes);
  NOT_UNROLLED for (int pass = 0; pass < kPasses; ++pass) {
    const int first_row = pass * kVectors * kLanes;
    Ints dots[Tokens][kVectors];
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        dots[t][v] = Dot::start(Part::offset(runs[t]));
      }
    }
    UNROLLED for (int quad = kFirstQuad; quad < kFirstQuad + Part::kQuads; ++quad) {
      if constexpr (Codes::kPrefetches) {
        codes.prefetch<Codes::kBits, kPasses>(pass, quad);
      }
      Ints weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        weights[v] = Codes::quad(codes, first_row + v * kLanes, quad);
      }
      UNROLLED for (int t = 0; t < Tokens; ++t) {
        const Ints activations = splat_int(load<int32_t>(runs[t].values + 4 * quad));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          dots[t][v] = Dot::accumulate(dots[t][v], weights[v], activations);
        }
      }
    }
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      const RunFactors factors = factors_of<Part>(runs[t]);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        add_scaled<Part>(Dot::finish(dots[t][v]), scales, factors, first_row + v * kLanes, sums + t * kPanelRows);
      }
    }
    // Keeps the compiler from hoisting every broadcast out of this loop and spilling them.
    asm volatile("" ::: "memory");
  }
}

// Covers any number of tokens with whole tiles, and then one smaller tile.
template <class Dot, class Codes, class Part, int TileTokens>
INLINE void add_tokens(RunCodes codes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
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

// An instruction set with a matrix unit defines this. It takes the first tokens, and returns how many.
template <class Dot, class Part>
INLINE int add_by_matrix_unit(const uint8_t* bytes, const RunScales& scales, const Run* runs, int tokens, float* sums);

// Not inlined, so that one copy of the tiles serves every format that is unpacked to bytes first.
template <class Dot, class Part>
NOINLINE void add_bytes(const uint8_t* bytes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
#ifdef SNUGFIT_HAS_MATRIX_UNIT
  const int taken = add_by_matrix_unit<Dot, Part>(bytes, scales, runs, tokens, sums);
  runs += taken;
  tokens -= taken;
  sums += taken * kPanelRows;
#endif
  add_tokens<Dot, CachedBytes, Part, kCachedTileTokens>({bytes, nullptr, nullptr, false}, scales, runs, tokens, sums);
}

// Writes one run of a panel in the layout of 8-bit codes.
template <class Codes>
INLINE void unpack(RunCodes codes, uint8_t* bytes) {
  constexpr int kPasses = kPanelRows / kLanes;
  for (int pass = 0; pass < kPasses; ++pass) {
    const int first_row = pass * kLanes;
    UNROLLED for (int quad = 0; quad < kQuadsPerRun; ++quad) {
      codes.prefetch<Codes::kBits, kPasses>(pass, quad);
      store(bytes + quad * kWordBytes + 4 * first_row, Codes::quad(codes, first_row, quad));
    }
  }
}

// Adds one run of a panel for any number of tokens, part by part. A Dot may overload this.
template <class Codes, class... Parts, class Dot>
INLINE void add_run(Dot, RunCodes codes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  if (tokens <= Codes::kDirectTokens) {
    (add_tokens<Dot, Codes, Parts, Codes::kDirectTokens>(codes, scales, runs, tokens, sums), ...);
  } else if constexpr (Codes::kBits == 8) {
    // Only the first tile prefetches.
    (add_tile<Dot, Codes, Parts, kTileTokens>(codes, scales, runs, sums), ...);
    float* later_sums = sums + kTileTokens * kPanelRows;
    (add_bytes<Dot, Parts>(codes.bytes, scales, runs + kTileTokens, tokens - kTileTokens, later_sums), ...);
  } else {
    alignas(64) uint8_t bytes[kPanelRows * kRunSize];
    unpack<Codes>(codes, bytes);
    (add_bytes<Dot, Parts>(bytes, scales, runs, tokens, sums), ...);
  }
}
