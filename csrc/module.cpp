// Python bindings. Tensors arrive as addresses, so nothing links against torch; kernels/cpu/ checks their shapes.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu_features.h"
#include "mixers.h"
#include "product.h"
#include "sublayers/delta_net.h"
#include "sublayers/feed_forward.h"
#include "sublayers/mla.h"
#include "sublayers/self_attention.h"

namespace py = pybind11;
using namespace pybind11::literals;
using namespace snugfit;

namespace {

using Address = uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void bind_machine(py::module_& m) {
  m.attr("RUN_SIZE") = kRunSize;
  m.attr("PANEL_ROWS") = kPanelRows;
  m.attr("PAGE_SIZE") = kPageSize;
  m.attr("STRIPE_BYTES") = kStripeBytes;
  m.attr("SEARCH_ROWS") = kSearchRows;
  m.attr("INT16_TILE_ROWS") = kInt16TileRows;
  m.attr("INT16_TILE_DEPTH") = kInt16TileDepth;
  m.attr("INT16_TILE_BYTES") = sizeof(Int16Tile);
#ifdef _OPENMP
  m.attr("THREADED") = true;
#else
  m.attr("THREADED") = false;
#endif

  py::class_<Kernels>(m, "Kernels").def_readonly("name", &Kernels::name);
  m.def("supported_kernels", supported_kernels, py::return_value_policy::reference);
  py::class_<Cpu>(m, "Cpu").def(py::init<const Kernels*, int, int, std::vector<int>>(), "kernels"_a, "threads"_a,
                                "nodes"_a, "node_of_each_cpu"_a);
}

Matrix make_matrix(int bits, int rows, int columns, int groups, int runs_per_group, int extra, Address panels,
                   Address table, Address order, Address multipliers, Address bias, Subscales subscales) {
  return {bits,
          rows,
          columns,
          groups,
          runs_per_group,
          Extra(extra),
          at<uint8_t>(panels),
          at<uint8_t>(table),
          at<int32_t>(order),
          at<float>(multipliers),
          at<float>(bias),
          subscales};
}

void fill_matrix(const Matrix& matrix, const Cpu& cpu, Address codes, size_t row_bytes, Address qparams,
                 Address subscale_words) {
  matrix.fill(cpu, at<uint8_t>(codes), row_bytes, at<uint16_t>(qparams), at<uint32_t>(subscale_words));
}

void run_project(const Cpu& cpu, const Matrices& matrices, Address x, int tokens, Address out) {
  project(cpu, matrices, Input{at<float>(x)}, tokens, Output{at<float>(out)});
}

void bind_linear(py::module_& m) {
  py::class_<Subscales>(m, "Subscales")
      .def(py::init<int, int, int, int>(), "per_run"_a, "bits"_a, "lowest"_a, "words"_a);
  py::class_<Matrix>(m, "Matrix")
      .def(py::init(&make_matrix), "bits"_a, "rows"_a, "columns"_a, "groups"_a, "runs_per_group"_a, "extra"_a,
           "panels"_a, "table"_a, "order"_a, "multipliers"_a, "bias"_a, "subscales"_a = Subscales{})
      .def("fill", fill_matrix, "cpu"_a, "codes"_a, "row_bytes"_a, "qparams"_a, "subscale_words"_a = 0);
  m.def("project", run_project, "cpu"_a, "matrices"_a, "x"_a, "tokens"_a, "out"_a, WithoutGil());
}

BatchMetadata make_metadata(int tokens, int sequences, int page_table_width, Address query_starts, Address positions,
                            Address slot_mapping, Address page_table) {
  return {tokens,
          sequences,
          page_table_width,
          at<int64_t>(query_starts),
          at<int64_t>(positions),
          at<int64_t>(slot_mapping),
          at<int64_t>(page_table)};
}

Attention make_attention(int heads, int kv_heads, int dim, int window, float scale, float softcap, size_t pages,
                         Address keys, Address values, int chunk, Address sinks, int mla_rank, bool is_fp8,
                         float key_scale, float value_scale) {
  Attention attention{heads, kv_heads, dim, window, scale, softcap, pages, at<void>(keys), at<void>(values)};
  attention.chunk = chunk;
  attention.sinks = at<float>(sinks);
  attention.mla_rank = mla_rank;
  attention.is_fp8 = is_fp8;
  attention.key_scale = key_scale;
  attention.value_scale = value_scale;
  return attention;
}

void run_attention(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, Address qkv,
                   Address out) {
  attend(cpu, attention, metadata, at<float>(qkv), at<float>(out));
}

void bind_attention(py::module_& m) {
  py::class_<BatchMetadata>(m, "BatchMetadata")
      .def(py::init(&make_metadata), "tokens"_a, "sequences"_a, "page_table_width"_a, "query_starts"_a, "positions"_a,
           "slot_mapping"_a, "page_table"_a);
  py::class_<Attention>(m, "Attention")
      .def(py::init(&make_attention), "heads"_a, "kv_heads"_a, "dim"_a, "window"_a, "scale"_a, "softcap"_a, "pages"_a,
           "keys"_a, "values"_a, "chunk"_a, "sinks"_a, "mla_rank"_a, "is_fp8"_a, "key_scale"_a, "value_scale"_a);
  m.def("attend", run_attention, "cpu"_a, "attention"_a, "metadata"_a, "qkv"_a, "out"_a, WithoutGil());
}

Expert make_expert(Matrices gate_up, Matrices down, bool is_gelu) {
  return {std::move(gate_up), std::move(down), is_gelu ? Activation::kGeluTanh : Activation::kSilu};
}

void run_moe(const MoE& moe, const Cpu& cpu, Address x, int tokens, int top_k, Address topk_ids, Address topk_weights,
             Address out) {
  const Routing routing{top_k, at<int64_t>(topk_ids), at<float>(topk_weights)};
  moe.forward(cpu, at<float>(x), tokens, routing, Output::added(at<float>(out), 1));
}

void bind_moe(py::module_& m) {
  py::class_<Expert>(m, "Expert").def(py::init(&make_expert), "gate_up"_a, "down"_a, "is_gelu"_a = false);
  py::class_<MoE>(m, "MoE")
      .def(py::init<std::vector<Expert>>(), "experts"_a)
      .def("forward", run_moe, "cpu"_a, "x"_a, "tokens"_a, "top_k"_a, "topk_ids"_a, "topk_weights"_a, "out"_a,
           WithoutGil());
}

std::vector<MixerSequence> mixer_sequences(const std::vector<int>& lengths, const std::vector<Address>& states) {
  std::vector<MixerSequence> sequences;
  int first_token = 0;
  for (size_t index = 0; index < lengths.size(); ++index) {
    sequences.push_back({first_token, lengths[index], at<float>(states.at(index))});
    first_token += lengths[index];
  }
  return sequences;
}

void run_convolution(const Cpu& cpu, const std::vector<int>& lengths, const std::vector<Address>& states, int channels,
                     int width, bool has_silu, Address weight, Address bias, Address x, size_t x_stride, Address out) {
  const Convolution conv{channels,        width,        has_silu, at<float>(weight),
                         at<float>(bias), at<float>(x), x_stride, at<float>(out)};
  convolve(cpu, conv, mixer_sequences(lengths, states));
}

void run_recurrence(const Cpu& cpu, const std::vector<int>& lengths, const std::vector<Address>& states,
                    std::array<int, 4> sizes, std::array<Address, 6> tensors) {
  const auto [heads, key_heads, key_dim, value_dim] = sizes;
  const auto [query, key, value, decay, beta, out] = tensors;
  Recurrence recurrence{heads, key_heads, key_dim, value_dim};
  recurrence.query = at<float>(query);
  recurrence.key = at<float>(key);
  recurrence.value = at<float>(value);
  recurrence.key_stride = key_heads * key_dim;
  recurrence.value_stride = heads * value_dim;
  recurrence.decay = at<float>(decay);
  recurrence.beta = at<float>(beta);
  recurrence.out = at<float>(out);
  recur(cpu, recurrence, mixer_sequences(lengths, states));
}

void bind_mixers(py::module_& m) {
  m.def("convolve", run_convolution, "cpu"_a, "lengths"_a, "states"_a, "channels"_a, "width"_a, "has_silu"_a,
        "weight"_a, "bias"_a, "x"_a, "x_stride"_a, "out"_a, WithoutGil());
  m.def("recur", run_recurrence, "cpu"_a, "lengths"_a, "states"_a, "sizes"_a, "tensors"_a, WithoutGil());
}

template <class Sublayer>
void run_attention_sublayer(const Sublayer& sublayer, const Cpu& cpu, const Attention& attention,
                            const BatchMetadata& metadata, Address cos, Address sin, int rotary_dim, Address hidden) {
  const Rotary rotary{at<float>(cos), at<float>(sin), rotary_dim};
  sublayer.forward(cpu, attention, metadata, rotary, at<float>(hidden));
}

MLA make_mla(Residual residual, Matrices inputs, Matrices query_up, Matrices out, Norm query_norm, Norm kv_norm,
             Address to_keys, Address to_values, int nope_dim, int value_dim, bool is_interleaved) {
  return {residual, inputs,    query_up,      out, query_norm, kv_norm, at<float>(to_keys), at<float>(to_values),
          nope_dim, value_dim, is_interleaved};
}

DeltaNet make_delta_net(Residual residual, Matrices inputs, Matrices out, int key_heads, int key_dim, int conv_width,
                        Address conv_weight, std::vector<float> decay_rates, std::vector<float> time_step_bias,
                        Norm norm) {
  return {residual,    inputs,         out, key_heads, key_dim, conv_width, at<float>(conv_weight),
          decay_rates, time_step_bias, norm};
}

void run_delta_net(const DeltaNet& delta_net, const Cpu& cpu, const std::vector<int>& lengths,
                   const std::vector<Address>& conv_states, const std::vector<Address>& states,
                   const std::vector<Address>& kept, Address hidden) {
  DeltaNetInputs inputs{};
  if (!kept.empty()) {
    inputs = {at<float>(kept.at(0)), at<float>(kept.at(1)), at<float>(kept.at(2)), at<float>(kept.at(3))};
  }
  delta_net.forward(cpu, mixer_sequences(lengths, conv_states), mixer_sequences(lengths, states), inputs,
                    at<float>(hidden));
}

Router make_router(int experts, int top_k, Address weight, Address shared_gate, Address choice_bias, bool is_sigmoid,
                   bool renormalizes, float multiplier, int groups, int top_groups) {
  return {
      experts,    top_k,  at<float>(weight), at<float>(shared_gate), at<float>(choice_bias), is_sigmoid, renormalizes,
      multiplier, groups, top_groups};
}

template <class Sublayer>
void run_feed_forward(const Sublayer& sublayer, const Cpu& cpu, int tokens, Address hidden) {
  sublayer.forward(cpu, tokens, at<float>(hidden));
}

void bind_sublayers(py::module_& m) {
  py::class_<Norm>(m, "Norm").def(py::init<std::vector<float>, float>(), "weight"_a, "epsilon"_a);
  py::class_<Residual>(m, "Residual")
      .def(py::init<Norm, Norm, float, AllReduce>(), "input_norm"_a, "output_norm"_a, "multiplier"_a, "all_reduce"_a);
  py::class_<SelfAttention>(m, "SelfAttention")
      .def(py::init<Residual, Matrices, Matrices, Norm, Norm, bool>(), "residual"_a, "qkv"_a, "out"_a, "query_norm"_a,
           "key_norm"_a, "has_gate"_a)
      .def("forward", run_attention_sublayer<SelfAttention>, WithoutGil());
  py::class_<MLA>(m, "MLA")
      .def(py::init(&make_mla), "residual"_a, "inputs"_a, "query_up"_a, "out"_a, "query_norm"_a, "kv_norm"_a,
           "to_keys"_a, "to_values"_a, "nope_dim"_a, "value_dim"_a, "is_interleaved"_a)
      .def("forward", run_attention_sublayer<MLA>, WithoutGil());
  py::class_<DeltaNet>(m, "DeltaNet")
      .def(py::init(&make_delta_net), "residual"_a, "inputs"_a, "out"_a, "key_heads"_a, "key_dim"_a, "conv_width"_a,
           "conv_weight"_a, "decay_rates"_a, "time_step_bias"_a, "norm"_a)
      .def("forward", run_delta_net, WithoutGil());
  py::class_<DenseMLP>(m, "DenseMLP")
      .def(py::init<Residual, Expert>(), "residual"_a, "mlp"_a)
      .def("forward", run_feed_forward<DenseMLP>, WithoutGil());
  py::class_<Router>(m, "Router")
      .def(py::init(&make_router), "experts"_a, "top_k"_a, "weight"_a, "shared_gate"_a, "choice_bias"_a, "is_sigmoid"_a,
           "renormalizes"_a, "multiplier"_a, "groups"_a, "top_groups"_a);
  py::class_<SparseMLP>(m, "SparseMLP")
      .def(py::init<Residual, Router, MoE>(), "residual"_a, "router"_a, "moe"_a)
      .def("forward", run_feed_forward<SparseMLP>, WithoutGil());
}

Int16Matrix make_int16_matrix(int rows, int depth, Address tiles) {
  return {rows, depth, at<Int16Tile>(tiles)};
}

void pack_int16_matrix(const Int16Matrix& matrix, const Cpu& cpu, Address x, size_t row_stride, size_t depth_stride) {
  matrix.pack(cpu, at<float>(x), row_stride, depth_stride);
}

void run_product(const Cpu& cpu, const Int16Matrix& a, const Int16Matrix& b, Address out, size_t row_stride,
                 bool accumulates, bool upper) {
  product(cpu, a, b, {at<float>(out), row_stride, accumulates, upper});
}

void bind_product(py::module_& m) {
  py::class_<Int16Matrix>(m, "Int16Matrix")
      .def(py::init(&make_int16_matrix), "rows"_a, "depth"_a, "tiles"_a)
      .def("pack", pack_int16_matrix, "cpu"_a, "x"_a, "row_stride"_a, "depth_stride"_a);
  m.def("product", run_product, "cpu"_a, "a"_a, "b"_a, "out"_a, "row_stride"_a, "accumulates"_a, "upper"_a,
        WithoutGil());
}

void run_search(const Cpu& cpu, int columns, int rows, int candidates, std::array<Address, 8> tensors,
                std::array<float, 4> grid, Address codebook) {
  const auto [targets, keep, lower, importance, scales, zeros, levels, best] = tensors;
  const auto [low, high, spacing, min_normal] = grid;
  Search group;
  group.columns = columns;
  group.rows = rows;
  group.candidates = candidates;
  group.targets = at<float>(targets);
  group.keep = at<float>(keep);
  group.lower = at<float>(lower);
  group.importance = at<float>(importance);
  group.scales = at<float>(scales);
  group.zeros = at<float>(zeros);
  group.codebook = at<float>(codebook);
  group.low = low;
  group.high = high;
  group.spacing = spacing;
  group.min_normal = min_normal;
  group.levels = at<float>(levels);
  group.best = at<float>(best);

#pragma omp parallel for num_threads(cpu.threads) schedule(dynamic)
  for (int first_row = 0; first_row < rows; first_row += kSearchRows) {
    thread_local std::vector<float> scratch;
    cpu.kernels->search(group, first_row, grow_to(scratch, size_t(columns) * kSearchRows));
  }
}

void bind_search(py::module_& m) {
  m.def("search", run_search, "cpu"_a, "columns"_a, "rows"_a, "candidates"_a, "tensors"_a, "grid"_a, "codebook"_a = 0,
        WithoutGil());
}

}  // namespace

PYBIND11_MODULE(_native, m) {
  bind_machine(m);
  bind_linear(m);
  bind_attention(m);
  bind_moe(m);
  bind_mixers(m);
  bind_sublayers(m);
  bind_product(m);
  bind_search(m);
}
