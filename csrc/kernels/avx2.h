#pragma once

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;  // of 16 registers
constexpr int kTileRows = 6;

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats broadcast(float x) { return _mm256_set1_ps(x); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// In assembly, or GCC moves the sums between registers and spills some. An array's item as the operand
// would keep the array in memory.
inline void add_product(Floats& sum, Floats a, Floats b) {
  Floats held = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
}
inline __m128i load_shorts(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline Words load_widened(const void* p) { return (Words)_mm256_cvtepu16_epi32(load_shorts(p)); }
inline Floats load_float16(const void* p) { return _mm256_cvtph_ps(load_shorts(p)); }

#include "x86_lanes.h"

inline float sum_lanes(Floats v) { return sum_of_eight(v); }
inline float max_lanes(Floats v) { return max_of_eight(v); }

inline Ints load_signed_bytes(const void* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p)));
}
inline void save_low_bytes(void* p, Words v) {
  const __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(static_cast<__m128i*>(p),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
inline Words look_up_bytes(Words table, Words indices) { return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices); }

#include "x86_pairs.h"
