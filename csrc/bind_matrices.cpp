// Python bindings of weights: rounding them, packing them, and describing them to the kernels.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "dispatch.h"
#include "packing.h"

namespace shardwise {
namespace {

using Source = Array<const uint8_t>;

void pack_rows(const nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig>& rows, DType dtype, size_t first_row,
               const Bytes& panels) {
  const size_t count = rows.shape(0), row_bytes = rows.shape(1);
  require(row_bytes % (kPanel * item_size(dtype)) == 0, "the rows are not padded");
  require(padded(int(first_row + count)) * row_bytes <= panels.size(), "the rows don't fit the panels");
  const auto pack = dtype == DType::float16 ? pack_lanes<uint16_t> : pack_lanes<uint32_t>;
  require(reinterpret_cast<uintptr_t>(panels.data()) % 16 == 0, "the panels are not aligned");
  pack(rows.data(), count, row_bytes, first_row, panels.data());
  finish_writes();
}

void pack_quantized_rows(const Source& codes, const Source& scales, const std::optional<Source>& zeros,
                         size_t first_row, const Matrix& matrix) {
  const size_t count = codes.shape(0), groups = count * (matrix.depth / kGroup);
  if (groups == 0) return;
  const ScaleTraits traits = traits_of(matrix.scales);
  const size_t scale_bytes = scales.size() / groups;
  require(codes.size() == groups * code_bytes(matrix.dtype) && scales.size() == groups * scale_bytes &&
              scale_bytes >= size_t(traits.own_bytes + traits.shared_bytes) &&
              (matrix.has_zeros ? zeros && zeros->size() == groups : !zeros) && first_row + count <= size_t(matrix.outputs),
          "the blocks don't fit the matrix");
  require(reinterpret_cast<uintptr_t>(matrix.panels) % 16 == 0, "the panels are not aligned");
  pack_blocks({count, codes.data(), scales.data(), data_or_null(zeros), scale_bytes}, first_row, matrix,
              reinterpret_cast<uint8_t*>(const_cast<char*>(matrix.panels)));
  finish_writes();
}

void quantize(const Array<const float>& values, DType kind, const std::vector<int>& table, const std::vector<float>& targets,
              const Bytes& codes, const Array<uint16_t>& scales, const std::string& isa) {
  require(is_quantized(kind) && code_bits(kind) >= 4 && values.size() == scales.size() * kGroup &&
              codes.size() == scales.size() * code_bytes(kind),
          "the values don't fit the codes");
  const std::vector<int8_t> levels(table.begin(), table.end());
  require(kind == DType::table4 ? table.size() == 16 && std::is_sorted(table.begin(), table.end()) && table[0] >= -32 && table[15] < 32
                                : table.empty(),
          "wrong levels");
  const Rounding rounding{kind, table.empty() ? nullptr : levels.data(), targets.data(), int(targets.size())};
  kernels_named(isa).quantize(values.data(), scales.size(), rounding, codes.data(), scales.data());
}

Matrix checked(Matrix matrix, const Bytes& panels, const std::optional<Floats>& bias) {
  require(panels.size() == panels_in(matrix.outputs) * panel_bytes(matrix), "wrong size");
  require(!bias || bias->size() == size_t(padded(matrix.outputs)), "wrong bias size");
  matrix.panels = reinterpret_cast<char*>(panels.data());
  matrix.bias = data_or_null(bias);
  return matrix;
}

Matrix quantized_matrix(Bytes panels, std::optional<Floats> bias, int outputs, int inputs, DType kind, Scales scales,
                        int zero, bool has_zeros, bool rounds_inputs, std::optional<Array<int>> order,
                        std::optional<Floats> input_scales, std::optional<Bytes> levels, float unit,
                        std::optional<Floats> factors, std::optional<Array<int>> super_block_of) {
  const int depth = order ? int(order->size()) : (inputs + kGroup - 1) / kGroup * kGroup;
  const int *places = data_or_null(order), *supers = data_or_null(super_block_of);
  require(depth % kGroup == 0 && (!order || std::all_of(places, places + depth, [&](int i) { return i < inputs; })),
          "wrong order");
  require(!input_scales || input_scales->size() == size_t(depth), "wrong size of the inputs' scales");
  require(!factors || factors->size() == size_t(padded(outputs)), "wrong factors size");
  require(kind != DType::table4 || (levels && levels->size() == 16 && *std::max_element(levels->data(), levels->data() + 16) <= 2 * zero),
          "wrong levels");
  Matrix matrix{nullptr, nullptr, outputs, inputs, depth, kind, scales, zero, has_zeros, rounds_inputs && kind != DType::fp8,
                places, data_or_null(input_scales), data_or_null(levels), unit, data_or_null(factors)};
  require(has_kernel(matrix), "no kernel reads these codes with these scales");
  if (traits_of(scales).shared_bytes && depth) {
    const int groups = depth / kGroup;
    require(supers && super_block_of->size() == size_t(groups) && *std::min_element(supers, supers + groups) >= 0, "wrong super-blocks");
    matrix.super_blocks = *std::max_element(supers, supers + groups) + 1, matrix.super_block_of = supers;
  }
  return checked(matrix, panels, bias);
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32).value("bfloat16", DType::bfloat16).value("float16", DType::float16)
      .value("int8", DType::int8).value("fp8", DType::fp8).value("int4", DType::int4).value("table4", DType::table4)
      .value("int2", DType::int2).value("int3", DType::int3).value("int5", DType::int5).value("int6", DType::int6);
  nb::enum_<Scales>(module, "Scales")
      .value("float32", Scales::float32).value("bfloat16", Scales::bfloat16).value("float16", Scales::float16)
      .value("e8m0", Scales::e8m0).value("e4m3_pair", Scales::e4m3_pair).value("float16_min", Scales::float16_min)
      .value("k_scale", Scales::k_scale).value("k_pair", Scales::k_pair).value("k_min", Scales::k_min)
      .value("k_min_pair", Scales::k_min_pair);
  nb::class_<ScaleTraits>(module, "ScaleTraits")
      .def("__init__", [](ScaleTraits* self, Scales scales) { new (self) ScaleTraits(traits_of(scales)); })
      .def_ro("own_bytes", &ScaleTraits::own_bytes)
      .def_ro("lane_bytes", &ScaleTraits::lane_bytes);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, Bytes panels, std::optional<Floats> bias, int outputs, int inputs, DType dtype) {
             new (self) Matrix(checked({nullptr, nullptr, outputs, inputs, padded(inputs), dtype}, panels, bias));
           },
           "panels"_a.noconvert(), "bias"_a.noconvert().none(), "outputs"_a, "inputs"_a, "dtype"_a)
      .def_static("quantized", &quantized_matrix, "panels"_a.noconvert(), "bias"_a.noconvert().none(), "outputs"_a,
                  "inputs"_a, "kind"_a, "scales"_a, "zero"_a, "has_zeros"_a, "rounds_inputs"_a, "order"_a.noconvert().none(),
                  "input_scales"_a.noconvert().none(), "levels"_a.noconvert().none(), "unit"_a,
                  "factors"_a.noconvert().none(), "super_block_of"_a.noconvert().none())
      .def("with_bias", [](Matrix self, uintptr_t address) { return self.bias = floats_at(address), self; })
      .def("with_float_levels",
           [](Matrix self, Floats levels) {
             require(self.dtype == DType::int4 && self.scales <= Scales::float16 && !self.has_zeros && levels.size() == 16, "wrong levels");
             return self.float_levels = levels.data(), self.rounds_inputs = false, self;
           },
           "levels"_a.noconvert())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
  module.def("pack_rows", &pack_rows, "rows"_a, "dtype"_a, "first_row"_a, "panels"_a.noconvert(), WithoutGil());
  module.def("pack_blocks", &pack_quantized_rows, "codes"_a, "scales"_a, "zeros"_a.none(), "first_row"_a, "matrix"_a,
             WithoutGil());
  module.def("quantize", &quantize, "values"_a, "kind"_a, "levels"_a, "targets"_a, "codes"_a.noconvert(),
             "scales"_a.noconvert(), "isa"_a, WithoutGil());
}

}  // namespace shardwise
