// What happens to a row of activations before a matrix multiplies it.
#pragma once

void normalize(const float* x, const float* weight, float epsilon, int size, float* out) {
  Floats squares = {};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares += load<Floats>(x + i) * load<Floats>(x + i);
  float sum = total(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  const float factor = 1.f / __builtin_sqrtf(sum / size + epsilon);
  for (i = 0; i < size; ++i) out[i] = x[i] * factor * weight[i];
}

void gate(const float* gate, const float* up, int size, float* out) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Floats g = load<Floats>(gate + i);
    store(out + i, g / (1.f + exponential(-g)) * load<Floats>(up + i));
  }
  for (; i < size; ++i) out[i] = gate[i] / (1.f + __builtin_expf(-gate[i])) * up[i];
}

void quantize(const float* __restrict x, int runs, Run* __restrict out, int stride) {
  for (; runs--; x += kRun, out += stride) {
    // As integers, NaN and infinity are the largest magnitudes, so they reach the scale and then the output.
    int32_t largest = 0;
    _Pragma("GCC unroll 1") for (int i = 0; i < kRun; ++i) {
      const int32_t magnitude = load<int32_t>(x + i) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
    out->scale = load<float>(&largest) / 127.f;
    const float inverse = out->scale > 1e-37f ? 1.f / out->scale : 0.f;
    _Pragma("GCC unroll 1") for (int i = 0; i < kRun; ++i) {
      const float rounded = x[i] * inverse + kRounder;
      out->values[i] = (int8_t)load<int32_t>(&rounded);
    }
    int low = 0, high = 0;
    for (int i = 0; i < kRun; i += 4) {
      if (i == kRun / 2) out->first_half = -8 * (low + high);
      low += out->values[i] + out->values[i + 1];
      high += out->values[i + 2] + out->values[i + 3];
    }
    out->offset = run_offset(-8 * low, -8 * high);
    out->sum = out->scale * (low + high);
  }
}
