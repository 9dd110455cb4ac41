// Python bindings. Tensors arrive as addresses, so nothing links against torch; kernels/cpu.py checks their shapes.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#if defined(SNUGFIT_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "block.h"
#include "product.h"

namespace py = pybind11;
using namespace snugfit;

namespace {

using Address = uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

#if defined(SNUGFIT_ARM) && defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(SNUGFIT_ARM)
bool has_dot_products() { return true; }  // as every Mac with an Arm CPU does
#endif

// Fastest first.
std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef SNUGFIT_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef SNUGFIT_EMULATE_AVX512
  const bool avx512 = avx2;
#else
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
#endif
  if (avx512) found.push_back(&avx512_kernels);
  if (avx2) found.push_back(&avx2_kernels);
#endif
#ifdef SNUGFIT_ARM
  if (has_dot_products()) found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

void search(const Cpu& cpu, const Search& group) {
#pragma omp parallel for num_threads(cpu.threads) schedule(dynamic)
  for (int first = 0; first < group.rows; first += kSearchRows) {
    thread_local std::vector<float> scratch;
    cpu.kernels->search(group, first, at_least(scratch, (size_t)group.columns * kSearchRows));
  }
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  m.attr("RUN") = kRun;
  m.attr("PANEL") = kPanel;
  m.attr("PAGE") = kPage;
  m.attr("SEARCH_ROWS") = kSearchRows;
  m.attr("LINES") = kLines;
  m.attr("DEPTH") = kDepth;
  m.attr("LINES_BYTES") = sizeof(Lines);
#ifdef _OPENMP
  m.attr("THREADED") = true;
#else
  m.attr("THREADED") = false;
#endif

  py::class_<Kernels>(m, "Kernels").def_readonly("name", &Kernels::name);
  m.def("supported_kernels", supported_kernels, py::return_value_policy::reference);
  py::class_<Cpu>(m, "Cpu").def(py::init<const Kernels*, int>());
  py::class_<Norm>(m, "Norm").def(py::init<std::vector<float>, float>());

  py::class_<Matrix>(m, "Matrix")
      .def(py::init([](int bits, int rows, int columns, int groups, int runs_per_group, int extra, Address bytes,
                       Address table, Address order, Address multipliers, Address bias) {
        return Matrix{bits, rows, columns, groups, runs_per_group, Extra(extra), at<uint8_t>(bytes), at<uint8_t>(table),
                      at<int32_t>(order), at<float>(multipliers), at<float>(bias)};
      }))
      .def("fill", [](const Matrix& matrix, const Cpu& cpu, Address codes, size_t row_bytes, Address scales) {
        matrix.fill(cpu, at<uint8_t>(codes), row_bytes, at<uint16_t>(scales));
      });

  py::class_<Factor>(m, "Factor")
      .def(py::init([](int lines, int depth, Address packed) { return Factor{lines, depth, at<Lines>(packed)}; }))
      .def("pack", [](const Factor& factor, const Cpu& cpu, Address x, size_t line_stride, size_t depth_stride) {
        factor.pack(cpu, at<float>(x), line_stride, depth_stride);
      });
  m.def(
      "add_product",
      [](const Cpu& cpu, const Factor& a, const Factor& b, bool upper, Address out) {
        add_product(cpu, a, b, upper, at<float>(out));
      },
      WithoutGil());

  py::class_<Expert>(m, "Expert").def(py::init<Matrices, Matrices>());
  py::class_<Router>(m, "Router").def(py::init([](Address weight, int top_k, bool renormalizes) {
    return Router{at<float>(weight), top_k, renormalizes};
  }));
  py::class_<Mixture>(m, "Mixture")
      .def(py::init<std::vector<Expert>>())
      .def(
          "forward",
          [](const Mixture& mixture, const Cpu& cpu, Address x, int tokens, int top_k, Address chosen, Address weights,
             Address out) {
            mixture.forward(cpu, at<float>(x), tokens, {top_k, at<int64_t>(chosen), at<float>(weights)}, {at<float>(out), 1});
          },
          WithoutGil());

  py::class_<Step>(m, "Step").def(py::init(
      [](int tokens, int sequences, int table_width, Address starts, Address positions, Address slots, Address table) {
        return Step{tokens, sequences, table_width, at<int64_t>(starts), at<int64_t>(positions), at<int64_t>(slots),
                    at<int64_t>(table)};
      }));

  py::class_<Attention>(m, "Attention")
      .def(py::init([](int heads, int kv_heads, int dim, int window, float scale, float softcap, size_t pages,
                       Address keys, Address values) {
        return Attention{heads, kv_heads, dim, window, scale, softcap, pages, at<uint16_t>(keys), at<uint16_t>(values)};
      }));

  py::class_<Block>(m, "Block")
      .def(py::init<Norm, Norm, Norm, Norm, Matrices, Matrices, Mixture, Router, float>())
      .def(
          "forward",
          [](const Block& block, const Cpu& cpu, const Attention& attention, const Step& step, Address cos, Address sin,
             int rotary_dim, Address hidden) {
            block.forward(cpu, attention, step, {at<float>(cos), at<float>(sin), rotary_dim}, at<float>(hidden));
          },
          WithoutGil());

  m.def(
      "project",
      [](const Cpu& cpu, const Matrices& matrices, Address x, int tokens, Address out) {
        project(cpu, matrices, {at<float>(x)}, tokens, {at<float>(out)});
      },
      WithoutGil());

  m.def(
      "search",
      [](const Cpu& cpu, int columns, int rows, int candidates, std::array<Address, 8> tensors,
         std::array<float, 4> grid) {
        const auto floats = [&](int index) { return at<float>(tensors[index]); };
        search(cpu, {columns, rows, candidates, floats(0), floats(1), floats(2), floats(3), floats(4), floats(5),
                     grid[0], grid[1], grid[2], grid[3], floats(6), floats(7)});
      },
      WithoutGil());

  m.def(
      "attend",
      [](const Cpu& cpu, const Attention& attention, const Step& step, Address qkv, Address out) {
        attend(cpu, attention, step, at<float>(qkv), at<float>(out));
      },
      WithoutGil());
}
