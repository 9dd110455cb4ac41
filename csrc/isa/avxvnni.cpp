// VNNI without AVX-512, as on Intel's desktops and laptops since Alder Lake.
#include "x86/ymm.h"

namespace snugfit {
namespace {

INLINE Ints add_quads(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return pinned((Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)unsigned_bytes, (__m256i)signed_bytes));
}

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return pinned((Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b));
}

#include "x86/dot_by_quads.h"
#include "../loops/all.h"
#include "../loops/product.h"

}  // namespace

const Kernels avxvnni_kernels = with_int16_products(make_kernels("avxvnni"));

}  // namespace snugfit
