// The element types of a KV cache, and how a token is written to it.
#pragma once

struct Bf16 {
  using Element = uint16_t;
  static constexpr float kFactor = 1;  // what the values that `read` gives are still to be multiplied by

  static INLINE Floats read(const Element* from) {
    return from_bf16(from);
  }

  // Rounds to nearest, with ties to even.
  static INLINE Element round(float x) {
    constexpr Element kNan = 0x7fc0;
    const uint32_t bits = load<uint32_t>(&x);
    const uint32_t last_kept_bit = (bits >> 16) & 1;
    return x != x ? kNan : (bits + 0x7fff + last_kept_bit) >> 16;
  }
};

// E4M3. Its bits are read as the top of a float16, whose exponent's bias is larger by 8.
struct Fp8 {
  using Element = uint8_t;
  static constexpr float kFactor = 256;

  static INLINE Floats read(const Element* from) {
    typedef int8_t Codes __attribute__((vector_size(kLanes)));
    typedef uint16_t Fp16s __attribute__((vector_size(2 * kLanes)));
    Fp16s halves = (__builtin_convertvector(load<Codes>(from), Fp16s) << 7) & 0xbf80;
    halves |= (halves + 0x80) & 0x4000;  // only NaN carries into that bit, which makes it a float16 NaN
    return from_fp16(&halves);
  }

  static INLINE Element round(float x) {
    constexpr Element kNan = 0x7f;
    constexpr float kMax = 448;
    constexpr float kMinNormal = 0x1p-6f;
    constexpr int kFp8Bias = 7;
    constexpr int kDroppedBits = kMantissaBits - 3;
    constexpr float kSubnormalRounder = 0x1p14f;  // its last bit is worth as much as a subnormal's
    const float magnitude = __builtin_fabsf(x) < kMax ? __builtin_fabsf(x) : kMax;
    const uint32_t bits = load<uint32_t>(&magnitude);
    const uint32_t last_kept_bit = (bits >> kDroppedBits) & 1;
    const uint32_t rounded = (bits + (1 << (kDroppedBits - 1)) - 1 + last_kept_bit) >> kDroppedBits;
    const uint32_t normal = rounded - ((kExponentBias - kFp8Bias) << 3);
    const float shifted = magnitude + kSubnormalRounder;
    const uint32_t subnormal = load<uint32_t>(&shifted) & 0xf;
    const uint32_t sign = (load<uint32_t>(&x) >> 24) & 0x80;
    const uint32_t code = magnitude < kMinNormal ? subnormal : normal;
    return x != x ? kNan : sign | code;
  }
};

template <class Type>
INLINE void store_elements(const float* __restrict x, int size, float scale, void* to, int stride) {
  constexpr int kChunkSize = 64;
  auto* out = static_cast<typename Type::Element*>(to);
  // Rounded first and then spread, so that the rounding is done in vectors.
  for (int first = 0; first < size; first += kChunkSize) {
    typename Type::Element rounded[kChunkSize];
    const int count = min(kChunkSize, size - first);
    for (int i = 0; i < count; ++i) {
      rounded[i] = Type::round(Type::kFactor == 1 ? x[first + i] : x[first + i] / scale);
    }
    if (stride == 1) {
      __builtin_memcpy(out + first, rounded, count * sizeof *out);
      continue;
    }
    for (int i = 0; i < count; ++i) {
      out[(first + i) * stride] = rounded[i];
    }
  }
}

template <class Type>
INLINE void store_token_as(const HeadCache& cache, int64_t slot, const float* key, const float* value) {
  using Element = typename Type::Element;
  Element* keys = static_cast<Element*>(cache.keys) + slot / kPageSize * cache.dim * kPageSize + slot % kPageSize;
  store_elements<Type>(key, cache.dim, cache.key_scale, keys, kPageSize);
  if (cache.values) {
    Element* values = static_cast<Element*>(cache.values) + slot * cache.padded_dim;
    store_elements<Type>(value, cache.dim, cache.value_scale, values, 1);
  }
}

void store_token(const HeadCache& cache, int64_t slot, const float* key, const float* value) {
  if (cache.is_fp8) {
    store_token_as<Fp8>(cache, slot, key, value);
  } else {
    store_token_as<Bf16>(cache, slot, key, value);
  }
}
