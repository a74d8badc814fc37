// The compiler's generic vectors: SSE2 on x86-64, NEON on older aarch64, scalars elsewhere.
#pragma once

constexpr int kLanes = 4;
constexpr int kAccumulators = 8;
constexpr int kTileRows = 2;

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats broadcast(float x) { return Floats{x, x, x, x}; }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline void add_product(Floats& sum, Floats a, Floats b) { sum += a * b; }

inline Words load_widened(const void* p) {
  uint16_t __attribute__((vector_size(8))) shorts;
  memcpy(&shorts, p, sizeof shorts);
  return __builtin_convertvector(shorts, Words);
}

inline Floats load_float16(const void* p) {
  const Words bits = load_widened(p), magnitude = bits & 0x7fff;
  // Moving the bits into place leaves the exponent 112 too low, for subnormals too.
  const Words finite = (Words)((Floats)(magnitude << 13) * 0x1p112f);
  const Words special = (Words)(magnitude >= 0x7c00) & 0x7f800000;
  return (Floats)(finite | special | (bits & 0x8000) << 16);
}

inline float sum_lanes(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
inline float max_lanes(Floats v) { return fmaxf(fmaxf(v[0], v[2]), fmaxf(v[1], v[3])); }

#include "narrow_bytes.h"

// Each byte of `indices` is below 16, and the table's first 16 bytes repeat to fill it.
inline Words look_up_bytes(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
  return (Words)found;
}

// Adds, in each lane, four products of an unsigned code less kCodeBias with a signed input.
constexpr int kCodeBias = 0;
inline void add_byte_products(Ints& sum, Words codes, Ints inputs) {
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(codes >> shift & 0xff) * int8_t(inputs[0] >> shift);
}
