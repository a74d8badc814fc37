// A linear layer on any kind of weights: laying out its inputs, and dealing its panels to a tile kernel.
#pragma once

#include "fp8_weights.h"

// The inputs at places [first, first + Count) of the matrix's depth. `spare` takes them if they are scattered.
template <int Count>
inline const float* inputs_at(const Matrix& matrix, const float* row, int first, float (&spare)[Count]) {
  if (!matrix.order && first + Count <= matrix.inputs) return row + first;
  for (int i = 0; i < Count; ++i) {
    const int input = input_at(matrix, first + i);
    spare[i] = input < 0 ? 0.f : row[input];
  }
  return spare;
}

void pack_tile(const float* const* rows, int count, const Matrix& matrix, float* packed) {
  for (int row = 0; row < count; ++row) {
    if (matrix.rounds_inputs) {
      const auto round_row = [&](auto* out) {
        float spare[kGroup];
        for (int first = 0; first < matrix.depth; first += kGroup, out += count) {
          round_group(inputs_at(matrix, rows[row], first, spare), matrix, *out);
        }
      };
      matrix.dtype == DType::table4 ? round_row(reinterpret_cast<RoundedHalves*>(packed) + row)
                                    : round_row(reinterpret_cast<RoundedGroup*>(packed) + row);
      continue;
    }
    float spare[kPanel];
    for (int first = 0, place = row * kPanel; first < matrix.depth; first += kPanel, place += count * kPanel) {
      const float* inputs = inputs_at(matrix, rows[row], first, spare);
#ifdef __AVX512BF16__
      if (matrix.dtype == DType::bfloat16) {
        save_pairs(packed + place / 2, load(inputs));
        continue;
      }
#endif
      memcpy(packed + place, inputs, sizeof spare);
    }
  }
}

// A tile's panels lie far apart, so that each is one long stream: memory serves several streams faster than one.
template <class Kernel, int Rows, int Panels>
void multiply_panels(const TileSpan& span, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int spacing = (last - first) / Panels;
  for (int i = 0; i < spacing; ++i) {
    Kernel::template tile<Rows, Panels>(span, matrix, first + i, spacing, y + i * kPanel, y_stride);
  }
  if constexpr (Panels > 1) {
    const int done = spacing * Panels;
    multiply_panels<Kernel, Rows, Panels / 2>(span, matrix, first + done, last, y + done * kPanel, y_stride);
  }
}

template <class Body>
inline void with_kernel(const Matrix& matrix, Body body) {
  if (!is_quantized(matrix.dtype)) return with_format(matrix.dtype, [&](auto format) { body(Dense<decltype(format)>{}); });
  if (matrix.dtype == DType::table4) {
    if (!matrix.rounds_inputs) return body(LevelTable<2, false>{});
    return matrix.scale_dtype == DType::e4m3_pair ? body(LevelTable<2, true>{}) : body(LevelTable<1, true>{});
  }
  with_kind(matrix.dtype, [&](auto kind) {
    constexpr DType kKind = DType(decltype(kind)::value);
    if constexpr (kKind == DType::fp8) {
      body(Fp8Weights{});
    } else {
      matrix.rounds_inputs ? body(Quantized<kKind, true>{}) : body(Quantized<kKind, false>{});
    }
  });
}

void multiply(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int depth = matrix.depth, span_length = rows > kTileRows ? span_inputs(matrix) : depth;
  const int tile_rows = rows_in_tile(matrix, rows, kTileRows);
  with_kernel(matrix, [&](auto kernel) {
    using Kernel = decltype(kernel);
    for (int begin = 0; begin < depth; begin += span_length) {
      for (int row = 0; row < rows; row += tile_rows) {
        const TileSpan span{packed + row * packed_floats(matrix), begin, smaller(begin + span_length, depth), row == 0};
        with_constant<kTileRows>(smaller(tile_rows, rows - row), [&](auto count) {
          constexpr int kRows = decltype(count)::value;
          multiply_panels<Kernel, kRows, Kernel::panels(kRows)>(span, matrix, first, last, y + row * y_stride, y_stride);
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
  if (table.dtype == DType::table4) return lookup_levels(table, row, out);
  if (is_quantized(table.dtype)) return lookup_quantized(table, row, out);
  with_format(table.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* panel = reinterpret_cast<const typename Format::Item*>(table.panels + row / kPanel * panel_bytes(table));
    for (int k = 0; k < table.depth; ++k) {
      out[k] = Format::read_packed(panel + k / 2 * 2 * kPanel, k % 2, row % kPanel / kLanes)[row % kLanes];
    }
  });
}
