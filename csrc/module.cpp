// The Python module, and the bindings of programs and their operands.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "dispatch.h"
#include "latent.h"
#include "program.h"

using namespace shardwise;

namespace {

void bind_operands(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("linear", Function::linear).value("silu", Function::silu).value("gelu", Function::gelu)
      .value("gelu_tanh", Function::gelu_tanh).value("quick_gelu", Function::quick_gelu)
      .value("gelu_10", Function::gelu_10).value("relu", Function::relu).value("relu2", Function::relu2)
      .value("relu6", Function::relu6).value("leaky_relu", Function::leaky_relu)
      .value("hardswish", Function::hardswish).value("laplace", Function::laplace).value("mish", Function::mish)
      .value("sigmoid", Function::sigmoid).value("sqrtsoftplus", Function::sqrtsoftplus)
      .value("tanh", Function::tanh).value("xielu", Function::xielu).value("soft_cap", Function::soft_cap)
      .value("clamped_swiglu", Function::clamped_swiglu);

  nb::class_<Rows>(module, "Rows").def("__init__", [](Rows* self, Floats data, int width, bool outputs_only) {
    new (self) Rows{data.data(), width, outputs_only};
  }).def_static("at", [](uintptr_t address, int count, int width) { return Rows{floats_at(address), width, false, count}; });
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("copy", Arithmetic::copy).value("add", Arithmetic::add).value("subtract", Arithmetic::subtract)
      .value("multiply", Arithmetic::multiply).value("divide", Arithmetic::divide)
      .value("inverse_root", Arithmetic::inverse_root);
  nb::class_<Strided>(module, "Strided").def("__init__", [](Strided* self, uintptr_t address, std::vector<int64_t> strides) {
    new (self) Strided{floats_at(address), std::move(strides)};
  });
  nb::class_<Activation>(module, "Activation")
      .def("__init__", [](Activation* self, Function function, std::vector<float> parameters) {
        parameters.resize(4);
        new (self) Activation{function, {parameters[0], parameters[1], parameters[2], parameters[3]}};
      });
  nb::class_<Norm>(module, "Norm")
      .def("__init__",
           [](Norm* self, std::optional<Floats> weight, std::optional<Floats> bias, float epsilon, bool centered) {
             new (self) Norm{data_or_null(weight), data_or_null(bias), epsilon, centered};
           },
           "weight"_a.noconvert().none(), "bias"_a.noconvert().none(), "epsilon"_a, "centered"_a);
  nb::class_<GroupNorm>(module, "GroupNorm")
      .def("__init__",
           [](GroupNorm* self, std::vector<std::tuple<int, int, int, int, int>> groups, Floats weight, float epsilon) {
             require(weight.size() == size_t(groups.empty() ? 0 : std::get<1>(groups.back())), "wrong weight size");
             new (self) GroupNorm{{}, weight.data(), epsilon};
             for (const auto& [first, last, from, to, size] : groups) self->groups.push_back({{first, last}, {from, to}, size});
           },
           "groups"_a, "weight"_a.noconvert(), "epsilon"_a);
  nb::class_<LowRank>(module, "LowRank").def(nb::init<Matrix, Matrix, int>());
  nb::class_<MatrixChange>(module, "MatrixChange")
      .def("__init__",
           [](MatrixChange* self, std::vector<LowRank> terms, std::optional<Floats> factors, std::optional<Floats> bias) {
             new (self) MatrixChange{std::move(terms), data_or_null(factors), data_or_null(bias)};
           },
           "terms"_a, "factors"_a.noconvert().none(), "bias"_a.noconvert().none());
  nb::class_<Projection>(module, "Projection")
      .def("__init__",
           [](Projection* self, Matrix matrix, std::optional<Matrix> gate, std::optional<Activation> activation,
              MatrixChanges changes, MatrixChanges gate_changes) {
             require(gate || gate_changes.empty(), "there is no gate to change");
             const float* scales = matrix.input_scales;
             if (gate && scales && gate->input_scales && gate->depth == matrix.depth &&
                 std::equal(scales, scales + matrix.depth, gate->input_scales)) {
               gate->input_scales = scales;  // so that they can share their packed inputs
             }
             new (self) Projection{matrix, gate, activation, std::move(changes), std::move(gate_changes)};
           },
           "matrix"_a, "gate"_a.none(), "activation"_a.none(), "changes"_a = nb::tuple(), "gate_changes"_a = nb::tuple());
  nb::class_<Expert>(module, "Expert").def(nb::init<Projection, Projection>());
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, bool, bool, float, float, int, int, bool, std::vector<float>, std::vector<float>>());
  nb::class_<State>(module, "State")
      .def("__init__",
           [](State* self, const nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& slots) {
             new (self) State{slots.data(), slots.shape(1), int(slots.shape(0))};
           },
           "slots"_a.noconvert());
  nb::class_<Filters>(module, "Filters")
      .def("__init__",
           [](Filters* self, Floats weight, std::optional<Floats> bias, Activation activation) {
             require(weight.ndim() == 2 && weight.shape(0) > 0 && (!bias || bias->size() == weight.shape(1)), "wrong size");
             new (self) Filters{weight.data(), data_or_null(bias), int(weight.shape(0)), int(weight.shape(1)), activation};
           },
           "weight"_a.noconvert(), "bias"_a.noconvert().none(), "activation"_a);
  nb::class_<HeadColumns>(module, "HeadColumns").def(nb::init<int, int>());
  nb::class_<CachedVectors>(module, "CachedVectors")
      .def("__init__",
           [](CachedVectors* self, Bytes items, int width, DType dtype) {
             new (self) CachedVectors{reinterpret_cast<char*>(items.data()), width, dtype};
           },
           "items"_a.noconvert(), "width"_a, "dtype"_a);
  nb::class_<LatentAttention>(module, "LatentAttention")
      .def(nb::init<std::vector<CachedVectors>, int, int, int, float, bool>());
  nb::class_<Recurrence>(module, "Recurrence")
      .def(nb::init<State, std::vector<int>, int, int, bool, std::vector<float>, std::vector<float>, std::vector<float>,
                    float, float>());
  nb::class_<Move>(module, "Move").def(nb::init<int, int, int>());
  nb::class_<Rotary>(module, "Rotary").def(nb::init<std::vector<float>, float, std::vector<float>, int, std::vector<int>>());
  nb::class_<Window>(module, "Window").def("__init__", [](Window* self, int size, bool is_aligned, bool two_way) {
    new (self) Window{size > 0 ? size : kNoWindow, is_aligned, two_way};
  });
  nb::class_<QueryScaling>(module, "QueryScaling").def(nb::init<float, int, int>());
  nb::class_<Attention>(module, "Attention")
      .def("__init__",
           [](Attention* self, Bytes cache, DType dtype, size_t block_bytes, int table, int dim, std::vector<int> group_starts,
              std::vector<float> slopes, float scale, float soft_cap, Window window, bool interleaved,
              std::optional<Norm> query_norm, std::optional<Norm> key_norm, std::optional<Norm> value_norm,
              std::optional<QueryScaling> query_scaling, std::vector<float> sinks, bool stores) {
             new (self) Attention{reinterpret_cast<char*>(cache.data()), dtype, block_bytes, table, dim, group_starts,
                                  slopes, scale, soft_cap, window, interleaved, query_norm, key_norm, value_norm,
                                  query_scaling, sinks, stores};
             require(table >= 0 && self->head(self->kv_heads()).keys <= self->cache + block_bytes,
                     "a layer does not fit its cache");
           },
           "cache"_a.noconvert(), "dtype"_a, "block_bytes"_a, "table"_a, "dim"_a, "group_starts"_a, "slopes"_a,
           "scale"_a, "soft_cap"_a, "window"_a, "interleaved"_a, "query_norm"_a.none(), "key_norm"_a.none(),
           "value_norm"_a.none(), "query_scaling"_a.none(), "sinks"_a, "stores"_a);
}

