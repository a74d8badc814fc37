// y = x W' + bias on quantized weights: by integer dot products on rounded inputs, or else in floats.
#pragma once

constexpr int kQuads = kGroup / 4;

using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));

#ifdef SUMS_PAIRS
constexpr bool kSumsPairs = true;
#else
constexpr bool kSumsPairs = false;
#endif

inline Ints load_to_all(const int32_t& value) {
#ifdef __AVX2__
  Ints all;
  asm volatile("vpbroadcastd %1, %0" : "=v"(all) : "m"(value));  // GCC would copy registers, or go through a scalar one
  return all;
#else
  return Ints{} + value;
#endif
}

// For `look_up_bytes`, from 16 of them.
inline Words byte_table(const void* bytes) {
  uint32_t words[4];
  memcpy(words, bytes, sizeof words);
  Words table = {};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = words[lane % 4];
  return table;
}

// One row's inputs of one group. A packed tile is [group][row] of these.
struct RoundedGroup {
  int32_t quads[kQuads];
  float scale;
  int32_t offset;  // where the dot product starts, or with zero points the sum of the inputs
};
static_assert(sizeof(RoundedGroup) == 10 * sizeof(float), "as in packed_floats");

// What the codes of 16 outputs are multiplied by, and what is first taken from them.
inline Floats scales_of(const Matrix& matrix, const char* block, int part) {
  const char* scales = block + code_bytes(matrix.dtype) * kPanel;
  if (matrix.scale_dtype == DType::float32) return load(scales + 4 * part * kLanes);
  const auto* shorts = reinterpret_cast<const uint16_t*>(scales) + part * kLanes;
  return matrix.scale_dtype == DType::bfloat16 ? BFloat16::read(shorts) : Float16::read(shorts);
}

inline Ints zeros_of(const Matrix& matrix, const char* block, int part) {
  if (!matrix.has_zeros) return Ints{} + middle_code(matrix.dtype);
  return load_signed_bytes(block + block_bytes(matrix) - kPanel + part * kLanes) & 0xff;
}

// In each lane, one output's codes for four inputs.
template <DType Kind>
inline Words quad_of(const char* block, int quad, int part) {
  if constexpr (code_bytes(Kind) == kGroup) return (Words)load(block + 4 * (quad * kPanel + part * kLanes));
  const Words both = (Words)load(block + 4 * (quad % 4 * kPanel + part * kLanes));
  return (quad < 4 ? both : both >> 4) & 0x0f0f0f0f;
}

template <DType Kind>
inline Floats unscaled(Words quad, int input, Ints zeros) {
  if constexpr (Kind == DType::fp8) return Float8::widen((Ints)(quad << (24 - 8 * input)) >> 24);
  return __builtin_convertvector((Ints)(quad >> 8 * input & 0xff) - zeros, Floats);
}

template <class Body>
inline void with_kind(DType dtype, Body body) {
  if (dtype == DType::int4) return body(Constant<int(DType::int4)>{});
  return dtype == DType::int8 ? body(Constant<int(DType::int8)>{}) : body(Constant<int(DType::fp8)>{});
}

inline void round_group(const float* x, const Matrix& matrix, RoundedGroup& out) {
  Floats largest = {}, poison = {};
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats v = load(x + i);
    largest = larger(largest, magnitude(v));
#ifdef SUMS_PAIRS
    // Bounding each pair's sum too keeps its products within 16 bits, for any codes.
    if (matrix.dtype == DType::int8) largest = larger(largest, magnitude(v + swap_neighbours(v)));
#endif
    poison = multiply_add(v, Floats{}, poison);
  }
  const float scale = max_lanes(largest) * (1.f / 127);
  const Floats inverse = broadcast(scale > 1e-30f ? 1.f / scale : 0.f);
  Floats sum = poison;
  UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats shifted = multiply_add(load(x + i), inverse, broadcast(kRounder));
    save_low_bytes(reinterpret_cast<char*>(out.quads) + i, (Words)shifted);
    sum += shifted - kRounder;
  }
  const float total = sum_lanes(sum);
  const bool is_finite = total == total;
  out.scale = is_finite ? scale : total;
  out.offset = (is_finite ? int(total) : 0) * (matrix.has_zeros ? 1 : kCodeBias - middle_code(matrix.dtype));
}

