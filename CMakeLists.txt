cmake_minimum_required(VERSION 3.20)
project(snugfit LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    " snugfit needs a C++17 compiler for its CPU kernels, and found none. Install one, and try again:\n"
    "   Debian, Ubuntu:  sudo apt install g++\n"
    "   Fedora, RHEL:    sudo dnf install gcc-c++\n"
    "   macOS:           xcode-select --install\n"
    "   conda:           conda install -c conda-forge cxx-compiler")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(SNUGFIT_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, to test them on an AVX2 machine" OFF)

find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR " snugfit needs Python's headers. Install python3-dev (Debian, Ubuntu) or python3-devel (Fedora).")
endif()
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP)

# Link-time optimisation is off (NO_EXTRAS): it could carry wide instructions into code that every CPU runs.
pybind11_add_module(_native NO_EXTRAS
  csrc/module.cpp csrc/matrix.cpp csrc/project.cpp csrc/attention.cpp csrc/moe.cpp csrc/router.cpp
  csrc/mixers.cpp csrc/product.cpp csrc/float_product.cpp csrc/cpu_features.cpp csrc/isa/portable.cpp
  csrc/sublayers/residual.cpp csrc/sublayers/self_attention.cpp csrc/sublayers/mla.cpp csrc/sublayers/delta_net.cpp
  csrc/sublayers/feed_forward.cpp)
target_compile_options(_native PRIVATE -O3 -Wall -ffp-contract=fast)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

function(add_instruction_set name)
  target_sources(_native PRIVATE csrc/isa/${name}.cpp)
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

# For the sets that an older compiler or assembler lacks: one would not know `flag`, and the other `instruction`.
include(CheckCXXSourceCompiles)
function(add_newer_instruction_set name instruction flag)
  string(TOUPPER ${name} upper_name)
  set(CMAKE_REQUIRED_FLAGS ${flag})
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" ASSEMBLES_${upper_name})
  if(ASSEMBLES_${upper_name})
    add_instruction_set(${name} ${flag} ${ARGN})
    target_compile_definitions(_native PRIVATE SNUGFIT_HAS_${upper_name})
  else()
    message(WARNING " This compiler lacks ${flag}, so the ${name} kernels are left out.")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE SNUGFIT_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND avx512 -Wno-maybe-uninitialized)  # GCC 12 says so of its own header
  endif()
  add_instruction_set(avx2 ${avx2})
  if(SNUGFIT_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE SNUGFIT_EMULATE_AVX512)
    add_instruction_set(avx512bw ${avx2} -O1 -Wno-psabi)
    add_instruction_set(avx512 ${avx2} -O1 -Wno-psabi)
  else()
    add_instruction_set(avx512bw ${avx512})
    add_instruction_set(avx512 ${avx512} -mavx512vnni)
    add_newer_instruction_set(avxvnni "{vex} vpdpbusd %ymm0, %ymm1, %ymm2" -mavxvnni ${avx2})
    add_newer_instruction_set(amx "tilerelease" -mamx-int8 -mamx-tile ${avx512} -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(_native PRIVATE SNUGFIT_ARM)
  add_instruction_set(neon -march=armv8.2-a+dotprod)
  add_newer_instruction_set(i8mm "smmla v0.4s, v1.16b, v2.16b" -march=armv8.2-a+dotprod+i8mm)
endif()

install(TARGETS _native DESTINATION snugfit/kernels)
install(FILES packaging/snugfit_lm_eval.pth DESTINATION .)
