// What every instruction set's kernels take and do. Kernels are single-threaded.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwise {

// Weights are packed in panels of this many outputs, and the cache in blocks of this many tokens.
constexpr int kPanel = 16;
// Quantized weights have a scale for each group of this many inputs.
constexpr int kGroup = 32;
constexpr int kMaxAttentionRows = 6;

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

enum class Function {
  linear, silu, gelu, gelu_tanh, quick_gelu, gelu_10, relu, relu2, relu6, leaky_relu,
  hardswish, laplace, mish, sigmoid, sqrtsoftplus, tanh, xielu, soft_cap, clamped_swiglu,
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
// [16 tokens][padded dim], so neither product needs a sum across lanes. With 8 bits, each is followed
// by a float scale for each token.
struct CacheHead {
  char* keys;
  char* values;
  size_t block_bytes;  // from one block to the next
  int dim;
  DType dtype;
};

static constexpr size_t scales_offset(int dim, DType dtype) { return kPanel * padded(dim) * item_size(dtype); }

struct Span {
  int first, last;  // [first, last)
};

struct SeenSpan {
  int first, last;
  int distance;  // the first token's position less the query's
};

// What a query row attends to.
struct RowView {
  const SeenSpan* spans;  // ascending
  int span_count;
  // A bit for each node of the tree that the row sees, or 0 if those are in place. The spans
  // count them as if they followed one another from the tree's first place on.
  uint64_t path;
};

// Query rows of one sequence that read the same KV head. Only the blocks that some row sees are
// listed, and spans count the places in those. `TileView` fills in everything from `blocks` on.
struct AttentionTile {
  CacheHead cache;
  int rows;
  const float* queries[kMaxAttentionRows];
  float* outputs[kMaxAttentionRows];
  float slopes[kMaxAttentionRows];
  float scale;
  float soft_cap;  // 0 for none
  float* scores;   // scratch for each row's blocks
  float* log_masses = nullptr;  // if set, takes the log of the sum of exp(score) for each row
  const float* sinks = nullptr;  // if set, one more score for each row, which has no value
  const int* blocks;
  int block_count;
  const Span* runs;  // whose values are read, ascending
  int run_count;
  int tree;  // the place of its first node
  RowView views[kMaxAttentionRows];
};

// Of a causal depthwise convolution. Its state is the inputs of the last tokens, [taps - 1][channels].
struct Filters {
  const float* weight;  // [taps][channels]
  const float* bias;    // null for none
  int taps, channels;
  Activation activation;
};

// Consecutive tokens of one sequence, and its state on either side of them.
struct SegmentView {
  int tokens;
  const float* x;
  size_t x_stride;
  const float* before;  // null for zeros
  float* after;         // may be `before`
  float* out;
  size_t out_stride;
};

// A context is read in parts of this many tokens, whichever thread does so, which fixes the order of every sum.
constexpr int kPartTokens = 96;

// A paged cache of one vector for each token. A block is [16 tokens][padded width], and with 8 bits then 16 scales.
struct CachedVectors {
  char* items;
  int width;
  DType dtype;
};

static constexpr size_t block_bytes(const CachedVectors& c) {
  return scales_offset(c.width, c.dtype) + is_quantized(c.dtype) * kPanel * sizeof(float);
}

// Query rows, and up to kPartTokens tokens for them. A token's key is its vectors of all the kinds side by side,
// each padded. Its value is that of the first kind.
struct LatentPart {
  const CachedVectors* kinds;
  int kind_count;  // 1 or 2
  const int* slots;
  int count, upcoming;  // the slots go on with those of the next part, which are prefetched
  int rows;
  const float* queries;  // [depth][padded rows], among zeros
  float* keys;           // scratch, [kPartTokens][key_stride]
  float* scores;         // scratch, [kPartTokens][padded rows]
};

static constexpr int depth_of(const LatentPart& p) {
  return padded(p.kinds[0].width) + (p.kind_count > 1 ? padded(p.kinds[1].width) : 0);
}
// An odd number of cache lines, so that a column of the keys fits in L1.
static constexpr int key_stride(const LatentPart& p) { return depth_of(p) | kPanel; }

// For each row: its highest score, the sum of exp(score - peak), and the values weighted by those terms.
struct PartSums {
  float *peaks, *masses;  // [padded rows]
  float* mixed;           // [rows][padded width]
};

// Threads share out a recurrent state by this many columns.
constexpr int kStripColumns = 32;

// Consecutive tokens of one head of a linear recurrence. For each, state = decay * state + key x update, and
// out = query . state. The update is gain * value, or by the delta rule, gain * (value - decay * key . state).
struct Scan {
  int tokens, key_dim, value_dim;
  Span columns;  // of the state, the values and `out`: the only ones that it touches
  bool delta_rule;
  float skip;  // without the delta rule, this much of the value is added to `out`
  float *source, *target;  // [key_dim][value_dim]; they may be the same, and a null source is zeros
  const float* ahead;      // the state to prefetch, or null
  const float *queries, *keys, *values;
  const float* gates;  // a decay and a gain
  float* out;
  size_t input_stride, gate_stride, out_stride;  // from one token to the next
  float* scratch;                                // [key_dim][kStripColumns]
};

struct Kernels {
  const char* name;
  int tile_rows, attention_rows;
  // Lays out one tile of rows as `multiply` reads them for this matrix.
  void (*pack_tile)(const float* const* rows, int count, const Matrix& matrix, float* packed);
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
  void (*store_vector)(const CachedVectors& cache, int slot, const float* x);
  // Each row attends to the first so many of the part's tokens as it has `seen`, which is padded like the rows.
  void (*attend_part)(const LatentPart& part, const float* seen, const PartSums& out);
  // For each token, the sum over the rows of weight * max(score, 0). `weights` is padded with zeros.
  void (*index_part)(const LatentPart& part, const float* weights, float* out);
  void (*blend)(float* sum, float kept, const float* x, float added, int width);  // sum = kept * sum + added * x
  // `channels` start on a multiple of 16, and end on one unless they are the last.
  void (*convolve)(const Filters& filters, Span channels, const SegmentView& segment);
  // Groups of weights to codes, in the order of a row, and bfloat16 scales.
  void (*quantize)(const float* values, size_t groups, DType kind, uint8_t* codes, uint16_t* scales);
  void (*scan)(const Scan& scan);
};

extern const Kernels portable_kernels, neon_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels,
    avx512_bf16_kernels;

}  // namespace shardwise
