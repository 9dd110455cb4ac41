// The loops that every instruction set compiles, once it has defined its primitives.
#pragma once

#include "activations.h"
#include "cache.h"
#include "attend.h"
#include "floats.h"
#include "matmul.h"
#include "mixers.h"
#include "search.h"

constexpr Kernels make_kernels(const char* name) {
  Kernels kernels = {};
  kernels.name = name;
  kernels.rms_norm = rms_norm;
  kernels.activate_and_mul = activate_and_mul;
  kernels.quantize = quantize<kMaxInt8>;
  kernels.multiply = multiply;
  kernels.write_sums = write_sums;
  kernels.multiply_floats = multiply_floats;
  kernels.store_token = store_token;
  kernels.attend = attend;
  kernels.convolve = convolve;
  kernels.recur = recur;
  kernels.search = search;
  return kernels;
}
