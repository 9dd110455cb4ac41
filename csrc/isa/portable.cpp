// No intrinsics: the compiler maps 128-bit vectors to SSE2, NEON or plain code.
#include "../kernels.h"

namespace snugfit {
namespace {

constexpr int kLanes = 4, kTileRows = 4;
#include "../loops/vectors.h"

typedef int16_t Shorts __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));
typedef uint16_t FourHalves __attribute__((vector_size(8)));

INLINE Words extend(const void* from) { return __builtin_convertvector(load<FourHalves>(from), Words); }
INLINE Floats from_bf16(const void* from) { return (Floats)(extend(from) << 16); }

// Scales are finite, so moving the bits and correcting the exponent's bias is the whole conversion.
INLINE Floats from_fp16(const void* from) {
  const Words half = extend(from);
  return (Floats)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

INLINE Ints look_up(const uint8_t* table, Ints codes) {
  uint8_t bytes[sizeof codes];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Ints>(bytes);
}

INLINE int32_t run_offset(int low, int high) { return paired(low, high); }
INLINE Ints widen(Shorts pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }

// Adjacent products of (code - zero) and signed activations, summed in int16.
INLINE Shorts pair_products(Ints codes, int16_t zero, Ints four) {
  const Shorts even = (Shorts)((Halves)codes & 255) - zero, odd = (Shorts)((Halves)codes >> 8) - zero;
  return even * ((Shorts)((Halves)four << 8) >> 8) + odd * ((Shorts)four >> 8);
}

struct Dot4 {
  static constexpr int vectors(int) { return 2; }
  static INLINE Ints start(int32_t offset) { return offset + Ints{}; }
  static INLINE Ints step(Ints sum, Ints codes, Ints four) {
    return (Ints)((Halves)sum + (Halves)pair_products(codes, 0, four));
  }
  static INLINE Ints finish(Ints sum) { return widen((Shorts)sum); }
};

struct Dot8 {
  static constexpr int vectors(int) { return 2; }
  static INLINE Ints start(int32_t) { return Ints{}; }
  static INLINE Ints step(Ints sum, Ints codes, Ints four) { return sum + widen(pair_products(codes, 128, four)); }
  static INLINE Ints finish(Ints sum) { return sum; }
};

#include "../loops/activations.h"
#include "../loops/attend.h"
#include "../loops/matmul.h"
#include "../loops/search.h"

}  // namespace

const Kernels portable_kernels = {"portable", normalize, gate, quantize, multiply, attend<>, search};

}  // namespace snugfit
