// Attention over the paged cache. A row's result doesn't depend on the other rows of its tile.
#pragma once

constexpr int kAttentionRows = smaller(kMaxAttentionRows, kTileRows);

template <class Item>
inline Item* in_block(char* head, const CacheHead& cache, int block) {
  return reinterpret_cast<Item*>(head + block * cache.block_bytes);
}

inline float* scales_in_block(char* head, const CacheHead& cache, int block) {
  return in_block<float>(head + scales_offset(cache.dim, cache.dtype), cache, block);
}

// Writes every `step`-th of the items. Returns their scale, if the format has one.
template <class Format>
inline float round_vector(const float* x, int dim, DType dtype, typename Format::Item* items, int step) {
  float scale = 1, inverse = 1;
  if constexpr (kScaled<Format>) {
    float largest = 0, poison = 0;
    for (int d = 0; d < dim; ++d) largest = larger(largest, fabsf(x[d])), poison += x[d] * 0;
    scale = largest / largest_value(dtype) + poison;
    inverse = scale > 1e-30f ? 1 / scale : 0;
  }
  for (int d = 0; d < dim; ++d) items[d * step] = Format::round(x[d] * inverse);
  return scale;
}

void store(const CacheHead& cache, int block, int offset, const float* key, const float* value) {
  with_cache_format(cache.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto put = [&](char* head, const float* x, int first, int step) {
      auto* items = in_block<typename Format::Item>(head, cache, block) + first;
      const float scale = round_vector<Format>(x, cache.dim, cache.dtype, items, step);
      if constexpr (kScaled<Format>) scales_in_block(head, cache, block)[offset] = scale;
    };
    put(cache.keys, key, offset, kPanel);
    put(cache.values, value, offset * padded(cache.dim), 1);
  });
}

// Multiplies a row's scores or weights by their tokens' scales.
inline void apply_scales(const AttentionTile& tile, char* head, float* scores) {
  for (int b = 0; b < tile.block_count; ++b) {
    const float* scales = scales_in_block(head, tile.cache, tile.blocks[b]);
    UNROLL for (int t = 0; t < kPanel; t += kLanes) {
      save(scores + b * kPanel + t, load(scores + b * kPanel + t) * load(scales + t));
    }
  }
}

// Scores of the tile's blocks [first, last), `Blocks` at a time.
template <class Format, int Rows, int Blocks>
void score_blocks(const AttentionTile& tile, int first, int last, size_t stride) {
  using Item = typename Format::Item;
  constexpr int kVectors = Blocks * kPerPanel;
  for (; first + Blocks <= last; first += Blocks) {
    const Item *keys[Blocks], *upcoming[Blocks];
    for (int b = 0; b < Blocks; ++b) {
      keys[b] = in_block<Item>(tile.cache.keys, tile.cache, tile.blocks[first + b]);
      upcoming[b] = in_block<Item>(tile.cache.keys, tile.cache, tile.blocks[smaller(first + Blocks + b, last - 1)]);
    }
    Floats sums[Rows][kVectors] = {};
    for (int d = 0; d < tile.cache.dim; ++d) {
      Floats k[kVectors];
      UNROLL for (int b = 0; b < Blocks; ++b) __builtin_prefetch(upcoming[b] + d * kPanel);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        k[v] = Format::read(keys[v / kPerPanel] + d * kPanel + v % kPerPanel * kLanes);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats q = broadcast(tile.queries[row][d]);
        UNROLL for (int v = 0; v < kVectors; ++v) add_product(sums[row][v], q, k[v]);
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        save(tile.scores + row * stride + first * kPanel + v * kLanes, sums[row][v]);
      }
    }
  }
  if constexpr (Blocks > 1) score_blocks<Format, Rows, Blocks / 2>(tile, first, last, stride);
}

// A path's scores are weighed in the lanes that a chain would have them in, so the sums have a chain's bits.
inline void gather_path(float* tree, uint64_t path) {
  for (int depth = 0; path; path &= path - 1) tree[depth++] = tree[__builtin_ctzll(path)];
}

inline void scatter_path(float* tree, uint64_t path) {
  for (int depth = __builtin_popcountll(path) - 1; depth >= 0; --depth) {
    const int node = 63 - __builtin_clzll(path);
    const float weight = tree[depth];
    tree[depth] = 0, tree[node] = weight;
    path ^= uint64_t(1) << node;
  }
}

// Turns a row's `count` scores into unnormalized weights, and returns their sum.
inline float weigh(const AttentionTile& tile, int row, float* scores, int count) {
  const RowView view = tile.views[row];
  const Floats hidden = broadcast(-INFINITY), scale = broadcast(tile.scale), slope = broadcast(tile.slopes[row]);
  Floats best = hidden;
  int done = 0;
  for (int i = 0; i < view.span_count; ++i) {
    const auto [first, last, offset] = view.spans[i];
    const Floats farthest = broadcast(offset), nearest = broadcast(offset + last - first - 1);
    Floats distance = lane_numbers() + float(offset - first % kLanes);
    for (int t = first / kLanes * kLanes; t < last; t += kLanes, distance += float(kLanes)) {
      const Floats before = load(scores + t), scaled = before * scale;
      const Floats score = multiply_add(slope, distance, tile.soft_cap ? soft_cap(scaled, tile.soft_cap) : scaled);
      const auto is_inside = smaller(larger(distance, farthest), nearest) == distance;
      best = larger(best, is_inside ? score : hidden);
      save(scores + t, is_inside ? score : before);  // the other lanes may be another span's
    }
    while (done < first) scores[done++] = -INFINITY;
    done = last;
  }
  while (done < count) scores[done++] = -INFINITY;
  const float peak = max_lanes(best);
  Floats sums = {};
  for (int t = 0; t < count; t += kLanes) {
    const Floats weight = exponential(load(scores + t) - peak);
    sums += weight;
    save(scores + t, weight);
  }
  const float total = sum_lanes(sums);
  if (tile.log_masses) tile.log_masses[row] = peak + logf(total);
  return total;
}

