// What every instruction set's kernels take and do. Kernels are single-threaded.
#pragma once

#include "matrix.h"

namespace shardwise {

constexpr int kMaxAttentionRows = 6;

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

struct VectorKernels {
  int attention_rows;
  // y = f(y), or y *= f(gate). `count` is a multiple of 16.
  void (*activate)(const Activation& activation, const float* gate, float* y, int count);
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
  void (*scan)(const Scan& scan);
  void (*find_peaks)(const float* x, int blocks, int block_size, float* peaks);  // a NaN counts as infinity
  // Of (x - peak) * scale, for the x above `floor`.
  float (*sum_exponentials)(const float* x, int count, float peak, float scale, float floor);
};

extern const VectorKernels portable_vectors, neon_vectors, avx2_vectors, avx512_vectors;

// Several instruction sets differ only in how they multiply matrices.
struct Kernels : MatrixKernels, VectorKernels {
  const char* name;
};

}  // namespace shardwise
