// What happens to a row of activations before a matrix multiplies it.
#pragma once

constexpr int kMaxInt8 = 127;

void rms_norm(const float* x, const float* weight, float epsilon, int size, float* out) {
  Floats squares = {};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    squares += load<Floats>(x + i) * load<Floats>(x + i);
  }
  float sum = sum_lanes(squares);
  for (; i < size; ++i) {
    sum += x[i] * x[i];
  }
  const float factor = 1.f / __builtin_sqrtf(sum / size + epsilon);
  for (i = 0; i < size; ++i) {
    out[i] = x[i] * factor * weight[i];
  }
}

INLINE Floats sigmoid(Floats x) {
  return 1.f / (1.f + exponential(-x));
}

INLINE Floats silu(Floats x) {
  return x / (1.f + exponential(-x));
}

// The form with tanh, written as x times a sigmoid.
INLINE Floats gelu_tanh(Floats x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f;
  return x / (1.f + exponential(-kTwiceRootOfTwoOverPi * (x + 0.044715f * x * x * x)));
}

// The first `count` floats, and then zeros.
INLINE Floats load_first(const float* from, int count) {
  Floats x = {};
  __builtin_memcpy(&x, from, sizeof(float) * count);
  return x;
}

template <Floats (*Activate)(Floats)>
INLINE void multiply_by_gates(const float* gate, const float* up, int size, float* out) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    store(out + i, Activate(load<Floats>(gate + i)) * load<Floats>(up + i));
  }
  if (i < size) {
    const Floats last = Activate(load_first(gate + i, size - i)) * load_first(up + i, size - i);
    __builtin_memcpy(out + i, &last, sizeof(float) * (size - i));
  }
}

void activate_and_mul(Activation activation, const float* gate, const float* up, int size, float* out) {
  if (activation == Activation::kGeluTanh) {
    multiply_by_gates<gelu_tanh>(gate, up, size, out);
  } else if (activation == Activation::kSigmoid) {
    multiply_by_gates<sigmoid>(gate, up, size, out);
  } else {
    multiply_by_gates<silu>(gate, up, size, out);
  }
}

typedef int32_t IntQuad __attribute__((vector_size(16)));

// The four lanes from `first` on, of vectors that lie end to end.
INLINE IntQuad quad_at(const Ints* vectors, int first) {
  const Ints x = vectors[first / kLanes];
  const int lane = first % kLanes;
  return IntQuad{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
}

// As integers, NaN and infinity are the largest magnitudes, so they reach the scale and then the output.
INLINE float max_magnitude_of_run(const float* x) {
  int32_t max_magnitude = 0;
  NOT_UNROLLED for (int i = 0; i < kRunSize; ++i) {
    const int32_t magnitude = load<int32_t>(x + i) & kMagnitudeMask;
    max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
  }
  return load<float>(&max_magnitude);
}

INLINE void quantize_run(const float* __restrict x, float scale, float inverse, Run* __restrict out) {
  Ints levels[kRunSize / kLanes];
  UNROLLED for (int i = 0; i < kRunSize; i += kLanes) {
    const Words rounded = (Words)(load<Floats>(x + i) * inverse + kRounder);
    levels[i / kLanes] = (Ints)(rounded << 24) >> 24;
  }
  NOT_UNROLLED for (int i = 0; i < kRunSize; ++i) {
    out->values[i] = (int8_t)load<int32_t>((const int32_t*)levels + i);
  }

  int low_sums[2];   // for each half, of columns 0 and 1 of its quads
  int high_sums[2];  // of columns 2 and 3
  UNROLLED for (int half = 0; half < 2; ++half) {
    IntQuad sums = {};
    UNROLLED for (int i = 0; i < kRunSize / 2; i += 4) {
      sums += quad_at(levels, half * kRunSize / 2 + i);
    }
    low_sums[half] = sums[0] + sums[1];
    high_sums[half] = sums[2] + sums[3];
    out->half_offsets[half] = run_offset(-kNibbleZero * low_sums[half], -kNibbleZero * high_sums[half]);
  }
  const int low_sum = low_sums[0] + low_sums[1];
  const int high_sum = high_sums[0] + high_sums[1];
  out->scale = scale;
  out->offset = run_offset(-kNibbleZero * low_sum, -kNibbleZero * high_sum);
  out->sum = scale * (low_sum + high_sum);
  out->first_half_sum = scale * (low_sums[0] + high_sums[0]);
}

// Rounds x to int8, with a scale for each run. The results lie `stride` runs apart.
template <int MaxLevel>
void quantize(const float* x, int runs, Run* out, int stride) {
  // A vector of runs shares its two divisions.
  for (int first = 0; first < runs; first += kLanes) {
    const int count = min(kLanes, runs - first);
    float peaks[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      peaks[i] = max_magnitude_of_run(x + (first + i) * kRunSize);
    }
    const Floats scales = load<Floats>(peaks) / float(MaxLevel);
    const Floats inverses = select(scales > kMinScale, 1.f / scales, Floats{});
    for (int i = 0; i < count; ++i) {
      quantize_run(x + (first + i) * kRunSize, scales[i], inverses[i], out + size_t(first + i) * stride);
    }
  }
}
