#pragma once
#include "machine.h"

namespace snugfit {

// The instruction sets that this CPU has, fastest first.
const std::vector<const Kernels*>& supported_kernels();

// Whether it is a Zen 4 or later.
bool is_recent_zen();

}  // namespace snugfit
