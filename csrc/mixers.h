// Threaded mixers for a batch of sequences, each with its own state.
#pragma once
#include "machine.h"

namespace snugfit {

void convolve(const Cpu& cpu, const Convolution& conv, const std::vector<MixerSequence>& sequences);
void recur(const Cpu& cpu, const Recurrence& recurrence, const std::vector<MixerSequence>& sequences);

}  // namespace snugfit
