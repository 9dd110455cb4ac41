// AVX-512 without VNNI, as on a Skylake Xeon.
#include "x86/zmm.h"

namespace snugfit {
namespace {

#include "x86/dot_by_pairs.h"
#include "../loops/all.h"
#include "../loops/product.h"

}  // namespace

const Kernels avx512bw_kernels = with_int16_products(make_kernels("avx512bw"));

}  // namespace snugfit
