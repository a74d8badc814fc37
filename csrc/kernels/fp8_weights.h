// y = x W' + bias on E4M3 weights. They are widened and scaled in registers, and then summed as float weights are.
#pragma once

// In each lane, one output's weights for four inputs, as bfloat16 values that are kFp8Shortfall times too small.
struct Fp8Quad {
  Words even, odd;  // inputs 0 and 2, and inputs 1 and 3

  // Whole bytes at a time. Subnormals become normal through a table, since multiplying them is slow on some processors.
  explicit Fp8Quad(Words codes) {
    constexpr uint8_t kAdded[16] = {0, 111, 118, 121, 124, 125, 126, 127, 128};
    const Bytes given = (Bytes)(codes & 0x7f7f7f7f);
    const Words sizes = (Words)(given + (Bytes)look_up_bytes(byte_table(kAdded), (Words)smaller(given, Bytes{} + 8)));
    even = (sizes & 0x00ff00ff) << 4 | (codes << 8 & 0x80008000);
    odd = (sizes >> 4 & 0x0ff00ff0) | (codes & 0x80008000);
  }

  Floats operator[](int input) const {
    const Words pair = input % 2 ? odd : even;
    return (Floats)(input < 2 ? pair << 16 : pair & 0xffff0000);
  }
};
constexpr float kFp8Shortfall = 0x1p104f;

struct Fp8Weights {
  static constexpr int panels(int rows) { return panels_for(rows); }

  template <int Rows, int Panels>
  FLAT static void tile(const TileSpan& span, const Matrix& given, int first, int spacing, float* y, size_t y_stride) {
    const Matrix matrix = given;  // a local copy's fields stay in registers
    constexpr int kVectors = Panels * kPerPanel;
    const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };
    const float* bias = matrix.bias ? matrix.bias + first * kPanel : nullptr;
    const size_t step = block_bytes(matrix), apart = spacing * panel_bytes(matrix);
    const char* block = part_of(matrix, first, 0, span.begin / kGroup).block;
    for (int done = span.begin; done < span.end; done += kSumLength) {
      Floats sums[kVectors][Rows];
      unrolled<Rows, kVectors>([&](auto row, auto v) { sums[v][row] = Floats{}; });
      for (int input = done; input < smaller(done + kSumLength, span.end); input += kGroup, block += step) {
        Part parts[kVectors];
        Floats scales[kVectors];
        unrolled<kVectors>([&](auto v) {
          parts[v] = {block + v / kPerPanel * apart, v % kPerPanel};
          scales[v] = float_scales(matrix.scales, parts[v].block + kGroup * kPanel, parts[v].index) * kFp8Shortfall;
          if (v % kPerPanel || !span.is_first) return;
          unrolled<9>([&](auto line) { __builtin_prefetch(parts[v].block + line * 64 + 4096 / Panels, 0, 2); });
        });
        _Pragma("GCC unroll 1") for (unsigned quad = 0; quad < kQuads; ++quad) {
          const float* x = span.x + (input + quad / 4 * kPanel) * Rows + quad % 4 * 4;
          unrolled<kVectors>([&](auto v) {
            const Fp8Quad levels(quad_of<DType::fp8>(parts[v], quad));
            unrolled<4>([&](auto i) {
              const Floats weights = levels[i] * scales[v];
              unrolled<Rows>([&](auto row) { add_product(sums[v][row], broadcast(x[row * kPanel + i]), weights); });
            });
            if constexpr (Rows > 1) asm("" : : : "memory");  // keeping the inputs for the next vector would spill the sums
          });
        }
      }
      unrolled<Rows, kVectors>([&](auto row, auto v) {
        const float* earlier = done ? y + row * y_stride : bias;
        save(y + row * y_stride + column(v), earlier ? load(earlier + column(v)) + sums[v][row] : sums[v][row]);
      });
    }
  }
};