// One vector of a block's outputs.
struct Part {
  const char* block;
  int index;
};

// A block's products for some rows. Its parts share each load of x, which would otherwise be the bottleneck.
template <DType Kind, int Rows, int Parts, class Add>
inline void integer_products(const RoundedGroup* x, const Matrix& matrix, const Part* parts, Add add) {
  constexpr bool kInShorts = kSumsPairs && Kind == DType::int4;  // a whole group's sum fits in 16 bits
  Ints dots[Rows][Parts], shorts[Rows][Parts];
  const auto start = [&] {
    unrolled<Rows, Parts>([&](auto row, auto part) { dots[row][part] = load_to_all(x[row].offset); });
    if (__builtin_expect(!matrix.has_zeros, 1)) return;
    unrolled<Parts>([&](auto part) {
      const Ints factor = kCodeBias - zeros_of(matrix, parts[part].block, parts[part].index);
      unrolled<Rows>([&](auto row) { dots[row][part] *= factor; });
    });
  };
  kInShorts ? unrolled<Rows, Parts>([&](auto row, auto part) { shorts[row][part] = Ints{}; }) : start();
  UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    Words codes[Parts];
    unrolled<Parts>([&](auto part) { codes[part] = quad_of<Kind>(parts[part].block, quad, parts[part].index); });
    unrolled<Rows>([&](auto row) {
      const Ints inputs = load_to_all(x[row].quads[quad]);
      unrolled<Parts>([&](auto part) {
#ifdef SUMS_PAIRS
        if constexpr (kInShorts) add_short_products(shorts[row][part], codes[part], inputs);
#endif
        if constexpr (!kInShorts) add_byte_products(dots[row][part], codes[part], inputs);
      });
    });
  }
#ifdef SUMS_PAIRS
  if constexpr (kInShorts) {
    start();
    unrolled<Rows, Parts>([&](auto row, auto part) { dots[row][part] += add_halves(shorts[row][part]); });
  }
#endif
  unrolled<Parts>([&](auto part) {
    const Floats scales = scales_of(matrix, parts[part].block, parts[part].index);
    unrolled<Rows>([&](auto row) { add(row, part, __builtin_convertvector(dots[row][part], Floats), scales * x[row].scale); });
  });
}

// `x` is [half of the group][row][16].
template <DType Kind, int Rows>
__attribute__((always_inline)) inline void add_float_products(Floats (&sums)[Rows], const float* x,
                                                              const Matrix& matrix, Part own) {
  const auto [block, part] = own;
  const Ints zeros = zeros_of(matrix, block, part);
  Floats dots[Rows] = {};
  _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
    const Words codes = quad_of<Kind>(block, quad, part);
    const float* inputs = x + quad / 4 * Rows * kPanel + quad % 4 * 4;
    UNROLL for (int i = 0; i < 4; ++i) {
      const Floats weights = unscaled<Kind>(codes, i, zeros);
      UNROLL for (int row = 0; row < Rows; ++row) add_product(dots[row], broadcast(inputs[row * kPanel + i]), weights);
    }
  }
  const Floats scales = scales_of(matrix, block, part);
  UNROLL for (int row = 0; row < Rows; ++row) add_product(sums[row], dots[row], scales);
}

