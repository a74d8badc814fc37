// Activation functions. Those that large models use are vector code; the rest go lane by lane.
#pragma once

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }
inline Floats soft_cap(Floats x, float cap) { return cap * (2.f * sigmoid(x * (2.f / cap)) - 1.f); }  // cap tanh(x / cap)
inline Floats clamp(Floats x, float low, float high) { return smaller(larger(x, broadcast(low)), broadcast(high)); }

// The standard normal distribution function, by Abramowitz and Stegun 7.1.26: within 1e-7.
inline Floats normal_cdf(Floats x) {
  const Floats z = larger(x, -x) * 0.70710678f;
  const Floats t = 1.f / multiply_add(z, broadcast(0.3275911f), broadcast(1.f));
  constexpr float kSeries[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Floats series = broadcast(1.061405429f);
  UNROLL for (float coefficient : kSeries) series = multiply_add(series, t, broadcast(coefficient));
  const Floats tail = 0.5f * series * t * exponential(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

inline float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

template <class Scalar>
inline auto by_lane(Scalar function) {
  return [function](Floats x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = function(x[lane]);
    return x;
  };
}

void activate(const Activation& activation, const float* gate, float* y, int count) {
  const auto apply = [=](auto function) {
    for (int i = 0; i < count; i += kLanes) {
      save(y + i, gate ? function(load(gate + i)) * load(y + i) : function(load(y + i)));
    }
  };
  const float* p = activation.parameters;
  switch (activation.function) {
    case Function::linear: return apply([](Floats x) { return x; });
    case Function::silu: return apply([](Floats x) { return x * sigmoid(x); });
    case Function::gelu: return apply([](Floats x) { return x * normal_cdf(x); });
    case Function::gelu_tanh:  // (1 + tanh u) / 2 = sigmoid(2u)
      return apply([](Floats x) { return x * sigmoid(1.5957691216f * x * (1.f + 0.044715f * x * x)); });
    case Function::quick_gelu: return apply([](Floats x) { return x * sigmoid(1.702f * x); });
    case Function::gelu_10: return apply([](Floats x) { return clamp(x * normal_cdf(x), -10, 10); });
    case Function::relu: return apply([](Floats x) { return larger(x, Floats{}); });
    case Function::relu2: return apply([](Floats x) { return larger(x, Floats{}) * x; });
    case Function::relu6: return apply([](Floats x) { return clamp(x, 0, 6); });
    case Function::leaky_relu: return apply([p](Floats x) { return x < 0.f ? x * p[0] : x; });
    case Function::hardswish: return apply([](Floats x) { return x * clamp(x + 3.f, 0, 6) / 6.f; });
    case Function::laplace: return apply([](Floats x) { return normal_cdf((x - 0.707107f) / 0.282095f); });
    case Function::sigmoid: return apply(sigmoid);
    case Function::soft_cap: return apply([p](Floats x) { return soft_cap(x, p[0]); });
    case Function::clamped_swiglu:  // p: alpha, limit
      for (int i = 0; gate && i < count; i += kLanes) save(y + i, clamp(load(y + i), -p[1], p[1]) + 1.f);
      return apply([p](Floats x) {
        x = smaller(x, broadcast(p[1]));
        return x * sigmoid(p[0] * x);
      });
    case Function::mish: return apply(by_lane([](float x) { return x * tanhf(softplus(x)); }));
    case Function::sqrtsoftplus: return apply(by_lane([](float x) { return sqrtf(softplus(x)); }));
    case Function::tanh: return apply(by_lane([](float x) { return tanhf(x); }));
    case Function::xielu:  // p: alpha_p, alpha_n, beta, eps
      return apply(by_lane([p](float x) {
        const float curve = x > 0 ? softplus(p[0]) * x * x : (p[2] + softplus(p[1])) * (expm1f(smaller(x, p[3])) - x);
        return curve + p[2] * x;
      }));
  }
}
