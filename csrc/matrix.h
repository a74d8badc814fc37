// How weights lie in memory, and the kernels that read them. Kernels are single-threaded.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwise {

// Weights are packed in panels of this many outputs, and the cache in blocks of this many tokens.
constexpr int kPanel = 16;
// Quantized weights have a scale for each group of this many inputs.
constexpr int kGroup = 32;

static constexpr int panels_in(int count) { return (count + kPanel - 1) / kPanel; }
static constexpr int padded(int count) { return panels_in(count) * kPanel; }

struct Span {
  int first, last;  // [first, last)
};

// From int8 on, these are the codes of quantized weights. Those of table4 index a table of levels.
enum class DType { float32, bfloat16, float16, int8, fp8, int4, table4, int2, int3, int5, int6 };

static constexpr bool is_quantized(DType dtype) { return dtype >= DType::int8; }
static constexpr size_t item_size(DType dtype) { return dtype == DType::float32 ? 4 : is_quantized(dtype) ? 1 : 2; }
static constexpr int code_bits(DType kind) {
  constexpr int kBits[] = {8, 8, 4, 4, 2, 3, 5, 6};
  return kBits[int(kind) - int(DType::int8)];
}
static constexpr int code_bytes(DType kind) { return code_bits(kind) * kGroup / 8; }

// How a group's scale is stored. See quantization/formats/ for each one's arithmetic.
enum class Scales { float32, bfloat16, float16, e8m0, e4m3_pair, float16_min, k_scale, k_pair, k_min, k_min_pair };

struct ScaleTraits {
  int own_bytes;     // in each group
  int lane_bytes;    // a block has those in planes, with this many for each output
  int shared_bytes;  // float16 factors, which the groups of a super-block share
  int parts;         // of the group, that have a scale each
  bool has_mins;
};

static constexpr ScaleTraits traits_of(Scales scales) {
  constexpr ScaleTraits kTraits[] = {
      {4, 4, 0, 1, false}, {2, 2, 0, 1, false}, {2, 2, 0, 1, false}, {1, 1, 0, 1, false}, {2, 1, 0, 2, false},
      {4, 2, 0, 1, true},  {1, 1, 2, 1, false}, {2, 1, 2, 2, false}, {2, 1, 4, 1, true},  {2, 1, 4, 2, true},
  };
  return kTraits[int(scales)];
}

// A weight [outputs, inputs], zero-padded to whole panels both ways, stored [panel][input][16].
// bfloat16 is stored [panel][input / 2][16][2], so that a shift or a mask makes each lane a float.
//
// A quantized panel has [super-block][factor][16] float16s, and then a block for each group: codes [word][16][4 bytes],
// 16 scales, and any 16 zero points. `pack_codes` in quantization/codes.py says which bits of a word are whose.
// A weight is (level * scale - min) * the input's scale, where a level is code - zero, or the table's.
struct Matrix {
  const char* panels;
  const float* bias;  // padded like the outputs, or null
  int outputs, inputs;
  int depth;  // places for inputs in a panel
  DType dtype;
  Scales scales = Scales::float32;
  int zero = 0;                // with a table, the number that makes all its levels unsigned: 16, 32 or 128
  bool has_zeros = false;      // each block has its own instead
  bool rounds_inputs = false;  // to int8, for integer dot products
  const int* order = nullptr;  // the input at each place, or -1; null if they come in order
  const float* input_scales = nullptr;  // by place; null for none
  const uint8_t* levels = nullptr;      // by code, with `zero` added
  float unit = 1;                       // multiplies a table's scales,
  const float* factors = nullptr;       // as do these, by output and padded; null for none
  int super_blocks = 0;
  const int* super_block_of = nullptr;  // by group
  const float* float_levels = nullptr;  // by int4 code, in place of code - zero; only without `rounds_inputs`
};

