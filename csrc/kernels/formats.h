// The three storage formats: how each is read as floats and written from them.
#pragma once

inline uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// `read` takes consecutive items. `read_packed` takes vector `part` of input `odd` (0 or 1) from
// a pair of inputs in a Matrix panel.
struct Float32 {
  using Item = float;
  static Floats read(const Item* p) { return load(p); }
  static Floats read_packed(const Item* pair, int odd, int part) { return read(pair + odd * kPanel + part * kLanes); }
  static Item round(float x) { return x; }
};

struct BFloat16 {
  using Item = uint16_t;
  static Floats read(const Item* p) { return (Floats)(load_widened(p) << 16); }
  static Floats read_packed(const Item* pair, int odd, int part) {
    const Words both = (Words)load(pair + 2 * part * kLanes);
    return (Floats)(odd ? both & 0xffff0000 : both << 16);
  }
  static Item round(float x) {
    const uint32_t bits = bits_of(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Item = uint16_t;
  static Floats read(const Item* p) { return load_float16(p); }
  static Floats read_packed(const Item* pair, int odd, int part) { return read(pair + odd * kPanel + part * kLanes); }
  static Item round(float x) {
    const uint32_t sign = bits_of(x) >> 16 & 0x8000, bits = bits_of(fabsf(x));
    if (!(fabsf(x) < 65520.f)) return sign | (x != x ? 0x7e00 : 0x7c00);
    // A subnormal's last place is 2^-24, as is that of a float near 0.5: the sum does the rounding.
    if (fabsf(x) < 0x1p-14f) return sign | (bits_of(fabsf(x) + 0.5f) - bits_of(0.5f));
    return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  }
};

template <class Body>
inline void with_format(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32: return body(Float32{});
    case DType::bfloat16: return body(BFloat16{});
    case DType::float16: return body(Float16{});
  }
}
