// Integer dot products without VNNI: neighbours' products are first added in 16 bits, which saturate.
#pragma once

#define SUMS_PAIRS
constexpr int kCodeBias = 0;

inline Floats swap_neighbours(Floats v) {
  asm("vpermilps $0xb1, %0, %0" : "+v"(v));
  return v;
}

inline Ints short_products(Words codes, const Ints& inputs) {
  Ints products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(codes), "vm"(inputs));
  return products;
}

// Two 16-bit sums in each lane become one of 32.
inline Ints add_halves(Ints shorts) {
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(shorts) : "v"(Ints{} + 0x10001));
  return shorts;
}

inline void add_short_products(Ints& shorts, Words codes, const Ints& inputs) {
  Ints held = shorts;
  asm volatile("vpaddw %1, %0, %0" : "+v"(held) : "v"(short_products(codes, inputs)));
  shorts = held;
}

inline void add_byte_products(Ints& sum, Words codes, const Ints& inputs) {
  Ints held = sum;
  asm volatile("vpaddd %1, %0, %0" : "+v"(held) : "v"(add_halves(short_products(codes, inputs))));
  sum = held;
}
