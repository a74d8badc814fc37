// y = x W' + bias on packed weights. One tile kernel serves decode and prefill, and sums each output
// in the same order in both, so a token's values don't depend on its batch.
#pragma once

// Sums restart this often, which keeps rounding errors near those of a pairwise sum.
constexpr int kSumLength = 256;
constexpr int kPrefetchBytes = 1024;  // into L2: waiting for L1 would slow the stream down

// Whether the instruction set multiplies this format two inputs at a time, which rounds x to it.
template <class Format>
constexpr bool kInPairs = false;
#ifdef __AVX512BF16__
template <>
constexpr bool kInPairs<BFloat16> = true;
#endif

void pack_tile(const float* const* rows, int count, int width, [[maybe_unused]] DType dtype, float* packed) {
  const auto put = [&](int group, const float* inputs) {
#ifdef __AVX512BF16__
    if (dtype == DType::bfloat16) return save_pairs(packed + group * kPanel / 2, load(inputs));
#endif
    memcpy(packed + group * kPanel, inputs, kPanel * sizeof(float));
  };
  const int whole = width / kPanel;
  for (int row = 0; row < count; ++row) {
    for (int group = 0; group < whole; ++group) put(group * count + row, rows[row] + group * kPanel);
    if (width % kPanel == 0) continue;
    float rest[kPanel] = {};
    memcpy(rest, rows[row] + whole * kPanel, width % kPanel * sizeof(float));
    put(whole * count + row, rest);
  }
}

// Adds the products of two inputs. Each panel's weights are `apart` items after the previous one's.
template <class Format, int Rows, int Vectors>
__attribute__((always_inline)) inline void accumulate(Floats (&sums)[Rows][Vectors], const float* x,
                                                      const typename Format::Item* weights, size_t apart) {
  Floats w[Vectors];
#ifdef __AVX512BF16__
  if constexpr (kInPairs<Format>) {
    UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load(weights + v * apart);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats pair = broadcast(x[row * kPanel / 2]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add_pairs(pair, w[v], sums[row][v]);
    }
    return;
  }
#endif
  UNROLL for (int odd = 0; odd < 2; ++odd) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      w[v] = Format::read_packed(weights + v / kPerPanel * apart, odd, v % kPerPanel);
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats input = broadcast(x[row * kPanel + odd]);
      UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], input, w[v]);
    }
    asm("" : : : "memory");  // reading the odd weights early would spill a sum
  }
}

// A packed tile of x, and the inputs [begin, end) of it to multiply. Later spans add to y.
struct TileSpan {
  const float* x;
  int begin, end;
};

// Computes panels first, first + spacing, ... `y` points at the first one's outputs.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const TileSpan& span, const Matrix& matrix, int first, int spacing,
                                             float* y, size_t y_stride) {
  using Item = typename Format::Item;
  constexpr int kVectors = Panels * kPerPanel;
  constexpr int kPairLines = 2 * kPanel * sizeof(Item) / 64;
  constexpr int kGroup = kInPairs<Format> ? kPanel / 2 : kPanel;  // floats of x for 16 inputs of a row
  const size_t depth = padded(matrix.inputs), apart = spacing * depth * kPanel;
  const Item* weights = reinterpret_cast<const Item*>(matrix.panels) + (first * depth + span.begin) * kPanel;
  const float* x = span.x + span.begin / kPanel * Rows * kGroup;
  const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };

  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < kVectors; v += kPerPanel) __builtin_prefetch(y + row * y_stride + column(v), 1, 2);
  }
  for (int done = span.begin; done < span.end; done += kSumLength) {
    Floats sums[Rows][kVectors] = {};
    for (int groups = smaller(kSumLength, span.end - done) / kPanel; groups > 0; --groups, x += (Rows - 1) * kGroup) {
      UNROLL for (int item = 0; item < Rows * kGroup; item += kPanel) __builtin_prefetch(x + 4 * Rows * kGroup + item);
      UNROLL for (int pair = 0; pair < kPanel / 2; ++pair, weights += 2 * kPanel, x += kGroup / 8) {
        UNROLL for (int line = 0; line < Panels * kPairLines; ++line) {
          const char* now = reinterpret_cast<const char*>(weights + line / kPairLines * apart);
          __builtin_prefetch(now + line % kPairLines * 64 + kPrefetchBytes, 0, 2);
        }
        accumulate<Format>(sums, x, weights, apart);
      }
    }
    const float* bias = matrix.bias ? matrix.bias + first * kPanel : nullptr;
    UNROLL for (int row = 0; row < Rows; ++row) {
      float* out = y + row * y_stride;
      const float* earlier = done ? out : bias;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        save(out + column(v), earlier ? load(earlier + column(v)) + sums[row][v] : sums[row][v]);
      }
    }
  }
}

// A tile's panels lie far apart, so that each is one long stream: memory serves several streams faster than one.
template <class Format, int Rows, int Panels>
void multiply_panels(const TileSpan& span, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int spacing = (last - first) / Panels;
  for (int i = 0; i < spacing; ++i) {
    multiply_tile<Format, Rows, Panels>(span, matrix, first + i, spacing, y + i * kPanel, y_stride);
  }
  if constexpr (Panels > 1) {
    const int done = spacing * Panels;
    multiply_panels<Format, Rows, Panels / 2>(span, matrix, first + done, last, y + done * kPanel, y_stride);
  }
}

void multiply(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int depth = padded(matrix.inputs), span_length = rows > kTileRows ? kSpanInputs : depth;
  with_format(matrix.dtype, [&](auto format) {
    for (int begin = 0; begin < depth; begin += span_length) {
      for (int row = 0; row < rows; row += kTileRows) {
        const TileSpan span{packed + size_t(row) * depth, begin, smaller(begin + span_length, depth)};
        with_constant<kTileRows>(smaller(kTileRows, rows - row), [&](auto count) {
          constexpr int kRows = decltype(count)::value;
          multiply_panels<decltype(format), kRows, panels_for(kRows)>(span, matrix, first, last, y + row * y_stride,
                                                                      y_stride);
        });
      }
    }
  });
  for (int row = 0; depth == 0 && row < rows; ++row) {  // a rank with none of the inputs still adds its bias
    for (int i = 0; i < (last - first) * kPanel; ++i) {
      y[row * y_stride + i] = matrix.bias ? matrix.bias[first * kPanel + i] : 0.f;
    }
  }
}

void lookup(const Matrix& table, int row, float* out) {
  with_format(table.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* panel = reinterpret_cast<const typename Format::Item*>(table.panels) +
                        size_t(row / kPanel) * padded(table.inputs) * kPanel;
    for (int k = 0; k < padded(table.inputs); ++k) {
      out[k] = Format::read_packed(panel + k / 2 * 2 * kPanel, k % 2, row % kPanel / kLanes)[row % kLanes];
    }
  });
}
