// What carries state from token to token in Mamba-2, a gated delta net and a short convolution.
#pragma once

INLINE void apply_silu(float* x, int size) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    store(x + i, silu(load<Floats>(x + i)));
  }
  for (; i < size; ++i) {
    x[i] = silu(splat(x[i]))[0];
  }
}

// The input of a token of the sequence, or of one before its first.
INLINE const float* input_row(const Convolution& conv, const MixerSequence& sequence, int token) {
  if (token < 0) {
    return sequence.state + size_t(conv.width - 1 + token) * conv.channels;
  }
  return conv.x + (sequence.first_token + token) * conv.x_stride;
}

void convolve(const Convolution& conv, const MixerSequence& sequence, int first_channel, int end_channel) {
  const int count = end_channel - first_channel;
  const int history = conv.width - 1;
  for (int token = 0; token < sequence.tokens; ++token) {
    float* __restrict out = conv.out + size_t(sequence.first_token + token) * conv.channels + first_channel;
    for (int i = 0; i < count; ++i) {
      out[i] = conv.bias ? conv.bias[first_channel + i] : 0.f;
    }
    for (int tap = 0; tap < conv.width; ++tap) {
      const float* weight = conv.weight + size_t(tap) * conv.channels + first_channel;
      const float* x = input_row(conv, sequence, token - history + tap) + first_channel;
      for (int i = 0; i < count; ++i) {
        out[i] += weight[i] * x[i];
      }
    }
    if (conv.has_silu) {
      apply_silu(out, count);
    }
  }
  // Each row of the state is read before it is written.
  for (int row = 0; row < history; ++row) {
    const float* x = input_row(conv, sequence, sequence.tokens - history + row) + first_channel;
    __builtin_memmove(sequence.state + size_t(row) * conv.channels + first_channel, x, sizeof(float) * count);
  }
}

// Vectors * kLanes columns of one head's state, which stay in L1 for all the tokens. T is a vector or one float.
template <class T, int Vectors>
INLINE void recur_columns(const Recurrence& recurrence, const MixerSequence& sequence, int head, int first_column) {
  constexpr int kStep = sizeof(T) / sizeof(float);
  const int key_dim = recurrence.key_dim;
  const int value_dim = recurrence.value_dim;
  const int key_head = head / (recurrence.heads / recurrence.key_heads);
  float* state = sequence.state + size_t(head) * key_dim * value_dim + first_column;

  for (size_t token = sequence.first_token; token < size_t(sequence.first_token + sequence.tokens); ++token) {
    const size_t index = token * recurrence.heads + head;
    const float* query = recurrence.query + token * recurrence.key_stride + key_head * key_dim;
    const float* key = recurrence.key + token * recurrence.key_stride + key_head * key_dim;
    const float decay = recurrence.decay[index];
    const float* value = recurrence.value + token * recurrence.value_stride + head * value_dim + first_column;
    T update[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      update[v] = load<T>(value + v * kStep);
    }

    if (recurrence.beta) {
      T recalled[Vectors] = {};
      for (int k = 0; k < key_dim; ++k) {
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          recalled[v] += key[k] * load<T>(state + k * value_dim + v * kStep);
        }
      }
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        update[v] = (update[v] - decay * recalled[v]) * recurrence.beta[index];
      }
    }

    T out[Vectors] = {};
    for (int k = 0; k < key_dim; ++k) {
      const float key_element = key[k];
      const float query_element = query[k];
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        float* element = state + k * value_dim + v * kStep;
        const T updated = decay * load<T>(element) + key_element * update[v];
        store(element, updated);
        out[v] += query_element * updated;
      }
    }
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      store(recurrence.out + index * value_dim + first_column + v * kStep, out[v]);
    }
  }
}

void recur(const Recurrence& recurrence, const MixerSequence& sequence, int head) {
  constexpr int kVectors = 4;
  int column = 0;
  for (; column + kVectors * kLanes <= recurrence.value_dim; column += kVectors * kLanes) {
    recur_columns<Floats, kVectors>(recurrence, sequence, head, column);
  }
  for (; column + kLanes <= recurrence.value_dim; column += kLanes) {
    recur_columns<Floats, 1>(recurrence, sequence, head, column);
  }
  for (; column < recurrence.value_dim; ++column) {
    recur_columns<float, 1>(recurrence, sequence, head, column);
  }
}
