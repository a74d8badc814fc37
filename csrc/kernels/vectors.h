// Vector helpers over the few primitives that an instruction set's header gives.
#pragma once

#define UNROLL _Pragma("GCC unroll 24")

constexpr int kPerPanel = kPanel / kLanes;

template <class T>
constexpr T smaller(T a, T b) { return b < a ? b : a; }
template <class T>
constexpr T larger(T a, T b) { return b > a ? b : a; }

// How many panels a tile of `rows` can cover with its sums in registers: 4, 2 or 1.
constexpr int panels_for(int rows) {
  const int fit = kAccumulators / (rows * kPerPanel);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

template <int N>
struct Constant {
  static constexpr int value = N;
  constexpr operator int() const { return N; }
};

// A loop that is unrolled before GCC decides which arrays live in registers. UNROLL can come too late for that.
// The function that has it must be FLAT.
#define FLAT __attribute__((noinline, flatten))
template <int Count, class Body>
inline void unrolled(Body body) {
  if constexpr (Count > 0) unrolled<Count - 1>(body), body(Constant<Count - 1>{});
}
template <int Outer, int Inner, class Body>
inline void unrolled(Body body) {
  unrolled<Outer * Inner>([&](auto i) { body(Constant<i / Inner>{}, Constant<i % Inner>{}); });
}

// Calls `body` with `count` (1 to Max) as a compile-time constant.
template <int Max, class Body>
inline void with_constant(int count, Body body) {
  if (count == Max) return body(Constant<Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(count, body);
}

inline Floats load(const void* p) {
  Floats v;
  memcpy(&v, p, sizeof v);
  return v;
}

inline void save(float* p, Floats v) { memcpy(p, &v, sizeof v); }

inline Floats lane_numbers() {
  Floats v;
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane;
  return v;
}

inline Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Within 2 ulp. Results under e^-70 become 0, which keeps slow subnormals out of later products.
inline Floats exponential(Floats x) {
  const Floats bounded = smaller(larger(x, broadcast(-70.f)), broadcast(88.f));
  const Floats shifted = multiply_add(bounded, broadcast(1.44269504f), broadcast(kRounder));
  const Floats n = shifted - kRounder;
  // ln 2 in two parts, the first exact in a product with n.
  const Floats r = multiply_add(n, broadcast(2.12194440e-4f), multiply_add(n, broadcast(-0.693359375f), bounded));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = broadcast(1.f / 5040);
  UNROLL for (float coefficient : kTaylor) series = multiply_add(series, r, broadcast(coefficient));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -70.f ? Floats{} : series * power;
}
