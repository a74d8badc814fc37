// y = x W' + bias on packed weights. One tile kernel serves decode and prefill, and sums each output
// in the same order in both, so a token's values don't depend on its batch.
#pragma once

// Sums restart this often, which keeps rounding errors near those of a pairwise sum.
constexpr int kSumLength = 256;
constexpr int kPrefetchBytes = 1024;

void pack_tile(const float* const* rows, int count, int width, float* packed) {
  const int whole = width / kPanel * kPanel;
  for (int row = 0; row < count; ++row) {
    float* out = packed + row * kPanel;
    for (int k = 0; k < whole; k += kPanel) memcpy(out + k * count, rows[row] + k, kPanel * sizeof(float));
    for (int k = whole; k < padded(width); ++k) out[whole * count + k - whole] = k < width ? rows[row][k] : 0.f;
  }
}

// Computes panels first, first + spacing, ... for one packed tile. `y` points at the first one's outputs.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const float* x, const Matrix& matrix, int first, int spacing, float* y,
                                             size_t y_stride) {
  using Item = typename Format::Item;
  constexpr int kVectors = Panels * kPerPanel;
  constexpr int kPairLines = 2 * kPanel * sizeof(Item) / 64;
  const int depth = padded(matrix.inputs);
  const size_t apart = size_t(spacing) * depth * kPanel;
  const Item* weights = reinterpret_cast<const Item*>(matrix.panels) + size_t(first) * depth * kPanel;
  const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };

  Floats totals[Rows][kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const Floats bias = matrix.bias ? load(matrix.bias + first * kPanel + column(v)) : Floats{};
    for (int row = 0; row < Rows; ++row) totals[row][v] = bias;
  }
  asm("" : : "r"(totals) : "memory");  // keeps the totals on the stack, and the registers for the sums
  for (int done = 0; done < depth; done += kSumLength) {
    Floats sums[Rows][kVectors] = {};
    for (int groups = smaller(kSumLength, depth - done) / kPanel; groups > 0; --groups, x += (Rows - 1) * kPanel) {
      _Pragma("GCC unroll 1") for (int pair = 0; pair < kPanel / 2; ++pair, weights += 2 * kPanel, x += 2) {
        UNROLL for (int line = 0; line < Panels * kPairLines; ++line) {
          const char* now = reinterpret_cast<const char*>(weights + line / kPairLines * apart);
          __builtin_prefetch(now + line % kPairLines * 64 + kPrefetchBytes);
        }
        UNROLL for (int odd = 0; odd < 2; ++odd) {
          Floats w[kVectors];
          UNROLL for (int v = 0; v < kVectors; ++v) {
            w[v] = Format::read_packed(weights + v / kPerPanel * apart, odd, v % kPerPanel);
          }
          UNROLL for (int row = 0; row < Rows; ++row) {
            const Floats input = broadcast(x[row * kPanel + odd]);
            UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(input, w[v], sums[row][v]);
          }
          asm("" : : : "memory");  // reading the odd weights early would spill a sum
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) totals[row][v] += sums[row][v];
    }
  }
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < kVectors; ++v) save(y + row * y_stride + column(v), totals[row][v]);
  }
}

// A tile's panels lie far apart, so that each is one long stream: memory serves several streams faster than one.
template <class Format, int Rows, int Panels>
void multiply_panels(const float* x, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int spacing = (last - first) / Panels;
  for (int i = 0; i < spacing; ++i) {
    multiply_tile<Format, Rows, Panels>(x, matrix, first + i, spacing, y + i * kPanel, y_stride);
  }
  if constexpr (Panels > 1) {
    const int done = spacing * Panels;
    multiply_panels<Format, Rows, Panels / 2>(x, matrix, first + done, last, y + done * kPanel, y_stride);
  }
}

void multiply(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  with_format(matrix.dtype, [&](auto format) {
    for (int row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(smaller(kTileRows, rows - row), [&](auto count) {
        constexpr int kRows = decltype(count)::value;
        multiply_panels<decltype(format), kRows, panels_for(kRows)>(
            packed + size_t(row) * padded(matrix.inputs), matrix, first, last, y + row * y_stride, y_stride);
      });
    }
  });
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
