// AVX-512 with bfloat16 dot products: twice the rate, but a linear's inputs are rounded to bfloat16.
#pragma once

#include "avx512.h"

inline void save_pairs(float* p, Floats v) {
  _mm256_storeu_ps(p, (__m256)_mm512_maskz_cvtneps_pbh(0xffff, v));
}

// Each lane of `a` and `b` holds two bfloat16 values. The sum is fp32.
inline Floats multiply_add_pairs(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
