// Kernels on one row of activations.
#pragma once

void add(const float* a, const float* b, float* out, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) save(out + i, load(a + i) + load(b + i));
  for (; i < count; ++i) out[i] = a[i] + b[i];
}

template <class Term>
inline float mean_of(const float* x, int width, Term term) {
  Floats sums = {};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) sums += term(load(x + i));
  float sum = sum_lanes(sums);
  for (; i < width; ++i) sum += term(x[i]);
  return sum / width;
}

void normalize(const Norm& norm, const float* x, float* out, int width) {
  const float mean = norm.centered ? mean_of(x, width, [](auto v) { return v; }) : 0.f;
  const float variance = mean_of(x, width, [mean](auto v) { return (v - mean) * (v - mean); });
  const float scale = 1.f / sqrtf(variance + norm.epsilon);
  const float *weight = norm.weight, *bias = norm.bias;
  for (int i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale * (weight ? weight[i] : 1.f) + (bias ? bias[i] : 0.f);
}

void rotate(float* head, const float* cos, const float* sin, int pairs, bool interleaved) {
  const auto turn = [&](int i, float& first, float& second) {
    const float a = first, b = second;
    first = a * cos[i] - b * sin[i];
    second = b * cos[i] + a * sin[i];
  };
  if (interleaved) {
    for (int i = 0; i < pairs; ++i) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, head[i], head[pairs + i]);
  }
}
