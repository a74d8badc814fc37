// Latent attention: many query rows read the same cached vectors. A part of those is widened once, and then both
// products are small matrix products. Rows lie in the lanes, so no row's result depends on the others.
#pragma once

constexpr int kScoreDepth = 96;  // this much of the queries stays in L1 while the tokens pass

template <class Item>
inline Item* vector_at(const CachedVectors& cache, int slot) {
  return reinterpret_cast<Item*>(cache.items + slot / kPanel * block_bytes(cache)) + slot % kPanel * padded(cache.width);
}

inline float& scale_at(const CachedVectors& cache, int slot) {
  char* block = cache.items + slot / kPanel * block_bytes(cache);
  return reinterpret_cast<float*>(block + scales_offset(cache.width, cache.dtype))[slot % kPanel];
}

void store_vector(const CachedVectors& cache, int slot, const float* x) {
  with_cache_format(cache.dtype, [&](auto format) {
    using Format = decltype(format);
    const float scale = round_vector<Format>(x, cache.width, cache.dtype, vector_at<typename Format::Item>(cache, slot), 1);
    if constexpr (kScaled<Format>) scale_at(cache, slot) = scale;
  });
}

inline void widen_vectors(const LatentPart& part, const CachedVectors& cache, float* out) {
  with_cache_format(cache.dtype, [&](auto format) {
    using Format = decltype(format);
    const int width = padded(cache.width), stride = key_stride(part);
    for (int t = 0; t < part.count; ++t, out += stride) {
      const auto* items = vector_at<typename Format::Item>(cache, part.slots[t]);
      const float scale = kScaled<Format> ? scale_at(cache, part.slots[t]) : 1;
      for (int d = 0; d < width; d += kLanes) {
        save(out + d, kScaled<Format> ? Format::read(items + d) * scale : Format::read(items + d));
      }
    }
  });
}

inline void prefetch_token(const LatentPart& part, int token) {
  for (int kind = 0; token < part.count + part.upcoming && kind < part.kind_count; ++kind) {
    const CachedVectors& cache = part.kinds[kind];
    const size_t bytes = padded(cache.width) * item_size(cache.dtype);
    const char* items = cache.items + part.slots[token] / kPanel * block_bytes(cache) + part.slots[token] % kPanel * bytes;
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(items + line, 0, 2);
  }
}

// Adds dimensions [begin, end) to the scores of `Vectors` vectors of rows. Tokens past the count get any scores.
template <int Vectors>
FLAT void score_rows(const LatentPart& part, int first_row, int begin, int end) {
  constexpr int kTokens = smaller(12, kAccumulators / Vectors);
  static_assert(kPartTokens % kTokens == 0);
  const size_t stride = key_stride(part), rows = padded(part.rows);
  for (int first = 0; first < part.count; first += kTokens) {
    Floats sums[kTokens][Vectors];
    unrolled<kTokens, Vectors>([&](auto t, auto v) { sums[t][v] = Floats{}; });
    const float *queries = part.queries + begin * rows + first_row, *keys = part.keys + first * stride + begin;
    for (int d = begin; d < end; d += 4, keys += 4) {
      unrolled<4>([&](auto i) {
        Floats query[Vectors];
        unrolled<Vectors>([&](auto v) { query[v] = load(queries + v * kLanes); });
        unrolled<kTokens>([&](auto t) {
          const Floats key = broadcast(keys[t * stride + i]);
          unrolled<Vectors>([&](auto v) { add_product(sums[t][v], key, query[v]); });
        });
        queries += rows;
      });
    }
    unrolled<kTokens, Vectors>([&](auto t, auto v) {
      float* scores = part.scores + (first + t) * rows + first_row + v * kLanes;
      save(scores, begin ? load(scores) + sums[t][v] : sums[t][v]);
    });
  }
}

inline void score_part(const LatentPart& part) {
  for (int kind = 0, column = 0; kind < part.kind_count; column += padded(part.kinds[kind++].width)) {
    widen_vectors(part, part.kinds[kind], part.keys + column);
  }
  const int depth = depth_of(part);
  for (int begin = 0; begin < depth; begin += kScoreDepth) {
    for (int row = 0, vectors; row < part.rows; row += vectors * kLanes) {
      const int left = (part.rows - row + kLanes - 1) / kLanes;
      vectors = left == 4 ? 2 : smaller(left, 3);
      with_constant<3>(vectors, [&](auto count) {
        score_rows<decltype(count)::value>(part, row, begin, smaller(begin + kScoreDepth, depth));
      });
    }
  }
}

