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

    int low_sums[2] = {};   // for each half, of columns 0 and 1 of its quads
    int high_sums[2] = {};  // of columns 2 and 3
    UNROLLED for (int half = 0; half < 2; ++half) {
      const int8_t* values = out->values + half * kRunSize / 2;
      UNROLLED for (int i = 0; i < kRunSize / 2; i += 4) {
        low_sums[half] += values[i] + values[i + 1];
        high_sums[half] += values[i + 2] + values[i + 3];
      }
      out->half_offsets[half] = run_offset(-kNibbleZero * low_sums[half], -kNibbleZero * high_sums[half]);
    }
    const int low_sum = low_sums[0] + low_sums[1];
    const int high_sum = high_sums[0] + high_sums[1];
    out->offset = run_offset(-kNibbleZero * low_sum, -kNibbleZero * high_sum);
    out->sum = out->scale * (low_sum + high_sum);
    out->first_half_sum = out->scale * (low_sums[0] + high_sums[0]);

    x += kRunSize;
    out += stride;
  }
}