constexpr int kStripe = 512;       // the dimensions whose sums are kept at once
constexpr int kValueBytes = 8192;  // that stay in the first-level cache while each of their panels is passed over

// Adds the weighted values of these tokens to `mixed`, which starts at the first of these dimensions.
template <class Format, int Rows, int Panels>
FLAT void add_values(const AttentionTile& tile, Span tokens, Span dims, int blocks_ahead, size_t stride, float* mixed) {
  using Item = typename Format::Item;
  constexpr int kVectors = Panels * kPerPanel, kItems = Panels * kPanel;
  const int width = padded(tile.cache.dim);
  const auto values_in = [&](int block) { return in_block<Item>(tile.cache.values, tile.cache, tile.blocks[block]); };
  for (; dims.first + kItems <= dims.last; dims.first += kItems, mixed += kItems) {
    Floats sums[Rows][kVectors];
    unrolled<Rows, kVectors>([&](auto row, auto v) { sums[row][v] = load(mixed + row * kStripe + v * kLanes); });
    for (int t = tokens.first; t < tokens.last;) {
      const int block = t / kPanel, offset = t % kPanel, stop = smaller(tokens.last, t - offset + kPanel);
      const Item* values = values_in(block) + offset * width + dims.first;
      // Together, the passes fetch a later block from its start to its end.
      const Item* upcoming = values_in(smaller(block + blocks_ahead, tile.block_count - 1)) + dims.first * kPanel;
      for (; t < stop; ++t, values += width, upcoming += kItems) {
        Floats value[kVectors];
        UNROLL for (size_t item = 0; item < kItems; item += 64 / sizeof(Item)) __builtin_prefetch(upcoming + item);
        UNROLL for (int v = 0; v < kVectors; ++v) value[v] = Format::read(values + v * kLanes);
        unrolled<Rows, kVectors>([&](auto row, auto v) {
          add_product(sums[row][v], broadcast(tile.scores[row * stride + t]), value[v]);
        });
      }
    }
    unrolled<Rows, kVectors>([&](auto row, auto v) { save(mixed + row * kStripe + v * kLanes, sums[row][v]); });
  }
  if constexpr (Panels > 1) {
    if (dims.first < dims.last) add_values<Format, Rows, Panels / 2>(tile, tokens, dims, blocks_ahead, stride, mixed);
  }
}

// The outputs, as the weighted sum of the values in the tile's runs.
template <class Format, int Rows>
void mix_values(const AttentionTile& tile, size_t stride, const float* totals) {
  alignas(64) float mixed[Rows * kStripe];
  for (int first = 0; first < tile.cache.dim; first += kStripe) {
    const int count = smaller(kStripe, tile.cache.dim - first), width = padded(count);
    const int blocks = larger(1, kValueBytes / int(kPanel * width * sizeof(typename Format::Item)));
    for (int row = 0; row < Rows; ++row) memset(mixed + row * kStripe, 0, width * sizeof(float));
    for (const Span* run = tile.runs; run < tile.runs + tile.run_count; ++run) {
      for (int t = run->first, stop; t < run->last; t = stop) {
        stop = smaller(run->last, (t / kPanel + blocks) * kPanel);
        add_values<Format, Rows, panels_for(Rows)>(tile, {t, stop}, {first, first + width}, blocks, stride, mixed);
      }
    }
    for (int row = 0; row < Rows; ++row) {
      const float inverse = 1.f / totals[row];
      for (int d = 0; d < count; ++d) tile.outputs[row][first + d] = mixed[row * kStripe + d] * inverse;
    }
  }
}

template <bool Scaled>
__attribute__((noinline)) void weigh_rows(const AttentionTile& tile, int stride, float* totals) {
  for (int row = 0; row < tile.rows; ++row) {
    float* scores = tile.scores + size_t(row) * stride;
    if (Scaled) apply_scales(tile, tile.cache.keys, scores);
    gather_path(scores + tile.tree, tile.views[row].path);
    totals[row] = weigh(tile, row, scores, stride);
    if (tile.views[row].path) scatter_path(scores + tile.tree, tile.views[row].path);
    if (Scaled) apply_scales(tile, tile.cache.values, scores);
  }
}

void attend(const AttentionTile& tile) {
  const int stride = tile.block_count * kPanel;
  with_cache_format(tile.cache.dtype, [&](auto format) {
    with_constant<kAttentionRows>(tile.rows, [&](auto count) {
      using Format = decltype(format);
      constexpr int kRows = decltype(count)::value;
      score_blocks<Format, kRows, panels_for(kRows)>(tile, 0, tile.block_count, stride);
      float totals[kRows];
      weigh_rows<kScaled<Format>>(tile, stride, totals);
      mix_values<Format, kRows>(tile, stride, totals);
    });
  });
}
