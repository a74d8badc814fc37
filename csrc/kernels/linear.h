// A linear layer on any kind of weights: laying out its inputs, and dealing its panels to a tile kernel.
#pragma once

// The inputs at places [first, first + Count) of the matrix's depth. `spare` takes them if they are scattered or scaled.
template <int Count>
inline const float* inputs_at(const Matrix& matrix, const float* row, int first, float (&spare)[Count]) {
  const float* scales = matrix.input_scales;
  if (!matrix.order && first + Count <= matrix.inputs) {
    if (!scales) return row + first;
    UNROLL for (int i = 0; i < Count; i += kLanes) save(spare + i, load(row + first + i) * load(scales + first + i));
    return spare;
  }
  for (int i = 0; i < Count; ++i) {
    const int input = input_at(matrix, first + i);
    spare[i] = input < 0 ? 0.f : scales ? row[input] * scales[first + i] : row[input];
  }
  return spare;
}

void pack_tile(const float* const* rows, int count, const Matrix& matrix, float* packed) {
  for (int row = 0; row < count; ++row) {
    if (matrix.rounds_inputs) {
      with_layout(matrix, [&](auto format) {
        auto* out = reinterpret_cast<RoundedGroup<decltype(format)>*>(packed) + row;
        float spare[kGroup];
        for (int first = 0; first < matrix.depth; first += kGroup, out += count) {
          round_group(inputs_at(matrix, rows[row], first, spare), matrix.zero, *out);
        }
      });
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

// A tile's panels lie far apart, so that each is one long stream.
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

// The inputs [begin, end) of every tile.
template <class Kernel>
void multiply_tiles(TileSpan span, size_t row_floats, int rows, const Matrix& matrix, int first, int last, float* y,
                    size_t y_stride) {
  for (int row = 0; row < rows; row += kTileRows, span.x += kTileRows * row_floats, span.is_first = false) {
    with_constant<kTileRows>(smaller(kTileRows, rows - row), [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      multiply_panels<Kernel, kRows, Kernel::panels(kRows)>(span, matrix, first, last, y + row * y_stride, y_stride);
    });
  }
}

// Quantized weights whose inputs are not rounded. A little of them at a time becomes a float32 matrix in L1.
void multiply_widened(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  constexpr int kPanels = 2;
  alignas(64) float weights[kPanels][kSumLength][kPanel];
  Matrix dense{reinterpret_cast<const char*>(weights), nullptr, 0, 0, kSumLength, DType::float32};
  for (int panel = first; panel < last; panel += kPanels, y += kPanels * kPanel) {
    const int count = smaller(kPanels, last - panel);
    dense.bias = matrix.bias ? matrix.bias + panel * kPanel : nullptr;
    for (int begin = 0; begin < matrix.depth; begin += kSumLength) {
      const int end = smaller(begin + kSumLength, matrix.depth);
      for (int i = 0; i < count * kPerPanel; ++i) {
        float* out = weights[i / kPerPanel][0] + i % kPerPanel * kLanes;
        widen(matrix, panel + i / kPerPanel, i % kPerPanel, begin / kGroup, (end - begin) / kGroup, out);
      }
      multiply_tiles<Dense<Float32>>({packed, begin, end, false, begin}, matrix.depth, rows, dense, 0, count, y, y_stride);
    }
  }
}

void multiply(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int depth = matrix.depth, span_length = rows > kTileRows ? span_inputs(matrix) : depth;
  const auto in_spans = [&](auto kernel) {
    for (int begin = 0; begin < depth; begin += span_length) {
      const TileSpan span{packed, begin, smaller(begin + span_length, depth), true};
      multiply_tiles<decltype(kernel)>(span, depth, rows, matrix, first, last, y, y_stride);
    }
  };
  if (!is_quantized(matrix.dtype)) {
    with_format(matrix.dtype, [&](auto format) { in_spans(Dense<decltype(format)>{}); });
  } else if (matrix.dtype == DType::fp8) {
    in_spans(Fp8Weights{});
  } else {
    (matrix.rounds_inputs ? multiply_integers : multiply_widened)(packed, rows, matrix, first, last, y, y_stride);
  }
  for (int row = 0; depth == 0 && row < rows; ++row) {  // a rank with none of the inputs still adds its bias
    for (int i = 0; i < (last - first) * kPanel; ++i) {
      y[row * y_stride + i] = matrix.bias ? matrix.bias[first * kPanel + i] : 0.f;
    }
  }
}

void dequantize(const Matrix& matrix, Span panels, Span groups, float* out, size_t out_stride) {
  alignas(64) float weights[kGroup][kPanel];
  for (int group = groups.first; group < groups.last; ++group) {
    for (int part = 0; part < (panels.last - panels.first) * kPerPanel; ++part) {
      widen(matrix, panels.first + part / kPerPanel, part % kPerPanel, group, 1, weights[0]);
      for (int i = 0, place = group * kGroup; i < kGroup; ++i, ++place) {
        const int input = input_at(matrix, place);
        const float scale = matrix.input_scales ? matrix.input_scales[place] : 1.f;
        if (input >= 0) save(out + input * out_stride + part * kLanes, load(weights[i]) * scale);
      }
    }
  }
}

void lookup_quantized(const Matrix& table, int row, float* out) {
  for (int k = 0; k < padded(table.inputs); ++k) out[k] = 0;
  float weights[kGroup][kPanel];
  for (int first = 0; first < table.depth; first += kGroup) {
    widen(table, row / kPanel, row % kPanel / kLanes, first / kGroup, 1, weights[0]);
    for (int i = 0; i < kGroup; ++i) {
      const int input = input_at(table, first + i);
      if (input >= 0) out[input] = weights[i][row % kLanes] * (table.input_scales ? table.input_scales[first + i] : 1.f);
    }
  }
}

void lookup(const Matrix& table, int row, float* out) {
  if (is_quantized(table.dtype)) return lookup_quantized(table, row, out);
  with_format(table.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* panel = reinterpret_cast<const typename Format::Item*>(table.panels + row / kPanel * panel_bytes(table));
    for (int k = 0; k < table.depth; ++k) {
      out[k] = Format::read_packed(panel + k / 2 * 2 * kPanel, k % 2, row % kPanel / kLanes)[row % kLanes];
    }
  });
}