// Turns the scores into exp(score - peak), and into zeros past the tokens that each row has `seen`.
inline void weigh_part(const LatentPart& part, const float* seen, const PartSums& out) {
  const int rows = padded(part.rows);
  for (int row = 0; row < part.rows; row += kLanes) {
    const Floats limit = load(seen + row);
    Floats peak = broadcast(-INFINITY), mass = {};
    float* scores = part.scores + row;
    for (int t = 0; t < part.count; ++t) peak = float(t) < limit ? larger(peak, load(scores + t * rows)) : peak;
    for (int t = 0; t < part.count; ++t) {
      const Floats weight = float(t) < limit ? exponential(load(scores + t * rows) - peak) : Floats{};
      mass += weight;
      save(scores + t * rows, weight);
    }
    save(out.peaks + row, peak), save(out.masses + row, mass);
  }
}

template <int Rows, int Panels>
FLAT void mix_panels(const float* weights, size_t rows, const float* values, size_t stride, int count, float* mixed,
                     size_t width) {
  constexpr int kVectors = Panels * kPerPanel;
  Floats sums[Rows][kVectors];
  unrolled<Rows, kVectors>([&](auto row, auto v) { sums[row][v] = Floats{}; });
  for (; count > 0; --count, weights += rows, values += stride) {
    Floats value[kVectors];
    unrolled<kVectors>([&](auto v) { value[v] = load(values + v * kLanes); });
    unrolled<Panels>([&](auto panel) { __builtin_prefetch(values + (Panels + panel) * kPanel); });
    unrolled<Rows, kVectors>([&](auto row, auto v) { add_product(sums[row][v], broadcast(weights[row]), value[v]); });
  }
  float results[Rows][Panels * kPanel];
  unrolled<Rows, kVectors>([&](auto row, auto v) { save(results[row] + v * kLanes, sums[row][v]); });
  for (int row = 0; row < Rows; ++row) memcpy(mixed + row * width, results[row], sizeof results[row]);
}

// Up to `Panels` panels of the results, from `column` on.
template <int Rows, int Panels>
inline void mix_rows(const LatentPart& part, int row, int column, float* mixed) {
  const int width = padded(part.kinds[0].width);
  const bool fits = column + Panels * kPanel <= width;
  if (fits) {
    mix_panels<Rows, Panels>(part.scores + row, padded(part.rows), part.keys + column, key_stride(part), part.count,
                             mixed + row * width + column, width);
  }
  if constexpr (Panels > 1) {
    for (; !fits && column < width; column += kPanel) mix_rows<Rows, 1>(part, row, column, mixed);
  }
}

void attend_part(const LatentPart& part, const float* seen, const PartSums& out) {
  score_part(part);
  weigh_part(part, seen, out);
  constexpr int kColumns = panels_for(kAttentionRows) * kPanel;
  const int width = padded(part.kinds[0].width), groups = (part.rows + kAttentionRows - 1) / kAttentionRows;
  const int calls = groups * ((width + kColumns - 1) / kColumns), fetches = (part.upcoming + calls - 1) / calls;
  for (int column = 0, fetched = part.count; column < width; column += kColumns) {
    for (int group = 0; group < groups; ++group) {
      for (int i = 0; i < fetches; ++i) prefetch_token(part, fetched++);
      const int first = part.rows * group / groups;
      with_constant<kAttentionRows>(part.rows * (group + 1) / groups - first, [&](auto count) {
        mix_rows<decltype(count)::value, kColumns / kPanel>(part, first, column, out.mixed);
      });
    }
  }
}

void index_part(const LatentPart& part, const float* weights, float* out) {
  score_part(part);
  for (int t = 0; t < part.count; ++t) {
    prefetch_token(part, part.count + t);
    Floats sums = {};
    for (int row = 0; row < part.rows; row += kLanes) {
      add_product(sums, load(weights + row), larger(load(part.scores + t * padded(part.rows) + row), Floats{}));
    }
    out[t] = sum_lanes(sums);
  }
}

void blend(float* sum, float kept, const float* x, float added, int width) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) save(sum + i, load(sum + i) * kept + load(x + i) * added);
  for (; i < width; ++i) sum[i] = sum[i] * kept + x[i] * added;
}
