// The system's headers, for the files that are compiled once for each instruction set. Everything in those has internal
// linkage and uses no templates of the standard library: the linker could otherwise hand an AVX-512 copy to code that
// must run anywhere.
#pragma once

#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
