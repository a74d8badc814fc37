// Passes over a row of logits. Counts are multiples of 16.
#pragma once

void find_peaks(const float* x, int blocks, int block_size, float* peaks) {
  for (int block = 0; block < blocks; ++block) {
    Floats best = broadcast(-INFINITY);
    for (int i = 0; i < block_size; i += kLanes, x += kLanes) {
      const Floats values = load(x);
      best = larger(best, values == values ? values : broadcast(INFINITY));
    }
    peaks[block] = max_lanes(best);
  }
}

float sum_exponentials(const float* x, int count, float peak, float scale, float floor) {
  Floats sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load(x + i);
    sums += values > floor ? exponential((values - peak) * scale) : Floats{};
  }
  return sum_lanes(sums);
}
