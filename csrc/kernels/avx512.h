#pragma once

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // of 32 registers
constexpr int kTileRows = 12;

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats broadcast(float x) { return _mm512_set1_ps(x); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// In assembly, or GCC moves the sums between registers and spills some. An array's item as the operand
// would keep the array in memory.
inline void add_product(Floats& sum, Floats a, Floats b) {
  Floats held = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
}
inline __m256i load_shorts(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
// The masked forms compile to the same instructions, without GCC 12's false "uninitialized" warnings.
inline Words load_widened(const void* p) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load_shorts(p)); }
inline Floats load_float16(const void* p) { return _mm512_maskz_cvtph_ps(0xffff, load_shorts(p)); }

#include "x86_lanes.h"

template <int Half>
inline __m256 half_of(Floats v) { return _mm512_maskz_extractf32x8_ps(0xff, v, Half); }
inline float sum_lanes(Floats v) { return sum_of_eight(half_of<0>(v) + half_of<1>(v)); }
inline float max_lanes(Floats v) { return max_of_eight(_mm256_max_ps(half_of<0>(v), half_of<1>(v))); }

inline Ints load_signed_bytes(const void* p) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(static_cast<const __m128i*>(p)));
}
inline void save_low_bytes(void* p, Words v) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v));
}
inline Words look_up_bytes(Words table, Words indices) { return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }

#ifdef __AVX512VNNI__
constexpr int kCodeBias = 0;
inline void add_byte_products(Ints& sum, Words codes, Ints inputs) {
  Ints held = sum;
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(held) : "v"(codes), "v"(inputs));
  sum = held;
}
#else
#include "x86_pairs.h"
#endif
