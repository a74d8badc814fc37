// Quantizing weights. Each lane works on its own group, with no fused operations, so that every
// instruction set gives the bits of the twin in quantization/rounding.py.
#pragma once

inline Floats nearest_within(Floats x, float low, float high) {
  return smaller(larger(x, broadcast(low)), broadcast(high)) + kRounder - kRounder;
}

inline Floats inverse_of(Floats scale) { return magnitude(scale) > 1e-30f ? 1.f / scale : Floats{}; }

// Tries several places for the extreme value, and takes the least-squares scale of the best.
inline Floats int4_scale(const Floats (&x)[kGroup], Floats extreme) {
  Floats best_fit = {}, best_scale = {};
  for (int quarters = 27; quarters <= 35; ++quarters) {
    const Floats inverse = inverse_of(extreme) * (quarters * -0.25f);
    Floats products = {}, squares = {};
    for (const Floats& value : x) {
      const Floats level = nearest_within(value * inverse, -8, 7);
      products += value * level;
      squares += level * level;
    }
    const Floats scale = products / larger(squares, broadcast(1)), fit = scale * products;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = larger(best_fit, fit);
  }
  return best_scale;
}

void quantize(const float* values, size_t groups, DType kind, uint8_t* codes, uint16_t* scales) {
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
    Floats scale = kind == DType::int4 ? int4_scale(x, extreme) : magnitude(extreme) / largest_value(kind);
    scale += poison;  // a weight that is not finite must show in the results
    for (int lane = 0; lane < count; ++lane) scales[first + lane] = BFloat16::round(scale[lane]);
    for (int lane = 0; lane < count; ++lane) scale[lane] = float_of(uint32_t(scales[first + lane]) << 16);

    const Floats inverse = inverse_of(scale);
    const int middle = middle_code(kind);
    Words words[kQuads] = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats scaled = x[i] * inverse;
      const Words code = kind == DType::fp8 ? Float8::codes(scaled)
                                            : (Words)(nearest_within(scaled, -middle, middle - 1) + (kRounder + middle));
      const bool is_high = kind == DType::int4 && i >= kGroup / 2;
      words[is_high ? i / 4 - 4 : i / 4] |= (code & (kind == DType::int4 ? 15 : 255)) << (i % 4 * 8 + is_high * 4);
    }
    for (int lane = 0; lane < count; ++lane) {
      for (int word = 0; word < code_bytes(kind) / 4; ++word) {
        const uint32_t bits = words[word][lane];
        memcpy(codes + (first + lane) * code_bytes(kind) + 4 * word, &bits, 4);
      }
    }
  }
}
