// AVX-512 with VNNI, as on an Ice Lake, and a variant for AMD's Zen 4 and later.
#include "x86/zmm_vnni.h"

namespace snugfit {
namespace {

#include "../loops/all.h"
#include "../loops/product.h"
#include "x86/winograd.h"

}  // namespace

const Kernels avx512_kernels = with_int16_products(make_kernels("avx512"));
const Kernels zen_kernels = with_winograd(with_int16_products(make_kernels("zen")));

}  // namespace snugfit
