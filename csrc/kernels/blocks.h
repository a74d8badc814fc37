// Reading the blocks of a quantized matrix: their codes as bytes, and their scales as floats.
#pragma once

constexpr int kQuads = kGroup / 4;

using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));

// For `look_up_bytes`, from 16 of them.
inline Words byte_table(const void* bytes) {
  uint32_t words[4];
  memcpy(words, bytes, sizeof words);
  Words table = {};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = words[lane % 4];
  return table;
}

inline Words levels_of(const Matrix& matrix) { return matrix.levels ? byte_table(matrix.levels) : Words{}; }

// One vector of a block's outputs.
struct Part {
  const char* block;
  int index;
  const char* panel = nullptr;
  int output = 0;  // the first
};

// A quad's field of a plane that is `Width` bits wide, moved to bit `To` of each byte.
template <int Width, int To>
inline Words field_of(const char* plane, int quad) {
  const Words words = (Words)load(plane + quad % Width * 4 * kPanel);
  if constexpr (Width == 8) return words;
  const int from = quad / Width * Width;
  return (from >= To ? words >> (from - To) : words << (To - from)) & (0x01010101u * ((1 << Width) - 1) << To);
}

// In each lane, one output's levels for four inputs, with the matrix's `zero` added.
template <DType Kind>
inline Words quad_of(Part own, int quad, Words table = Words{}) {
  constexpr int kBits = code_bits(Kind), kLow = kBits == 8 ? 8 : kBits >= 4 ? 4 : 2;
  const char* plane = own.block + 4 * own.index * kLanes;
  Words codes = field_of<kLow, 0>(plane, quad);
  if constexpr (kBits > kLow) codes |= field_of<kBits - kLow, kLow>(plane + kLow * 4 * kPanel, quad);
  return Kind == DType::table4 ? look_up_bytes(table, codes) : codes;
}

inline Floats as_floats(Ints v) { return __builtin_convertvector(v, Floats); }

inline Floats float_scales(Scales type, const char* scales, int index) {
  if (type == Scales::bfloat16) return BFloat16::read(reinterpret_cast<const uint16_t*>(scales) + index * kLanes);
  return type == Scales::float16 ? load_float16(scales + 2 * index * kLanes) : load(scales + 4 * index * kLanes);
}

// A layout of blocks that has kernels of its own.
template <DType Codes, int ScaleParts, bool Mins, bool WideTable = false>
struct Layout {
  static constexpr DType kKind = Codes;
  static constexpr int kParts = ScaleParts;
  static constexpr bool kHasMins = Mins, kIsWide = WideTable || Codes == DType::int8;
};

template <class Body>
inline void with_layout(const Matrix& matrix, Body body) {
  const bool mins = has_mins(matrix), halves = traits_of(matrix.scales).parts == 2;
  switch (matrix.dtype) {
    case DType::int2: return body(Layout<DType::int2, 2, true>{});
    case DType::int3: return body(Layout<DType::int3, 2, false>{});
    case DType::int4: return mins ? body(Layout<DType::int4, 1, true>{}) : body(Layout<DType::int4, 1, false>{});
    case DType::int5: return mins ? body(Layout<DType::int5, 1, true>{}) : body(Layout<DType::int5, 1, false>{});
    case DType::int6: return halves ? body(Layout<DType::int6, 2, false>{}) : body(Layout<DType::int6, 1, false>{});
    case DType::int8: return mins ? body(Layout<DType::int8, 1, true>{}) : body(Layout<DType::int8, 1, false>{});
    default:
      if (halves) return body(Layout<DType::table4, 2, false>{});
      return matrix.zero == 128 ? body(Layout<DType::table4, 1, false, true>{}) : body(Layout<DType::table4, 1, false>{});
  }
}

template <class Format>
struct BlockScales {
  Floats scales[Format::kParts], mins[Format::kParts];
};