static constexpr bool has_mins(const Matrix& m) { return m.has_zeros || traits_of(m.scales).has_mins; }
// The combinations that `with_layout` and `scales_of` in kernels/blocks.h read.
static constexpr bool has_kernel(const Matrix& m) {
  const bool has_floats = m.scales <= Scales::float16, is_wide = m.zero == 128;
  if (m.has_zeros && !(has_floats && (m.dtype == DType::int4 || m.dtype == DType::int8))) return false;
  if (m.dtype == DType::table4) {
    if (is_wide) return m.unit == 1 && !m.factors && (has_floats || m.scales == Scales::k_scale);
    return (m.zero == 16 || m.zero == 32) && m.scales <= Scales::e4m3_pair;
  }
  if (m.factors || m.zero != (m.dtype == DType::fp8 || traits_of(m.scales).has_mins ? 0 : 1 << (code_bits(m.dtype) - 1))) return false;
  switch (m.scales) {
    case Scales::k_min_pair: return m.dtype == DType::int2;
    case Scales::k_pair: return m.dtype == DType::int3 || m.dtype == DType::int6;
    case Scales::k_min:
    case Scales::float16_min: return m.dtype == DType::int4 || m.dtype == DType::int5;
    default: return has_floats && code_bits(m.dtype) >= 4;
  }
}
static constexpr size_t block_bytes(const Matrix& m) {
  return kPanel * (code_bytes(m.dtype) + traits_of(m.scales).own_bytes + m.has_zeros);
}
static constexpr size_t shared_bytes(const Matrix& m) { return m.super_blocks * kPanel * traits_of(m.scales).shared_bytes; }
static constexpr size_t panel_bytes(const Matrix& m) {
  return is_quantized(m.dtype) ? shared_bytes(m) + m.depth / kGroup * block_bytes(m) : m.depth * kPanel * item_size(m.dtype);
}
static constexpr int input_at(const Matrix& m, int place) {
  return m.order ? m.order[place] : place < m.inputs ? place : -1;
}
// The room that a row of inputs takes in a packed tile. A rounded group is 32 bytes, a scale and some sums.
static constexpr size_t packed_floats(const Matrix& m) {
  return m.rounds_inputs ? m.depth / kGroup * (9 + traits_of(m.scales).parts * (1 + has_mins(m))) : m.depth;
}
// Whether one packed tile serves both.
static constexpr bool packs_alike(const Matrix& a, const Matrix& b) {
  return a.dtype == b.dtype && a.depth == b.depth && a.rounds_inputs == b.rounds_inputs && a.order == b.order &&
         a.input_scales == b.input_scales && a.zero == b.zero && has_mins(a) == has_mins(b) &&
         traits_of(a.scales).parts == traits_of(b.scales).parts;
}
// With several tiles of rows, `multiply` passes over this many inputs at a time.
static constexpr int span_inputs(const Matrix& m) { return m.rounds_inputs ? 2048 : 1024; }

// What weights are rounded to. See `FormatTraits` in quantization/formats/traits.py.
struct Rounding {
  DType kind;
  const int8_t* levels;  // of table4, ascending
  const float* targets;  // the levels that are tried for a group's extreme value
  int target_count;      // with none, its magnitude becomes the largest level
};

struct MatrixKernels {
  int tile_rows;
  // Lays out one tile of rows as `multiply` reads them for this matrix.
  void (*pack_tile)(const float* const* rows, int count, const Matrix& matrix, float* packed);
  // y[row][16 * (panel - first) + lane] for panels [first, last), from consecutive packed tiles.
  void (*multiply)(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y,
                   size_t y_stride);
  void (*lookup)(const Matrix& table, int row, float* out);
  // out[input][16 * (panel - first) + lane] of a quantized matrix, for the inputs in these groups.
  void (*dequantize)(const Matrix& matrix, Span panels, Span groups, float* out, size_t out_stride);
  // Groups of weights to codes, in the order of a row, and bfloat16 scales.
  void (*quantize)(const float* values, size_t groups, const Rounding& rounding, uint8_t* codes, uint16_t* scales);
};

extern const MatrixKernels portable_matrices, neon_matrices, avx2_matrices, avx512_matrices, avx512_vnni_matrices,
    avx512_bf16_matrices;

}  // namespace shardwise
