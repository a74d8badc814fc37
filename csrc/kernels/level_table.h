// y = x W' + bias on 4-bit codes that index a table of levels. A byte shuffle turns them into small integers.
#pragma once

// One row's inputs of one group. Each offset is where a dot product starts, which takes kLevelBias out again.
struct RoundedHalves {
  RoundedGroup whole;
  int32_t half_offsets[2];
};
static_assert(sizeof(RoundedHalves) == 12 * sizeof(float), "as in packed_floats");

inline void round_group(const float* x, const Matrix& matrix, RoundedHalves& out) {
  round_group(x, matrix, out.whole);
  int sums[2][2] = {};  // by half of the group, and of a quad
  const auto* inputs = reinterpret_cast<const int8_t*>(out.whole.quads);
  UNROLL for (int i = 0; i < kGroup; i += 2) sums[i / 16][i / 2 % 2] += inputs[i] + inputs[i + 1];
  const auto offset = [](int low, int high) {
    // Sums in 16 bits may wrap around on the way, but they end within 16 * kLevelBias * 127.
    if (kSumsPairs) return int32_t(uint16_t(-kLevelBias * low) | uint32_t(-kLevelBias * high) << 16);
    return (kCodeBias - kLevelBias) * (low + high);
  };
  for (int half = 0; half < 2; ++half) out.half_offsets[half] = offset(sums[half][0], sums[half][1]);
  out.whole.offset = offset(sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]);
}

inline Words levels_of(const Matrix& matrix) {
  return (Words)((Bytes)byte_table(matrix.levels) + kLevelBias);
}

// 256 times too small, since an E4M3's bits are read as those of a float16.
inline Floats paired_scales(Part own, int half) {
  uint16_t __attribute__((vector_size(2 * kLanes))) pairs;
  memcpy(&pairs, own.block + kGroup / 2 * kPanel + own.index * sizeof pairs, sizeof pairs);
  pairs = (half ? pairs >> 1 : pairs << 7) & 0x3f80;
  return load_float16(&pairs);
}

inline Floats single_scales(const Matrix& matrix, Part own) {
  if (matrix.scale_dtype != DType::e8m0) return scales_of(matrix, own.block, own.index);
  return (Floats)(((Words)load_signed_bytes(own.block + kGroup / 2 * kPanel + own.index * kLanes) & 0xff) << 23);
}

inline Floats scales_of_half(const Matrix& matrix, Part own, int half) {
  return matrix.scale_dtype == DType::e4m3_pair ? paired_scales(own, half) : single_scales(matrix, own);
}

// What the finished sums of these outputs are multiplied by.
inline Floats factors_of(const Matrix& matrix, int first) {
  const float unit = matrix.unit * (matrix.scale_dtype == DType::e4m3_pair ? 256 : 1);
  return matrix.factors ? load(matrix.factors + first) * unit : broadcast(unit);
}

inline Words levels_in(Words table, Part own, int quad) {
  return look_up_bytes(table, quad_of<DType::table4>(own.block, quad, own.index));
}

// A block's products for some rows, in as many pieces as it has scales.
template <int Scales, int Rows, int Parts, class Add>
inline void level_products(const RoundedHalves* x, const Matrix& matrix, Words table, const Part* parts, Add add) {
  unrolled<Scales>([&](auto piece) {
    Ints dots[Rows][Parts];
    unrolled<Rows, Parts>([&](auto row, auto part) {
      dots[row][part] = load_to_all(Scales == 1 ? x[row].whole.offset : x[row].half_offsets[piece]);
    });
    UNROLL for (int i = 0; i < kQuads / Scales; ++i) {
      const int quad = piece * kQuads / Scales + i;
      Words levels[Parts];
      unrolled<Parts>([&](auto part) { levels[part] = levels_in(table, parts[part], quad); });
      unrolled<Rows>([&](auto row) {
        const Ints inputs = load_to_all(x[row].whole.quads[quad]);
#ifdef SUMS_PAIRS
        unrolled<Parts>([&](auto part) { add_short_products(dots[row][part], levels[part], inputs); });
#else
        unrolled<Parts>([&](auto part) { add_byte_products(dots[row][part], levels[part], inputs); });
#endif
      });
    }
#ifdef SUMS_PAIRS
    unrolled<Rows, Parts>([&](auto row, auto part) { dots[row][part] = add_halves(dots[row][part]); });
#endif
    unrolled<Parts>([&](auto part) {
      const Floats scales = Scales == 1 ? single_scales(matrix, parts[part]) : paired_scales(parts[part], piece);
      unrolled<Rows>([&](auto row) {
        add(row, part, __builtin_convertvector(dots[row][part], Floats), scales * x[row].whole.scale);
      });
    });
  });
}

