// Armv8.2 with dot products.
#pragma once

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;  // of 32 registers
constexpr int kTileRows = 6;

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats broadcast(float x) { return vdupq_n_f32(x); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline void add_product(Floats& sum, Floats a, Floats b) { sum = vfmaq_f32(sum, a, b); }
inline uint16x4_t load_shorts(const void* p) { return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p))); }
inline Words load_widened(const void* p) { return vmovl_u16(load_shorts(p)); }
inline Floats load_float16(const void* p) { return vcvt_f32_f16(vreinterpret_f16_u16(load_shorts(p))); }
inline float sum_lanes(Floats v) { return vaddvq_f32(v); }
inline float max_lanes(Floats v) { return vmaxnmvq_f32(v); }

#include "narrow_bytes.h"

inline Words look_up_bytes(Words table, Words indices) { return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices); }

constexpr int kCodeBias = 128;  // both sides are signed
inline void add_byte_products(Ints& sum, Words codes, Ints inputs) {
  sum = vdotq_s32(sum, (int8x16_t)(codes ^ 0x80808080), (int8x16_t)inputs);
}
