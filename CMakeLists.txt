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
  csrc/module.cpp csrc/matrix.cpp csrc/project.cpp csrc/attention.cpp csrc/moe.cpp csrc/block.cpp
  csrc/product.cpp csrc/isa/portable.cpp)
target_compile_options(_native PRIVATE -O3 -Wall -ffp-contract=fast)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND avx512 -Wno-maybe-uninitialized)  # GCC 12 says so of its own header
  endif()
  if(SNUGFIT_EMULATE_AVX512)
    set(avx512 ${avx2} -O1 -Wno-psabi)
    target_compile_definitions(_native PRIVATE SNUGFIT_EMULATE_AVX512)
  endif()
  target_sources(_native PRIVATE csrc/isa/avx2.cpp csrc/isa/avx512.cpp)
  target_compile_definitions(_native PRIVATE SNUGFIT_X86)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(csrc/isa/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(_native PRIVATE csrc/isa/neon.cpp)
  target_compile_definitions(_native PRIVATE SNUGFIT_ARM)
  set_source_files_properties(csrc/isa/neon.cpp PROPERTIES COMPILE_OPTIONS -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native DESTINATION snugfit/kernels)
install(FILES packaging/snugfit_lm_eval.pth DESTINATION .)
