// What every instruction set's kernels take and do. Kernels are single-threaded.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwise {

// Weights are packed in panels of this many outputs, and the cache in blocks of this many tokens.
constexpr int kPanel = 16;
// With several tiles of rows, `multiply` passes over this many inputs at a time.
constexpr int kSpanInputs = 1024;
constexpr int kMaxAttentionRows = 6;

static constexpr int panels_in(int count) { return (count + kPanel - 1) / kPanel; }
static constexpr int padded(int count) { return panels_in(count) * kPanel; }

enum class DType { float32, bfloat16, float16 };

static constexpr size_t item_size(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// A weight [outputs, inputs], zero-padded to whole panels both ways, stored [panel][input][16].
// bfloat16 is stored [panel][input / 2][16][2], so that a shift or a mask makes each lane a float.
struct Matrix {
  const char* panels;
  const float* bias;  // padded like the outputs, or null
  int outputs, inputs;
  DType dtype;
};

enum class Function {
  linear, silu, gelu, gelu_tanh, quick_gelu, gelu_10, relu, relu2, relu6, leaky_relu,
  hardswish, laplace, mish, sigmoid, sqrtsoftplus, tanh, xielu, soft_cap,
};

struct Activation {
  Function function;
  float parameters[4];
};

struct Norm {
  const float* weight;  // null for none
  const float* bias;
  float epsilon;
  bool centered;  // LayerNorm if set, else RMSNorm
};

// One KV head of the paged cache. In a block, keys are [dim][16 tokens] and values
// [16 tokens][padded dim], so neither product needs a sum across lanes.
struct CacheHead {
  char* keys;
  char* values;
  size_t block_bytes;  // from one block to the next
  int dim;
  DType dtype;
};

// Query rows of one sequence that read the same KV head, in order of position.
struct AttentionTile {
  CacheHead cache;
  const int* blocks;
  int rows;
  const float* queries[kMaxAttentionRows];
  float* outputs[kMaxAttentionRows];
  int positions[kMaxAttentionRows];
  float slopes[kMaxAttentionRows];
  float scale;
  float soft_cap;  // 0 for none
  int window;     // 0 for none
  float* scores;  // scratch for kMaxAttentionRows padded contexts
};

struct Kernels {
  const char* name;
  int tile_rows, attention_rows;
  // Lays out up to tile_rows rows as [padded width / 16][count][16], for `multiply` with weights of `dtype`.
  void (*pack_tile)(const float* const* rows, int count, int width, DType dtype, float* packed);
  // y[row][16 * (panel - first) + lane] for panels [first, last), from consecutive packed tiles.
  void (*multiply)(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y,
                   size_t y_stride);
  // y = f(y), or y *= f(gate). `count` is a multiple of 16.
  void (*activate)(const Activation& activation, const float* gate, float* y, int count);
  void (*lookup)(const Matrix& table, int row, float* out);
  void (*add)(const float* a, const float* b, float* out, size_t count);
  void (*normalize)(const Norm& norm, const float* x, float* out, int width);
  void (*rotate)(float* head, const float* cos, const float* sin, int pairs, bool interleaved);
  void (*store)(const CacheHead& cache, int block, int offset, const float* key, const float* value);
  void (*attend)(const AttentionTile& tile);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_bf16_kernels;

}  // namespace shardwise
