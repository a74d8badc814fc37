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

void store(const CacheHead& cache, int block, int offset, const float* key, const float* value) {
  with_cache_format(cache.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto put = [&](char* head, const float* x, int first, int step) {
      float inverse = 1;
      if constexpr (kScaled<Format>) {
        float largest = 0, poison = 0;
        for (int d = 0; d < cache.dim; ++d) largest = larger(largest, fabsf(x[d])), poison += x[d] * 0;
        const float scale = largest / largest_value(cache.dtype) + poison;
        scales_in_block(head, cache, block)[offset] = scale;
        inverse = scale > 1e-30f ? 1 / scale : 0;
      }
      auto* items = in_block<typename Format::Item>(head, cache, block) + first;
      for (int d = 0; d < cache.dim; ++d) items[d * step] = Format::round(x[d] * inverse);
    };
    put(cache.keys, key, offset, kPanel);
    put(cache.values, value, offset * padded(cache.dim), 1);
  });
}

// Multiplies a row's scores or weights in the blocks [first, last) by their tokens' scales.
inline void apply_scales(const AttentionTile& tile, char* head, float* scores, int first, int last) {
  for (int b = first; b < last; ++b) {
    const float* scales = scales_in_block(head, tile.cache, tile.blocks[b]);
    UNROLL for (int t = 0; t < kPanel; t += kLanes) {
      save(scores + b * kPanel + t, load(scores + b * kPanel + t) * load(scales + t));
    }
  }
}

// Scores of the blocks [first, last) of the sequence, `Blocks` at a time.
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

inline int first_visible(const AttentionTile& tile, int row) {
  return tile.window ? larger(0, tile.positions[row] + 1 - tile.window) : 0;
}

// Turns a row's scores at [begin, end) into unnormalized weights, and returns their sum.
inline float weigh(const AttentionTile& tile, int row, float* scores, int begin, int end) {
  const int position = tile.positions[row];
  const Floats farthest = broadcast(first_visible(tile, row) - position), slope = broadcast(tile.slopes[row]);
  const Floats hidden = broadcast(-INFINITY), scale = broadcast(tile.scale);
  Floats distance = lane_numbers() + float(begin - position), best = hidden;
  for (int t = begin; t < end; t += kLanes, distance += float(kLanes)) {
    Floats score = load(scores + t) * scale;
    score = multiply_add(slope, distance, tile.soft_cap ? soft_cap(score, tile.soft_cap) : score);
    score = distance > 0.f ? hidden : score;
    score = distance < farthest ? hidden : score;
    best = larger(best, score);
    save(scores + t, score);
  }
  const float peak = max_lanes(best);
  Floats sums = {};
  for (int t = begin; t < end; t += kLanes) {
    const Floats weight = exponential(load(scores + t) - peak);
    sums += weight;
    save(scores + t, weight);
  }
  return sum_lanes(sums);
}

// Outputs from dimension `first` on, as the weighted sum of the values at [begin, end).
template <class Format, int Rows, int Panels>
FLAT void mix_values(const AttentionTile& tile, int first, int begin, int end, size_t stride, const float* totals) {
  using Item = typename Format::Item;
  constexpr int kVectors = Panels * kPerPanel;
  const int dim = tile.cache.dim, width = padded(dim);
  for (; first + Panels * kPanel <= width; first += Panels * kPanel) {
    Floats sums[Rows][kVectors];
    unrolled<Rows, kVectors>([&](auto row, auto v) { sums[row][v] = Floats{}; });
    const Item *values = nullptr, *upcoming = nullptr;
    for (int t = begin; t < end; ++t, values += width, upcoming += width) {
      if (t == begin || t % kPanel == 0) {
        const auto values_at = [&](int token) {
          return in_block<Item>(tile.cache.values, tile.cache, tile.blocks[token / kPanel]) + t % kPanel * width + first;
        };
        values = values_at(t), upcoming = values_at(smaller(t + 2 * kPanel, end - 1));
      }
      Floats value[kVectors];
      UNROLL for (size_t item = 0; item < Panels * kPanel; item += 64 / sizeof(Item)) __builtin_prefetch(upcoming + item);
      UNROLL for (int v = 0; v < kVectors; ++v) value[v] = Format::read(values + v * kLanes);
      unrolled<Rows, kVectors>([&](auto row, auto v) {
        add_product(sums[row][v], broadcast(tile.scores[row * stride + t]), value[v]);
      });
    }
    float mixed[Rows][Panels * kPanel];
    unrolled<Rows, kVectors>([&](auto row, auto v) { save(mixed[row] + v * kLanes, sums[row][v] * (1.f / totals[row])); });
    for (int row = 0; row < Rows; ++row) {
      if (first + Panels * kPanel <= dim) memcpy(tile.outputs[row] + first, mixed[row], sizeof mixed[row]);
      else memcpy(tile.outputs[row] + first, mixed[row], (dim - first) * sizeof(float));
    }
  }
  if constexpr (Panels > 1) mix_values<Format, Rows, Panels / 2>(tile, first, begin, end, stride, totals);
}

void attend(const AttentionTile& tile) {
  const int begin = first_visible(tile, 0), end = tile.positions[tile.rows - 1] + 1;
  const size_t stride = padded(end);
  with_cache_format(tile.cache.dtype, [&](auto format) {
    with_constant<kAttentionRows>(tile.rows, [&](auto count) {
      using Format = decltype(format);
      constexpr int kRows = decltype(count)::value;
      score_blocks<Format, kRows, panels_for(kRows)>(tile, begin / kPanel, panels_in(end), stride);
      float totals[kRows];
      for (int row = 0; row < kRows; ++row) {
        float* scores = tile.scores + row * stride;
        if (kScaled<Format>) apply_scales(tile, tile.cache.keys, scores, begin / kPanel, panels_in(end));
        totals[row] = weigh(tile, row, scores, begin / kPanel * kPanel, padded(end));
        if (kScaled<Format>) apply_scales(tile, tile.cache.values, scores, begin / kPanel, panels_in(end));
      }
      mix_values<Format, kRows, panels_for(kRows)>(tile, 0, begin, end, stride, totals);
    });
  });
}