// `group` is a SharedGroup, a NetworkGroup, or any object with the `all_reduce` of Python's Group.
Group group_of(nb::handle group) {
  if (SharedGroup* shared; nb::try_cast(group, shared) && shared) return shared;
  if (NetworkGroup* network; nb::try_cast(group, network) && network) return network;
  return [group](float* values, size_t count) {
    if (count == 0) return;
    nb::gil_scoped_acquire acquired;
    const nb::ndarray<nb::numpy, float, nb::ndim<1>> view(values, {count}, nb::handle());
    group.attr("all_reduce")(nb::cast(view, nb::rv_policy::reference));
  };
}

using ChunkFields = std::tuple<std::vector<int>, int, std::vector<std::vector<int>>, int, int, std::vector<int>,
                               std::vector<std::pair<int, int>>, std::vector<std::array<int, 3>>, int,
                               std::vector<std::pair<int, int>>, std::vector<std::array<int, 3>>, int>;
using Edges = std::optional<nb::ndarray<const int, nb::shape<-1, -1, 2>, nb::c_contig, nb::device::cpu>>;

std::vector<Chunk> chunks_of(std::vector<ChunkFields>& fields) {
  std::vector<Chunk> chunks;
  for (auto& [tokens, start, tables, outputs, length, parents, copies, coordinates, shift, images, segments, adapter] : fields) {
    chunks.push_back({std::move(tokens), start, std::move(tables), outputs, length, std::move(parents),
                      std::move(copies), std::move(coordinates), shift, std::move(images), {}, adapter});
    for (const auto& [count, source, target] : segments) chunks.back().segments.push_back({count, source, target, 0});
  }
  return chunks;
}

