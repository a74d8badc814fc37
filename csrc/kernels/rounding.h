// Quantizing weights. Each lane works on its own group, with no fused operations, so that every
// instruction set gives the bits of the twin in quantization/rounding.py.
#pragma once

inline Floats nearest_within(Floats x, float low, float high) {
  return smaller(larger(x, broadcast(low)), broadcast(high)) + kRounder - kRounder;
}

inline Floats inverse_of(Floats scale) { return magnitude(scale) > 1e-30f ? 1.f / scale : Floats{}; }

// The nearest codes and levels of an integer format or a table, for four inputs at a time.
struct Levels {
  int middle;
  bool is_table;
  Words levels = {}, starts = {};  // of a table, by code. Each level's range starts at one of 128 cells, of half a unit.

  explicit Levels(const Rounding& rounding) : middle(1 << (code_bits(rounding.kind) - 1)), is_table(rounding.levels) {
    if (!is_table) return;
    uint8_t cells[16] = {};
    for (int code = 1; code < 16; ++code) cells[code] = rounding.levels[code - 1] + rounding.levels[code] + 64;
    levels = byte_table(rounding.levels), starts = byte_table(cells);
  }

  Words codes(const Floats* x, Floats inverse) const {
    Words quad = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const Floats scaled = x[i] * inverse;
      const Floats whole = is_table ? nearest_within(scaled * 2.f - 0.5f, -64, 63) + (kRounder + 64)
                                    : nearest_within(scaled, -middle, middle - 1) + (kRounder + middle);
      quad |= ((Words)whole & 0xff) << 8 * i;
    }
    if (!is_table) return quad;
    Bytes found = {};
    UNROLL for (uint8_t step = 8; step; step /= 2) {
      found += (Bytes)((Bytes)quad >= (Bytes)look_up_bytes(starts, (Words)(found + step))) & step;
    }
    return (Words)found;
  }

  Words signed_levels(Words codes) const {
    return is_table ? look_up_bytes(levels, codes) : (Words)((Bytes)codes - uint8_t(middle));
  }
};

// Tries each target for the extreme value, and takes the least-squares scale of the best. Large weights count for more.
inline Floats searched_scale(const Floats (&x)[kGroup], Floats extreme, const Rounding& rounding, const Levels& levels) {
  const Floats inverse = inverse_of(extreme);
  Floats best_fit = {}, best_scale = {};
  for (int target = 0; target < rounding.target_count; ++target) {
    Floats products = {}, squares = {};
    for (int first = 0; first < kGroup; first += 4) {
      const Words quad = levels.signed_levels(levels.codes(x + first, inverse * rounding.targets[target]));
      UNROLL for (int i = 0; i < 4; ++i) {
        const Floats level = as_floats((Ints)(quad << (24 - 8 * i)) >> 24), value = x[first + i] * inverse;
        const Floats weighted = magnitude(value) * level;
        products += weighted * value, squares += weighted * level;
      }
    }
    const Floats scale = products / larger(squares, broadcast(1)), fit = scale * products;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = larger(best_fit, fit);
  }
  return best_scale * extreme;
}

void quantize(const float* values, size_t groups, const Rounding& rounding, uint8_t* codes, uint16_t* scales) {
  const DType kind = rounding.kind;
  const Levels levels(rounding);
  const int bits = code_bits(kind), low_bits = bits == 8 ? 8 : 4, high_bits = bits - low_bits;
  for (size_t first = 0; first < groups; first += kLanes) {
    const int count = smaller<size_t>(kLanes, groups - first);
    Floats x[kGroup] = {}, extreme = {}, poison = {};
    for (int lane = 0; lane < count; ++lane) {
      for (int i = 0; i < kGroup; ++i) x[i][lane] = values[(first + lane) * kGroup + i];
    }
    for (const Floats& value : x) {
      extreme = magnitude(value) > magnitude(extreme) ? value : extreme;
      poison += value * 0.f;
    }
    Floats scale = rounding.target_count ? searched_scale(x, extreme, rounding, levels) : magnitude(extreme) / largest_value(kind);
    scale += poison;  // a weight that is not finite must show in the results
    for (int lane = 0; lane < count; ++lane) scales[first + lane] = BFloat16::round(scale[lane]);
    for (int lane = 0; lane < count; ++lane) scale[lane] = float_of(uint32_t(scales[first + lane]) << 16);

    const Floats inverse = inverse_of(scale);
    Words words[kQuads] = {};
    for (int index = 0; index < kQuads; ++index) {
      Words quad = {};
      if (kind != DType::fp8) quad = levels.codes(x + 4 * index, inverse);
      for (int i = 0; kind == DType::fp8 && i < 4; ++i) quad |= (Float8::codes(x[4 * index + i] * inverse) & 0xff) << 8 * i;
      const auto put = [&](Words* plane, int width, Words fields) {
        plane[index % width] |= (fields & 0x01010101u * ((1 << width) - 1)) << index / width * width;
      };
      put(words, low_bits, quad);
      if (high_bits) put(words + low_bits, high_bits, quad >> low_bits);
    }
    for (int lane = 0; lane < count; ++lane) {
      for (int word = 0; word < bits; ++word) {
        const uint32_t fields = words[word][lane];
        memcpy(codes + (first + lane) * code_bytes(kind) + 4 * word, &fields, 4);
      }
    }
  }
}
