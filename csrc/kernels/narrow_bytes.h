// Between bytes and lanes, where the compiler's own code is good enough.
#pragma once

inline Ints load_signed_bytes(const void* p) {
  int8_t __attribute__((vector_size(kLanes))) bytes;
  memcpy(&bytes, p, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
}

inline void save_low_bytes(void* p, Words v) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(v, Bytes);
  memcpy(p, &bytes, sizeof bytes);
}
