// What happens to a row of activations before a matrix multiplies it.
#pragma once

constexpr float kMaxInt8 = 127.f;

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

void silu_and_mul(const float* gate, const float* up, int size, float* out) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Floats gates = load<Floats>(gate + i);
    store(out + i, gates / (1.f + exponential(-gates)) * load<Floats>(up + i));
  }
  for (; i < size; ++i) {
    out[i] = gate[i] / (1.f + __builtin_expf(-gate[i])) * up[i];
  }
}

// Rounds x to int8, with a scale for each run. The results lie `stride` runs apart.
void quantize(const float* __restrict x, int runs, Run* __restrict out, int stride) {
  for (; runs != 0; --runs) {
    // As integers, NaN and infinity are the largest magnitudes, so they reach the scale and then the output.
    int32_t max_magnitude = 0;
    NOT_UNROLLED for (int i = 0; i < kRunSize; ++i) {
      const int32_t magnitude = load<int32_t>(x + i) & kMagnitudeMask;
      max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
    }
    out->scale = load<float>(&max_magnitude) / kMaxInt8;
    const float inverse = out->scale > kMinScale ? 1.f / out->scale : 0.f;
    NOT_UNROLLED for (int i = 0; i < kRunSize; ++i) {
      const float rounded = x[i] * inverse + kRounder;
      out->values[i] = (int8_t)load<int32_t>(&rounded);
    }

    int low_sum = 0;   // of columns 0 and 1 of each quad
    int high_sum = 0;  // of columns 2 and 3
    for (int i = 0; i < kRunSize; i += 4) {
      if (i == kRunSize / 2) {
        out->first_half_offset = -kNibbleZero * (low_sum + high_sum);
      }
      low_sum += out->values[i] + out->values[i + 1];
      high_sum += out->values[i + 2] + out->values[i + 3];
    }
    out->offset = run_offset(-kNibbleZero * low_sum, -kNibbleZero * high_sum);
    out->sum = out->scale * (low_sum + high_sum);

    x += kRunSize;
    out += stride;
  }
}
