// Recurrent state: checking a step's segments, and the convolution.
#include <stdexcept>

#include "program.h"

namespace shardwise {

void Program::add_state(const State& state) { state_slots_ = std::min(state_slots_.value_or(state.slots), state.slots); }

void Program::place_segments() {
  if (!state_slots_) return;
  int row = 0;
  for (Chunk& chunk : chunks_) {
    const int end = row + int(chunk.tokens.size());
    for (Segment& segment : chunk.segments) {
      if (segment.source < kNoState || segment.target < 0 || std::max(segment.source, segment.target) >= *state_slots_) {
        throw std::invalid_argument("a segment lies outside the state slots");
      }
      if (segment.tokens < 1 || segment.tokens > end - row) throw std::invalid_argument("a segment does not fit its chunk");
      segment.row = row;
      row += segment.tokens;
    }
    if (row != end) throw std::invalid_argument("a chunk's segments do not cover its tokens");
  }
}

void Program::convolve(Rows x, Filters filters, State state, Rows out) {
  add_state(state);
  operations_.push_back([=](int member) {
    const auto [first, last] = share(panels_in(filters.channels), member);
    if (first == last) return;
    const Span channels{first * kPanel, std::min(last * kPanel, filters.channels)};
    for (const Chunk& chunk : chunks_) {
      for (const Segment& s : chunk.segments) {
        const float* before = s.source == kNoState ? nullptr : state[s.source];
        kernels_.convolve(filters, channels,
                          {s.tokens, x[s.row], size_t(padded(x.width)), before, state[s.target], out[s.row],
                           size_t(padded(out.width))});
      }
    }
  });
}

}  // namespace shardwise
