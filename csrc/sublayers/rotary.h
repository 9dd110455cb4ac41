// RoPE on the first elements of a head.
#pragma once
#include <stddef.h>

namespace snugfit {

struct Rotary {
  const float* cos;  // [tokens][dim], whose two halves are equal
  const float* sin;
  int dim;  // may be less than the head's

  // Element i is paired with element dim / 2 + i.
  void rotate(size_t token, float* __restrict head) const {
    const int half = dim / 2;
    const float* token_cos = cos + token * dim;
    const float* token_sin = sin + token * dim;
    for (int i = 0; i < half; ++i) {
      const float low = head[i];
      const float high = head[half + i];
      head[i] = low * token_cos[i] - high * token_sin[i];
      head[half + i] = high * token_cos[half + i] + low * token_sin[half + i];
    }
  }
};

}  // namespace snugfit
