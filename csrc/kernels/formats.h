// The storage formats: how each is read as floats and written from them.
#pragma once

inline uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float float_of(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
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

// The 8-bit formats come with a scale, which brings the values within this.
constexpr float largest_value(DType kind) { return kind == DType::fp8 ? 448 : 127; }

struct Int8 {
  using Item = int8_t;
  static Floats read(const Item* p) { return __builtin_convertvector(load_signed_bytes(p), Floats); }
  static Item round(float x) { return bits_of(x + kRounder); }
};

// E4M3, without its NaN.
struct Float8 {
  using Item = int8_t;
  // From sign-extended codes. Reading a subnormal as a normal gives f, and its value is then 2f - 2^-6 < f.
  static Floats widen(Ints codes) {
    const Floats normal = (Floats)(((Words)codes << 20 & 0x07f00000) + (120 << 23));
    const Floats value = smaller(normal, multiply_add(normal, broadcast(2), broadcast(-0x1p-6f)));
    return (Floats)((Words)value | ((Words)codes & 0x80000000));
  }
  static Words codes(Floats x) {
    const Floats size = smaller(magnitude(x), broadcast(448));
    const Words normal = ((Words)size - (120 << 23) + 0x7ffff + ((Words)size >> 20 & 1)) >> 20;
    const Words subnormal = (Words)(size * 512.f + kRounder) & 15;
    return (size < 0x1p-6f ? subnormal : normal) | ((Words)x >> 24 & 0x80);
  }
  static Floats read(const Item* p) { return widen(load_signed_bytes(p)); }
  static Item round(float x) { return codes(broadcast(x))[0]; }
};

template <class Format>
constexpr bool kScaled = sizeof(typename Format::Item) == 1;

template <class Body>
inline void with_format(DType dtype, Body body) {
  if (dtype == DType::float32) return body(Float32{});
  return dtype == DType::bfloat16 ? body(BFloat16{}) : body(Float16{});
}

template <class Body>
inline void with_cache_format(DType dtype, Body body) {
  if (!is_quantized(dtype)) return with_format(dtype, body);
  return dtype == DType::int8 ? body(Int8{}) : body(Float8{});
}