// `x` is [half of the group][row][16].
template <int Rows>
inline void add_float_levels(Floats (&sums)[Rows], const float* x, const Matrix& matrix, Words table, Part own) {
  _Pragma("GCC unroll 1") for (int half = 0; half < 2; ++half, x += Rows * kPanel) {
    Floats dots[Rows] = {};
    _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads / 2; ++quad) {
      const Words levels = levels_in(table, own, 4 * half + quad);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Floats weights = unscaled<DType::table4>(levels, i, Ints{} + kLevelBias);
        UNROLL for (int row = 0; row < Rows; ++row) add_product(dots[row], broadcast(x[row * kPanel + 4 * quad + i]), weights);
      }
    }
    const Floats scales = scales_of_half(matrix, own, half);
    UNROLL for (int row = 0; row < Rows; ++row) add_product(sums[row], dots[row], scales);
  }
}

// Between spans, y holds the sums without their factors and bias.
template <int Scales, bool Integers>
struct LevelTable {
  static constexpr int panels(int rows) { return Quantized<DType::int4, Integers>::panels(rows); }

  template <int Rows, int Panels>
  FLAT static void tile(const TileSpan& span, const Matrix& given, int first, int spacing, float* y, size_t y_stride) {
    const Matrix matrix = given;  // a local copy's fields stay in registers
    constexpr int kVectors = Panels * kPerPanel, kParts = Integers ? smaller(2, kVectors) : 1;
    const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };
    const Words table = levels_of(matrix);
    Floats sums[kVectors][Rows];
    unrolled<Rows, kVectors>([&](auto row, auto v) { sums[v][row] = span.begin ? load(y + row * y_stride + column(v)) : Floats{}; });
    const auto* x = reinterpret_cast<const RoundedHalves*>(span.x) + span.begin / kGroup * Rows;
    for_blocks<DType::table4, Panels, kParts>(span, matrix, first, spacing, [&](int input, auto v, const Part* parts) {
      if constexpr (Integers) {
        in_turns<Rows>([&](auto done, auto rows) {
          const auto add = [&](auto row, auto i, Floats dot, Floats scale) {
            sums[v + i][done + row] = multiply_add(dot, scale, sums[v + i][done + row]);
          };
          level_products<Scales, decltype(rows)::value, kParts>(x + done, matrix, table, parts, add);
        });
        if (v + kParts == kVectors) x += Rows;
      } else {
        add_float_levels(sums[v], span.x + input * Rows, matrix, table, parts[0]);
      }
    });
    unrolled<kVectors>([&](auto v) {
      const int output = first * kPanel + column(v);
      const bool is_last = span.end == matrix.depth;
      const Floats factors = is_last ? factors_of(matrix, output) : broadcast(1);
      const Floats bias = is_last && matrix.bias ? load(matrix.bias + output) : Floats{};
      unrolled<Rows>([&](auto row) { save(y + row * y_stride + column(v), multiply_add(sums[v][row], factors, bias)); });
    });
  }
};

inline void lookup_levels(const Matrix& table, int row, float* out) {
  const int lane = row % kLanes;
  const Words levels = levels_of(table);
  const float factor = factors_of(table, row - lane)[lane];
  Part own{table.panels + row / kPanel * panel_bytes(table), row % kPanel / kLanes};
  for (int k = 0; k < padded(table.inputs); ++k) out[k] = 0;
  for (int first = 0; first < table.depth; first += kGroup, own.block += block_bytes(table)) {
    for (int i = 0; i < kGroup; ++i) {
      const int input = input_at(table, first + i);
      const float level = unscaled<DType::table4>(levels_in(levels, own, i / 4), i % 4, Ints{} + kLevelBias)[lane];
      if (input >= 0) out[input] = level * (scales_of_half(table, own, i / 16)[lane] * factor);
    }
  }
}