template <class Format>
inline BlockScales<Format> scales_of(const Matrix& matrix, Part own, int group) {
  const char* stored = own.block + code_bytes(Format::kKind) * kPanel;
  const auto bytes = [&](int plane) { return load_signed_bytes(stored + plane * kPanel + own.index * kLanes); };
  const auto shared = [&](int plane) {
    const int planes = 1 + Format::kHasMins, at = matrix.super_block_of[group] * planes + plane;
    return load_float16(own.panel + 2 * (at * kPanel + own.index * kLanes));
  };
  BlockScales<Format> out{};
  if constexpr (Format::kParts == 2) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (Format::kKind == DType::table4) {
        out.scales[half] = Float8::widen(bytes(half));
      } else if constexpr (Format::kHasMins) {
        out.scales[half] = shared(0) * as_floats(bytes(half) & 15);
        out.mins[half] = shared(1) * as_floats(bytes(half) >> 4 & 15);
      } else {
        out.scales[half] = shared(0) * as_floats(bytes(half));
      }
    }
  } else if (Format::kHasMins && matrix.scales == Scales::k_min) {
    out.scales[0] = shared(0) * as_floats(bytes(0)), out.mins[0] = shared(1) * as_floats(bytes(1));
  } else if (Format::kHasMins && matrix.scales == Scales::float16_min) {
    out.scales[0] = load_float16(stored + 2 * own.index * kLanes);
    out.mins[0] = -load_float16(stored + 2 * (kPanel + own.index * kLanes));
  } else if (Format::kKind == DType::table4 && matrix.scales == Scales::k_scale) {
    out.scales[0] = shared(0) * as_floats(bytes(0));
  } else if (Format::kKind == DType::table4 && matrix.scales == Scales::e8m0) {
    out.scales[0] = (Floats)(((Words)bytes(0) & 0xff) << 23);
  } else {
    out.scales[0] = float_scales(matrix.scales, stored, own.index);
    if constexpr (Format::kHasMins) {
      out.mins[0] = out.scales[0] * as_floats((bytes(matrix.scales == Scales::float32 ? 4 : 2) & 0xff) - matrix.zero);
    }
  }
  if constexpr (Format::kKind == DType::table4 && !Format::kIsWide) {
    const Floats factor = matrix.factors ? load(matrix.factors + own.output) * matrix.unit : broadcast(matrix.unit);
    UNROLL for (Floats& scale : out.scales) scale *= factor;
  }
  return out;
}

inline Part part_of(const Matrix& matrix, int panel, int index, int group) {
  const char* start = matrix.panels + panel * panel_bytes(matrix);
  return {start + shared_bytes(matrix) + group * block_bytes(matrix), index, start, panel * kPanel + index * kLanes};
}

// Calls `take` with the weights of a vector of outputs for each of a group's places, without the inputs' scales.
template <class Format, class Take>
inline void widen_block(const Matrix& matrix, Part own, int group, Words table, Take take) {
  const BlockScales<Format> block = scales_of<Format>(matrix, own, group);
  UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    const Words levels = quad_of<Format::kKind>(own, quad, table);
    const int part = quad * Format::kParts / kQuads;
    UNROLL for (int i = 0; i < 4; ++i) {
      const Floats weights = as_floats((Ints)(levels >> 8 * i & 0xff) - matrix.zero) * block.scales[part];
      take(4 * quad + i, Format::kHasMins ? weights - block.mins[part] : weights);
    }
  }
}

// From a table of 16, by the low four bits of each lane.
inline Floats look_up_floats(const float* table, Words codes) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, load(table));
#else
  Floats values = {};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[codes[lane] & 15];
  return values;
#endif
}

// One vector of outputs, for some groups. Each place's weights go 16 floats after the previous one's.
FLAT void widen(const Matrix& given, int panel, int index, int first_group, int groups, float* out) {
  const Matrix matrix = given;  // a local copy's fields stay in registers
  const Words table = levels_of(matrix);
  Part own = part_of(matrix, panel, index, first_group);
  const size_t step = block_bytes(matrix);
  if (matrix.dtype == DType::fp8) {
    for (int group = 0; group < groups; ++group, own.block += step) {
      const Floats scales = float_scales(matrix.scales, own.block + kGroup * kPanel, index);
      for (int i = 0; i < kGroup; ++i, out += kPanel) {
        save(out, Float8::widen((Ints)(quad_of<DType::fp8>(own, i / 4) << (24 - i % 4 * 8)) >> 24) * scales);
      }
    }
    return;
  }
  if (matrix.float_levels) {
    for (int group = 0; group < groups; ++group, own.block += step) {
      const Floats scales = float_scales(matrix.scales, own.block + code_bytes(DType::int4) * kPanel, index);
      for (int i = 0; i < kGroup; ++i, out += kPanel) {
        save(out, look_up_floats(matrix.float_levels, quad_of<DType::int4>(own, i / 4) >> i % 4 * 8) * scales);
      }
    }
    return;
  }
  with_layout(matrix, [&](auto format) {
    for (int group = first_group; group < first_group + groups; ++group, own.block += step, out += kGroup * kPanel) {
      for (size_t line = 0; index == 0 && line < step; line += 64) __builtin_prefetch(own.block + line + 4096, 0, 2);
      widen_block<decltype(format)>(matrix, own, group, table, [&](int i, Floats weights) { save(out + i * kPanel, weights); });
    }
  });
}
