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

// table4 is any 4-bit format whose codes index a table of levels. The last two are only for its scales: a power of
// two, and an E4M3 for each half of a group.
enum class DType { float32, bfloat16, float16, int8, fp8, int4, table4, e8m0, e4m3_pair };
// A table's levels are integers no larger than this. With it added they are unsigned, as the other codes are.
constexpr int kLevelBias = 16;

static constexpr bool is_quantized(DType dtype) { return dtype >= DType::int8; }
static constexpr size_t item_size(DType dtype) {
  return dtype == DType::float32 ? 4 : is_quantized(dtype) && dtype != DType::e4m3_pair ? 1 : 2;
}
static constexpr int code_bytes(DType kind) { return kind == DType::int4 || kind == DType::table4 ? kGroup / 2 : kGroup; }
static constexpr int middle_code(DType kind) { return kind == DType::int4 ? 8 : kind == DType::table4 ? kLevelBias : 128; }

// A weight [outputs, inputs], zero-padded to whole panels both ways, stored [panel][input][16].
// bfloat16 is stored [panel][input / 2][16][2], so that a shift or a mask makes each lane a float.
//
// A quantized one is [panel][group] blocks. A block has codes [input / 4][16][4], then 16 scales, then any
// 16 zero points. With 4 bits, input i + 16 is in the high half of input i's byte. A weight is (code - zero) * scale,
// or with a table, level * unit * scale * factor.
struct Matrix {
  const char* panels;
  const float* bias;  // padded like the outputs, or null
  int outputs, inputs;
  int depth;  // places for inputs in a panel
  DType dtype;
  DType scale_dtype = DType::float32;
  bool has_zeros = false;      // otherwise each is the middle code
  bool rounds_inputs = false;  // to int8, for integer dot products
  const int* order = nullptr;  // the input at each place, or -1; null if they come in order
  const int8_t* levels = nullptr;  // by code
  float unit = 1;
  const float* factors = nullptr;  // by output, and padded; null for none
};

static constexpr size_t block_bytes(const Matrix& m) {
  return kPanel * (code_bytes(m.dtype) + item_size(m.scale_dtype) + m.has_zeros);
}
static constexpr size_t panel_bytes(const Matrix& m) {
  return is_quantized(m.dtype) ? m.depth / kGroup * block_bytes(m) : m.depth * kPanel * item_size(m.dtype);
}
static constexpr int input_at(const Matrix& m, int place) {
  return m.order ? m.order[place] : place < m.inputs ? place : -1;
}
// The room that a row of inputs takes in a packed tile. A rounded group is 32 bytes, a scale and some sums.
static constexpr size_t packed_floats(const Matrix& m) {
  return m.rounds_inputs ? m.depth / kGroup * (m.dtype == DType::table4 ? 12 : 10) : m.depth;
}
// Integer tiles keep two sets of sums, so beyond one tile, smaller ones are faster.
static constexpr int rows_in_tile(const Matrix& m, int rows, int most) { return m.rounds_inputs && rows > most ? most / 2 : most; }
// With several tiles of rows, `multiply` passes over this many inputs at a time.
static constexpr int span_inputs(const Matrix& m) { return m.rounds_inputs ? 2048 : 1024; }

struct MatrixKernels {
  int tile_rows;
  // Lays out one tile of rows as `multiply` reads them for this matrix.
  void (*pack_tile)(const float* const* rows, int count, const Matrix& matrix, float* packed);
  // y[row][16 * (panel - first) + lane] for panels [first, last), from consecutive packed tiles.
  void (*multiply)(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y,
                   size_t y_stride);
  void (*lookup)(const Matrix& table, int row, float* out);
  // Groups of weights to codes, in the order of a row, and bfloat16 scales.
  void (*quantize)(const float* values, size_t groups, DType kind, uint8_t* codes, uint16_t* scales);
};

extern const MatrixKernels portable_matrices, neon_matrices, avx2_matrices, avx512_matrices, avx512_vnni_matrices,
    avx512_bf16_matrices;

}  // namespace shardwise
