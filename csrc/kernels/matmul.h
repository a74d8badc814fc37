// y = x W' + bias on unquantized weights. One tile kernel serves decode and prefill, and sums each output
// in the same order in both, so a token's values don't depend on its batch.
#pragma once

// Sums restart this often, which keeps rounding errors near those of a pairwise sum.
constexpr int kSumLength = 256;
// How many streams of weights keep the memory busy. Zen 3 and Xeons want four. Zen 5 is fastest with one or two that
// are prefetched further ahead, and only AMD's processors take the bfloat16 kernels by default.
#ifdef __AVX512BF16__
constexpr bool kFewStreams = true;
#else
constexpr bool kFewStreams = false;
#endif
constexpr int kPrefetchBytes = kFewStreams ? 4096 : 1024;  // into L2: waiting for L1 would slow the stream down

// Whether the instruction set multiplies this format two inputs at a time, which rounds x to it.
template <class Format>
constexpr bool kInPairs = false;
#ifdef __AVX512BF16__
template <>
constexpr bool kInPairs<BFloat16> = true;
#endif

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
  bool is_first;   // of the tiles of rows, so the weights come from memory
  int origin = 0;  // the first input that the matrix has weights for
};

// Computes panels first, first + spacing, ... `y` points at the first one's outputs.
template <class Format, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const TileSpan& span, const Matrix& matrix, int first, int spacing,
                                             float* y, size_t y_stride) {
  using Item = typename Format::Item;
  constexpr int kVectors = Panels * kPerPanel;
  constexpr int kPairLines = 2 * kPanel * sizeof(Item) / 64;
  constexpr int kRun = kInPairs<Format> ? kPanel / 2 : kPanel;  // floats of x for 16 inputs of a row
  const size_t depth = matrix.depth, apart = spacing * depth * kPanel;
  const Item* weights = reinterpret_cast<const Item*>(matrix.panels) + (first * depth + span.begin - span.origin) * kPanel;
  const float* x = span.x + span.begin / kPanel * Rows * kRun;
  const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };

  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < kVectors; v += kPerPanel) __builtin_prefetch(y + row * y_stride + column(v), 1, 2);
  }
  for (int done = span.begin; done < span.end; done += kSumLength) {
    Floats sums[Rows][kVectors] = {};
    for (int groups = smaller(kSumLength, span.end - done) / kPanel; groups > 0; --groups, x += (Rows - 1) * kRun) {
      UNROLL for (int item = 0; item < Rows * kRun; item += kPanel) __builtin_prefetch(x + 4 * Rows * kRun + item);
      UNROLL for (int pair = 0; pair < kPanel / 2; ++pair, weights += 2 * kPanel, x += kRun / 8) {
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

template <class Format>
struct Dense {
  static constexpr int panels(int rows) {
    if (kFewStreams) return kInPairs<Format> && rows <= 4 ? 1 : 2;
    // At 7 or 8 rows on AVX-512, two streams of weights leave the memory idle part of the time.
    return rows > 6 && 3 * rows * kPerPanel <= kAccumulators ? 3 : panels_for(rows);
  }

  template <int Rows, int Panels>
  static constexpr auto tile = multiply_tile<Format, Rows, Panels>;
};
