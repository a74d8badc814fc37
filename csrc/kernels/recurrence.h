// A head's linear recurrence, token by token. The state's columns are independent, so a strip of them stays in L1 while
// all the tokens pass over it, and no sum crosses lanes. Unlike the chunked form, it gives the same bits however a
// sequence is cut into steps.
#pragma once

constexpr int kStripVectors = smaller(4, kStripColumns / kLanes);
constexpr int kStripWidth = kStripVectors * kLanes;

struct Strip {
  float* data;
  size_t stride;  // from one of the key's dimensions to the next
};

using StripRow = Floats[kStripVectors];

inline void prefetch_floats(const float* first, int count) {
  for (int i = 0; i < count; i += kPanel) __builtin_prefetch(first + i, 0, 2);
}

inline void copy_strip(Strip from, Strip to, int rows, int columns) {
  for (int i = 0; i < rows; ++i) memcpy(to.data + i * to.stride, from.data + i * from.stride, columns * sizeof(float));
}

// recalled = key . state
inline void recall(Strip state, int rows, const float* key, StripRow& recalled) {
  for (int i = 0; i < rows; ++i, state.data += state.stride) {
    const Floats weight = broadcast(key[i]);
    unrolled<kStripVectors>([&](auto v) { add_product(recalled[v], weight, load(state.data + v * kLanes)); });
  }
}

struct Sweep {
  Strip from, to;
  int rows;
  float decay;
  const float *query, *key, *next_key;
  const float* ahead;  // as many floats as the strip has, to prefetch
};

// to = decay * from + key x update, and out = query . to. The same pass recalls for the next token.
template <bool Recalls, bool Prefetches>
FLAT void sweep(const Sweep& s, const StripRow& update, StripRow& out, StripRow& recalled) {
  StripRow read = {}, next = {}, written;
  unrolled<kStripVectors>([&](auto v) { written[v] = update[v]; });
  const Floats decay = broadcast(s.decay);
  const float *query = s.query, *key = s.key, *next_key = s.next_key, *ahead = s.ahead;
  Strip from = s.from, to = s.to;
  for (int i = 0, rows = s.rows; i < rows; ++i, from.data += from.stride, to.data += to.stride) {
    if constexpr (Prefetches) prefetch_floats(ahead + i * kStripWidth, kStripWidth);
    const Floats by_key = broadcast(key[i]), by_query = broadcast(query[i]), by_next = broadcast(next_key[i]);
    unrolled<kStripVectors>([&](auto v) {
      const Floats item = multiply_add(load(from.data + v * kLanes), decay, by_key * written[v]);
      save(to.data + v * kLanes, item);
      add_product(read[v], by_query, item);
      if constexpr (Recalls) add_product(next[v], by_next, item);
    });
  }
  unrolled<kStripVectors>([&](auto v) { out[v] = read[v], recalled[v] = next[v]; });
}

// Copies a strip's part of a row of activations. A copy of constant size needs no call.
inline void copy_row(const void* from, void* to, int width) {
  width == kStripWidth ? memcpy(to, from, sizeof(StripRow)) : memcpy(to, from, width * sizeof(float));
}

FLAT void scan_strip(const Scan& scan, int column, int width) {
  // A slot's rows are a power of two apart and would evict each other, so only the first and last tokens touch it.
  const Strip held{scan.scratch, kStripWidth}, target{scan.target + column, size_t(scan.value_dim)};
  const int rows = scan.key_dim;
  Strip from{scan.source ? scan.source + column : nullptr, target.stride};
  if (!from.data || width < kStripWidth) {
    memset(held.data, 0, rows * sizeof(StripRow));
    if (from.data) copy_strip(from, held, rows, width);
    from = held;
  }
  StripRow recalled = {}, value = {}, update, out;
  if (scan.delta_rule) recall(from, rows, scan.keys, recalled);
  for (int token = 0; token < scan.tokens; ++token, from = held) {
    const size_t place = token * scan.input_stride, next = place + scan.input_stride;
    const float decay = scan.gates[token * scan.gate_stride], gain = scan.gates[token * scan.gate_stride + 1];
    const bool is_last = token + 1 == scan.tokens;
    copy_row(scan.values + place + column, value, width);
    unrolled<kStripVectors>([&](auto v) { update[v] = gain * (scan.delta_rule ? value[v] - decay * recalled[v] : value[v]); });
    Sweep pass{from, held, rows, decay, scan.queries + place, scan.keys + place, scan.keys + (is_last ? place : next), nullptr};
    if (is_last) {
      pass.to = width < kStripWidth ? held : target;
      pass.ahead = (scan.ahead ? scan.ahead : scan.target) + size_t(column) * rows;
      sweep<false, true>(pass, update, out, recalled);
    } else {
      prefetch_floats(scan.keys + next + scan.input_stride, rows);
      prefetch_floats(scan.queries + next, rows);
      prefetch_floats(scan.values + next + column, width);
      (scan.delta_rule ? sweep<true, false> : sweep<false, false>)(pass, update, out, recalled);
    }
    if (!scan.delta_rule) unrolled<kStripVectors>([&](auto v) { out[v] += scan.skip * value[v]; });
    copy_row(out, scan.out + token * scan.out_stride + column, width);
  }
  if (width < kStripWidth) copy_strip(held, target, rows, width);
}

void scan(const Scan& scan) {
  for (int column = scan.columns.first; column < scan.columns.last; column += kStripWidth) {
    scan_strip(scan, column, smaller(kStripWidth, scan.columns.last - column));
  }
}
