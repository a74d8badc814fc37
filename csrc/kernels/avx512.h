#pragma once

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;  // of 32 registers
constexpr int kTileRows = 12;

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

inline Floats broadcast(float x) { return _mm512_set1_ps(x); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// In assembly, or GCC moves the sums between registers and spills some.
inline void add_product(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
inline __m256i load_shorts(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
// The masked forms compile to the same instructions, without GCC 12's false "uninitialized" warnings.
inline Words load_widened(const void* p) { return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, load_shorts(p)); }
inline Floats load_float16(const void* p) { return _mm512_maskz_cvtph_ps(0xffff, load_shorts(p)); }
