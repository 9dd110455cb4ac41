#include "mixers.h"

#include <algorithm>

namespace snugfit {

void convolve(const Cpu& cpu, const Convolution& conv, const std::vector<MixerSequence>& sequences) {
  constexpr int kTaskChannels = 256;
#pragma omp parallel for collapse(2) num_threads(cpu.threads) schedule(dynamic)
  for (size_t index = 0; index < sequences.size(); ++index) {
    for (int channel = 0; channel < conv.channels; channel += kTaskChannels) {
      cpu.kernels->convolve(conv, sequences[index], channel, std::min(channel + kTaskChannels, conv.channels));
    }
  }
}

void recur(const Cpu& cpu, const Recurrence& recurrence, const std::vector<MixerSequence>& sequences) {
#pragma omp parallel for collapse(2) num_threads(cpu.threads) schedule(dynamic)
  for (size_t index = 0; index < sequences.size(); ++index) {
    for (int head = 0; head < recurrence.heads; ++head) {
      cpu.kernels->recur(recurrence, sequences[index], head);
    }
  }
}

}  // namespace snugfit
