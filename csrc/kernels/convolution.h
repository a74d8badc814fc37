// A causal depthwise convolution.
#pragma once

void convolve(const Filters& filters, Span channels, const SegmentView& segment) {
  const int history = filters.taps - 1, first = channels.first, last = channels.last;
  // The input of a token, where those before the first are in the state. Null for zeros.
  const auto input = [&](int token) -> const float* {
    if (token >= 0) return segment.x + token * segment.x_stride;
    return segment.before ? segment.before + size_t(history + token) * filters.channels : nullptr;
  };
  for (int token = 0; token < segment.tokens; ++token) {
    float* out = segment.out + token * segment.out_stride;
    memset(out + first, 0, (padded(last) - first) * sizeof(float));
    if (filters.bias) memcpy(out + first, filters.bias + first, (last - first) * sizeof(float));
    for (int tap = 0; tap <= history; ++tap) {
      const float *x = input(token - history + tap), *weight = filters.weight + size_t(tap) * filters.channels;
      if (!x) continue;
      int i = first;
      for (; i + kLanes <= last; i += kLanes) save(out + i, multiply_add(load(weight + i), load(x + i), load(out + i)));
      for (; i < last; ++i) out[i] += weight[i] * x[i];
    }
    if (filters.activation.function == Function::linear) continue;
    activate(filters.activation, nullptr, out + first, padded(last) - first);
  }
  for (int row = 0; row < history; ++row) {  // oldest first, so that a state may move up in place
    float* kept = segment.after + size_t(row) * filters.channels + first;
    const float* x = input(segment.tokens - history + row);
    x ? memcpy(kept, x + first, (last - first) * sizeof(float)) : memset(kept, 0, (last - first) * sizeof(float));
  }
}
