#include "cpu_features.h"

#ifdef SNUGFIT_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace snugfit {
namespace {

using KernelList = std::vector<const Kernels*>;

#if defined(SNUGFIT_X86)

struct Registers {
  unsigned eax;
  unsigned ebx;
  unsigned ecx;
  unsigned edx;
};

[[maybe_unused]] Registers extended_features(unsigned subleaf) {
  Registers registers = {};
  __get_cpuid_count(7, subleaf, &registers.eax, &registers.ebx, &registers.ecx, &registers.edx);
  return registers;
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1 << 4;
  return extended_features(0).eax >= 1 && (extended_features(1).eax & kAvxVnni);
}

// Linux lets a process use the tiles only once it has asked.
[[maybe_unused]] bool may_use_amx() {
#ifdef __linux__
  constexpr unsigned kTilesWithInt8 = 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  const bool has_tiles = (extended_features(0).edx & kTilesWithInt8) == kTilesWithInt8;
  return has_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

KernelList vector_kernels() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return {};
  }
#ifdef SNUGFIT_EMULATE_AVX512
  return {&avx512_kernels, &zen_kernels, &avx512bw_kernels, &avx2_kernels};
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  KernelList found;
#ifdef SNUGFIT_HAS_AMX
  if (has_avx512_vnni && may_use_amx()) {
    found.push_back(&amx_kernels);
  }
#endif
  if (has_avx512_vnni && is_recent_zen()) {
    found.insert(found.end(), {&zen_kernels, &avx512_kernels});
  } else if (has_avx512_vnni) {
    found.insert(found.end(), {&avx512_kernels, &zen_kernels});
  }
  if (has_avx512) {
    found.push_back(&avx512bw_kernels);
  }
#ifdef SNUGFIT_HAS_AVXVNNI
  if (has_avx_vnni()) {
    found.push_back(&avxvnni_kernels);
  }
#endif
  found.push_back(&avx2_kernels);
  return found;
#endif
}

#elif defined(SNUGFIT_ARM)

#ifdef __linux__
bool has_dot_products() {
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

[[maybe_unused]] bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // older headers have no name for it
  return getauxval(AT_HWCAP2) & kI8mm;
}
#else
bool has_dot_products() {
  return true;  // as every Mac with an Arm CPU does
}

[[maybe_unused]] bool has_i8mm() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
}
#endif

KernelList vector_kernels() {
  if (!has_dot_products()) {
    return {};
  }
#ifdef SNUGFIT_HAS_I8MM
  if (has_i8mm()) {
    return {&i8mm_kernels, &neon_kernels};
  }
#endif
  return {&neon_kernels};
}

#else

KernelList vector_kernels() {
  return {};
}

#endif

}  // namespace

bool is_recent_zen() {
#ifdef SNUGFIT_X86
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

const KernelList& supported_kernels() {
  static const KernelList found = [] {
    KernelList kernels = vector_kernels();
    kernels.push_back(&portable_kernels);
    return kernels;
  }();
  return found;
}

}  // namespace snugfit