// For each group of the span, calls `body` with its first input and every run of `Parts` vectors of the tile.
template <DType Kind, int Panels, int Parts, class Body>
inline void for_blocks(const TileSpan& span, const Matrix& matrix, int first, int spacing, Body body) {
  constexpr int kLines = code_bytes(Kind) * kPanel / 64 + 1;
  const size_t step = block_bytes(matrix), apart = spacing * panel_bytes(matrix);
  const char* block = matrix.panels + first * panel_bytes(matrix) + span.begin / kGroup * step;
  const bool prefetches = span.is_first;
  for (int input = span.begin, end = span.end; input < end; input += kGroup, block += step) {
    unrolled<Panels * kPerPanel / Parts>([&](auto set) {
      constexpr int kFirst = set * Parts;
      Part parts[Parts];
      unrolled<Parts>([&](auto i) { parts[i] = {block + (kFirst + i) / kPerPanel * apart, (kFirst + i) % kPerPanel}; });
      if (prefetches) {
        unrolled<Parts, kLines>([&](auto i, auto line) {
          if (parts[i].index == 0) __builtin_prefetch(parts[i].block + line * 64 + 4 * kPrefetchBytes / Panels, 0, 2);
        });
      }
      body(input, Constant<kFirst>{}, parts);
    });
  }
}

// Calls `body` with a first row and a count, for as many rows at once as have room for their products in registers.
template <int Rows, class Body>
inline void in_turns(Body body) {
  constexpr int kAtOnce = 4 * Rows > kAccumulators ? (Rows + 1) / 2 : Rows;
  body(Constant<0>{}, Constant<kAtOnce>{});
  if constexpr (kAtOnce < Rows) body(Constant<kAtOnce>{}, Constant<Rows - kAtOnce>{});
}

template <DType Kind, bool Integers>
struct Quantized {
  static constexpr int panels(int rows) { return Integers ? larger(panels_for(2 * rows), 2 / kPerPanel) : rows == 1 ? 2 : 1; }

  template <int Rows, int Panels>
  FLAT static void tile(const TileSpan& span, const Matrix& given, int first, int spacing, float* y,
                                             size_t y_stride) {
    const Matrix matrix = given;  // a local copy's fields stay in registers
    constexpr int kVectors = Panels * kPerPanel, kParts = Integers ? smaller(2, kVectors) : 1;
    const auto column = [&](int v) { return v / kPerPanel * spacing * kPanel + v % kPerPanel * kLanes; };
    const float* bias = matrix.bias ? matrix.bias + first * kPanel : nullptr;
    Floats sums[kVectors][Rows];
    unrolled<Rows, kVectors>([&](auto row, auto v) {
      const float* earlier = span.begin ? y + row * y_stride : bias;
      sums[v][row] = earlier ? load(earlier + column(v)) : Floats{};
    });
    const auto* x = reinterpret_cast<const RoundedGroup*>(span.x) + span.begin / kGroup * Rows;
    for_blocks<Kind, Panels, kParts>(span, matrix, first, spacing, [&](int input, auto v, const Part* parts) {
      if constexpr (Integers) {
        in_turns<Rows>([&](auto done, auto rows) {
          const auto add = [&](auto row, auto i, Floats dot, Floats scale) {
            sums[v + i][done + row] = multiply_add(dot, scale, sums[v + i][done + row]);
          };
          integer_products<Kind, decltype(rows)::value, kParts>(x + done, matrix, parts, add);
        });
        if (v + kParts == kVectors) x += Rows;
      } else {
        add_float_products<Kind>(sums[v], span.x + input * Rows, matrix, parts[0]);
      }
    });
    unrolled<Rows, kVectors>([&](auto row, auto v) { save(y + row * y_stride + column(v), sums[v][row]); });
  }
};

inline void lookup_quantized(const Matrix& table, int row, float* out) {
  const int part = row % kPanel / kLanes, lane = row % kLanes;
  const char* block = table.panels + row / kPanel * panel_bytes(table);
  for (int k = 0; k < padded(table.inputs); ++k) out[k] = 0;
  with_kind(table.dtype, [&](auto kind) {
    constexpr DType kKind = DType(decltype(kind)::value);
    for (int first = 0; first < table.depth; first += kGroup, block += block_bytes(table)) {
      const float scale = scales_of(table, block, part)[lane];
      const Ints zeros = zeros_of(table, block, part);
      for (int i = 0; i < kGroup; ++i) {
        const int input = input_at(table, first + i);
        if (input >= 0) out[input] = unscaled<kKind>(quad_of<kKind>(block, i / 4, part), i % 4, zeros)[lane] * scale;
      }
    }
  });
}