std::vector<Span> spans_of(const Edges& edges) {
  std::vector<Span> spans;
  for (size_t i = 0; edges && i < edges->size(); i += 2) spans.push_back({edges->data()[i], edges->data()[i + 1]});
  return spans;
}

void bind_program(nb::module_& module) {
  nb::class_<Routine>(module, "Routine");
  nb::class_<MatrixStack>(module, "MatrixStack").def(nb::init<std::vector<Matrix>>());
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, nb::handle group, Team& team, int max_tokens, int max_outputs,
              int cache_blocks, int spread) {
             require(spread >= 1, "a cache lies on at least one rank");
             new (self) Program(kernels_named(isa), group_of(group), team, max_tokens, max_outputs, cache_blocks, spread);
           },
           "isa"_a, "group"_a, "team"_a, "max_tokens"_a, "max_outputs"_a, "cache_blocks"_a, "spread"_a = 1,
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("embed", &Program::embed)
      .def("embed_adapted", &Program::embed_adapted)
      .def("linear", &Program::linear)
      .def("linears", &Program::linears)
      .def("experts", &Program::experts)
      .def("angles", &Program::angles)
      .def("attend", &Program::attend)
      .def("attend_kept", &Program::attend_kept)
      .def("weigh_kept", &Program::weigh_kept)
      .def("convolve", &Program::convolve)
      .def("project_heads", &Program::project_heads)
      .def("store_latent", &Program::store_latent)
      .def("attend_latent", &Program::attend_latent, "absorbed"_a, "selection"_a.none(), "attention"_a, "log_masses"_a,
           "mixed"_a)
      .def("select_kept", &Program::select_kept)
      .def("keep_best", &Program::keep_best)
      .def("recur", &Program::recur)
      .def("place", &Program::place)
      .def("norm", &Program::norm)
      .def("group_norm", &Program::group_norm)
      .def("group_squares", &Program::group_squares)
      .def("split_group_norm", &Program::split_group_norm)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("multiply", &Program::multiply)
      .def("join", &Program::join)
      .def("reduce", &Program::reduce)
      .def("keep_outputs", &Program::keep_outputs)
      .def("capture", &Program::capture)
      .def("run",
           [](Program& self, std::vector<ChunkFields> fields, const Edges& edges, bool capturing) {
             return self.run(chunks_of(fields), spans_of(edges), capturing);
           },
           "chunks"_a, "spans"_a.none(), "capturing"_a, WithoutGil())
      .def("begin_step",
           [](Program& self, std::vector<ChunkFields> fields, const Edges& edges) {
             self.begin_step(chunks_of(fields), spans_of(edges));
           },
           "chunks"_a, "spans"_a.none())
      .def("flush", &Program::flush, WithoutGil())
      .def("take", &Program::take)
      .def("play", &Program::play, WithoutGil())
      .def("dequantize", &Program::dequantize)
      .def("look_up",
           [](Program& self, Matrix table, uintptr_t ids, Rows out) {
             self.look_up(table, reinterpret_cast<const int64_t*>(ids), out);
           })
      .def("all_reduce", [](Program& self, uintptr_t values, size_t count) { self.all_reduce(floats_at(values), count); })
      .def("linear_chosen",
           [](Program& self, Rows x, const MatrixStack& stack, uintptr_t choices, Rows out) {
             self.linear_chosen(x, stack, reinterpret_cast<const int64_t*>(choices), out);
           })
      .def("elementwise", &Program::elementwise)
      .def("activate", &Program::activate)
      .def("mean", [](Program& self, uintptr_t x, int rows, int width, uintptr_t out) {
        self.mean(floats_at(x), rows, width, floats_at(out));
      });
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("instruction_sets", [](bool tries_amx) {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels(tries_amx)) names.push_back(kernels->name);
    return names;
  }, "tries_amx"_a = true);
  bind_groups(module);
  bind_matrices(module);
  bind_operands(module);
  bind_team(module);
  bind_sampling(module);
  bind_program(module);
}
